"""Places a recurrence's operands in scratch memory, for include/cpu/recurrence.h."""

import math
from collections.abc import Callable

from ...jobs.job import Job
from ...jobs.recurrence import RecurrenceJob
from ...jobs.scans import Mode, Operand, Scan, Variant
from ...spec.dtypes import c_name
from ...spec.recurrence import CHUNK
from . import structs
from .tiling import NANOSECONDS_A_STEP, NANOSECONDS_A_THREAD, STREAM_BYTES, TiledLoop, round_up, tile

_TASKS = 16  # as many as there should be, whatever the number of threads
_NARROWEST, _WIDEST = 16, 512  # slabs: a cache line of float32, and what is read as fast as any longer run
_LEAST_SUMMED = 64  # lanes in a slab that sums a gradient over them, which bounds its partial sums

Stagers = Callable[[str, str, bool], int]


def plan(job: Job, vector_bytes: int, stager: Stagers) -> list[TiledLoop]:
    assert isinstance(job, RecurrenceJob)
    steps = []
    for loop in job.schedule(_slab):
        if not isinstance(loop, Scan):
            steps += tile(job, loop, vector_bytes)
        elif loop.tasks:
            steps.append(_step(loop, vector_bytes, stager))
    return steps


def _slab(scan: Scan) -> int:
    rows = scan.rows.lanes * math.prod(scan.rows.outer)
    sums = any(grad.mode is Mode.SHARED and grad.width > 1 for grad in scan.input_grads)
    stages_rows = any(operand.mode is Mode.EACH and operand.width > 8 for operand in scan.operands)
    wanted = 0 if stages_rows else min(1 << (rows // _TASKS).bit_length() >> 1, _WIDEST)
    return max(wanted, _LEAST_SUMMED if sums else _NARROWEST)


def _scratch(scan: Scan, lanes: int) -> tuple[dict[str, object], int]:
    """The macros that say where everything lies, and the vectors that a task needs."""
    offsets, used = [], {False: 0, True: 0}  # in a block's memory, and in that of what is shared
    for operand in scan.operands:
        is_shared = operand.mode is Mode.SHARED
        offsets.append(used[is_shared])
        used[is_shared] += _vectors(operand, scan.is_backward and operand.is_written, lanes)
    block = used[False] | 1  # an odd pitch keeps the blocks out of each other's cache sets
    singles, rows = scan.stage.recalled
    record = (
        sum(state.width for state in scan.slots.firsts) + scan.stage.kept + singles + rows * scan.rows.width
    )
    records, blocks = (CHUNK + 1) * scan.is_backward, -(-min(scan.slab, scan.rows.lanes) // lanes)
    macros = {"OFFSETS": offsets, "SHARED": used[True], "RECORD": record, "RECALLED": singles, "BLOCK": block}
    return macros, used[True] + records * record + blocks * block


def _step(scan: Scan, vector_bytes: int, stager: Stagers) -> TiledLoop:
    macros, vectors = _scratch(scan, vector_bytes // scan.real.itemsize)
    macros["SEED"], numbers, operands = "double", scan.numbers(), []
    for operand in scan.operands:
        mode, array, is_written = operand.mode, operand.array, operand.is_written
        if array is None or mode is Mode.NUMBERING:
            numbers += 0, False
            operands.append(structs.Operand())
            continue
        if mode is Mode.SCALAR:
            macros["SEED"] = c_name(array.dtype)
        streams = is_written and math.prod(array.shape) * array.dtype.itemsize >= STREAM_BYTES
        numbers += stager(c_name(array.dtype), c_name(scan.real), is_written), streams
        operands.append(structs.Operand(array.slot, item_size=1))
    nanoseconds = math.prod(scan.rows.shape) * scan.source.entry.cost * NANOSECONDS_A_STEP
    head = structs.Step(
        operand_count=len(operands),
        read_count=len(operands),
        rank=2,
        run_axes=0,
        number_count=len(numbers),
        tiles=scan.tasks,
        threads=max(1, min(scan.tasks, int(nanoseconds / NANOSECONDS_A_THREAD))),
        scratch_bytes=round_up(vectors * vector_bytes, 128),
        rows=1,
        width=scan.tasks,  # so a tile's column is the number of its task
        tile_rows=1,
        tile_width=1,
        across=False,
        stream=False,
    )
    grids = [[1, scan.tasks], *([0, 0] for _ in operands)]
    variant = Variant.of(scan.macros() | macros)
    return TiledLoop(scan.source, variant, head, operands, grids, numbers, nanoseconds > NANOSECONDS_A_THREAD)


def _vectors(operand: Operand, is_gradient: bool, lanes: int) -> int:
    """An operand's scratch memory."""
    match operand.mode:
        case Mode.EACH:
            return CHUNK * operand.width
        case Mode.SHARED:  # a gradient also has a vector for each element, until the lanes are summed
            return CHUNK * -(-operand.width // lanes) + operand.width * is_gradient
        case Mode.FIXED:  # a sum over time has a chunk's, the total, and its rounding error
            return operand.width * (3 if is_gradient else 1)
    return 0
