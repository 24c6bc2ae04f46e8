"""What a kernel is compiled for, and what a launch tells it. include/cuda/launch.h explains each field."""

import math
import struct
from functools import lru_cache
from typing import NamedTuple

from ..modes import Mode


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
    operands: tuple[tuple[str, Mode], ...]  # the type and the mode of each
    batch: int = 0
    dense_draws: bool = False
    numbers: int = 0
    run_axes: int = 0
    repeated: int = 0
    parts: tuple[tuple[str, str], ...] = ()  # the macros of include/cuda/sweeps.h

    def defines(self) -> dict[str, object]:
        operands = ",".join(f"Operand<{element},{mode}>" for element, mode in self.operands)
        values = self._asdict() | {"operands": operands} | dict(self.parts)
        del values["parts"]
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


class Launch(NamedTuple):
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
    numbers: tuple[int, ...] = ()

    @property
    def blocks(self) -> int:
        return math.prod(self.axes)

    def pack(self) -> bytes:
        *scalars, axes, strides, numbers = self
        packed = [_SCALARS.pack(*scalars), *map(divisor, axes), _pack_tables(strides, numbers)]
        return b"".join(packed)


_SCALARS = struct.Struct("2q12iq")
_ARGUMENT_BYTES = 4096  # the most that every driver passes to a kernel


def without_sizes(launch: Launch) -> Launch:
    """The launch of one row, as rows of any width share it in a batch. Every block is in the first tile."""
    strides = tuple(
        one._replace(down=0, grid=(one.grid[0], *[0] * len(one.grid[1:]))) for one in launch.strides
    )
    return launch._replace(width=0, splits=1, sums_pitch=0, axes=(1 << 30, *launch.axes[1:]), strides=strides)


def batch_room(launch: Launch, params: int, present: int) -> int:
    """How many calls with that many operands fit in the `Batch` of include/cuda/batch.h."""
    call_bytes = 8 * (len(launch.strides) + params + 2)
    return max(_ARGUMENT_BYTES - len(launch.pack()) - call_bytes - 8, 0) // (16 + 8 * present)


@lru_cache(maxsize=1024)
def divisor(size: int) -> bytes:
    shift = (size - 1).bit_length()
    return struct.pack("4I", size, (((1 << shift) - size) << 32) // size + 1, shift, 0)


@lru_cache(maxsize=1024)
def _pack_tables(strides: tuple[Strides, ...], numbers: tuple[int, ...]) -> bytes:
    words = [word for along, down, grid, shared in strides for word in (along, down, *grid, shared)]
    return struct.pack(f"{len(words)}q{len(numbers) + 1}Q", *words, *(n % 2**64 for n in numbers), 0)
