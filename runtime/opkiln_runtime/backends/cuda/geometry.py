"""Shares a loop out among blocks and threads, and picks the variant of its kernel. Needs no GPU.

A variant depends on dtypes and on which operands vary along the row, but on no size: widths, teams, splits
and the use of shared memory are all told to the kernel as it is launched (include/cuda/launch.h).
"""

import math
import struct
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...jobs.job import FOLD, Job, Loop, View
from ...spec.buffers import Layout
from ...spec.description import Kind
from ...spec.dtypes import c_name
from ...spec.kernel import Source

WARP = 32
_MOST_THREADS = 512  # the kernels' launch bounds
_AXES = 6  # of the grid; only a loop with more needs a variant of its own
_MOST_CHUNK = 1 << 30  # indices within a block have 32 bits
_PACKS_A_THREAD = 4
_LONG_SHARE = 64  # elements for each thread, beyond which a few rows are worth splitting among blocks
_RAGGED_WIDTH = 1024  # from here on, rows that start between packs are still read in packs
_LEAST_ADDED, _MOST_ADDED = 16, 64  # rows that a block, and that a team, adds up for a weight's gradient


class Hardware(NamedTuple):
    arch: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # the most that a block may have


class Variant(NamedTuple):
    real: str
    coarse: bool
    pack: int
    stashed: int
    resident: int
    axes: int
    operands: tuple[tuple[str, str], ...]  # the type and the mode of each

    def defines(self) -> dict[str, object]:
        return {
            "OK_REAL": self.real,
            "OK_COARSE": int(self.coarse),
            "OK_PACK": self.pack,
            "OK_STASHED": self.stashed,
            "OK_RESIDENT": self.resident,
            "OK_AXES": self.axes,
            "OK_OPERANDS": ",".join(f"Operand<{element},{mode}>" for element, mode in self.operands),
        }


class Step(NamedTuple):
    """One kernel, which is launched once for each pass if its rows are split."""

    source: Source
    variant: Variant
    views: tuple[View | None, ...]
    partials: int | None  # the slot of the split rows' terms
    threads: int
    shared_bytes: int
    launches: list[tuple[int, bytes]]  # the number of blocks, and the kernel's `Plan`


@dataclass
class _Block:
    """What one block does."""

    team_size: int
    teams: int
    across: bool  # neighbouring threads take neighbouring rows
    chunk: int
    turns: int = 1  # rows for each team
    stashes: bool = False

    @property
    def threads(self) -> int:
        return self.team_size * self.teams

    @property
    def rows(self) -> int:
        return self.teams * self.turns


def ceil_div(number: int, unit: int) -> int:
    return -(-number // unit)


def _power_of_two(number: int) -> int:
    """The least that is not under `number`."""
    return 1 << max(number - 1, 0).bit_length()


def steps(job: Job, hardware: Hardware, misaligned: Container[int] = ()) -> list[Step]:
    """The job's kernels in order. `misaligned` has the slots whose address is no multiple of 16."""
    reads = job.space.kernel.reads
    weights = {slot for slot, read in enumerate(reads) if read.kind in (Kind.WEIGHT, Kind.CHANNEL)}
    # Sums add their second stage to `job.loops` on the way.
    planned = (_Planner(job, loop, hardware, misaligned, weights).step() for loop in job.loops)
    return [step for step in planned if step]


class _Planner:
    def __init__(
        self, job: Job, loop: Loop, hardware: Hardware, misaligned: Container[int], weights: Container[int]
    ) -> None:
        self.job, self.hardware = job, hardware
        entry = loop.source.entry
        self.terms = max(entry.terms, 1)  # a broadcast's gradient joins one, even where the kernel has none
        views = tuple(None if place in entry.unread else view for place, view in enumerate(loop.views))
        self.loop = loop = _with_best_rows(loop._replace(views=views))
        self.rows, self.width = loop.shape[-2:]
        reads = loop.source.reads
        self.modes = [_mode(loop, view, place >= reads) for place, view in enumerate(loop.views)]
        self.maps = any(view and not view.per_row for view in loop.views[reads:])
        self.passes = entry.passes
        self.reductions = self.passes - self.maps

        vectors = {
            place: view for place, view in enumerate(loop.views) if view and self.modes[place] == "VECTOR"
        }
        self.vectors = list(vectors.values())
        self.pack = self._pack(misaligned)
        # A weight is the same for every row, and the caches hold it.
        self.stashed = {
            place: view
            for place, view in vectors.items()
            if self.passes > 1 and place < min(reads, 64) and view.slot not in weights
        }
        # Blocks take turns at loading and at arithmetic, so the registers must allow several at once.
        adds = "ADD" in self.modes
        is_heavy = loop.real.itemsize == 8 or (adds and self.passes > 1)
        self.resident = 0 if self.passes < 2 and not adds else 1 if is_heavy else 2

    def _pack(self, misaligned: Container[int]) -> int:
        """As many elements as fill 16 bytes of the narrowest operand, if all the operands' packs line up."""
        sizes = [view.dtype.itemsize for view in self.vectors]
        pack = 16 // max(min(sizes, default=self.loop.real.itemsize), 2)
        phases: set[tuple[float, ...]] = set()  # how far each axis moves an operand off its packs
        if "ADD" in self.modes or self.width < _RAGGED_WIDTH:
            phases.add((0,) * (len(self.loop.shape) - 1))
        for view, size in zip(self.vectors, sizes, strict=True):
            if view.slot in misaligned or view.summed or (self.width > 1 and view.strides[-1] != size):
                return 1
            phases.add(tuple(stride % (pack * size) / size for stride in view.strides[:-1]))
        return pack if len(phases) < 2 else 1

    def _blocks(self, block: _Block) -> int:
        """For each chunk."""
        return math.prod(self.loop.shape[:-2]) * ceil_div(self.rows, block.rows)

    def _teams(self) -> _Block:
        rows, packs = _power_of_two(self.rows), self.width // self.pack if self.passes else 0
        share = _PACKS_A_THREAD * (2 if self.pack == 1 else 1)
        size = _power_of_two(ceil_div(packs, share))
        # Some operand's rows lie side by side in memory.
        crossed = [0 < abs(view.strides[-2]) < abs(view.strides[-1]) for view in self.vectors]
        across = self.loop.along_rows and crossed[:1] == [True]
        if across:
            size = min(size, _MOST_THREADS // min(rows, WARP))
        elif any(crossed) and not self.reductions:  # a square tile uses every byte of both layouts' sectors
            size = min(size, max(16, 256 // rows))
        else:  # enough neighbours to use whole sectors
            least = min(_power_of_two(packs + 1) // 2, 8 if self.pack == 1 else 2)
            size = min(max(size, least), _MOST_THREADS if self.reductions else 256)
        threads = 256 if "ADD" in self.modes or any(crossed) else 128
        teams = max(min(max(threads // size, WARP if across else 1), rows), WARP // size, 1)
        chunk = self.width
        if self.passes and not self.reductions:  # nothing ties a row together
            chunk = size * share * self.pack * (4 if "TOTAL" in self.modes else 1)
        return _Block(size, teams, across and teams > 1, min(max(chunk, 1), _MOST_CHUNK))

    def _block(self) -> _Block:
        block, hardware = self._teams(), self.hardware
        stride = block.team_size * self.pack * _PACKS_A_THREAD
        blocks = max(self._blocks(block), 1)
        is_long = self.width > _LONG_SHARE * block.team_size
        if self.reductions and is_long and blocks < 2 * hardware.processors:
            splits = ceil_div(4 * hardware.processors, blocks)
            block.chunk = min(ceil_div(self.width, splits * stride) * stride, _MOST_CHUNK)
        block.stashes = self.passes > 1 and block.chunk >= self.width
        while self._shared(block)[1] > hardware.shared_bytes:
            if block.teams > (8 if block.across else 1) and block.threads > WARP:
                block.teams //= 2
            elif block.stashes:
                block.stashes = False
            else:  # a weight's sums are too long
                block.chunk = min(stride, _power_of_two(block.chunk) // 2)
        block = self._widened(block)
        if "ADD" in self.modes:
            # As many blocks as run at once: more would only make more partial sums.
            by_registers = self.resident * _MOST_THREADS // block.threads
            resident = min(hardware.shared_bytes // self._shared(block)[1], by_registers)
            total = self._blocks(block) * ceil_div(self.width, block.chunk)
            turns = ceil_div(total, resident * hardware.processors)
            block.turns = min(max(turns, ceil_div(_LEAST_ADDED, block.teams)), _MOST_ADDED)
        return block

    def _widened(self, block: _Block) -> _Block:
        """Where shared memory leaves a processor few blocks, it takes larger teams to keep memory busy."""
        packs = min(block.chunk, self.width) // self.pack
        while self._resident_threads(block) < _MOST_THREADS and 2 * block.team_size <= packs:
            wider = replace(block, team_size=2 * block.team_size)
            if self._resident_threads(wider) <= self._resident_threads(block):
                break
            block = wider
        return block

    def _resident_threads(self, block: _Block) -> int:
        """How many a processor has the shared memory for."""
        return self.hardware.shared_bytes // max(self._shared(block)[1], 1) * block.threads

    def _sums_pitch(self, block: _Block) -> int:
        columns = max(min(block.chunk, self.width), 1)
        return columns | 1 if self.pack == 1 else ceil_div(columns, self.pack) * self.pack

    def _shared(self, block: _Block) -> tuple[dict[int, int], int]:
        """Where each operand's stash or sums are in shared memory, and the bytes of it all."""
        real = self.loop.real.itemsize
        sizes = {
            place: block.teams * self._sums_pitch(block) * real
            for place, mode in enumerate(self.modes)
            if mode == "ADD"
        }
        if block.stashes:
            slots = ceil_div(self.width // self.pack, block.team_size) * block.threads
            sizes |= {place: slots * self.pack * v.dtype.itemsize for place, v in self.stashed.items()}
        joins = self.reductions or "TOTAL" in self.modes
        end = (
            2 * self.terms * real * (block.threads if block.across else block.threads // WARP) if joins else 0
        )
        offsets = {}
        for place, size in sizes.items():
            offsets[place] = ceil_div(end, 16) * 16
            end = offsets[place] + size
        return offsets, end

    def step(self) -> Step | None:
        """None if the loop is empty. Its sums are still folded, to zeros."""
        loop, block = self.loop, self._block()
        tiles = ceil_div(self.rows, block.rows)
        splits = ceil_div(self.width, block.chunk) if self.passes else 1
        views = tuple(
            self._first_stage(view, mode, tiles, splits) if view and view.summed else view
            for view, mode in zip(loop.views, self.modes, strict=True)
        )
        if loop.is_empty:
            return None
        splits = splits or 1  # an empty row still has its per-row results
        axes = max(_AXES, len(loop.shape))
        offsets, shared_bytes = self._shared(block)
        walks = b"".join(
            struct.pack(f"{axes + 3}q", *_walk(view, mode, block, axes), offsets.get(place, 0))
            for place, (view, mode) in enumerate(zip(views, self.modes, strict=True))
        )

        def launch(stage: int) -> tuple[int, bytes]:
            only_joins = stage == self.reductions and not self.maps
            grid = [1 if only_joins and stage else splits, tiles, *reversed(loop.shape[:-2])]
            shifts = (
                (block.teams.bit_length() - 1, 0) if block.across else (0, block.team_size.bit_length() - 1)
            )
            head = (self.rows, self.width, block.rows, block.chunk, block.team_size, block.teams, *shifts)
            plan = struct.pack(
                "2q10iq", *head, splits, stage, self.terms, self._sums_pitch(block), block.stashes
            )
            divisors = b"".join(map(_divisor, [*grid, *[1] * (axes - len(grid))]))
            return math.prod(grid), plan + divisors + walks

        stages = range(self.reductions + 1 if splits > 1 else 1)
        partials = None
        if len(stages) > 1:
            count = self._blocks(block) * block.rows * self.passes * self.terms * splits
            partials = self.job.temporary(Layout((count,), (loop.real.itemsize,), loop.real))
        operands = tuple(
            (c_name(view.dtype) if view else "float", mode)
            for view, mode in zip(views, self.modes, strict=True)
        )
        variant = Variant(
            c_name(loop.real),
            _is_coarse(loop),
            self.pack,
            sum(1 << place for place in self.stashed),
            self.resident,
            axes,
            operands,
        )
        return Step(
            loop.source, variant, views, partials, block.threads, shared_bytes, [*map(launch, stages)]
        )

    def _first_stage(self, view: View, mode: str, tiles: int, splits: int) -> View:
        last = len(self.loop.shape) - 1
        counts = {"TOTAL": {last: splits}, "ADD": {last - 1: tiles}}.get(mode, {})
        return self.job.partial_sums(self.loop, view, counts, inner=mode == "TOTAL")


def _mode(loop: Loop, view: View | None, written: bool) -> str:
    if view is None:
        return "ABSENT"
    if view.number:
        return "NUMBER"
    if view.per_row:
        return "SPLAT"
    if view.summed and not view.strides[-1]:
        return "TOTAL"
    if view.summed and not view.strides[-2]:
        return "ADD"
    return "VECTOR" if view.strides[-1] or written or loop.shape[-1] < 2 else "SPLAT"


def _with_best_rows(loop: Loop) -> Loop:
    """Moves next to the last axis the one along which a block's rows should run."""
    views = [view for view in loop.views if view]

    def merit(axis: int) -> tuple[int, ...]:
        size = loop.shape[axis]
        crosses = any(abs(v.strides[-1]) > abs(v.strides[axis]) == v.dtype.itemsize for v in views)
        adds = any(v.summed and v.strides[-1] and not v.strides[axis] for v in views)
        return crosses and size >= 4, adds and size >= 4, min(size, 128), axis

    best = max(range(len(loop.shape) - 1), key=merit)
    order = [*(axis for axis in range(len(loop.shape) - 1) if axis != best), best, -1]
    moved = (v and v._replace(strides=tuple(v.strides[axis] for axis in order)) for v in loop.views)
    return loop._replace(shape=tuple(loop.shape[axis] for axis in order), views=tuple(moved))


def _walk(view: View | None, mode: str, block: _Block, axes: int) -> list[int]:
    if view is None:
        return [0] * (axes + 2)
    *outer, down, along = view.strides
    grid = [along * (1 if mode == "TOTAL" else block.chunk), down * (1 if mode == "ADD" else block.rows)]
    return [along, down, *grid, *reversed(outer), *[0] * (axes - 2 - len(outer))]


def _divisor(size: int) -> bytes:
    shift = (size - 1).bit_length()
    return struct.pack("4I", size, (((1 << shift) - size) << 32) // size + 1, shift, 0)


def _is_coarse(loop: Loop) -> bool:
    """Whether every result has 16 bits. Statistics do not count: only gradients as coarse read them."""
    first, *others = [view for view in loop.views[loop.source.reads :] if view]
    halves = all(view.dtype.itemsize == 2 for view in (first, *(v for v in others if not v.per_row)))
    return halves and loop.real.itemsize == 4 and loop.source.folder != FOLD.folder
