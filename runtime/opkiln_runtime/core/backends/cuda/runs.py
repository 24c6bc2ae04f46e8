"""Plans a kernel whose row has several axes that do not merge. include/cuda/runs.h finds its columns.

The planner sees a row of one axis, so every strategy serves. Columns run through the row in the order of its
memory. A pack lies within one run.
"""

import math
from collections.abc import Container

from ...jobs.job import Loop, View
from ...spec.buffers import dense_strides
from ...spec.hints import Shape
from ..modes import Mode
from .geometry import Planner
from .steps import Step

_LEAST_FOLDED = 16  # columns that a sum must have for a warp to add them up


class RunPlanner(Planner):
    def _arranged(self, loop: Loop) -> Loop:
        count = loop.run_axes
        shape = (*loop.shape[:count], loop.shape[-1])
        strides = {view.slot: (*view.strides[:count], view.strides[-1]) for view in loop.views if view}
        arrays = (strides[view.slot] for view in loop.views if view and not view.is_numbering)
        fullest = min(arrays, key=lambda steps: steps.count(0), default=(0,) * len(shape))
        order = sorted(range(len(shape)), key=lambda axis: -abs(fullest[axis] or math.inf))
        # Along the row's axes, the slowest first.
        self.row_shape = _ordered(shape, order)
        self.positions = _ordered(dense_strides(shape, 1), order)
        self.row_strides = {slot: _ordered(steps, order) for slot, steps in strides.items()}
        self.folds: dict[int, tuple[int, int, int]] = {}  # `Fold` in runs.h, and the stride between chunks

        views = tuple(view and self._flat(view, view.strides[count:-1]) for view in loop.views)
        flat = loop._replace(shape=(*loop.shape[count:-1], math.prod(shape)), views=views, run_axes=0)
        flat = super()._arranged(flat)
        folded = [view for view in flat.views if view and view.summed and self._folded_axes(view)]
        if folded:  # their partial sums are few, however few rows a block adds up
            self.least_added = 1
        if not any(view.strides[-2] for view in folded):
            return flat
        # A block's rows must share their sums, so here it has one row.
        views = tuple(view and self._flat(view, (*view.strides[:-1], 0)) for view in flat.views)
        return flat._replace(shape=(*flat.shape[:-1], 1, flat.shape[-1]), views=views)

    def _flat(self, view: View, outer: Shape) -> View:
        """With a stride along the row that is 0 only if the operand is the same in all of it."""
        steps = self.row_strides[view.slot]
        return view._replace(strides=(*outer, steps[-1] or any(steps) * view.dtype.itemsize))

    def _folded_axes(self, view: View) -> list[int]:
        """The row's axes that a block sums a result along: those before and after all that it varies over."""
        kept = [axis for axis, stride in enumerate(self.row_strides[view.slot]) if stride]
        axes = [axis for axis in range(len(self.row_shape)) if kept and not kept[0] <= axis <= kept[-1]]
        return axes if math.prod(self.row_shape[axis] for axis in axes) >= _LEAST_FOLDED else []

    def _packing(self, misaligned: Container[int]) -> tuple[int, list[int], bool]:
        self.repeated = [slot for slot in self.loaded if slot < 64 and not self.row_strides[slot][-1]]
        moving = [view for slot, view in self.vectors.items() if slot not in self.repeated]
        sizes = [view.dtype.itemsize for view in moving]
        pack = math.gcd(16 // max(min(sizes, default=self.loop.real.itemsize), 2), self.row_shape[-1])
        for view, size in zip(moving, sizes, strict=True):
            *runs, along = self.row_strides[view.slot]
            if view.summed or view.slot in misaligned or along != size:
                return 1, [], False
            pack = math.gcd(pack * size, *runs, *view.strides[:-1]) // size
        return pack, [], False

    def _share(self) -> int:
        """Beside the sums, there are no registers for more offsets."""
        return super()._share() // (2 if self.adds else 1)

    def _is_cached(self, slot: int, view: View) -> bool:
        return super()._is_cached(slot, view) and bool(self.adds or slot not in self.repeated)

    def _first_stage(self, view: View, mode: Mode, tiles: int, splits: int) -> View:
        *runs, along = self.row_strides[view.slot]
        shape = (*self.row_shape[:-1], *self.loop.shape[:-1], self.row_shape[-1])
        loop = self.loop._replace(shape=shape, run_axes=len(runs))
        row_axes = [*range(len(runs)), len(shape) - 1]
        folded = self._folded_axes(view) if mode == Mode.ADD else []
        if math.prod(self.row_shape[axis] for axis in folded) < splits:  # each chunk has all of the sums
            folded = []
        summed = row_axes if mode == Mode.TOTAL else [row_axes[axis] for axis in folded]
        counts = {len(shape) - 2: tiles} if mode == Mode.ADD else {}
        counts |= {axis: splits if axis == summed[-1] else 1 for axis in summed}
        whole = view._replace(strides=(*runs, *view.strides[:-1], along))
        partial = self.job.partial_sums(loop, whole, counts, inner=mode == Mode.TOTAL)
        self.row_strides[view.slot] = _ordered(partial.strides, row_axes)
        if folded:
            kept = [axis for axis in range(len(row_axes)) if axis not in folded]
            sums = math.prod(self.row_shape[axis] for axis in kept)
            repeats = math.prod(self.row_shape[kept[-1] + 1 :])
            self.folds[view.slot] = sums, repeats, partial.strides[summed[-1]]
        return partial._replace(strides=partial.strides[len(runs) :])

    def step(self) -> Step | None:
        if (step := super().step()) is None:
            return None
        slots, count = range(len(self.modes)), len(self.row_shape)
        numbers = [number for size in self.row_shape[:0:-1] for number in _long_divisor(size)]
        for steps in (*(self.row_strides.get(slot, (0,) * count) for slot in slots), self.positions):
            numbers += reversed(steps)
        strides = []
        for slot, mode, one in zip(slots, self.modes, step.launches[0].strides, strict=True):
            *fold, between_chunks = self.folds.get(slot, (0, 0, 0))
            numbers += fold
            strides.append(one if mode == Mode.TOTAL else one._replace(grid=(between_chunks, *one.grid[1:])))
        numberings = (self.row_strides[slot] for slot in slots if self.modes[slot] == Mode.NUMBERING)
        is_dense = not any(stride % 4 for steps in numberings for stride in steps[:-1])
        return step.extended(
            strides,
            numbers,
            edges=False,
            dense_draws=step.variant.dense_draws and is_dense,
            run_axes=count - 1,
            repeated=sum(1 << slot for slot in self.repeated),
        )


def _ordered(values: Shape, order: list[int]) -> Shape:
    return tuple(values[axis] for axis in order)


def _long_divisor(size: int) -> tuple[int, int, int]:
    """The size, and the factor and the shift that divide a number under 2^63 by it."""
    shift = (size - 1).bit_length()
    return size, (((1 << shift) - size) << 64) // size + 1, shift
