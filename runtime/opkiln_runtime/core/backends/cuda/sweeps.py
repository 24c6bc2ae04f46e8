"""Plans a kernel that takes or joins parts of rows. include/cuda/sweeps.h runs it.

The planner's row is the longest sweep, and a block takes the same chunk of each sweep. Each stream of a
result that is summed over rows has its own sums in shared memory.
"""

from collections.abc import Container
from dataclasses import replace

import numpy as np

from ...jobs.job import Loop, View
from ...jobs.sweeps import Spacing, Stream
from ...spec.buffers import Layout
from ..modes import Mode
from .geometry import WARP, Planner
from .steps import Block, Step, ceil_div

_MANY_SUMS = 16  # with more streams of sums, a block must be able to do with one team's
_BUCKET_BYTES, _LONGEST_SCATTER = 20, 1 << 30  # as in include/cuda/gather.h


class SweepPlanner(Planner):
    def _arranged(self, loop: Loop) -> Loop:
        assert loop.sweeps
        self.sweeps, source = loop.sweeps, loop.source
        # The kernel leaves out a pass with no sweep, and makes all those that store at once.
        entry = source.entry._replace(passes=len({sweep.stage for sweep in self.sweeps.sweeps}))
        width = max((sweep.length for sweep in self.sweeps.sweeps), default=1)
        loop = loop._replace(source=source._replace(entry=entry), shape=(*loop.shape[:-1], width))
        return super()._arranged(loop)

    def _mode(self, view: View | None, written: bool) -> Mode:
        if view and view.summed and not view.per_row:
            return Mode.VECTOR if view.strides[-2] else Mode.ADD
        return super()._mode(view, written)

    def _packing(self, misaligned: Container[int]) -> tuple[int, list[int], bool]:
        self.misaligned = misaligned
        sizes = [view.dtype.itemsize for view in self.vectors.values()]
        pack = 16 // max(min(sizes, default=self.loop.real.itemsize), 2)
        return pack if any(self._wide(pack)) else 1, [], False

    def _wide(self, pack: int) -> list[bool]:
        """Whether each stream moves in packs."""

        def is_wide(stream: Stream, spacing: Spacing) -> bool:
            view = self.vectors.get(stream.slot)
            if view is None or view.summed or view.slot in self.misaligned:
                return False
            if spacing in (Spacing.FIXED, Spacing.STRIDED, Spacing.BOUNDED):
                return False
            size, first = view.dtype.itemsize, stream.offset - (spacing is Spacing.ODD)
            unit = min(pack * size, 16)
            return view.strides[-1] == size and not any(s % unit for s in (first * size, *view.strides[:-1]))

        return [
            pack > 1 and sweep.length % pack == 0 and is_wide(stream, spacing)
            for sweep in self.sweeps.sweeps
            for stream, spacing in sweep.streams.items()
        ]

    def _is_worth_splitting(self, block: Block) -> bool:
        return not self.sweeps.scatters and super()._is_worth_splitting(block)

    def _share(self) -> int:
        return 2 if self.pack > 1 else 4

    def _is_cached(self, slot: int, view: View) -> bool:
        return False

    def _held(self) -> int:
        return 0

    def _sets_of_sums(self, slot: int) -> int:
        return sum(stream.slot == slot for sweep in self.sweeps.sweeps for stream in sweep.streams)

    def _teams(self, share: int) -> Block:
        block = super()._teams(share)
        # Every block of a row adds up all of a scatter's terms, so its own share is at least as long.
        block.chunk = max([block.chunk, *(min(count, self.width) for count, _ in self.sweeps.scatters)])
        sets = sum(self._sets_of_sums(slot) for slot, mode in enumerate(self.modes) if mode == Mode.ADD)
        if sets > _MANY_SUMS:
            return replace(block, team_size=max(block.team_size, WARP), teams=1, across=False)
        return block

    def step(self) -> Step | None:
        if (step := super().step()) is None:
            return None
        strides = [one._replace(grid=(0, *one.grid[1:])) for one in step.launches[0].strides]
        wide = "".join(f"{int(flag)}," for flag in self._wide(self.pack))
        parts = tuple((self.sweeps.defines() | {"WIDE": wide}).items())
        numbers = self.sweeps.numbers()
        if self.sweeps.scatters:
            step = self._with_tables(step, numbers)
        return step.extended(strides, numbers, edges=False, parts=parts)

    def _with_tables(self, step: Step, numbers: list[int]) -> Step:
        """Puts the tables of include/cuda/gather.h after the partial terms, and adds their `numbers`."""
        job, launch, scatters = self.job, step.launches[0], self.sweeps.scatters
        if (longest := max(map(max, scatters))) > _LONGEST_SCATTER:
            limit = f"on CUDA, the gradient of gather takes rows of at most {_LONGEST_SCATTER} elements"
            raise ValueError(f"{job.space.op.name}: {limit}, got {longest}")
        job.allows_in_place &= launch.splits == 1  # one block could store where another has yet to gather
        start = 0 if step.partials is None else ceil_div(job.temporaries.pop().bytes, 16) * 16
        buckets = 1 << max(3, *(count - 1 for count, _ in scatters)).bit_length()
        size = start + len(scatters) * launch.blocks * launch.teams * buckets * _BUCKET_BYTES
        numbers += start, buckets
        return step._replace(partials=job.temporary(Layout((size,), (1,), np.dtype(np.uint8))))
