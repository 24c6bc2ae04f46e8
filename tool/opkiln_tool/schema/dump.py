"""A schema as data again, in one canonical form: schemas with one digest give the same."""

import math
from typing import Any

from .model import Axis, Formula, Input, InputKind, Op, Optimizer, Param, Schema


def dump(schema: Schema) -> dict[str, Any]:
    return _fields(
        schema_version=schema.version,
        package=schema.package,
        doc=schema.doc,
        ops={name: _op(op) for name, op in sorted(schema.ops.items())},
        optimizers={name: _optimizer(rule) for name, rule in sorted(schema.optimizers.items())},
    )


def _fields(**fields: Any) -> dict[str, Any]:
    """Without those that are absent or empty."""
    return {key: value for key, value in fields.items() if value not in (None, "", [], {})}


def _named(name: str, **fields: Any) -> object:
    return {"name": name, **given} if (given := _fields(**fields)) else name


def _lines(formula: Formula) -> list[str]:
    return [*map(str, formula)]


def _number(value: Any) -> Any:
    """JSON has no infinity."""
    return str(value) if value in (math.inf, -math.inf) else value


def _input(item: Input) -> object:
    return _named(
        item.name,
        kind=None if item.kind is InputKind.PLAIN else item.kind.value,
        default=_number(item.default),
        broadcast=None if item.broadcast else False,
        domain=item.domain and str(item.domain),
    )


def _params(params: tuple[Param, ...]) -> dict[str, object]:
    """A default may be the empty text, which is not an absent one."""
    return {
        param.name: ({} if param.default is None else {"default": param.default})
        | _fields(choices=[*param.choices], limit=param.limit and str(param.limit))
        for param in params
    }


def _op(op: Op) -> dict[str, Any]:
    dtypes = [dtype and dtype.value for dtype in op.result_dtypes]
    return _fields(
        doc=op.doc,
        inputs=[*map(_input, op.inputs)],
        params=_params(op.params),
        outputs=[_named(name, dtype=dtype) for name, dtype in zip(op.outputs, dtypes, strict=False)],
        dtype=None if op.outputs else dtypes[0],
        dtype_argument=op.dtype_argument or None,
        axis=op.axis.value if op.axis in (Axis.LAST, Axis.ANY) else None,
        groups=op.groups,
        axes={name: " ".join(axes) for name, axes in op.axes},
        row=op.row,
        state=[_named(state.name, default=_number(state.default) or None) for state in op.state],
        loss=op.loss and ({"ignore": str(op.loss.ignore)} if op.loss.ignore else True),
        operator=op.operator,
        formula=_lines(op.formula),
        backward={name: _lines(formula) for name, formula in op.backward.items()},
    )


def _optimizer(rule: Optimizer) -> dict[str, Any]:
    return _fields(
        doc=rule.doc,
        params=_params(rule.params),
        added_params=[*rule.added_params],
        state=[*rule.state],
        pytorch_state=dict(rule.pytorch_state),
        update=_lines(rule.update),
    )
