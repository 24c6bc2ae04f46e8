"""An op's steps for the runtime: each kernel's table, and how the kernels make the op and its derivatives."""

from collections.abc import Sequence

from ..graph.analysis import Analysis, Case
from ..graph.higher import Derivative
from ..graph.programs import Program, Role
from ..schema.model import Op
from .description import describe_op
from .python import Function
from .sizes import Sizes
from .text import call, choice_key, literal, pack, render


def emit(analysis: Analysis, header: list[str]) -> dict[str, str]:
    """The module `_steps/<op>.py`. Its `build` gives an `Op`, or one for each choice."""
    op, functions, cases = analysis.op, list[Function](), {}
    for number, case in enumerate(analysis.cases):
        writer = _Writer(analysis, case)
        name = f"_build{case.suffix}" if case.choices or analysis.linear else "build"
        functions += writer.functions(name, writer.first_order(number), "_rt.Op")
        cases[choice_key(case.choices)] = f"{name}(op)"
        if linear := analysis.linear:
            products = [*map(str, linear.products)]
            cases[choice_key(case.choices)] = call("_linear.over_linear", "op", f"{name}(rows)", products)
    body = [f"rows = {describe_op(analysis, op)}"] if analysis.linear else []
    if analysis.cases[0].choices:
        body.append(choose(op, cases))
        functions.append(Function("build", ["op: _rt.OpSpec"], body, "_rt.Choices[_rt.Op]"))
    elif analysis.linear:
        functions.append(Function("build", ["op: _rt.OpSpec"], [*body, f"return {cases['()']}"], "_rt.Op"))
    imports = ["import opkiln_runtime.core.ops.linear as _linear"]
    imports = imports if analysis.linear else ["", "from .. import _schema"]
    return {f"_steps/{op.name}.py": render("steps", header=header, imports=imports, functions=functions)}


def choose(op: Op, cases: dict[str, str]) -> str:
    switches = [literal(param.name) for param in op.params if param.choices]
    return "return " + call("_rt.Choices", literal(op.name), pack(switches), cases)


def emit_derivative(analysis: Analysis, case: Case, derivative: Derivative, header: list[str]) -> str:
    """A module whose `build` gives the derivative's kernels."""
    writer = _Writer(analysis, case)
    functions = writer.functions("build", writer.higher(derivative), "list[_rt.Kernel]")
    return render("steps", header=header, imports=[], functions=functions)


def describe_entry(program: Program, needs: Sequence[Sequence[int]] = ()) -> str:
    schedule, on_cuda = program.schedule, program.for_cuda.schedule
    return call(
        "_rt.Entry",
        literal(program.name),
        passes=len(schedule.passes),
        keeps=len(schedule.kept),
        cost=schedule.cost,
        terms=max(schedule.terms, on_cuda.terms),
        unread=program.unread,
        merged=len(schedule.passes) - len(on_cuda.passes) or None,
        needs=needs or None,
    )


class _Writer:
    def __init__(self, analysis: Analysis, case: Case) -> None:
        self._analysis, self._case = analysis, case
        self._sizes = Sizes(case) if analysis.has_parts else None
        self._measure = f"_measure{case.suffix}"
        # A loss's count is an operand, which is None, unless a step finds it.
        given = ["*op.seed"] * analysis.is_random + ["*op.count"] * bool(
            analysis.op.loss and not analysis.counts
        )
        self._operands, self._count = ["*op.inputs", *given], ["*op.count"] * analysis.counts

    def functions(self, name: str, body: list[str], result: str) -> list[Function]:
        """The function with that body, after the one that measures a call for its kernels."""
        build, op = Function(name, ["op: _rt.OpSpec"], body, result), self._analysis.op
        if not self._sizes:
            return [build]
        lengths = [
            *(item.name for item in op.inputs if not op.is_per_row(item)),
            *self._analysis.size_params,
        ]
        return [self._sizes.function(self._measure, lengths), build]

    def first_order(self, number: int) -> list[str]:
        case, operands, count = self._case, self._operands, self._count
        statistics, first = len(case.statistics), ["count"] * len(count)
        tables = {
            Role.COUNT: (operands, "op.counted", ()),
            Role.FORWARD: ([*operands, *count], "op.results", ()),
            Role.BACKWARD: ([*operands, "*op.grads", *count], "op.gradients", case.needs),
            Role.BACKWARD_SAVED: (
                [*operands, "*op.grads", f"*_rt.SAVED * {statistics}", *count],
                "op.gradients",
                case.needs,
            ),
        }
        lines = [
            f"{role} = {self._kernel(case.programs[role], *table)}"
            for role, table in tables.items()
            if role in case.programs
        ]
        if statistics or count:
            forward, backward = "forward", "backward"
            if statistics:
                forward, backward = f"forward.with_writes(_rt.SAVE * {statistics})", "backward_saved"
            saving = call(
                "_rt.Op", *first, forward, keeps=bool(count) or None, backward=f"_rt.Op({backward})"
            )
            lines.append(f"saving = {saving}")
        higher = None if self._analysis.linear else f"_rt.derivatives(_schema, op, {number})"
        op = call(
            "_rt.Op",
            *first,
            "forward",
            backward=call("_rt.Op", *first, "backward", higher=higher),
            saving="saving" if statistics or count else None,
            counter="_rt.Op(count)" if count else None,
        )
        return [*lines, f"return {op}"]

    def higher(self, derivative: Derivative) -> list[str]:
        forward = self._case.forward
        inputs, reads, kernels = [*forward.inputs.values()], [*self._operands, "*op.grads"], []
        for owner in derivative.owners.values():
            kind, index = (
                ("COTANGENT", inputs.index(owner))
                if owner in inputs
                else ("GRAD", forward.grads.index(owner))
            )
            name = literal(f"the cotangent of {owner.value}")
            options = {"per_row": not owner.length or None, "optional": True, "result": index}
            reads.append(call("_rt.InputSpec", name, f"_rt.InputKind.{kind}", **options))
        reads += self._count
        for program in derivative.programs[:-1]:
            writes, new = [], []
            for write in program.writes:
                kind = "TEMPORARY" if write.length else "STATISTIC"
                index = self._sizes.index(write.length) if self._sizes and write.length else 0
                per_row = not write.length or None
                writes.append(call("_rt.OutputSpec", f"_rt.OutputKind.{kind}", index, per_row=per_row))
                new.append(
                    call(
                        "_rt.InputSpec", '"temporary"', f"_rt.InputKind.{kind}", per_row=per_row, result=index
                    )
                )
            kernels.append(self._kernel(program, reads, writes))
            reads = [*reads, *new]
        for program in derivative.programs[-1:]:
            writes = [
                call("_rt.OutputSpec", "_rt.OutputKind.GRADIENT", slot, per_row=not write.length or None)
                for slot, write in zip(derivative.slots, program.writes, strict=True)
            ]
            kernels.append(self._kernel(program, reads, writes))
        return ["return [", *(f"    {kernel}," for kernel in kernels), "]"]

    def _kernel(
        self, program: Program, reads: list[str], writes: list[str] | str, needs: Sequence[Sequence[int]] = ()
    ) -> str:
        parts = [self._sizes.table(program, self._measure)] if self._sizes else []
        return call("_rt.Kernel", "op", describe_entry(program, needs), reads, writes, *parts)
