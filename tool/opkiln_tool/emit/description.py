"""An op's description for the runtime: what it takes and what it gives."""

from ..graph.analysis import Analysis
from ..schema.model import Input, InputKind, Op
from .text import call, literal


def describe_op(analysis: Analysis, op: Op) -> str:
    """`op` is the op as it is called, or the row op that is left of one over `linear`."""
    seed = f"_rt.SEED_FOR_{'ROWS' if analysis.has_parts else 'ELEMENTS'}"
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
        spreading=(op is analysis.op and analysis.spreading) or None,
        has_argmax=analysis.has_argmax or None,
        computes_indices=analysis.computes_indices or None,
        seed=seed if analysis.is_random else None,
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
