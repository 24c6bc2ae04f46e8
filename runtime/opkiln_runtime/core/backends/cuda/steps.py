"""What planning works with and gives: a GPU's sizes, a block's share of a loop, and a kernel's launches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...jobs.job import View
from ...spec.kernel import Source
from ..modes import Mode
from .structs import Launch, Strides, Variant


class Hardware(NamedTuple):
    arch: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # the most that a block may have


class Step(NamedTuple):
    """One kernel, which is launched once for each pass if its rows are split."""

    source: Source
    variant: Variant
    views: tuple[View | None, ...]
    partials: int | None  # the slot of the split rows' terms
    threads: int
    shared_bytes: int
    launches: list[Launch]
    interleaves: bool  # the tiles take the rows in turn

    def extended(self, strides: Sequence[Strides], numbers: Sequence[int], **variant: Any) -> "Step":
        """With what the kernel needs for runs or for sweeps."""
        launches = [
            launch._replace(strides=tuple(strides), numbers=tuple(numbers)) for launch in self.launches
        ]
        return self._replace(
            launches=launches, variant=self.variant._replace(numbers=len(numbers), **variant)
        )


@dataclass
class Block:
    """What one block does."""

    team_size: int
    teams: int
    across: bool  # neighbouring threads take neighbouring rows
    chunk: int
    turns: int = 1  # rows for each team
    held: int = 0  # packs of each operand that a thread keeps in registers
    caches: bool = False  # the row is kept in shared memory
    cluster: int = 1

    @property
    def threads(self) -> int:
        return self.team_size * self.teams

    @property
    def rows(self) -> int:
        return self.teams * self.turns


class Tiles(NamedTuple):
    """How the rows are shared out among blocks."""

    number: int
    rows: int  # in each of the full tiles, which come first
    full: int
    short_rows: int  # in each of the others
    row_step: int  # rows from one of a tile's rows to its next
    tile_step: int  # rows from a tile's start to the next tile's


def ceil_div(number: int, unit: int) -> int:
    return -(-number // unit)


def operand_strides(
    view: View | None, mode: Mode, chunk: int, tiles: Tiles, axes: int, shared: int
) -> Strides:
    if view is None:
        return Strides(0, 0, (0,) * axes, 0)
    *outer, down, along = view.strides
    grid = along * (1 if mode == Mode.TOTAL else chunk), down * (1 if mode == Mode.ADD else tiles.tile_step)
    return Strides(
        along, down * tiles.row_step, (*grid, *reversed(outer), *[0] * (axes - 2 - len(outer))), shared
    )
