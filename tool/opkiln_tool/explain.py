"""What the generator made of a formula, in words that its author can read."""

from collections.abc import Iterator, Mapping, Sequence

from opkiln_runtime.core.spec import dtypes
from opkiln_runtime.core.spec.recurrence import CHUNK, LONGEST_ROW

from .formula_text import formula_text
from .graph.analysis import Analysis, Case
from .graph.build import ARITIES
from .graph.derive import Flow, gradients
from .graph.nodes import PER_ROW, TRUE, Node, walk
from .graph.opcodes import Opcode
from .graph.programs import OutputSpec, Program, Role
from .graph.recurrence import ROW, forks
from .graph.stages import cut
from .graph.updates import UpdateAnalysis
from .schema.model import TIME, Choice, InputKind, Op, ResultDType

_FLOAT32, _INDEX = 4, 8  # bytes
_BYTES_NOTE = "Bytes are for float32, with all gradients wanted, weights left out and each array moved once."
_PARTS_NOTE = "This is with all gradients wanted and weights left out. No part of a row is copied."
_BROADCAST_NOTE = "# The gradient of an input that was broadcast is summed back to its shape."
_NO_GRADIENT = "nothing, since no result has a gradient"
_KERNELS = {
    Role.COUNT: "count",
    Role.FORWARD: "forward",
    Role.BACKWARD: "backward",
    Role.BACKWARD_SAVED: "backward on a tape",
}


def explain_op(analysis: Analysis) -> Iterator[str]:
    op = analysis.op
    yield from _section("One step" if op.state else "Formula", [*map(str, op.formula)])
    if op.axes:
        yield from _section("Last axes", _axes(op))
    if inlined := [other.name for other in analysis.inlined if other.name not in ARITIES]:
        yield from _section("Inlines", [", ".join(inlined)])
    for case in analysis.cases:
        title = _title(case.choices)
        if case.stages:
            yield from _section(f"Backward{' of one step' * bool(op.state)}{title}", _step_backward(op, case))
            yield from _section(f"The tape saves{title}", _saved_by_stages(analysis))
            yield from _section(f"Kernels{title}", _stages(op, case))
            continue
        yield from _section(f"Backward{title}", _backward(analysis, case))
        yield from _section(f"The tape saves{title}", _saved(analysis, case))
        rows = [_kernel(role, case.programs[role], analysis) for role in _KERNELS if role in case.programs]
        yield from _section(f"Kernels{title}", [*rows, _PARTS_NOTE if analysis.has_parts else _BYTES_NOTE])


def explain_optimizer(analysis: UpdateAnalysis) -> Iterator[str]:
    optimizer = analysis.optimizer
    yield from _section("Update", [*map(str, optimizer.update)])
    for case in analysis.cases:
        title, program = _title(case.choices), case.program
        yield from _section(f"State for each param{title}", [", ".join(case.state) or "none"])
        computed = [node for node in case.scalars if node.args]
        if computed:
            taken = {"p", "grad", "step", *optimizer.state, *(param.name for param in optimizer.params)}
            lines, _ = formula_text(computed, case.names, taken, {}, named=True)
            yield from _section(f"Computed once a step, in float64{title}", lines)
        read = set(walk(write.node for write in program.writes))
        reads = [node.value for node in program.reads if node in read]
        writes = [write.name for write in program.writes]
        moved = f"{_FLOAT32 * (len(reads) + len(writes))} bytes per element ({_moved(reads, writes)})"
        yield from _section(f"Kernel{title}", [f"update: 1 pass; {moved}", "Bytes are for float32."])


def _section(title: str, lines: Sequence[str]) -> Iterator[str]:
    yield from ("", f"{title}:")
    yield from (f"  {line}" for line in lines)


def _title(choices: Mapping[str, Choice]) -> str:
    return f" ({', '.join(f'{name}={choice!r}' for name, choice in choices.items())})" if choices else ""


def _count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"


def _arguments(op: Op) -> set[str]:
    return {op.grad_name, *op.array_names[: -len(op.result_names)], *(param.name for param in op.params)}


def _fresh(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _backward(analysis: Analysis, case: Case) -> list[str]:
    op = analysis.op
    taken = _arguments(op)
    results = [_fresh(f"d{item.name}", taken) for item in analysis.float_inputs]
    lines, texts = formula_text(case.gradients, case.names, taken, _incoming(op, case))
    for item, name, text in zip(analysis.float_inputs, results, texts, strict=True):
        lines.append(f"{name} = {text}  # written" if item.name in op.backward else f"{name} = {text}")
    if op.loss:
        lines.append(
            f'# With reduction="mean", {op.grad_name} is first divided by the number of results counted.'
        )
    if len(analysis.float_inputs) > 1:
        lines.append(_BROADCAST_NOTE)
    return lines


def _incoming(op: Op, case: Case) -> dict[Node, str]:
    grads = enumerate(case.forward.grads)
    return {node: f"{op.grad_name}[{index}]" if op.outputs else op.grad_name for index, node in grads}


def _saved(analysis: Analysis, case: Case) -> list[str]:
    if analysis.is_detached:
        return [_NO_GRADIENT]
    if analysis.linear:
        return ["the inputs, never the logits; a mean or a sum keeps its finished gradients too"]
    floats, lines = analysis.float_inputs, []
    for slot, item in enumerate(analysis.op.inputs):
        readers = [other for other, needs in zip(floats, case.needs, strict=True) if slot in needs]
        if len(readers) == len(floats):
            lines.append(item.name)
        elif readers:
            lines.append(f"{item.name}, for the gradient in {' or '.join(other.name for other in readers)}")
    if case.statistics:
        lines.append(_count(len(case.statistics), "value", "values") + " for each row")
    lines = lines or ["no array"]
    if analysis.is_random:
        lines.append("the seed")
    if passed := [floats[index].name for index in analysis.forwarded]:
        lines.append(
            f"The gradient in {' and '.join(passed)} is handed on with no kernel, unless it was broadcast."
        )
    return lines


def _axes(op: Op) -> list[str]:
    lines = [f"{name}: {', '.join(op.axes_of(name)) or 'none'}" for name in op.array_names]
    limit = f", which is at most {LONGEST_ROW} long" if op.runs_in_stages else ""
    return [*lines, f"Rows run along {op.row}{limit}."] if op.row else lines


def _step_backward(op: Op, case: Case) -> list[str]:
    step, taken = case.forward, _arguments(op)
    sources = [node for node in step.inputs.values() if node.op != Opcode.INDEX]
    results = [_fresh(f"d{node.value}", taken) for node in sources]
    firsts = step.grads[len(op.result_names) :]
    incoming = _incoming(op, case) | {grad: _fresh(f"grad_{grad.value}", taken) for grad in firsts}
    flows = [Flow(TRUE, grad) for grad in step.grads]
    derived = gradients(step.values, flows, [grad.length for grad in step.grads], sources, forks(step.values))
    lines, texts = formula_text(derived, case.names, taken, incoming | {ROW: "width"})
    lines += [f"{name} = {text}" for name, text in zip(results, texts, strict=True)]
    for grad, name in zip(firsts, results[len(results) - len(firsts) :], strict=True):
        lines.append(
            f"# {grad.value} is the state before the step. {incoming[grad]} is the next step's {name}."
        )
    return [*lines, _BROADCAST_NOTE]


def _saved_by_stages(analysis: Analysis) -> list[str]:
    op, states = analysis.op, ", ".join(state.name for state in analysis.op.state)
    if analysis.is_detached:
        return [_NO_GRADIENT]
    lines = [", ".join(item.name for item in op.inputs), *["the seed"] * analysis.is_random]
    if states:
        lines.append(
            f"{states} at the start and after every {CHUNK} steps; the backward replays those between"
        )
    return lines


def _stages(op: Op, case: Case) -> list[str]:
    """Each kernel's axes and arrays, with the formulas of its temporaries."""
    values = dict(zip((grad.value for grad in case.forward.grads), case.forward.values, strict=True))
    updates = {state.name: values.pop(state.name) for state in op.state}
    order = [*dict.fromkeys([TIME, *(axis for item in op.inputs for axis in op.axes_of(item.name))])]
    lines, taken = [], _arguments(op)
    for number, (stage, part) in enumerate(zip(case.stages, cut(op, values, updates, ROW), strict=True), 1):
        axes = ", ".join(axis for axis in order if axis in stage.axes)
        words = [f"for each {axes}" if axes else "once", _moved(stage.inputs, stage.results)]
        words += [f"carries {', '.join(stage.states)}"] if stage.states else []
        lines.append(f"stage {number}: {'; '.join(words) if op.axes else '; '.join(words[1:])}")
        temporaries = {name: node for name, node in part.results.items() if name not in op.result_names}
        steps, texts = formula_text([*temporaries.values()], {}, taken, {ROW: "width"})
        lines += [f"  {line}" for line in (*steps, *map("{} = {}".format, temporaries, texts))]
    if len(case.stages) > 1:
        lines.append("The backward computes the temporaries again, and takes the stages in reverse.")
    return lines


def _kernel(role: Role, program: Program, analysis: Analysis) -> str:
    """One line on a kernel's passes and its traffic. Weights are small beside the rest, and are left out."""
    op = analysis.op
    small = {item.name for item in op.inputs if item.kind in (InputKind.WEIGHT, InputKind.CHANNEL)}
    # Under the default reduction a loss gives one number, and gets one number as its gradient.
    free = {Opcode.COUNT, Opcode.NUMBERING, *([Opcode.GRAD] if op.loss else [])}
    reads = [node for slot, node in enumerate(program.reads) if slot not in program.unread]
    reads = [node for node in reads if node.op not in free and node.value not in small]
    writes: list[tuple[OutputSpec, int]]
    if role in (Role.BACKWARD, Role.BACKWARD_SAVED):
        pairs = zip(program.writes, analysis.float_inputs, strict=True)
        writes = [(write, _FLOAT32) for write, item in pairs if item.name not in small]
    else:
        writes = [] if op.loss else [*zip(program.writes, map(_bytes, op.result_dtypes), strict=False)]
    full = [node.value for node in reads if node.length]
    per_element = _FLOAT32 * len(full) + sum(size for write, size in writes if write.length)
    per_row = sum(_INDEX if node.op == Opcode.INDEX else _FLOAT32 for node in reads if node.axes == PER_ROW)
    per_row += sum(size for write, size in writes if not write.length)
    moved = _moved(full, [write.name for write, _ in writes if write.length])
    if not analysis.has_parts:  # with parts, each array has a length of its own
        moved = f"{per_element} bytes per element" + (f" ({moved})" if moved else "")
    if per_row:
        moved += f" and {per_row} bytes per row" if analysis.has_parts else f" and {per_row} per row"
    passes = _count(_passes(program), "pass", "passes") + (" over a row" if analysis.axis else "")
    return f"{_KERNELS[role]}: {passes}; {moved}"


def _passes(program: Program) -> int:
    """The stores of rows of different lengths share a pass. The sum over a broadcast row seldom runs."""
    passes = program.schedule.passes
    reducing = [pass_ for pass_ in passes if not pass_.stores and pass_.length.op != Opcode.WHERE]
    return len(reducing) + any(pass_.stores for pass_ in passes)


def _bytes(dtype: ResultDType | None) -> int:
    parsed = dtypes.parse(str(dtype)) if dtype else None
    return _FLOAT32 if parsed is None else parsed.itemsize


def _moved(reads: Sequence[str], writes: Sequence[str]) -> str:
    lists = (("reads", reads), ("writes", writes))
    return "; ".join(f"{verb} {', '.join(names)}" for verb, names in lists if names)
