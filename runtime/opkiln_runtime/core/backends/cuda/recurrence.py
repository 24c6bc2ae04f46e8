"""Shares a recurrence's rows out among teams of threads, for include/cuda/recurrence.h."""

import struct
from typing import Any, NamedTuple

from ...jobs.job import Job, View
from ...jobs.scans import Mode, Operand, Scan, Variant
from ...spec.buffers import Layout
from ...spec.dtypes import c_name
from ...spec.recurrence import CHUNK
from .steps import Hardware, Step, ceil_div

_WARP = 32
_MOST_THREADS = 256  # a block that sums over its rows has that many, to leave few partial sums
_FEW_THREADS = 64  # any other has these, so that the blocks reach many processors
_LOADS_IN_FLIGHT = 24  # registers of each thread
_MOST_AHEAD, _MOST_UNROLLED = 8, 400  # steps in flight, and their cost: each is a copy of the step's code


class Launch(NamedTuple):
    blocks: int
    numbers: list[int]

    def pack(self) -> bytes:
        return struct.pack(f"{len(self.numbers)}q", *self.numbers)


def slab(scan: Scan, hardware: Hardware) -> int:
    team, sums = _team(scan), _sums_bytes(scan)
    if sums > hardware.shared_bytes:
        raise ValueError(
            f"{scan.source.stem}: the gradients that its rows share must fit {hardware.shared_bytes} bytes "
            f"of this GPU's shared memory, got {sums}; use shorter rows"
        )
    most = min(_MOST_THREADS, hardware.shared_bytes // sums * _WARP) if sums else _FEW_THREADS
    return min(ceil_div(max(scan.rows.lanes, 1) * team, _WARP) * _WARP, most) // team


def step(job: Job, scan: Scan) -> Step | None:
    if not scan.tasks:
        return None
    team = _team(scan)
    threads, record = scan.slab * team, _record(scan, team)
    count = scan.tasks * min(scan.rows.steps, CHUNK) * record * threads
    records = job.temporary(Layout((count,), (scan.real.itemsize,), scan.real)) if count else None
    views = tuple(
        array
        and View(array.slot, array.dtype, (), number=array.is_number, is_numbering=mode is Mode.NUMBERING)
        for mode, _, _, array, *_ in scan.operands
    )
    # plans.py only compiles the one and packs the other, so they need not be those of a loop.
    variant: Any = Variant.of(scan.macros() | _macros(scan, team))
    launch: Any = Launch(scan.tasks, scan.numbers())
    shared_bytes = _sums_bytes(scan) * threads // _WARP
    return Step(scan.source, variant, views, records, threads, shared_bytes, [launch], interleaves=False)


def _macros(scan: Scan, team: int) -> dict[str, object]:
    operands = scan.operands
    fetched = {
        slot: operand
        for slot, operand in enumerate(operands)
        if operand.mode in (Mode.EACH, Mode.SHARED) and not operand.is_written
    }
    loads = _record(scan, team) + sum(ceil_div(operand.width, team) for operand in fetched.values())
    ahead = min(_LOADS_IN_FLIGHT // max(loads, 1), _MOST_UNROLLED // max(scan.stage.cost, 1), _MOST_AHEAD)
    return {
        "TEAM": team,
        "ELEMENTS": [_element(scan, operand) for operand in operands],
        "DENSE": [int(slot in fetched and _is_dense(scan, operand)) for slot, operand in enumerate(operands)],
        "AHEAD": max(ahead, 1) if scan.stage.states else 1,
    }


def _record(scan: Scan, team: int) -> int:
    """What each thread records of a step."""
    states = sum(ceil_div(state.width, team) for state in scan.slots.firsts)
    return states + scan.stage.kept if scan.is_backward else 0


def _team(scan: Scan) -> int:
    """A short row is shared too, since a step's latency bounds the whole sequence."""
    width, (_, windows) = scan.rows.width, scan.measures
    each = 4 if width <= 32 else 8 if width <= 64 else 16
    return 1 if windows else min(1 << max(ceil_div(width, each) - 1, 0).bit_length(), _WARP)


def _sums_bytes(scan: Scan) -> int:
    """What each warp leaves in shared memory."""
    return sum(grad.width for grad in scan.input_grads if grad.mode is Mode.SHARED) * scan.real.itemsize


def _element(scan: Scan, operand: Operand) -> str:
    array = operand.array
    return c_name(scan.real) if array is None else "Immediate" if array.is_number else c_name(array.dtype)


def _is_dense(scan: Scan, operand: Operand) -> bool:
    array = operand.array
    return bool(array and operand.width > 1 and scan.rows.strides(array, 0).row == array.dtype.itemsize)
