"""What a formula implies about its op and its calls, although the schema does not say it."""

import ast
import copy
from collections.abc import Sequence
from dataclasses import replace

from ..schema.model import InputKind, Op, Param, ResultDType
from .build import allows
from .expressions import Builder
from .forward import Forward
from .liveness import always_used
from .nodes import PARAMS, REDUCTIONS, const, walk
from .opcodes import Opcode
from .whole_numbers import whole_sources

_POSITIONS = {Opcode.WHOLE, Opcode.POSITION, Opcode.INDEX}


def completed(builder: Builder, op: Op, forwards: Sequence[Forward]) -> Op:
    """The op with the dtypes and limits that its formula implies. `forwards` has its graph for each case."""
    dtypes = [given or _position_dtype(op, forwards, index) for index, given in enumerate(op.result_dtypes)]
    params = tuple(_with_inherited_limit(builder, param, forwards) for param in op.params)
    return replace(op, dtypes=tuple(dtypes) if any(dtypes) else (), params=params)


def _position_dtype(op: Op, forwards: Sequence[Forward], index: int) -> ResultDType | None:
    """The inputs' dtype would round a position: bfloat16 has no 257."""
    cases = [whole_sources(forward.values[index]) for forward in forwards]
    if op.loss or not all(sources and sources & _POSITIONS for sources in cases):
        return None
    sources = {source for case in cases for source in case or ()}
    has_gradient = any(forward.grads[index] in walk(forward.written.values()) for forward in forwards)
    if sources <= {*_POSITIONS, Opcode.CONST, Opcode.WIDTH, Opcode.SIZE} and not has_gradient:
        return ResultDType.FLOAT64 if op.dtype_argument else ResultDType.INT64  # a call chooses among floats
    # A param may be given a fraction, and a rounded float may be NaN. float64 holds those and any position.
    return ResultDType.FLOAT64 if Opcode.WHOLE in sources else None


def _with_inherited_limit(builder: Builder, param: Param, forwards: Sequence[Forward]) -> Param:
    """A param with no limit takes that of an inlined op to which it is passed outside any branch."""
    for value, theirs, result in () if param.limit else builder.limited:
        is_ours = value.op in PARAMS and value.value == param.name
        fits = not isinstance(param.default, float) or allows(builder, theirs, const(param.default))
        if theirs.limit and is_ours and fits and all(result in always_used(f.values) for f in forwards):
            tree = copy.deepcopy(theirs.limit.tree)
            for name in (node for node in ast.walk(tree) if isinstance(node, ast.Name)):
                name.id = param.name
            return replace(param, limit=replace(theirs.limit, tree=tree))
    return param


def spreading_slots(op: Op, forwards: Sequence[Forward]) -> tuple[int, ...]:
    """The inputs that spread a loss's per-row value over the row. A call must give one of them in full."""
    order = walk(value for forward in forwards for value in forward.values)
    outside = walk((forward.values[0] for forward in forwards), {node for node in order if not node.length})
    wide = {node for node in outside if node.length and not node.args}
    slots = tuple(slot for slot, item in enumerate(op.inputs) if forwards[0].inputs[item.name] in wide)
    plain = {slot for slot, item in enumerate(op.inputs) if item.kind is InputKind.PLAIN}
    reduces = any(node.op in REDUCTIONS for node in order)
    return slots if op.loss and reduces and len(slots) == len(wide) and not plain <= {*slots} else ()
