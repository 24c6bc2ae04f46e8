"""What one call has to do, on any device: buffers to allocate, and loops to run over them.

A job depends on shapes, strides and dtypes, never on addresses or values, so a launcher plans it once.
Arrays are known by slot: first the call's operands, then its results, then temporaries.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import sources
from .arrays import Like
from .description import Entry
from .dtypes import FLOAT64, DType
from .hints import Shape
from .shapes import Placed, Space

_MOST_PLANS = 512  # for each kernel; a plan is a few hundred bytes


class Source(NamedTuple):
    """A kernel's code: `folder/_cpu/stem.cpp`, or `folder/_cuda/stem.cu`."""

    folder: Path
    stem: str
    entry: Entry
    reads: int  # how many of its operands it reads; the rest it writes
    params: int
    schema_hash: bytes = b""

    def read(self, target: str) -> tuple[Path, bytes]:
        path = self.folder / f"_{target}" / f"{self.stem}.{'cu' if target == 'cuda' else 'cpp'}"
        return path, sources.read(path, self.schema_hash)


def own_kernel(entry: Entry, reads: int) -> Source:
    return Source(Path(__file__).parent / "kernels", "plumbing", entry, reads, 0)


COPY = own_kernel(Entry("copy", passes=1, keeps=0, cost=1, terms=0, unread=()), reads=1)
FOLD = own_kernel(Entry("fold", passes=1, keeps=0, cost=2, terms=1, unread=()), reads=2)


class Output(NamedTuple):
    """One result of a kernel. It is summed over the axes of the space that it lacks."""

    placed: Placed
    dtype: DType
    per_row: bool = False  # the kernel gives one value for each row
    summed: bool = False  # even over no axes, it must pass through a fold, because it has a divisor


def allows_in_place(outputs: Sequence[Output | None]) -> bool:
    """Whether a result may be the very memory of an operand. One for each row could be a broadcast row's."""
    return not any(output and output.per_row for output in outputs)


class Buffer(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: DType

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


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


def keep_plan(plans: dict[Any, Any], key: object, plan: object) -> None:
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[key] = plan


def dense_strides(shape: Sequence[int], item_size: int, order: Sequence[int] | None = None) -> Shape:
    """The strides of a gapless array whose axes lie in memory in `order`, slowest first."""
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = item_size
        item_size *= max(shape[axis], 1)
    return tuple(strides)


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
        self,
        source: Source,
        space: Space,
        operands: Sequence[Any],
        presets: Mapping[int, float],
        per_row: Sequence[bool],
        outputs: Sequence[Output | None],
        outs: Sequence[Any],
        divisor: int | None = None,
    ) -> None:
        """`presets` are the numbers for operands that are None; `divisor` is an operand's slot."""
        self.presets = [presets.get(slot, 0.0) for slot in range(len(operands))]
        self.results: list[Buffer | None] = []
        self.temporaries: list[Buffer] = []
        self.loops: list[Loop] = []  # a launcher runs them in order, and `partial_sums` adds to them
        self.allows_in_place = allows_in_place(outputs)
        self._space = space
        self._first_temporary = len(operands) + len(outputs)
        self._order = self._memory_order(operands)

        views = [
            self._read(slot, value, slot in presets, per_row[slot]) for slot, value in enumerate(operands)
        ]
        self._divisor = None if divisor is None else views[divisor]
        views += [
            self._write(len(operands) + place, *pair)
            for place, pair in enumerate(zip(outputs, outs, strict=True))
        ]
        # A kernel with no pass over a row reads nothing in it, and an empty row has nothing to read.
        if space.op.axis and not (source.entry.passes and all(space.shape[axis] for axis in space.row_axes)):
            views[: len(operands)] = [
                view if view and view.per_row else None for view in views[: len(operands)]
            ]
        if space.op.axis:
            self._add_row_loop(source, views)
        else:
            self.loops.append(make_loop(source, space.real, space.shape, views, self._order, row=False))

    def temporary(self, buffer: Buffer) -> int:
        self.temporaries.append(buffer)
        return self._first_temporary + len(self.temporaries) - 1

    def partial_sums(self, loop: Loop, view: View, counts: Mapping[int, int], inner: bool = False) -> View:
        """Sums a result in two stages, so that it repeats bit for bit.

        The launcher's kernel writes the returned view, which along each summed axis has `counts[axis]`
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
        slot = self.temporary(Buffer(tuple(room), strides, loop.real))

        shape = (*(sizes[axis] for axis in kept), math.prod(sizes[axis] for axis in summed))
        step = strides[summed[-1]] if summed else 0
        partial = View(slot, loop.real, (*(strides[axis] for axis in kept), step))
        divisor = self._divisor and self._divisor._replace(strides=(0,) * len(shape), per_row=True)
        total = View(view.slot, view.dtype, (*(view.strides[axis] for axis in kept), 0), per_row=True)
        self.loops.append(
            make_loop(FOLD, loop.real, shape, [partial, divisor, total], range(len(shape)), True)
        )
        return View(slot, loop.real, (*strides, *[0] * view.per_row), view.per_row)

    def _memory_order(self, operands: Sequence[Any]) -> list[int]:
        """The space's axes from slowest to fastest, after the first operand that fills it."""
        shape, rows = self._space.shape, self._space.row_axes
        order = list(range(len(shape)))
        for value in operands:
            if getattr(value, "shape", None) == shape and type(value) is not Like:
                steps = [abs(value.strides[axis]) for axis in order if shape[axis] > 1]
                if all(steps):
                    moving = sorted((a for a in order if shape[a] > 1), key=lambda a: -abs(value.strides[a]))
                    order = [moving.pop(0) if shape[axis] > 1 else axis for axis in order]
                    break
        return order if len(rows) < 2 else [*(axis for axis in order if axis not in rows), *rows]

    def _spread(self, placed: Placed, strides: Sequence[int]) -> Shape:
        """An array's strides along the space's axes."""
        spread = [0] * len(self._space.shape)
        for size, axis, stride in zip(placed.shape, placed.axes, strides, strict=True):
            spread[axis] = 0 if size == 1 else stride
        return tuple(spread)

    def _read(self, slot: int, value: Any, preset: bool, per_row: bool) -> View | None:
        if type(value) is Like or (value is None and not preset):
            return None
        if value is None or type(value) is float:
            return View(slot, FLOAT64, (0,) * len(self._space.shape), per_row, number=True)
        return View(slot, value.dtype, self._spread(self._space.places[slot], value.strides), per_row)

    def _write(self, slot: int, output: Output | None, out: Any) -> View | None:
        if output is None:
            self.results.append(None)
            return None
        placed, dtype, per_row, summed = output
        order = [placed.axes.index(axis) for axis in self._order if axis in placed.axes]
        buffer = Buffer(placed.shape, dense_strides(placed.shape, dtype.itemsize, order), dtype)
        self.results.append(buffer)
        strides = self._spread(placed, buffer.strides if out is None or not buffer.bytes else out.strides)
        walked = self._space.rows().axes if per_row else range(len(strides))
        summed = summed or any(self._space.shape[axis] != 1 and not strides[axis] for axis in walked)
        return View(slot, dtype, strides, per_row, summed)

    def _add_row_loop(self, source: Source, views: list[View | None]) -> None:
        """Makes the row one axis. A view in which its axes cannot merge goes by way of a copy."""
        space = self._space
        rows = [axis for axis in space.row_axes if space.shape[axis] != 1]
        afterwards: list[Loop] = []
        for place, view in enumerate(views):
            pairs = zip(rows, rows[1:], strict=False)  # noqa: RUF007
            if view and any(view.strides[a] != view.strides[b] * space.shape[b] for a, b in pairs):
                strides = dense_strides(space.shape, space.real.itemsize, self._order)
                views[place] = dense = View(
                    self.temporary(Buffer(space.shape, strides, space.real)), space.real, strides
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
