"""What one call has to do, on any device: buffers to allocate, and loops to run over them.

A job depends on shapes, strides and dtypes, never on addresses or values, so it is planned once.
Arrays are known by slot: first the call's operands, then its results, then temporaries.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..spec.buffers import Layout, Like, Outline, dense_strides
from ..spec.description import Entry, Input, Kind, Reduction
from ..spec.dtypes import FLOAT64, DType
from ..spec.hints import Shape
from ..spec.kernel import Source, Writes
from .space import Output, Placed, Space

# The runtime's own kernels, which include/plumbing.h has.
_OWN = str(Path(__file__).parents[1] / "kernels")
COPY = Source(_OWN, "plumbing", Entry("copy", passes=1, keeps=0, cost=1, terms=0, unread=()), 1, 0)
ADD = Source(_OWN, "plumbing", Entry("add", passes=1, keeps=0, cost=1, terms=0, unread=()), 2, 0)
FOLD = Source(_OWN, "plumbing", Entry("fold", passes=1, keeps=0, cost=2, terms=1, unread=()), 2, 0)


class View(NamedTuple):
    """An operand as a loop sees it."""

    slot: int
    dtype: DType
    strides: Shape  # in bytes, along the loop's axes
    per_row: bool = False  # it has one value for each row, and the kernel treats it so
    summed: bool = False  # a result with a stride of 0 wherever it is summed; see `Job.partial_sums`
    number: bool = False  # a Python number, which the launcher hands over as a double


class Loop(NamedTuple):
    """A kernel over a space with as few axes as possible, the fastest in memory last. It has at least two.

    For a row kernel the last axis is the row. An absent view reads as 0 and is not written.
    """

    source: Source
    real: DType
    shape: Shape
    views: tuple[View | None, ...]
    along_rows: bool

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to launch."""
        writes = [view for view in self.views[self.source.reads :] if view]
        return not writes or 0 in self.shape[:-1] or not (self.shape[-1] or any(v.per_row for v in writes))


def make_loop(
    source: Source, real: DType, shape: Shape, views: Sequence[View | None], axes: Sequence[int], row: bool
) -> Loop:
    """A loop over `axes` in that order, with neighbours merged where every view allows. A row is the last."""
    present = [view for view in views if view]
    groups: list[tuple[int, int]] = []  # the size of each merged axis, and its fastest part
    for axis in axes[:-1] if row else axes:
        if shape[axis] == 1:
            continue
        if groups and all(v.strides[groups[-1][1]] == v.strides[axis] * shape[axis] for v in present):
            groups[-1] = (groups[-1][0] * shape[axis], axis)
        else:
            groups.append((shape[axis], axis))
    if row:
        groups.append((shape[axes[-1]], axes[-1]))
    groups[:0] = [(1, 0)] * (2 - len(groups))

    def merged(view: View) -> View:
        return view._replace(strides=tuple(0 if size == 1 else view.strides[axis] for size, axis in groups))

    return Loop(source, real, tuple(size for size, _ in groups), tuple(v and merged(v) for v in views), row)


class Job:
    def __init__(
        self, space: Space, outs: Sequence[Layout | None], order: Sequence[int] | None = None
    ) -> None:
        """`order` lists the results' axes in memory, slowest first. By default it follows the operands."""
        kernel, operands, outputs = space.kernel, space.operands, space.outputs()
        source = kernel.source
        self.space = space
        self.defaults = [self._default(read) or 0.0 for read in kernel.reads]  # for operands that are None
        self.results: list[Layout | None] = []
        self.temporaries: list[Layout] = []
        self.loops: list[Loop] = []  # a backend runs them in order, and `partial_sums` adds to them
        # A per-row output must not alias an input, which may be broadcast.
        self.allows_in_place = not any(output and output.per_row for output in outputs)
        self._first_temporary = len(operands) + len(outputs)
        self._order = self._memory_order(operands)
        self._result_order = self._order if order is None else order

        views = [
            self._read(slot, *pair) for slot, pair in enumerate(zip(kernel.reads, operands, strict=True))
        ]
        is_loss = space.op.loss and kernel.writes[0].kind is Writes.RESULT
        self._divisor = views[-1] if is_loss else None
        pairs = zip(outputs, outs, strict=True)
        views += [self._write(slot, *pair) for slot, pair in enumerate(pairs, len(operands))]
        # A kernel with no pass over a row reads nothing in it, and an empty row has nothing to read.
        if space.op.axis and not (source.entry.passes and all(space.shape[axis] for axis in space.row_axes)):
            views[: len(operands)] = [
                view if view and view.per_row else None for view in views[: len(operands)]
            ]
        if space.op.axis:
            self._add_row_loop(source, views)
        else:
            self.loops.append(make_loop(source, space.real, space.shape, views, self._order, row=False))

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
        kept = [axis for axis in range(rank) if view.strides[axis]]
        summed = [axis for axis in range(rank) if axis not in (*kept, *counts)]
        summed += [axis for axis in counts if axis not in kept]
        sizes = [
            counts.get(axis, size) if axis in summed else size for axis, size in enumerate(loop.shape[:rank])
        ]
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
            make_loop(FOLD, loop.real, shape, [partial, divisor, total], range(len(shape)), True)
        )
        return View(slot, loop.real, (*strides, *[0] * view.per_row), view.per_row)

    def _memory_order(self, operands: Sequence[Outline]) -> list[int]:
        """The space's axes from slowest to fastest, after the first operand that fills it."""
        shape, rows = self.space.shape, self.space.row_axes
        order = list(range(len(shape)))
        for value in operands:
            if isinstance(value, Layout) and value.shape == shape:
                steps = [abs(value.strides[axis]) for axis in order if shape[axis] > 1]
                if all(steps):
                    moving = sorted((a for a in order if shape[a] > 1), key=lambda a: -abs(value.strides[a]))
                    order = [moving.pop(0) if shape[axis] > 1 else axis for axis in order]
                    break
        return order if len(rows) < 2 else [*(axis for axis in order if axis not in rows), *rows]

    def _spread(self, placed: Placed, strides: Sequence[int]) -> Shape:
        """An array's strides along the space's axes."""
        spread = [0] * len(self.space.shape)
        for size, axis, stride in zip(placed.shape, placed.axes, strides, strict=True):
            spread[axis] = 0 if size == 1 else stride
        return tuple(spread)

    def _default(self, read: Input) -> float | None:
        if read.kind is Kind.COUNT and self.space.reduction is Reduction.MEAN:
            return float(math.prod(self.space.unreduced(read.per_row).shape))
        return read.default

    def _read(self, slot: int, read: Input, value: Outline) -> View | None:
        if isinstance(value, Layout):
            return View(slot, value.dtype, self._spread(self.space.places[slot], value.strides), read.per_row)
        if isinstance(value, Like) or (value is None and self._default(read) is None):
            return None
        return View(slot, FLOAT64, (0,) * len(self.space.shape), read.per_row, number=True)

    def _write(self, slot: int, output: Output | None, out: Layout | None) -> View | None:
        if output is None:
            self.results.append(None)
            return None
        placed, dtype, per_row, summed = output
        order = [placed.axes.index(axis) for axis in self._result_order if axis in placed.axes]
        buffer = Layout(placed.shape, dense_strides(placed.shape, dtype.itemsize, order), dtype)
        self.results.append(buffer)
        strides = self._spread(placed, buffer.strides if out is None or not buffer.bytes else out.strides)
        walked = self.space.rows().axes if per_row else range(len(strides))
        summed = summed or any(self.space.shape[axis] != 1 and not strides[axis] for axis in walked)
        return View(slot, dtype, strides, per_row, summed)

    def _add_row_loop(self, source: Source, views: list[View | None]) -> None:
        """Makes the row one axis. A view in which its axes cannot merge goes by way of a copy."""
        space = self.space
        rows = [axis for axis in space.row_axes if space.shape[axis] != 1]
        afterwards: list[Loop] = []
        for place, view in enumerate(views):
            pairs = zip(rows, rows[1:], strict=False)  # noqa: RUF007
            if view and any(view.strides[a] != view.strides[b] * space.shape[b] for a, b in pairs):
                strides = dense_strides(space.shape, space.real.itemsize, self._order)
                views[place] = dense = View(
                    self.temporary(Layout(space.shape, strides, space.real)), space.real, strides
                )
                ends = [view, dense] if place < source.reads else [dense, view]
                copy = make_loop(COPY, space.real, space.shape, ends, self._order, row=False)
                (self.loops if place < source.reads else afterwards).append(copy)

        def with_row(view: View) -> View:
            return view._replace(strides=(*view.strides, view.strides[rows[-1]] if rows else 0))

        shape = (*space.shape, math.prod(space.shape[axis] for axis in rows))
        axes = [*(axis for axis in self._order if axis not in space.row_axes), len(space.shape)]
        loop = make_loop(
            source, space.real, shape, [view and with_row(view) for view in views], axes, row=True
        )
        self.loops += [loop, *afterwards]
