"""What a kernel is compiled for, and what a launch tells it. include/cuda/launch.h explains each field."""

import math
import struct
from functools import lru_cache
from typing import NamedTuple


class Variant(NamedTuple):
    real: str
    coarse: bool
    pack: int
    cached: int
    held: int
    edges: bool
    unaligned: int
    cluster: int
    resident: int
    axes: int
    operands: tuple[tuple[str, str], ...]  # the type and the mode of each

    def defines(self) -> dict[str, object]:
        operands = ",".join(f"Operand<{element},{mode}>" for element, mode in self.operands)
        values = self._asdict() | {"operands": operands}
        return {
            f"OK_{name.upper()}": int(value) if type(value) is bool else value
            for name, value in values.items()
        }


class Strides(NamedTuple):
    """An operand's, in bytes."""

    along: int
    down: int
    grid: tuple[int, ...]
    shared: int


class Plan(NamedTuple):
    rows: int
    width: int
    tile_rows: int
    chunk: int
    team_size: int
    teams: int
    member_shift: int
    team_shift: int
    splits: int
    stage: int
    terms: int
    sums_pitch: int
    full_tiles: int
    short_rows: int
    caches: bool
    axes: tuple[int, ...]  # the grid's sizes
    strides: tuple[Strides, ...]

    @property
    def blocks(self) -> int:
        return math.prod(self.axes)

    def pack(self) -> bytes:
        *scalars, axes, strides = self
        packed = [_SCALARS.pack(*scalars), *map(divisor, axes), *map(_pack_strides, strides)]
        return b"".join(packed)


_SCALARS = struct.Struct("2q12iq")


@lru_cache(maxsize=1024)
def divisor(size: int) -> bytes:
    shift = (size - 1).bit_length()
    return struct.pack("4I", size, (((1 << shift) - size) << 32) // size + 1, shift, 0)


def _pack_strides(strides: Strides) -> bytes:
    along, down, grid, shared = strides
    return struct.pack(f"{len(grid) + 3}q", along, down, *grid, shared)
