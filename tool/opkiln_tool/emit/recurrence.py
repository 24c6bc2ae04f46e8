"""The steps of an op that runs in stages, and its C++ and CUDA sources: one step, forward and backward."""

from collections.abc import Iterator, Sequence

from ..graph.accesses import Path
from ..graph.analysis import Analysis
from ..graph.nodes import Node, is_query
from ..graph.opcodes import Opcode
from ..graph.passes import Pass
from ..graph.programs import Program
from ..graph.recurrence import ROW, Stage
from ..schema.model import Op
from . import python
from .kernels import TARGETS, Entry, Function, Loop, Writer, sources
from .sizes import Sizes
from .steps import choose
from .text import call, choice_key, literal, render

_SPEC = "op: _rt.RecurrenceSpec"


def emit(analysis: Analysis, header: list[str]) -> dict[str, str]:
    op, entries, functions, cases = analysis.op, list[Entry](), list[python.Function](), {}
    for case in analysis.cases:
        sizes = Sizes(case)  # it numbers the lengths and windows as the sources refer to them
        entries += [_entry(stage, sizes, [*case.forward.inputs]) for stage in case.stages]
        measure = f"_measure{case.suffix}" if op.row else None
        if measure:
            functions.append(sizes.function(measure, [ROW.value, *analysis.size_params]))
        temporaries = {literal(name): literal(axes) for name, axes in _temporaries(op, case.stages)}
        stages = call("_rt.Stages", "stages", temporaries=temporaries or None, measure=measure)
        body = ["stages = [", *(f"    {_describe(stage)}," for stage in case.stages), "]"]
        name = f"_build{case.suffix}" if case.choices else "build"
        functions.append(
            python.Function(name, [_SPEC], [*body, f"return _recurrence.in_stages(op, {stages})"], "_rt.Op")
        )
        cases[choice_key(case.choices)] = f"{name}(op)"
    if analysis.cases[0].choices:
        functions.append(python.Function("build", [_SPEC], [choose(op, cases)], "_rt.Choices[_rt.Op]"))
    imports = ["import opkiln_runtime.core.ops.recurrence as _recurrence"]
    files = sources(op.name, header, op.formula, "recurrence.h", dict.fromkeys(TARGETS, entries))
    return files | {
        f"_steps/{op.name}.py": render("steps", header=header, imports=imports, functions=functions)
    }


def _describe(stage: Stage) -> str:
    rows = sum(bool(node.length) for node in stage.recalled)
    return call(
        "_rt.Stage",
        literal(stage.forward.name),
        inputs=[*map(literal, stage.inputs)],
        results=[*map(literal, stage.results)],
        cost=stage.cost,
        states=[*map(literal, stage.states)] or None,
        kept=stage.kept or None,
        recalled=(len(stage.recalled) - rows, rows) if stage.recalled else None,
        spans_row=None if stage.spans_row else False,
        draws=stage.draws or None,
    )


def _temporaries(op: Op, stages: Sequence[Stage]) -> Iterator[tuple[str, str]]:
    """The name of each, and its axes."""
    for stage in stages:
        for name, write in zip(stage.results, stage.forward.writes, strict=False):
            if name not in op.result_names:
                yield name, " ".join([*sorted(stage.axes), *([op.row] if op.row and write.length else [])])


def _numbered(method: str, items: Sequence[object]) -> list[str]:
    return [f"{method}<{number}>" for number in range(len(items))]


def _around(method: str, stage: Stage) -> dict[Node, str]:
    rows = [node for node in stage.recalled if node.length]
    per_row = [node for node in stage.recalled if not node.length]
    wrappers = {node: f"step.{method}<{number}>({{}})" for number, node in enumerate(per_row)}
    return wrappers | {node: f"step.{method}<{number}>(at, {{}})" for number, node in enumerate(rows)}


def _entry(stage: Stage, sizes: Sizes, inputs: Sequence[str]) -> Entry:
    results, states, kept = stage.results, stage.states, range(stage.kept)
    operands = [*stage.inputs, *["seed_low", "seed_high", "numbering"] * stage.draws]
    loads = [*_numbered("input", operands), *_numbered("state", states)]
    stores = [*_numbered("set_result", results), *_numbered("set_state", states), *_numbered("keep", kept)]
    grads = [*_numbered("grad", results), *_numbered("state_grad", states), *_numbered("kept", kept)]
    setters = [*_numbered("add_input_grad", stage.inputs), *_numbered("set_state_grad", states)]
    setter_of = dict(zip([*stage.inputs, *states], setters, strict=True))
    gradients = [setter_of[write.name] for write in stage.backward.writes]
    groups = {"Inputs": stage.inputs, "States": states, "Results": results}
    comment = (
        f"{title}: {', '.join(f'{number} {name}' for number, name in enumerate(names))}."
        for title, names in groups.items()
        if names
    )
    functions = [
        _StepWriter(stage.forward, loads, stores, sizes).function(
            "forward", inputs, _around("remember", stage)
        ),
        _StepWriter(stage.backward, [*loads, *grads], gradients, sizes).function(
            "backward", inputs, _around("recall", stage)
        ),
    ]
    return Entry(stage.forward.name, " ".join(comment), functions)


class _StepWriter(Writer):
    def __init__(self, program: Program, loads: Sequence[str], stores: Sequence[str], sizes: Sizes) -> None:
        """`loads` and `stores` are the methods of the step for the program's reads and writes."""
        super().__init__(program)
        self.sizes = sizes
        self.methods = dict(zip(program.reads, loads, strict=True))
        self.stores = dict(enumerate(stores, len(program.reads)))
        per_row = (node for node in program.nodes if not node.length)
        self.row_loads = {node: text for node in per_row if (text := self.row_load(node))}

    def row_load(self, node: Node) -> str | None:
        if node in self.methods:
            return f"step.{self.methods[node]}()"
        if node in self.program.params:
            return f"step.param<{self.program.params.index(node)}>()"
        if node.op == Opcode.SIZE:
            return f"num(LENGTH<{self.sizes.index(node.value)}>)"
        if not is_query(node):
            return None
        source = node.args[0]
        if node.op != Opcode.EXACT:  # the key of the draws, or whether a gradient is given
            return f"step.{self.methods[source].replace('input', 'key').replace('grad', 'has_grad')}()"
        if source.op == Opcode.NUMBERING:
            return f"step.{self.methods[source].replace('input', 'row_number')}()"
        if source in self.program.params:
            return f"step.exact_param<{self.program.params.index(source)}>()"
        return (inner := self.row_load(source)) and f"exact({inner})"

    def element_load(self, node: Node) -> str:
        if node.op == Opcode.ACCESS:
            return f"step.{self.methods[node.args[0]]}({self.place(node.value)})"
        if node.op == Opcode.COVERS:
            return f"truth({self.place(node.value)}.is_covered)"
        *path, (window, _) = node.value  # its last move only broadcasts a row of length 1
        return f"step.position({self.place(tuple(path) if window.whole is ROW else node.value)})"

    def place(self, path: Path) -> str:
        moves = (f".{'put' if inward else 'take'}<{self.sizes.window(w) - 1}>()" for w, inward in path)
        return "at" + "".join(moves)

    def function(self, direction: str, inputs: Sequence[str], wrappers: dict[Node, str]) -> Function:
        program, self.wrappers = self.program, wrappers
        loops = [self.loop(number, pass_) for number, pass_ in enumerate(program.schedule.passes, 1)]
        after = self.per_row(program.schedule.after)
        writes = enumerate(program.writes, len(program.reads))
        calls = [(f"require<{inputs.index(owner.value)}>", check) for owner, check in program.checks.items()]
        calls += [(self.stores[slot], write.node) for slot, write in writes if not write.length]
        _, texts = self.printer.block([node for _, node in calls], self.known)
        endings = [f"step.{method}({text});" for (method, _), text in zip(calls, texts, strict=True)]
        return Function(f"OK_KERNEL {direction}({direction.title()}& step)", "At", loops, after, endings)

    def loop(self, number: int, pass_: Pass) -> Loop:
        program, count = self.program, len(pass_.reductions)
        before, accesses = self.per_row(pass_.before), program.accesses(pass_)
        arrays = {node: node.args[0] for node in accesses if node.args}
        self.printer.hint({node: program.names.get(leaf, leaf.value) for node, leaf in arrays.items()})
        loads = {node: self.element_load(node) for node in accesses}
        lines, texts = self.printer.block(program.roots(pass_), self.known, loads, (), self.wrappers)
        code = self.chunked(lines, loads, texts)
        stored = zip(program.stored_slots(pass_), texts[count:], strict=True)
        endings = [f"step.{self.stores[slot]}(at, {text});" for slot, text in stored]
        length = self.sizes.index(pass_.length)
        if not count:
            return Loop(before, f"step.map<{length}>(", code, endings, ");")
        self.row_loads |= {node: f"pass{number}[{index}]" for index, node in enumerate(pass_.reductions)}
        reducers = ", ".join(str(node.op).title() for node in pass_.reductions)
        endings.append(f"return terms({', '.join(texts[:count])});")
        return Loop(
            before, f"const auto pass{number} = step.reduce<{length}, {reducers}>(", code, endings, ");"
        )
