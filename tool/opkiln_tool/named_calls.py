"""Makes up the operands of ops with named axes, and those of a recurrence at other lengths of sequence."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from opkiln_runtime.core.jobs.axes import RecurrenceSpace
from opkiln_runtime.core.jobs.space import Space, with_size
from opkiln_runtime.core.spec import dtypes
from opkiln_runtime.core.spec.buffers import AbstractOperand, Layout, dense_strides
from opkiln_runtime.core.spec.description import Axis, InputKind, InputSpec, OpSpec
from opkiln_runtime.core.spec.dtypes import DType
from opkiln_runtime.core.spec.recurrence import CHUNK, TIME

AxisLengths = Mapping[str, Sequence[int]]

_BATCHES = (1, 8)
_USUAL_LENGTH = 64  # of an axis that is not the row's. It seldom changes what is compiled.
# No step is compiled for a length. The sums of shared gradients are ordinary kernels, which go by size.
_STEPS = (1, 2, 3, 4, 7, 8, *(n + odd for n in (16, 32, 64, 128, 512, 2048, 16384, 2**18) for odd in (0, 1)))


def axis_names(op: OpSpec) -> list[str]:
    return [*dict.fromkeys(axis for read in op.inputs for axis in _axes(op, read))]


def _axes(op: OpSpec, read: InputSpec) -> list[str]:
    """A recurrence with no `axes` is taken to run along the last axis but one."""
    return [*(read.axes or "").split(), *["channel"] * (op.axis is Axis.TIME)]


def named_inputs(op: OpSpec, dtype: DType, lengths: AxisLengths) -> Iterator[list[AbstractOperand]]:
    """Optional inputs are left out from the last, which may also be a mask. First states come all or none."""
    names = axis_names(op)
    optional = [r for r in op.inputs if r.default is not None and r.kind is not InputKind.FIRST]
    firsts = [read for read in op.inputs if read.kind is InputKind.FIRST]
    absent = [[*optional[start:], *states] for start in range(len(optional) + 1) for states in ([], firsts)]
    for batch, *sizes in itertools.product(_BATCHES, *(lengths.get(name, [_USUAL_LENGTH]) for name in names)):
        full = {}
        for read in op.inputs:
            axes = _axes(op, read)
            has_batch = read.kind is InputKind.FIRST or not read.broadcast
            has_batch |= TIME in axes if firsts else read.kind is not InputKind.WEIGHT
            shape = (*[batch] * has_batch, *(sizes[names.index(axis)] for axis in axes))
            own = dtypes.arithmetic(dtype) if read.kind is InputKind.FIRST else dtype
            full[read] = _dense(shape, np.dtype(np.int64) if read.kind.is_integer else own)
        for left_out in absent:
            given = {read: None if read in left_out else layout for read, layout in full.items()}
            yield [*given.values()]
            if optional and optional[-1] not in left_out:
                yield [*(given | {optional[-1]: _dense(full[optional[-1]].shape, np.dtype(bool))}).values()]


def _dense(shape: tuple[int, ...], dtype: DType) -> Layout:
    return Layout(shape, dense_strides(shape, dtype.itemsize), dtype)


def at_other_lengths(space: Space) -> Iterator[list[AbstractOperand]]:
    """The operands of the same call with more or fewer steps, if it is a recurrence's."""
    if not isinstance(space, RecurrenceSpace) or space.time is None:
        return
    for steps in _STEPS:
        yield [_with_steps(space, slot, steps) for slot in range(len(space.operands))]


def _with_steps(space: RecurrenceSpace, slot: int, steps: int) -> AbstractOperand:
    value: AbstractOperand = space.operands[slot]
    if not isinstance(value, Layout) or space.time not in space.places[slot].axes:
        return value
    axis = space.places[slot].axes.index(space.time)
    old, stride = value.shape[axis], abs(value.strides[axis])
    if space.kernel.reads[slot].kind is InputKind.STATISTIC:
        steps //= CHUNK
    elif old != space.shape[space.time]:
        return value  # broadcast along time
    shape = with_size(value.shape, axis, steps)
    if old < 2:  # its strides do not show where time lies in memory
        return _dense(shape, value.dtype)
    strides = (s // old * max(steps, 1) if abs(s) >= stride * old > 0 else s for s in value.strides)
    return Layout(shape, tuple(strides), value.dtype)
