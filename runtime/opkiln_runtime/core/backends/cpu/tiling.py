"""Cuts a loop into tiles, and picks the variant of its kernel. Nothing here depends on the thread count.

Launchers see only operands that are contiguous or constant in the direction of their vectors. The launcher
copies any other operand, a tile at a time, through scratch memory.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...jobs.job import FOLD, Job, Loop, View
from ...jobs.sweeps import Spacing
from ...spec.buffers import Layout, dense_strides
from ...spec.dtypes import c_name
from ...spec.kernel import Source
from ..executable import AnyVariant
from ..modes import Mode
from . import interleaving, structs

_TILE = 8192  # elements; a tile of each operand fits the first-level cache
_SEGMENT, _BUNDLE = 16384, 2048  # as in include/cpu/operands.h
_FEW_ROWS = 8  # up to this many, threads share each long row
_LONG_SWEEPS = 512  # in rows this long, include/cpu/sweeps.h keeps more vectors in flight
_MOST_ADDED = 64  # rows whose weight gradients are added up one by one
_STAGE_BYTES = 1 << 21
STREAM_BYTES = 16 << 20  # results this large would only push everything else out of the cache

# A rough time for one element, which decides only how many threads share a loop.
NANOSECONDS_A_STEP, NANOSECONDS_A_BYTE = 0.02, 0.015
NANOSECONDS_A_THREAD = 6_000


class Variant(NamedTuple):
    real: str
    across: bool
    operands: tuple[tuple[str, Mode], ...]  # the type and the mode of each, as in include/cpu/kernel.h
    run_axes: int = 0
    parts: tuple[tuple[str, str], ...] = ()  # the macros of include/parts.h

    def defines(self) -> dict[str, object]:
        operands = ",".join(f"Operand<{element},{mode}>" for element, mode in self.operands)
        values = {
            "REAL": self.real,
            "ACROSS": int(self.across),
            "OPERANDS": operands,
            "RUN_AXES": self.run_axes,
            **dict(self.parts),
        }
        return {f"OK_{name}": value for name, value in values.items()}


class TiledLoop(NamedTuple):
    source: Source
    variant: AnyVariant
    head: structs.Step
    operands: list[structs.Operand]
    grids: list[list[int]]  # the grid's shape, and each operand's strides over it
    numbers: list[int]
    is_long: bool  # worth releasing the GIL for


class _Operand(NamedTuple):
    view: View
    mode: Mode
    line: int
    item: int
    grid: list[int]  # its bytes from tile to tile along each axis


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def tile(job: Job, loop: Loop, vector_bytes: int) -> list[TiledLoop]:
    """The steps that run a loop, which are none if it is empty. Sums add their second stage to the job."""
    loop = _with_best_rows(loop)
    lanes = vector_bytes // loop.real.itemsize
    rows, width = loop.shape[-2:]
    across = _goes_across(loop, lanes)
    size = _tile_size(loop, across, lanes)
    grid = [*loop.shape[:-2], -(-rows // size[0]), -(-width // size[1])]
    operands = [
        view and _operand(job, loop, view, slot >= loop.source.reads, across, lanes, size, grid)
        for slot, view in enumerate(loop.views)
    ]
    if loop.is_empty:
        return []
    grid[-1] = grid[-1] or 1  # an empty row still has its per-row results

    shares_rows = _shares_rows(loop)
    row_bytes = _scratch_vectors(loop, across, lanes, size[0]) * vector_bytes
    row_bytes += sum(8 * (length + 1) for _, length in loop.sweeps.scatters) if loop.sweeps else 0
    packed, scratch = _packed(loop, operands, size if across else size[::-1], 0 if shares_rows else row_bytes)

    # The numbering's step from lane to lane. Then the sweeps' numbers, or else the shape of a row's runs and
    # each operand's steps over them.
    numbers = [sum(operand.item for operand in operands if operand and operand.view.is_numbering)]
    numbers += loop.sweeps.numbers() if loop.sweeps else _run_numbers(loop, operands, packed)
    streams = (not across or loop.run_axes > 0) and _streams(loop, operands, packed, lanes if across else 0)
    tiles, nanoseconds = math.prod(grid[loop.run_axes :]), _nanoseconds(loop)
    head = structs.Step(
        operand_count=len(operands),
        read_count=loop.source.reads,
        rank=len(grid),
        run_axes=loop.run_axes,
        number_count=len(numbers),
        tiles=tiles,
        threads=max(1, min(tiles, int(nanoseconds / NANOSECONDS_A_THREAD))),
        scratch_bytes=round_up(scratch, 128),
        rows=rows,
        width=width,
        tile_rows=size[0],
        tile_width=size[1],
        across=across,
        stream=streams,
    )
    modes = tuple((o.view.c_name, o.mode) if o else ("float", Mode.ABSENT) for o in operands)
    grids = [grid, *(operand.grid if operand else [0] * len(grid) for operand in operands)]
    long_sweeps = ("LONG_SWEEPS", str(int(width >= _LONG_SWEEPS)))
    parts = (*loop.sweeps.defines().items(), long_sweeps) if loop.sweeps else ()
    variant = Variant(c_name(loop.real), across, modes, loop.run_axes, parts)
    step = TiledLoop(loop.source, variant, head, packed, grids, numbers, nanoseconds > NANOSECONDS_A_THREAD)
    return _pass_by_pass(job, loop, step, row_bytes) if shares_rows else [step]


def _scratch_vectors(loop: Loop, across: bool, lanes: int, tile_rows: int) -> int:
    """What the passes leave for each other: kept values, and the sums of segments or of interleaved runs."""
    entry, width = loop.source.entry, loop.shape[-1]
    if across and loop.run_axes:
        return -(-tile_rows * loop.runs // lanes) * (3 * entry.terms + 2 * len(loop.views))
    if across:
        return entry.keeps * width
    segments = -(-width // _SEGMENT) if width > _SEGMENT else 0
    return (
        entry.keeps * max(loop.runs * -(-width // lanes), _BUNDLE // lanes)
        + segments * entry.passes * entry.terms
    )


def _packed(
    loop: Loop, operands: Sequence[_Operand | None], size: tuple[int, int], scratch: int
) -> tuple[list[structs.Operand], int]:
    """The operands for the launcher, and how much scratch memory there is once their copies are added."""
    (length, lines), packed = size, []
    for slot, operand in enumerate(operands):
        if operand is None:
            packed.append(structs.Operand())
            continue
        view, mode, line, item, _ = operand
        item_size, stage, pitch = 0 if view.is_numbering else view.dtype.itemsize, -1, 0
        if mode == Mode.VECTOR and item_size and item not in (0, item_size):
            # An odd number of cache lines keeps a transposition's lines out of each other's cache sets.
            stage, pitch = round_up(scratch, 64), round_up((view.length or length) * item_size, 64) | 64
            scratch = stage + pitch * loop.runs * (lines if line else 1)
        stores = mode == Mode.VECTOR and slot >= loop.source.reads and not view.per_row
        packed.append(
            structs.Operand(view.slot, item_size, view.length or 0, line, item, stage, pitch, stores)
        )
    return packed, scratch


def _run_numbers(
    loop: Loop, operands: Sequence[_Operand | None], packed: Sequence[structs.Operand]
) -> list[int]:
    numbers = [*(shape := loop.shape[: loop.run_axes])]
    for operand, placed in zip(operands, packed, strict=True):
        own = operand.view.strides[: len(shape)] if operand else [0] * len(shape)
        numbers += dense_strides(shape, placed.pitch) if placed.pitch else own
    return numbers


def _streams(
    loop: Loop, operands: Sequence[_Operand | None], packed: Sequence[structs.Operand], across_lanes: int
) -> bool:
    """Whether to store past the cache. Each run, part of a row or vector across must start a cache line."""
    sizes: list[int] = []
    starts: list[int] = []
    for slot, (operand, placed) in enumerate(zip(operands, packed, strict=True)):
        if operand and placed.streams:
            elements = math.prod(loop.shape[:-1]) * (placed.length or loop.shape[-1])
            sizes.append(placed.item_size * elements if placed.stage < 0 else 0)
            runs = operand.view.strides[: loop.run_axes]
            starts += (operand.line, across_lanes * placed.item_size) if across_lanes else runs
            for sweep in loop.sweeps.sweeps if loop.sweeps else ():
                firsts = (stream for stream, spacing in sweep.streams.items() if spacing is not Spacing.ODD)
                starts += [stream.offset * placed.item_size for stream in firsts if stream.slot == slot]
    return min(sizes, default=0) >= STREAM_BYTES and not any(start % 64 for start in starts)


def _shares_rows(loop: Loop) -> bool:
    """Whether each segment of a row is a tile. That changes no bit of a reduction along the row."""
    has_segments = loop.along_rows and not (loop.run_axes or loop.sweeps or _is_folded_across(loop))
    return has_segments and loop.shape[-1] > 2 * _SEGMENT and math.prod(loop.shape[:-1]) <= _FEW_ROWS


def _pass_by_pass(job: Job, loop: Loop, step: TiledLoop, row_bytes: int) -> list[TiledLoop]:
    """A step for each pass that reduces, and one for what follows. They meet in a temporary."""
    shape = (*loop.shape[:-1], row_bytes)
    *outer, down, _ = strides = dense_strides(shape, 1)
    common = structs.Operand(job.temporary(Layout(shape, strides, np.dtype(np.uint8))), 1, line=down)
    grids = [*step.grids, [*outer, down * step.head.tile_rows, 0]]
    head, last = step.head._replace(operand_count=len(step.operands) + 1), _reductions(loop)
    # Until the last step, nothing may be copied to a result: it can be an input.
    early = [structs.Operand() if o.streams and o.stage >= 0 else o for o in step.operands]
    steps = [
        step._replace(head=head._replace(only_pass=number), operands=[*early, common], grids=grids)
        for number in range(last)
    ]
    if last == loop.source.entry.passes:  # only per-row results are left, which the first segment stores
        grids = [[*grids[0][:-1], 1], *grids[1:]]
        head = head._replace(tiles=math.prod(grids[0]), threads=1)
    final = step._replace(head=head._replace(only_pass=last), operands=[*step.operands, common], grids=grids)
    return [*steps, final]


def _nanoseconds(loop: Loop) -> float:
    moved = sum(view.dtype.itemsize for view in loop.views if view and view.strides[-1])
    steps = loop.source.entry.cost * loop.real.itemsize / 4
    return math.prod(loop.shape) * (steps * NANOSECONDS_A_STEP + moved * NANOSECONDS_A_BYTE)


def _reductions(loop: Loop) -> int:
    stores_rows = any(view and not view.per_row for view in loop.views[loop.source.reads :])
    return loop.source.entry.passes - stores_rows


def _is_strided(view: View) -> bool:
    return view.strides[-1] not in (0, view.dtype.itemsize)


def _with_best_rows(loop: Loop) -> Loop:
    """Moves next to the last axis the one along which a tile's rows should run."""
    views = [view for view in loop.views if view]

    def merit(axis: int) -> tuple[int, ...]:
        size, interleaved = loop.shape[axis], interleaving.rows(loop.with_rows_along(axis))
        transposes = any(_is_strided(v) and v.strides[axis] == v.dtype.itemsize for v in views)
        adds = any(v.summed and v.strides[-1] and not v.strides[axis] for v in views)
        return interleaved, transposes and size >= 4, adds and size >= 4, min(size, 16), axis

    best = max(range(loop.run_axes, len(loop.shape) - 1), key=merit)
    return loop.with_rows_along(best)


def _goes_across(loop: Loop, lanes: int) -> bool:
    """Whether each lane takes a row, or a run, of its own. That suits rows of only a few vectors.

    For a row of one axis the width alone decides, so that its layout changes no bit of the result.
    """
    if loop.run_axes or loop.sweeps:
        return interleaving.rows(loop) > 0
    is_short = loop.along_rows and loop.shape[-1] < lanes * (4 if _reductions(loop) > 1 else 2)
    return is_short or _is_folded_across(loop)


def _is_folded_across(loop: Loop) -> bool:
    partial = loop.views[0]
    return loop.source is FOLD and partial is not None and partial.strides[-2] == partial.dtype.itemsize


def _tile_size(loop: Loop, across: bool, lanes: int) -> tuple[int, int]:
    rows, width = (max(size, 1) for size in loop.shape[-2:])
    views = [view for view in loop.views if view]
    adds = any(view.summed and not view.per_row and not view.strides[-2] for view in views)
    if across and loop.run_axes:
        return interleaving.tile_rows(loop, lanes), width
    if across:
        return min(max(_TILE // 2 // width // lanes, 16 if adds else 1), _MOST_ADDED) * lanes, width
    line_axis = loop.run_axes - 1 if loop.run_axes else -2
    transposes = any(_is_strided(view) and view.strides[line_axis] == view.dtype.itemsize for view in views)
    if not loop.along_rows:
        width = min(width, 128 if transposes and rows >= 16 else 1024 if adds and rows > 1 else _TILE)
    elif _shares_rows(loop):
        width = _SEGMENT
    count = max(_TILE // (width * loop.runs), 1)
    if transposes:  # whole cache lines, if the scratch memory for that stays modest
        count = max(count, min(32, _STAGE_BYTES // (4 * width)) // loop.runs)
    if adds and not (transposes and count < 8):
        count = min(max(count, rows // 8, 8), _MOST_ADDED)
    return min(count, rows), width


def _is_whole_sum(loop: Loop, view: View, grid: list[int]) -> bool:
    """Whether a tile's sum over its rows is the gradient itself, and needs no second stage."""
    is_alone = math.prod(grid[:-1]) == 1 and not loop.sweeps
    return is_alone and view.dtype == loop.real and view.strides[-1] == view.dtype.itemsize


def _operand(
    job: Job,
    loop: Loop,
    view: View,
    written: bool,
    across: bool,
    lanes: int,
    size: tuple[int, int],
    grid: list[int],
) -> _Operand:
    rank = len(loop.shape)
    mode: Mode | None = None
    per_tile = list(size)  # how far one tile moves along the view's last two axes
    interleaved = across and loop.run_axes > 0
    if view.summed and interleaved:
        mode, view = None if view.strides[-1] else Mode.TOTAL, interleaving.partial_sums(job, loop, view)
    elif view.summed:
        by_rows, by_columns = (not view.per_row and not view.strides[axis] for axis in (-2, -1))
        counts: dict[int, int] = {}
        if by_columns and not (across or loop.sweeps):
            mode, counts, per_tile[1] = Mode.TOTAL, {rank - 1: grid[-1]}, 1
        elif by_rows:
            per_tile[0] = lanes if across else 1
            mode, counts = Mode.ADD, {rank - 2: grid[-2] * per_tile[0]}
        if mode == Mode.ADD and not across and _is_whole_sum(loop, view, grid):
            job.allows_in_place = False  # later rows still read the weight
        else:
            view = job.partial_sums(loop, view, counts, inner=across and mode == Mode.ADD)
    *outer, down, along = view.strides
    line, item = (along, down) if across else (down, along)
    if interleaved and not view.per_row:  # the lanes go from run to run
        item, mode = outer[0], mode or (Mode.VECTOR if along else Mode.SPLAT)
    if mode == Mode.ADD and not across:
        line = 0
    if view.is_numbering:  # four neighbours share a block of random bits
        mode = (
            Mode.VECTOR if item == 1 and not (across or any(s % 4 for s in view.strides[:-1])) else Mode.SPLAT
        )
    if not mode:
        # An axis of length 1 has no stride, and then either mode would do.
        single = loop.shape[-2 if across else -1] == 1 and not (view.number or interleaved)
        varies = item != 0 or written or single
        mode = Mode.VECTOR if varies and (across or not view.per_row) else Mode.SPLAT
    return _Operand(view, mode, line, item, [*outer, down * per_tile[0], along * per_tile[1]])
