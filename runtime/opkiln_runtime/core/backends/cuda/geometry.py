"""Shares a loop out among blocks and threads, and picks the variant of its kernel. Needs no GPU.

A variant depends on dtypes, on which operands vary along the row, and on where a row is kept: in registers,
in one block or in a cluster. Sizes arrive with the launch (include/cuda/launch.h).
"""

import math
from collections.abc import Container
from dataclasses import replace

from ...jobs.job import FOLD, Job, Loop, View
from ...spec.buffers import Layout
from ...spec.description import OutputKind
from ...spec.dtypes import c_name
from ..modes import Mode
from .steps import Block, Hardware, Step, Tiles, ceil_div, operand_strides
from .structs import Launch, Variant, batch_room

WARP = 32
_MOST_THREADS = 512  # the kernels' launch bounds
_AXES = 6  # of the grid; only a loop with more needs a variant of its own
_MOST_CHUNK = 1 << 30  # indices within a block have 32 bits
_PACKS_A_THREAD = 4
_LONG_SHARE = 64  # elements for each thread, beyond which a few rows are worth splitting among blocks
_RAGGED_WIDTH = 256  # from here on, rows that start between packs are still read in packs
_LEAST_ADDED, _MOST_ADDED = 16, 64  # rows that a block, and that a team, adds up for a weight's gradient
_CLUSTER, _CLUSTER_ARCH = 8, 90  # the most blocks that every GPU with clusters allows, and the first such GPU
# Bytes of registers for a thread's share of a row, and for that with the next row and the weights' sums.
_ROW_REGISTERS, _SUMMING_REGISTERS = 128, 352
_COSTLY = 50  # additions for each element


def _power_of_two(number: int) -> int:
    """The least that is not under `number`."""
    return 1 << max(number - 1, 0).bit_length()


class Planner:
    least_added = _LEAST_ADDED

    def __init__(
        self, job: Job, loop: Loop, hardware: Hardware, misaligned: Container[int], weights: Container[int]
    ) -> None:
        self.job, self.hardware, self.weights = job, hardware, weights
        self.loop = loop = self._arranged(loop)
        entry = loop.source.entry
        self.terms = max(entry.terms, 1)  # a broadcast's gradient joins one, even where the kernel has none
        self.rows, self.width = loop.shape[-2:]
        self.is_batched = job.space.kernel.is_batched and job.loops[0].shape[:-1] == (1,)
        reads = loop.source.reads
        self.modes = [self._mode(view, slot >= reads) for slot, view in enumerate(loop.views)]
        self.adds = self.modes.count(Mode.ADD)
        self.maps = any(view and not view.per_row for view in loop.views[reads:])
        self.passes = entry.passes - entry.merged
        # An online pass is two over a row in registers.
        self.may_hold = self.adds or (entry.passes > 1 and self.passes > 0)
        self.reductions = self.passes - self.maps

        self.vectors = {
            slot: view for slot, view in enumerate(loop.views) if view and self.modes[slot] == Mode.VECTOR
        }
        self.loaded = {slot: view for slot, view in self.vectors.items() if slot < reads}
        self.pack, self.unaligned, self.is_ragged = self._packing(misaligned)
        self.has_edges = self.is_ragged or self.width % self.pack > 0
        self.cached = {
            slot: view
            for slot, view in self.loaded.items()
            if self.may_hold and slot < 64 and self._is_cached(slot, view)
        }
        # Blocks take turns at loading and at arithmetic, so the registers must allow several at once.
        # A block that adds up rows has its next row in flight instead.
        is_heavy = loop.real.itemsize == 8 or self.adds
        self.resident = 0 if not self.may_hold else 1 if is_heavy else 2

    def _arranged(self, loop: Loop) -> Loop:
        return _with_best_rows(loop)

    def _mode(self, view: View | None, written: bool) -> Mode:
        if view is None:
            return Mode.ABSENT
        if view.number:
            return Mode.NUMBER
        if view.is_numbering:
            return Mode.NUMBERING
        if view.per_row:
            is_one_sum = view.summed and not any(view.strides)  # an unreduced count has a value for each row
            return Mode.BLOCK_SUM if is_one_sum and self._counts_in_one_block() else Mode.SPLAT
        if view.summed and not view.strides[-1]:
            return Mode.TOTAL
        if view.summed and not view.strides[-2]:
            return Mode.ADD
        return Mode.VECTOR if view.strides[-1] or written or self.width < 2 else Mode.SPLAT

    def _counts_in_one_block(self) -> bool:
        """Then the count of a loss's rows needs no second launch."""
        is_count = (
            self.job.space.kernel.writes[0].kind is OutputKind.COUNT and not self.loop.source.entry.passes
        )
        return is_count and 0 < math.prod(self.loop.shape[:-1]) == self.rows <= _MOST_THREADS

    def _is_cached(self, slot: int, view: View) -> bool:
        """A weight is the same for every row, and the hardware's caches hold it."""
        return view.slot not in self.weights or bool(view.strides[-2])

    def _packing(self, misaligned: Container[int]) -> tuple[int, list[int], bool]:
        """A pack's length, the operands whose packs do not line up, and whether rows start between packs.

        A pack is 16 bytes of the narrowest operand. Only an input that all rows share may be out of line.
        """
        sizes = {slot: view.dtype.itemsize for slot, view in self.vectors.items()}
        pack = 16 // max(min(sizes.values(), default=self.loop.real.itemsize), 2)
        if any(v.summed or (self.width > 1 and v.strides[-1] != sizes[s]) for s, v in self.vectors.items()):
            return 1, [], False
        # How far each axis moves an operand off its packs.
        phases = {
            slot: None
            if view.slot in misaligned
            else [s % (pack * sizes[slot]) / sizes[slot] for s in view.strides[:-1]]
            for slot, view in self.vectors.items()
        }
        aligned = [0.0] * (len(self.loop.shape) - 1)
        if all(phase == aligned for phase in phases.values()):
            return pack, [], False
        shared = [slot for slot, view in self.loaded.items() if slot < 64 and not any(view.strides[:-1])]
        others = [phase for slot, phase in phases.items() if slot not in shared]
        if (
            self.width < _RAGGED_WIDTH
            or not others
            or None in others
            or others.count(others[0]) < len(others)
        ):
            return 1, [], False
        return pack, shared, True

    def _held(self) -> int:
        """How many packs of each operand a thread has the registers for."""
        if not self.may_hold or max(self.loaded, default=0) >= 64:
            return 0
        size = sum(max(self.pack * view.dtype.itemsize, 4) for view in self.cached.values())
        if not self.adds:
            return min(self._share(), _ROW_REGISTERS * self.loop.real.itemsize // 4 // max(size, 1))
        size += sum(max(self.pack * view.dtype.itemsize, 4) for view in self.loaded.values())
        size += self.adds * self.pack * self.loop.real.itemsize + 16 * len(self.unaligned)
        # The head and the tail have a second copy of the arithmetic, which in a costly kernel would spill.
        is_crowded = self.has_edges and self.loop.source.entry.cost > _COSTLY
        room = _SUMMING_REGISTERS * 3 // 4 if is_crowded else _SUMMING_REGISTERS
        return _power_of_two(min(self._share(), room // size) + 1) // 2

    def _share(self) -> int:
        """The packs of each operand that a thread should take."""
        return _PACKS_A_THREAD * (2 if self.pack == 1 else 1)

    def _blocks(self, block: Block) -> int:
        """For each chunk."""
        return math.prod(self.loop.shape[:-2]) * ceil_div(self.rows, block.rows)

    def _teams(self, share: int) -> Block:
        rows, packs = _power_of_two(self.rows), self.width // self.pack if self.passes else 0
        size = _power_of_two(ceil_div(packs, share))
        # Some operand's rows lie side by side in memory.
        crossed = [0 < abs(view.strides[-2]) < abs(view.strides[-1]) for view in self.vectors.values()]
        across = self.loop.along_rows and self.pack == 1 and crossed[:1] == [True]
        if across:
            size = min(size, _MOST_THREADS // min(rows, WARP))
        elif any(crossed) and not self.reductions:  # a square tile uses every byte of both layouts' sectors
            size = min(size, max(16, 256 // rows))
        else:  # enough neighbours to use whole sectors
            least = min(_power_of_two(packs + 1) // 2, 8 if self.pack == 1 else 2)
            size = min(max(size, least), _MOST_THREADS if self.reductions else 256)
        if self.passes and self.has_edges:
            size = max(size, 2 * self.pack)  # a member for each element of the head and the tail
        threads = _MOST_THREADS if Mode.BLOCK_SUM in self.modes else 256 if self.adds or any(crossed) else 128
        teams = max(min(max(threads // size, WARP if across else 1), rows), WARP // size, 1)
        chunk = self.width
        if self.passes and not self.reductions:  # nothing ties a row together
            chunk = size * share * self.pack * (4 if Mode.TOTAL in self.modes and not self.adds else 1)
        return Block(
            size, min(teams, _MOST_THREADS // size), across and teams > 1, min(max(chunk, 1), _MOST_CHUNK)
        )

    def _in_batch(self) -> Block | None:
        """Rows that share a launch share their blocks' shape, whatever their widths."""
        share = _PACKS_A_THREAD * self.pack * (4 if Mode.TOTAL in self.modes else 1)
        return (
            Block(256, 1, False, _MOST_CHUNK if self.reductions else 256 * share) if self.is_batched else None
        )

    def _in_registers(self) -> Block | None:
        if held := self._held():
            block = replace(self._teams(held), held=held)
            fits = block.chunk // self.pack <= held * block.team_size
            if fits and self._shared(block)[1] <= self.hardware.shared_bytes:
                return block
        return None

    def _in_cluster(self) -> Block | None:
        """For a row that would take several launches, or leave room for only one block on a processor."""
        block, hardware = self._teams(self._share()), self.hardware
        if hardware.arch < _CLUSTER_ARCH or self.adds or block.teams > 1 or not self.reductions:
            return None
        chunk = ceil_div(self.width, _CLUSTER * WARP * self.pack) * WARP * self.pack
        if chunk * (_CLUSTER - 1) >= self.width:
            return None
        part = Block(
            _MOST_THREADS // 2,
            1,
            False,
            chunk,
            caches=self.passes > 1 and bool(self.cached),
            cluster=_CLUSTER,
        )
        part.caches &= self._shared(part)[1] <= hardware.shared_bytes
        if self._is_worth_splitting(block):
            part.team_size = _MOST_THREADS
            part.caches &= self._shared(part)[1] <= hardware.shared_bytes
            return part if chunk <= _LONG_SHARE * part.team_size else None
        is_large = 2 * self._shared(replace(block, caches=True))[1] > hardware.shared_bytes
        return self._widened(part) if is_large and part.caches else None

    def _is_worth_splitting(self, block: Block) -> bool:
        is_long = self.width > _LONG_SHARE * block.team_size
        return (
            bool(self.reductions) and is_long and max(self._blocks(block), 1) < 2 * self.hardware.processors
        )

    def _in_one_block(self) -> Block:
        """Or in several, which take a launch for each pass."""
        block, hardware = self._teams(self._share()), self.hardware
        stride = block.team_size * self.pack * _PACKS_A_THREAD
        if self._is_worth_splitting(block):
            splits = ceil_div(4 * hardware.processors, max(self._blocks(block), 1))
            block.chunk = min(ceil_div(self.width, splits * stride) * stride, _MOST_CHUNK)
        elif self.loop.source.entry.merged and self.passes == 1 and block.teams == 1:
            # An online pass needs more registers than two of the largest blocks leave it.
            block.team_size = min(block.team_size, _MOST_THREADS // 2)
        block.caches = self.passes > 1 and bool(self.cached) and block.chunk >= self.width
        while self._shared(block)[1] > hardware.shared_bytes:
            if block.teams > (8 if block.across else 1) and block.threads > WARP:
                block.teams //= 2
            elif block.caches:
                block.caches = False
            else:  # a weight's sums are too long
                block.chunk = min(stride, _power_of_two(block.chunk) // 2)
        return self._widened(block)

    def _turns(self, block: Block) -> int:
        """Gives whole waves of blocks, and as few as it can: more would only make more partial sums."""
        by_registers = self.resident * _MOST_THREADS // block.threads
        resident = min(self.hardware.shared_bytes // self._shared(block)[1], by_registers)
        total = self._blocks(block) * ceil_div(self.width, block.chunk)
        turns = max(ceil_div(total, resident * self.hardware.processors), 1)
        return max(ceil_div(turns, ceil_div(turns, _MOST_ADDED)), ceil_div(self.least_added, block.teams))

    def _widened(self, block: Block) -> Block:
        """Where shared memory leaves a processor few blocks, it takes larger teams to keep memory busy."""
        packs = min(block.chunk, self.width) // self.pack
        while self._resident_threads(block) < _MOST_THREADS and 2 * block.team_size <= packs:
            wider = replace(block, team_size=2 * block.team_size)
            if self._resident_threads(wider) <= self._resident_threads(block):
                break
            block = wider
        return block

    def _resident_threads(self, block: Block) -> int:
        """How many a processor has the shared memory for."""
        return self.hardware.shared_bytes // max(self._shared(block)[1], 1) * block.threads

    def _sets_of_sums(self, slot: int) -> int:
        return 1

    def _sums_pitch(self, block: Block) -> int:
        columns = max(min(block.chunk, self.width), 1)
        return columns | 1 if self.pack == 1 else (ceil_div(columns, self.pack) + self.is_ragged) * self.pack

    def _shared(self, block: Block) -> tuple[dict[int, int], int]:
        """Where each operand's cached row or sums are in shared memory, and the bytes of it all."""
        real = self.loop.real.itemsize
        sizes = {
            slot: self._sets_of_sums(slot) * block.teams * self._sums_pitch(block) * real
            for slot, mode in enumerate(self.modes)
            if mode == Mode.ADD
        }
        if block.caches:
            packs = ceil_div(min(block.chunk, self.width) // self.pack, block.team_size) * block.threads
            sizes |= {slot: packs * self.pack * v.dtype.itemsize for slot, v in self.cached.items()}
        joins = self.reductions or {Mode.TOTAL, Mode.BLOCK_SUM}.intersection(self.modes)
        end = (
            2 * self.terms * real * (block.threads if block.across else block.threads // WARP) if joins else 0
        )
        offsets: dict[int, int] = {}
        for slot, size in sizes.items():
            # Sums that come from registers take turns in one place.
            offsets[slot] = max(offsets.values()) if block.held and offsets else ceil_div(end, 16) * 16
            end = offsets[slot] + size
        return offsets, end

    def _tiles(self, block: Block) -> Tiles:
        count = ceil_div(self.rows, block.rows)
        if not (self.adds and self.is_ragged and count):
            return Tiles(count, block.rows, self.rows // block.rows, self.rows % block.rows, 1, block.rows)
        # Rows that are a multiple of a pack apart have the same head, so a thread keeps to the same columns.
        count = min(max(count // self.pack, 1) * self.pack, self.rows)
        rows = ceil_div(self.rows, count)
        return Tiles(count, rows, self.rows - (rows - 1) * count, rows - 1, count, 1)

    def _block(self) -> Block:
        block = self._in_batch() or self._in_registers() or self._in_cluster() or self._in_one_block()
        if self.adds:
            block.turns = self._turns(block)
        return block

    def _has_dense_draws(self) -> bool:
        """Whether the elements of a pack share whole blocks of random bits."""
        return any(
            (view.strides[-1] == 1 or self.width == 1)
            and not (self.is_ragged or any(n % 4 for n in (self.pack, *view.strides[:-1])))
            for view in self.loop.views
            if view and view.is_numbering
        )

    def step(self) -> Step | None:
        """None if the loop is empty. Its sums are still folded, to zeros."""
        loop, block = self.loop, self._block()
        tiles = self._tiles(block)
        splits = ceil_div(self.width, block.chunk) if self.passes else 1
        views = tuple(
            self._first_stage(view, mode, tiles.number, splits) if view and view.summed else view
            for view, mode in zip(loop.views, self.modes, strict=True)
        )
        if loop.is_empty:
            return None
        splits = splits or 1  # an empty row still has its per-row results
        axes = max(0 if self.is_batched else _AXES, len(loop.shape))
        offsets, shared_bytes = self._shared(block)
        grid = (tiles.number, *reversed(loop.shape[:-2]), *[1] * (axes - len(loop.shape)))
        launch = Launch(
            rows=self.rows,
            width=self.width,
            tile_rows=tiles.rows,
            chunk=block.chunk,
            team_size=block.team_size,
            teams=block.teams,
            member_shift=block.teams.bit_length() - 1 if block.across else 0,
            team_shift=0 if block.across else block.team_size.bit_length() - 1,
            splits=splits,
            stage=0,
            terms=self.terms,
            sums_pitch=self._sums_pitch(block),
            full_tiles=tiles.full,
            short_rows=tiles.short_rows,
            caches=block.caches,
            axes=(splits, *grid),
            strides=tuple(
                operand_strides(view, mode, block.chunk, tiles, axes, offsets.get(slot, 0))
                for slot, (view, mode) in enumerate(zip(views, self.modes, strict=True))
            ),
        )
        launches, partials = [launch], None
        if splits > 1 and self.reductions:
            count = math.prod(grid) * tiles.rows * self.passes * self.terms * splits
            partials = self.job.temporary(Layout((count,), (loop.real.itemsize,), loop.real))
            if block.cluster == 1:
                launches = [launch._replace(stage=stage) for stage in range(self.reductions + 1)]
                if not self.maps:  # the last launch only joins the chunks' terms
                    launches[-1] = launches[-1]._replace(axes=(1, *grid))
        variant = Variant(
            real=c_name(loop.real),
            coarse=_is_coarse(self.job, loop),
            pack=self.pack,
            cached=sum(1 << slot for slot in self.cached if block.held or self.passes > 1),
            held=block.held,
            # Only a kernel that adds up rows needs the registers enough to have a variant without.
            edges=self.has_edges or (self.pack > 1 and not self.adds),
            unaligned=sum(1 << slot for slot in self.unaligned),
            cluster=block.cluster,
            resident=self.resident,
            axes=axes,
            operands=tuple(
                (view.c_name if view else "float", mode) for view, mode in zip(views, self.modes, strict=True)
            ),
            batch=batch_room(launch, loop.source.params, sum(map(bool, views))) if self.is_batched else 0,
            dense_draws=self._has_dense_draws(),
        )
        return Step(
            loop.source, variant, views, partials, block.threads, shared_bytes, launches, tiles.row_step > 1
        )

    def _first_stage(self, view: View, mode: Mode, tiles: int, splits: int) -> View:
        if mode == Mode.BLOCK_SUM:
            return view
        last = len(self.loop.shape) - 1
        counts = {Mode.TOTAL: {last: splits}, Mode.ADD: {last - 1: tiles}}.get(mode, {})
        return self.job.partial_sums(self.loop, view, counts, inner=mode == Mode.TOTAL)


def _with_best_rows(loop: Loop) -> Loop:
    """Moves next to the last axis the one along which a block's rows should run."""
    views = [view for view in loop.views if view]

    def merit(axis: int) -> tuple[int, ...]:
        size = loop.shape[axis]
        crosses = any(abs(v.strides[-1]) > abs(v.strides[axis]) == v.dtype.itemsize for v in views)
        adds = any(v.summed and v.strides[-1] and not v.strides[axis] for v in views)
        return crosses and size >= 4, adds and size >= 4, min(size, 128), axis

    best = max(range(len(loop.shape) - 1), key=merit)
    return loop.with_rows_along(best)


def _is_coarse(job: Job, loop: Loop) -> bool:
    """Whether every result has 16 bits. Statistics do not count: only gradients as coarse read them."""
    if loop.real.itemsize != 4 or loop.source.folder == FOLD.folder:
        return False
    writes = zip(job.space.kernel.writes, loop.views[loop.source.reads :], strict=True)
    return all(
        view.dtype.itemsize == 2 for write, view in writes if view and write.kind is not OutputKind.STATISTIC
    )
