"""What one call has to do, on any device: buffers to allocate, and loops to run over them.

A job depends on shapes, strides and dtypes, never on addresses or values, so it is planned once.
Arrays are known by slot: first the call's operands, then its results, then temporaries.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..spec.buffers import AbstractOperand, Layout, ShapeDtype, dense_strides
from ..spec.description import Entry, InputKind, InputSpec, OutputKind, Reduction
from ..spec.dtypes import FLOAT64, DType, c_name
from ..spec.hints import Shape
from ..spec.kernel import Kernel, Source
from .space import Output, Space, with_size
from .sweeps import Sweeps, plan_sweeps

# The runtime's own kernels, which include/plumbing.h has.
_OWN = str(Path(__file__).parents[1] / "backends" / "kernels")
COPY = Source(_OWN, "plumbing", Entry("copy", passes=1, keeps=0, cost=1, terms=0, unread=()), 1, 0)
ADD = Source(_OWN, "plumbing", Entry("add", passes=1, keeps=0, cost=1, terms=0, unread=()), 2, 0)
SQUARE = Source(_OWN, "plumbing", Entry("square", passes=1, keeps=0, cost=1, terms=0, unread=()), 1, 0)
FOLD = Source(_OWN, "plumbing", Entry("fold", passes=1, keeps=0, cost=2, terms=1, unread=()), 2, 0)


class View(NamedTuple):
    """An operand as a loop sees it."""

    slot: int
    dtype: DType
    strides: Shape  # in bytes, along the loop's axes
    per_row: bool = False  # it has one value for each row, and the kernel treats it so
    summed: bool = False  # a result with a stride of 0 wherever it is summed; see `Job.partial_sums`
    number: bool = False  # a Python number, which the launcher hands over as a double
    is_numbering: bool = False  # it has no memory: its addresses count from 0, and are its values
    length: int | None = None  # of its own rows, in a loop with sweeps

    @property
    def c_name(self) -> str:
        return "Numbering" if self.is_numbering else c_name(self.dtype)


class Loop(NamedTuple):
    """A kernel over a space with as few axes as possible, the fastest in memory last. It has at least two.

    For a row kernel the last axis is the row. If the row has several axes that do not merge, its last is
    called a run, and its others are the first `run_axes` of the shape. With `sweeps`, the last axis has the
    longest view's length. An absent view reads as 0 and is not written.
    """

    source: Source
    real: DType
    shape: Shape
    views: tuple[View | None, ...]
    along_rows: bool
    run_axes: int = 0
    sweeps: Sweeps | None = None

    @property
    def runs(self) -> int:
        return math.prod(self.shape[: self.run_axes])

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to launch."""
        writes = [view for view in self.views[self.source.reads :] if view]
        return not writes or 0 in self.shape[:-1] or not (self.shape[-1] or any(v.per_row for v in writes))

    def with_rows_along(self, axis: int) -> Loop:
        """Moves that axis next to the last."""
        order = [*(other for other in range(len(self.shape) - 1) if other != axis), axis, -1]
        moved = (v and v._replace(strides=tuple(v.strides[each] for each in order)) for v in self.views)
        return self._replace(shape=tuple(self.shape[each] for each in order), views=tuple(moved))


def make_loop(
    source: Source,
    real: DType,
    shape: Shape,
    views: Sequence[View | None],
    axes: Sequence[int],
    row: Sequence[int] | None = None,
) -> Loop:
    """A loop over `axes` in that order, and then over those of a `row`. Neighbours merge if they can."""
    present = [view for view in views if view]

    def merge(axes: Sequence[int]) -> list[tuple[int, int | None]]:
        """The size of each merged axis, and its fastest part."""
        groups: list[tuple[int, int]] = []
        for axis in (axis for axis in axes if shape[axis] != 1):
            if groups and all(v.strides[groups[-1][1]] == v.strides[axis] * shape[axis] for v in present):
                groups[-1] = (groups[-1][0] * shape[axis], axis)
            else:
                groups.append((shape[axis], axis))
        return [*groups] or [(1, None)]

    groups, runs = merge(axes), []
    if row is not None:
        *runs, run = merge([axis for axis in row if shape[axis] == 0][:1] or row)
        groups = [*runs, *groups, run]
    groups[:0] = [(1, None)] * (2 - len(groups))

    def merged(view: View) -> View:
        return view._replace(strides=tuple(0 if axis is None else view.strides[axis] for _, axis in groups))

    sizes = tuple(size for size, _ in groups)
    return Loop(source, real, sizes, tuple(v and merged(v) for v in views), row is not None, len(runs))


class Job:
    def __init__(self, space: Space, outs: Sequence[Layout | None]) -> None:
        operands, outputs = space.operands, space.outputs()
        self.space = space
        self.defaults = [
            self._default(read) or 0.0 for read in space.kernel.reads
        ]  # for operands that are None
        self.results: list[Layout | None] = []
        self.temporaries: list[Layout] = []
        self.loops: list[Loop] = []  # a backend runs them in order, and `partial_sums` adds to them
        self._first_temporary = len(operands) + len(outputs)
        self._strides = [value.strides if isinstance(value, Layout) else None for value in operands]
        self._plan(outputs, outs)

    def _plan(self, outputs: Sequence[Output | None], outs: Sequence[Layout | None]) -> None:
        space, kernel, operands = self.space, self.space.kernel, self.space.operands
        assert isinstance(kernel, Kernel)
        source = kernel.source
        # A per-row output must not alias an input, which may be broadcast.
        self.allows_in_place = not any(output and output.per_row for output in outputs)
        views = [
            self._read(slot, *pair) for slot, pair in enumerate(zip(kernel.reads, operands, strict=True))
        ]
        counts = (
            view for read, view in zip(kernel.reads, views, strict=True) if read.kind is InputKind.COUNT
        )
        self._divisor = next(counts, None) if kernel.writes[0].kind is OutputKind.RESULT else None
        # A call then has one variant, whether or not its caller has kept the operands that it does not need.
        for slot in (*kernel.entry.unread, *kernel.unneeded([*map(bool, outputs)])):
            views[slot] = None
        pairs = zip(outputs, outs, strict=True)
        views += [self._write(slot, *pair) for slot, pair in enumerate(pairs, len(operands))]
        shape, rows, sweeps = space.shape, space.row_axes, None
        if kernel.parts:
            views = [view if view and view.length != 0 else None for view in views]
            lengths = {slot: view.length for slot, view in enumerate(views) if view and view.length}
            sweeps = plan_sweeps(space, lengths)
            self.allows_in_place &= sweeps.allows_in_place
            shape = with_size(shape, rows[0], max(lengths.values(), default=1))
        elif space.op.axis and not (source.entry.passes and space.width):
            # A kernel with no pass over a row reads nothing in it, and an empty row has nothing to read.
            for slot, read in enumerate(kernel.reads):
                views[slot] = views[slot] if read.per_row or read.kind is InputKind.SEED else None
        others = [axis for axis in space.memory_order(self._strides) if axis not in rows]
        loop = make_loop(source, space.real, shape, views, others, rows if space.op.axis else None)
        self.loops.append(loop._replace(sweeps=sweeps))

    def temporary(self, layout: Layout) -> int:
        self.temporaries.append(layout)
        return self._first_temporary + len(self.temporaries) - 1

    def partial_sums(self, loop: Loop, view: View, counts: Mapping[int, int], inner: bool = False) -> View:
        """Sums a result in two stages, so that it repeats bit for bit.

        The backend's kernel writes the returned view, which along each summed axis has `counts[axis]`
        partial sums, or by default one for each element. A loop added here folds them into the result. With
        `inner`, one element's partial sums are next to each other, the last axis of `counts` fastest.
        """
        rank = len(loop.shape) - view.per_row
        extents = [*loop.shape[:-1], view.length or loop.shape[-1]][:rank]
        if view.per_row:
            extents[: loop.run_axes] = [1] * loop.run_axes
        kept = [axis for axis in range(rank) if view.strides[axis]]
        fastest = [axis for axis in counts if inner and axis not in kept]
        summed = [axis for axis in range(rank) if axis not in (*kept, *fastest)] + fastest
        sizes = [counts.get(axis, size) if axis in summed else size for axis, size in enumerate(extents)]
        room = list(sizes)
        if inner and len(summed) == 1:  # so that a tile's partial sums do not all fall into one cache set
            room[summed[0]] += 16
        strides = dense_strides(room, loop.real.itemsize, [*kept, *summed] if inner else [*summed, *kept])
        slot = self.temporary(Layout(tuple(room), strides, loop.real))

        shape = (*(sizes[axis] for axis in kept), math.prod(sizes[axis] for axis in summed))
        step = strides[summed[-1]] if summed else 0
        partial = View(slot, loop.real, (*(strides[axis] for axis in kept), step))
        divisor = self._divisor and self._divisor._replace(strides=(0,) * len(shape), per_row=True)
        total = View(view.slot, view.dtype, (*(view.strides[axis] for axis in kept), 0), per_row=True)
        self.loops.append(
            make_loop(FOLD, loop.real, shape, [partial, divisor, total], range(len(kept)), [len(kept)])
        )
        if view.per_row:
            strides = (*[0] * loop.run_axes, *strides[loop.run_axes :], 0)
        return View(slot, loop.real, strides, view.per_row, length=view.length)

    def _default(self, read: InputSpec) -> float | None:
        if read.kind is InputKind.COUNT and self.space.reduction is Reduction.MEAN:
            return float(math.prod(self.space.unreduced().shape))
        return read.default

    def _read(self, slot: int, read: InputSpec, value: AbstractOperand) -> View | None:
        space, placed = self.space, self.space.places[slot]
        length = space.length(placed) if space.kernel.parts and not read.per_row else None
        if read.kind is InputKind.NUMBERING and space.operands[slot - 1] is not None:  # it follows the seed
            placed = space.rows() if read.per_row else space.whole
            strides = space.spread(placed, dense_strides(placed.shape, 1))
            return View(slot, np.dtype(np.uint8), strides, read.per_row, is_numbering=True)
        if isinstance(value, Layout):
            return View(slot, value.dtype, space.spread(placed, value.strides), read.per_row, length=length)
        if isinstance(value, ShapeDtype) or (value is None and self._default(read) is None):
            return None
        return View(slot, FLOAT64, (0,) * len(space.shape), read.per_row, number=True, length=length)

    def _add_result(self, output: Output | None, out: Layout | None) -> Layout | None:
        """Gives the layout in which it is written."""
        if output is None:
            self.results.append(None)
            return None
        shape, order = output.placed.shape, self.space.result_order(output.placed, self._strides)
        self.results.append(
            new := Layout(shape, dense_strides(shape, output.dtype.itemsize, order), output.dtype)
        )
        return out if out and new.bytes else new

    def _write(self, slot: int, output: Output | None, out: Layout | None) -> View | None:
        layout = self._add_result(output, out)
        if output is None or layout is None:
            return None
        space, (placed, dtype, per_row, unreduced) = self.space, output
        strides = space.spread(placed, layout.strides)
        length = space.length(unreduced or placed) if space.kernel.parts and not per_row else None
        walked = space.rows().axes if per_row or space.kernel.parts else range(len(strides))
        summed = bool(unreduced) or any(space.shape[axis] != 1 and not strides[axis] for axis in walked)
        return View(slot, dtype, strides, per_row, summed, length=length)
