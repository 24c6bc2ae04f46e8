"""What the generator made of a formula, in words that its author can read."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from .emit.bindings import forwarded, saved_for
from .emit.printer import ARITHMETIC, Binding, Printer, Syntax, Text
from .graph.analysis import Analysis, Program, UpdateAnalysis, Variant
from .graph.build import ARITIES
from .graph.expressions import CONSTANTS
from .graph.liveness import spell_out
from .graph.nodes import FALSE, FULL, PER_ROW, TRUE, WIDTH, Node, intern, position, rewrite, walk
from .graph.opcodes import Opcode
from .schema.model import Choice, Op

_FLOAT32, _INDEX = 4, 8  # bytes
_BYTES_NOTE = "Bytes are for float32, with all gradients wanted, weights left out and each array moved once."
_INFIX = ARITHMETIC | {
    "div": ("/", Binding.PRODUCT),
    "and": ("and", Binding.LOGIC),
    "or": ("or", Binding.LOGIC),
}
_KERNELS = {
    "count": "count",
    "forward": "forward",
    "backward": "backward",
    "backward_saved": "backward on a tape",
}


def explain_op(analysis: Analysis) -> Iterator[str]:
    op = analysis.op
    yield from _section("Formula", [*map(str, op.formula)])
    if inlined := [other.name for other in analysis.inlined if other.name not in ARITIES]:
        yield from _section("Inlines", [", ".join(inlined)])
    for variant in analysis.variants:
        title = _title(variant.choices)
        yield from _section(f"Backward{title}", _backward(analysis, variant))
        yield from _section(f"The tape saves{title}", _saved(analysis, variant))
        rows = [
            _kernel(label, variant.programs[kind], analysis)
            for kind, label in _KERNELS.items()
            if kind in variant.programs
        ]
        yield from _section(f"Kernels{title}", [*rows, _BYTES_NOTE])


def explain_optimizer(analysis: UpdateAnalysis) -> Iterator[str]:
    optimizer = analysis.optimizer
    yield from _section("Update", [*map(str, optimizer.update)])
    for variant in analysis.variants:
        title, program = _title(variant.choices), variant.programs["update"]
        yield from _section(f"State for each param{title}", [", ".join(variant.state) or "none"])
        computed = [node for node in variant.scalars if node.args]
        if computed:
            taken = {"p", "grad", "step", *optimizer.state, *(param.name for param in optimizer.params)}
            lines, _ = _formula(computed, variant.names, taken, {}, named=True)
            yield from _section(f"Computed once a step, in float64{title}", lines)
        read = set(walk(write.node for write in program.writes))
        reads = [node.value for node in program.reads if node in read]
        moved = _traffic(reads, [write.name for write in program.writes], 0)
        yield from _section(f"Kernel{title}", [f"update: 1 pass; {moved}", "Bytes are for float32."])


def _section(title: str, lines: Sequence[str]) -> Iterator[str]:
    yield from ("", f"{title}:")
    yield from (f"  {line}" for line in lines)


def _title(choices: Mapping[str, Choice]) -> str:
    return f" ({', '.join(f'{name}={choice!r}' for name, choice in choices.items())})" if choices else ""


def _count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"


def _backward(analysis: Analysis, variant: Variant) -> list[str]:
    op = analysis.op
    taken = {op.grad_name, *(item.name for item in op.inputs), *(param.name for param in op.params)}
    results = []
    for item in analysis.float_inputs:
        name = f"d{item.name}"
        while name in taken:
            name += "_"
        taken.add(name)
        results.append(name)
    lines, texts = _formula(variant.gradients, variant.names, taken, _incoming(op, variant))
    for item, name, text in zip(analysis.float_inputs, results, texts, strict=True):
        lines.append(f"{name} = {text}" + "  # written" * (item.name in op.backward))
    if op.loss:
        lines.append(
            f'# With reduction="mean", {op.grad_name} is first divided by the number of results counted.'
        )
    if len(analysis.float_inputs) > 1:
        lines.append("# The gradient of an input that was broadcast is summed back to its shape.")
    return lines


def _incoming(op: Op, variant: Variant) -> dict[Node, str]:
    grads = [node for node in variant.programs["backward"].reads if node.op == "grad"]
    return {node: op.grad_name + f"[{place}]" * bool(op.outputs) for place, node in enumerate(grads)}


def _formula(
    roots: Sequence[Node],
    names: Mapping[Node, str],
    taken: set[str],
    leaves: Mapping[Node, str],
    named: bool = False,
) -> tuple[list[str], list[str]]:
    """Lines of the formula language, and the expression of each root."""
    plain = rewrite(roots, _in_formula_words)
    roots = [plain[root] for root in roots]
    hints = {plain[node]: name for node, name in names.items() if node in plain and plain[node].args}
    known = {node: node.value for node in walk(roots) if isinstance(node.value, str)} | dict(leaves)
    printer = Printer(_SYNTAX, hints, {*taken, *ARITIES, *CONSTANTS}, dict(known))
    lines, texts = printer.block(roots, known, named=roots if named else ())
    return [f"{line.name} = {line.text}" for line in lines], texts


def _in_formula_words(node: Node, args: list[Node]) -> Node:
    if node.op in ("zero_where_zero", "written"):  # the language settles inf * 0 by itself
        return args[0]
    if node.op in ("given", "in_row"):
        return FALSE if args[0].op == "count" else TRUE
    if node.op == "picked":
        return intern(Opcode.EQ, (position(WIDTH), args[0]), None, FULL)
    if node.op == "div" and args[1] is WIDTH and args[0].op == "sum":
        return intern(Opcode.MEAN, args[0].args, None, PER_ROW)
    return spell_out(node, args)


def _constant(value: float | bool) -> Text:
    if math.isnan(value):
        return Text("inf - inf", Binding.SUM)
    text = repr(value).removesuffix(".0")
    return Text(text, Binding.UNARY if text.startswith("-") else Binding.ATOM)


def _call(node: Node, args: list[str]) -> str:
    atoms = [text if re.fullmatch(r"[\w.]+", text) else f"({text})" for text in args]
    if node.op == "not":
        return f"(not {atoms[0]})"
    if node.op == "pow":
        return " ** ".join(atoms)
    return f"{node.op}({', '.join(args)})"


_SYNTAX = Syntax(_INFIX, {"neg": "-"}, _constant, _call)


def _saved(analysis: Analysis, variant: Variant) -> list[str]:
    floats, lines = analysis.float_inputs, []
    for item in analysis.op.inputs:
        places = range(len(floats)) if item.kind == "index" else saved_for(analysis, item)
        if len(places) == len(floats):
            lines.append(item.name)
        elif places:
            lines.append(f"{item.name}, for the gradient in {' or '.join(floats[p].name for p in places)}")
    if variant.statistics:
        lines.append(_count(len(variant.statistics), "value", "values") + " for each row")
    lines = lines or ["no array"]
    if passed := [floats[int(place)].name for place in forwarded(analysis)]:
        lines.append(
            f"The gradient in {' and '.join(passed)} is handed on with no kernel, unless it was broadcast."
        )
    return lines


def _kernel(label: str, program: Program, analysis: Analysis) -> str:
    """One line on a kernel's passes and its traffic. Weights are small beside the rest, and are left out."""
    op = analysis.op
    small = {item.name for item in op.inputs if item.kind in ("weight", "channel")}
    used = set(
        walk([*(write.node for write in program.writes), *program.checks.values()], set(program.reads))
    )
    reads = [node for node in program.reads if node in used and node.op != "count"]
    # Under the default reduction a loss gives one number, and gets one number as its gradient.
    reads = [node for node in reads if not (op.loss and node.op == "grad")]
    writes = list(program.writes)
    if label.startswith("backward"):
        writes = [w for w, item in zip(writes, analysis.float_inputs, strict=True) if item.name not in small]
    else:
        writes = [] if op.loss else writes[: len(analysis.per_row)]
    full = [node.value for node in reads if node.length and node.value not in small]
    per_row = sum(_INDEX if node.op == "index" else _FLOAT32 for node in reads if node.axes == PER_ROW)
    per_row += _FLOAT32 * sum(write.per_row for write in writes)
    passes = _count(len(program.schedule.passes), "pass", "passes") + " over a row" * bool(analysis.axis)
    return (
        f"{label}: {passes}; {_traffic(full, [write.name for write in writes if not write.per_row], per_row)}"
    )


def _traffic(reads: Sequence[str], writes: Sequence[str], per_row: int) -> str:
    parts = [f"{verb} {', '.join(names)}" for verb, names in (("reads", reads), ("writes", writes)) if names]
    text = f"{_FLOAT32 * (len(reads) + len(writes))} bytes per element" + f" ({'; '.join(parts)})" * bool(
        parts
    )
    return text + f" and {per_row} per row" * bool(per_row)
