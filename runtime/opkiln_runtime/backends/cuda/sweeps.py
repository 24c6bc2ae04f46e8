"""Plans a kernel that takes or joins parts of rows. include/cuda/sweeps.h runs it.

The planner's row is the longest sweep, and a block takes the same chunk of each sweep. A result that is
summed over rows has partial sums for each team, in global memory.
"""

from collections.abc import Container, Sequence
from dataclasses import replace

from ...jobs.job import Loop, View
from ...jobs.sweeps import Spacing, Stream
from .geometry import Planner, Step, _Block, ceil_div

_LEAST_ADDED, _MOST_ADDED = 16, 64  # rows that a team adds up
_RESIDENT_THREADS = 1024  # on a processor


class SweepPlanner(Planner):
    def _arranged(self, loop: Loop) -> Loop:
        assert loop.sweeps
        self.sweeps, source = loop.sweeps, loop.source
        # The kernel leaves out a pass with no sweep, and makes all those that store at once.
        entry = source.entry._replace(passes=len({sweep.stage for sweep in self.sweeps.sweeps}))
        width = max((sweep.length for sweep in self.sweeps.sweeps), default=1)
        loop = loop._replace(source=source._replace(entry=entry), shape=(*loop.shape[:-1], width))
        return super()._arranged(loop)

    def _mode(self, view: View | None, written: bool) -> str:
        if view and view.summed and not view.per_row:
            return "VECTOR" if view.strides[-2] else "TEAM_ADD"
        return super()._mode(view, written)

    def _packing(self, misaligned: Container[int]) -> tuple[int, list[int], bool]:
        self.misaligned = misaligned
        sizes = [view.dtype.itemsize for view in self.vectors.values()]
        pack = 16 // max(min(sizes, default=self.loop.real.itemsize), 2)
        views = [view if view and not view.summed else None for view in self.loop.views]
        return pack if any(self._wide(views, pack)) else 1, [], False

    def _wide(self, views: Sequence[View | None], pack: int) -> list[bool]:
        """Whether each stream moves in packs."""

        def is_wide(stream: Stream, spacing: Spacing) -> bool:
            view = views[stream.slot] if stream.slot >= 0 else None
            if view is None or view.slot in self.misaligned or spacing in (Spacing.FIXED, Spacing.STRIDED):
                return False
            size, first = view.dtype.itemsize, stream.offset - (spacing is Spacing.ODD)
            unit = min(pack * size, 16)
            return view.strides[-1] == size and not any(s % unit for s in (first * size, *view.strides[:-1]))

        return [
            pack > 1 and sweep.length % pack == 0 and is_wide(stream, spacing)
            for sweep in self.sweeps.sweeps
            for stream, spacing in sweep.streams.items()
        ]

    def _share(self) -> int:
        return 2 if self.pack > 1 else 4

    def _block(self) -> _Block:
        self.cached, self.has_edges = {}, False
        if "TEAM_ADD" not in self.modes:
            self.block = self._in_cluster() or self._in_one_block()
            return self.block
        block = self._in_one_block()
        threads = self._blocks(block) * ceil_div(self.width, block.chunk) * block.threads
        turns = ceil_div(threads, _RESIDENT_THREADS * max(self.hardware.processors, 1))
        self.block = replace(block, turns=min(max(turns, _LEAST_ADDED), _MOST_ADDED))
        return self.block

    def _first_stage(self, view: View, mode: str, tiles: int, splits: int) -> View:
        full, rest = divmod(self.rows, self.block.rows)
        teams = full * self.block.teams + min(rest, self.block.teams)  # that have a row
        counts = {len(self.loop.shape) - 2: teams} if mode == "TEAM_ADD" else {}
        return self.job.partial_sums(self.loop, view, counts)

    def step(self) -> Step | None:
        if (step := super().step()) is None:
            return None
        strides = []
        for mode, one in zip(self.modes, step.launches[0].strides, strict=True):
            _, tile, *outer = one.grid
            tile = one.down * self.block.teams if mode == "TEAM_ADD" else tile
            strides.append(one._replace(grid=(0, tile, *outer)))
        wide = "".join(f"{int(flag)}," for flag in self._wide(step.views, self.pack))
        parts = tuple((self.sweeps.defines() | {"WIDE": wide}).items())
        return step.extended(strides, self.sweeps.numbers(), edges=False, parts=parts)
