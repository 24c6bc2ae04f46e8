"""An op's description for the runtime: each kernel's table of operands."""

from collections.abc import Iterator

from ..graph.analysis import Analysis, Case
from ..graph.higher import Higher
from ..graph.programs import Program, Role
from ..schema.model import Input, InputKind
from .sizes import Sizes
from .text import call, literal


def describe_op(analysis: Analysis) -> str:
    op = analysis.op
    results = [
        call(
            "_rt.OutputSpec",
            "_rt.OutputKind.RESULT",
            index,
            per_row=per_row or None,
            dtype=dtype and literal(str(dtype)),
        )
        for index, (per_row, dtype) in enumerate(zip(analysis.per_row, op.result_dtypes, strict=True))
    ]
    return call(
        "_rt.OpSpec",
        literal(op.name),
        "__file__",
        inputs=[*map(describe_input, op.inputs)],
        results=results,
        params=[literal(param.name) for param in op.params if not param.choices] or None,
        size_params=[*map(literal, analysis.size_params)] or None,
        axis=analysis.axis and f"_rt.Axis.{analysis.axis.name}",
        loss=True if op.loss else None,
        longest_float32_row=analysis.longest_float32_row,
        spreading=analysis.spreading or None,
        has_argmax=analysis.has_argmax or None,
        computes_indices=analysis.computes_indices or None,
    )


def describe_input(item: Input) -> str:
    kind = [] if item.kind is InputKind.PLAIN else [f"_rt.InputKind.{item.kind.name}"]
    return call(
        "_rt.InputSpec",
        literal(item.name),
        *kind,
        default=None if item.default is None or item.is_bound else literal(item.default),
        broadcast=None if item.broadcast else False,
        per_row=item.kind.is_per_row or None,
    )


def describe_entry(program: Program, inputs: int = 0) -> str:
    """For a kernel whose writes a call chooses, `inputs` is the op's number of them."""
    needs = tuple(tuple(slot for slot in program.needs(write) if slot < inputs) for write in program.writes)
    schedule, on_cuda = program.schedule, program.for_cuda.schedule
    merged = len(schedule.passes) - len(on_cuda.passes)
    return call(
        "_rt.Entry",
        literal(program.name),
        passes=len(schedule.passes),
        keeps=len(schedule.kept),
        cost=schedule.cost,
        terms=max(schedule.terms, on_cuda.terms),
        unread=program.unread,
        merged=merged or None,
        needs=needs if len(set(needs)) > 1 else None,
    )


def shared_tables(analysis: Analysis) -> dict[str, list[str]]:
    """The runs of operands that several kernels have, by the name that the module gives them."""
    op, several = analysis.op, bool(analysis.op.outputs)
    grads = [
        call(
            "_rt.InputSpec",
            literal(f"{op.grad_name}[{index}]" if several else op.grad_name),
            "_rt.InputKind.GRAD",
            per_row=per_row or None,
            optional=several or None,
            result=index or None,
        )
        for index, per_row in enumerate(analysis.per_row)
    ]
    gradients = [
        call("_rt.OutputSpec", "_rt.OutputKind.GRADIENT", slot, per_row=item.kind.is_per_row or None)
        for slot, item in enumerate(op.inputs)
        if item.kind is not InputKind.INDEX
    ]
    count = call(
        "_rt.InputSpec", '"count"', "_rt.InputKind.COUNT", per_row=analysis.per_row[0] or None, optional=True
    )
    return {"_GRADS": grads, "_GRADIENTS": gradients, **({"_COUNT": [count]} if op.loss else {})}


def describe_kernels(analysis: Analysis, case: Case, sizes: Sizes | None) -> Iterator[str]:
    """The keyword arguments of `Launchers`."""
    seed = [f"*_rt.SEED_FOR_{'ROWS' if analysis.has_parts else 'ELEMENTS'}"] if analysis.is_random else []
    extras = ["*_COUNT", *seed] if analysis.op.loss else seed
    forward, backward = ["*_OP.inputs", *extras], ["*_OP.inputs", "*_GRADS", *extras]
    count = call("_rt.OutputSpec", "_rt.OutputKind.COUNT", per_row=analysis.per_row[0] or None)
    saved = len(case.statistics)
    kernels = {
        "forward": (Role.FORWARD, forward, "_OP.results"),
        "backward": (Role.BACKWARD, backward, "_GRADIENTS"),
        "saving": (Role.FORWARD, forward, ["*_OP.results", f"*_rt.SAVE * {saved}"]),
        "backward_saved": (Role.BACKWARD_SAVED, [*backward, f"*_rt.SAVED * {saved}"], "_GRADIENTS"),
        "count": (Role.COUNT, ["*_OP.inputs", *seed], [count]),
    }
    if not saved:
        del kernels["saving"]
    for name, (role, reads, writes) in kernels.items():
        if program := case.programs.get(role):
            parts = sizes and sizes.table(program, f"_measure{case.suffix}")
            entry = describe_entry(program, len(analysis.op.inputs) if writes == "_GRADIENTS" else 0)
            yield f"{name}=" + call("_rt.Kernel", "_OP", entry, reads=reads, writes=writes, parts=parts)


def describe_higher(kernel: Higher, case: Case, sizes: Sizes | None) -> str:
    parts = sizes and sizes.table(kernel.program, f"_measure{case.suffix}")
    return call("_rt.Higher", describe_entry(kernel.program), flows=kernel.flows, parts=parts)
