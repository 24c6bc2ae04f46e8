"""The structs that cross into the C++ launcher, which documents their fields. Each field has 64 bits."""

import struct
from collections.abc import Sequence
from typing import NamedTuple


class Job(NamedTuple):
    reads: int
    writes: int
    temporaries: int
    steps: int
    temporary_bytes: int
    scratch_bytes: int
    threads: int
    is_long: bool


class Step(NamedTuple):
    operand_count: int
    read_count: int
    rank: int
    run_axes: int
    number_count: int
    tiles: int
    threads: int
    scratch_bytes: int
    rows: int
    width: int
    tile_rows: int
    tile_width: int
    across: bool
    stream: bool
    only_pass: int = -1
    kernel: int = 0
    copy: int = 0


class Operand(NamedTuple):
    slot: int = -1
    item_size: int = 0
    length: int = 0
    line: int = 0
    item: int = 0
    stage: int = -1
    pitch: int = 0
    streams: bool = False


class Hazard(NamedTuple):
    """An `out` array overlaps another operand if its address minus theirs lies between `low` and `high`."""

    out: int
    other: int
    low: int
    high: int
    may_coincide: bool  # at the same address they are the same elements, and the kernel can work in place


class NewArray(NamedTuple):
    bytes: int
    result_index: int
    rank: int


def pack(*records: Sequence[int]) -> bytes:
    words = [word for record in records for word in record]
    return struct.pack(f"{len(words)}q", *words)


def assertions() -> str:
    """C++ that compiles only if the launcher's structs have these sizes, and these fields in this order."""
    checks = []
    for record in (Job, Step, Operand, Hazard, NewArray):
        name, fields = record.__name__, record._fields
        checks.append(f"sizeof({name}) == {8 * len(fields)}")
        checks += [
            f"__builtin_offsetof({name}, {field}) == {8 * index}" for index, field in enumerate(fields)
        ]
    return " && ".join(checks)
