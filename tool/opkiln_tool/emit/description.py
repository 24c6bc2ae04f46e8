"""An op's description for the runtime: what it takes and what it gives."""

from ..graph.analysis import Analysis
from ..schema.model import TIME, Input, InputKind, Op
from .text import call, literal


def describe_op(analysis: Analysis, op: Op) -> str:
    """`op` is the op as it is called, or the row op that is left of one over `linear`."""
    seed = f"_rt.SEED_FOR_{'ROWS' if analysis.has_parts else 'ELEMENTS'}"
    results = [
        call(
            "_rt.OutputSpec",
            "_rt.OutputKind.RESULT",
            index,
            per_row=(per_row and not op.runs_in_stages) or None,
            dtype=None if op.dtype_argument else dtype and literal(str(dtype)),
            axes=_axes(op, op.result_names[index]),
        )
        for index, (per_row, dtype) in enumerate(zip(analysis.per_row, op.result_dtypes, strict=True))
    ]
    inputs = [_input(op, item) for item in op.inputs]
    for index, state in enumerate(op.state, len(results)):
        name, axes = literal(state.name), literal(" ".join(op.axes_of(state.name)))
        inputs.append(
            call("_rt.InputSpec", name, "_rt.InputKind.FIRST", default=literal(state.default), axes=axes)
        )
        results.append(call("_rt.OutputSpec", "_rt.OutputKind.LAST", index, axes=axes))
    return call(
        "_rt.RecurrenceSpec" if op.runs_in_stages else "_rt.OpSpec",
        literal(op.name),
        "__file__",
        inputs=inputs,
        results=results,
        params=[literal(param.name) for param in op.params if not param.choices] or None,
        size_params=[*map(literal, analysis.size_params)] or None,
        axis=analysis.axis and f"_rt.Axis.{analysis.axis.name}",
        loss=True if op.loss else None,
        longest_float32_row=analysis.longest_float32_row,
        spreading=(op is analysis.op and analysis.spreading) or None,
        default_dtype=literal(str(op.dtypes[0])) if op.dtype_argument and op.dtypes else None,
        has_argmax=analysis.has_argmax or None,
        computes_indices=analysis.computes_indices or None,
        seed=seed if analysis.is_random else None,
        row=op.row and literal(op.row),
        outputs=[*map(literal, op.result_names)] if op.runs_in_stages else None,
        space_type="_rt.NamedSpace" if op.axes and not op.runs_in_stages else None,
    )


def _input(op: Op, item: Input) -> str:
    kind = [] if item.kind is InputKind.PLAIN else [f"_rt.InputKind.{item.kind.name}"]
    return call(
        "_rt.InputSpec",
        literal(item.name),
        *kind,
        default=None if item.default is None or item.is_bound else literal(item.default),
        broadcast=None if item.broadcast else False,
        per_row=(op.is_per_row(item) and not op.runs_in_stages) or None,
        axes=_axes(op, item.name),
    )


def _axes(op: Op, array: str) -> str | None:
    return literal(" ".join(op.axes_of(array))) if op.axes else literal(TIME) if op.state else None
