"""Plans the loops over a row for a kernel that takes or joins parts of rows. include/parts.h runs them.

A pass is cut into pieces, in each of which every access has one offset and one step, or is out of range.
Pieces of one length share a loop, called a sweep, and so share their loads. A rotary embedding thus writes
both halves of a row from one read of each half.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from ..spec.parts import COVERS, POSITION, Window
from .space import Space

_MOST_PIECES = 256  # each is a copy of its pass's body


class Spacing(StrEnum):
    FIXED = "FIXED"  # one element
    DENSE = "DENSE"
    EVEN = "EVEN"  # every second element, and the next stream has those in between
    ODD = "ODD"
    STRIDED = "STRIDED"


class Stream(NamedTuple):
    """The elements `offset + step * i` of an operand's row, for each i of a sweep."""

    slot: int
    step: int
    offset: int


class Piece(NamedTuple):
    number: int  # of its pass
    streams: tuple[Stream | None, ...]  # for each access


class Sweep(NamedTuple):
    stage: int  # the pass that reduces, or the first of those that store
    length: int
    pieces: list[Piece]

    @property
    def streams(self) -> dict[Stream, Spacing]:
        found: dict[Stream, Spacing] = {}
        present = sorted({stream for piece in self.pieces for stream in piece.streams if stream})
        for stream in present:
            slot, step, offset = stream
            if step != 2 or slot < 0:
                found[stream] = {0: Spacing.FIXED, 1: Spacing.DENSE}.get(step, Spacing.STRIDED)
            elif found.get(Stream(slot, 2, offset - 1)) is Spacing.EVEN:
                found[stream] = Spacing.ODD
            else:
                found[stream] = Spacing.EVEN if Stream(slot, 2, offset + 1) in present else Spacing.STRIDED
        return found


class Sweeps(NamedTuple):
    sweeps: list[Sweep]
    sizes: list[int]
    accesses: int  # the most that a pass has

    def defines(self) -> dict[str, str]:
        """What a kernel is compiled for. It does not depend on the lengths, only on how they relate."""
        streams: list[str] = []
        pieces: list[str] = []
        for index, sweep in enumerate(self.sweeps):
            spacings = sweep.streams
            numbers = {None: 0} | {stream: k for k, stream in enumerate(spacings, len(streams) + 1)}
            streams += [f"{{{index},{stream.slot},{spacing}}}," for stream, spacing in spacings.items()]
            for number, accesses in sweep.pieces:
                pieces.append(f"{{{index},{number},{{{','.join(str(numbers[s]) for s in accesses)}}}}},")
        stages = "".join(f"{sweep.stage}," for sweep in self.sweeps)
        return {
            "SWEEPS": stages,
            "STREAMS": "".join(streams),
            "PIECES": "".join(pieces),
            "ACCESSES": str(self.accesses),
        }

    def numbers(self) -> list[int]:
        """The kernel's run-time arguments."""
        streams = (stream for sweep in self.sweeps for stream in sweep.streams)
        addresses = [number for stream in streams for number in (stream.offset, stream.step)]
        return [*(sweep.length for sweep in self.sweeps), *addresses, *self.sizes]


def plan_sweeps(space: Space, lengths: Mapping[int, int]) -> Sweeps:
    """`lengths` has the length of each operand that is present, by slot."""
    parts, reads = space.kernel.parts, len(space.kernel.reads)
    assert parts
    sweeps: dict[tuple[int, int], Sweep] = {}
    stores = [[slot for slot, *_ in pass_.accesses if slot >= reads] for pass_ in parts.passes]
    first_storing = sum(not slots for slots in stores)
    total = 0
    for number, pass_ in enumerate(parts.passes):
        if stores[number] and lengths.keys().isdisjoint(stores[number]):
            continue
        stage = min(number, first_storing)
        for length, streams in _pieces(pass_.accesses, space.windows, lengths, space.lengths[pass_.length]):
            sweeps.setdefault((stage, length), Sweep(stage, length, [])).pieces.append(Piece(number, streams))
            if (total := total + 1) > _MOST_PIECES:
                raise ValueError(
                    f"{space.op.name}: its slices cut a row into more than {_MOST_PIECES} pieces"
                )
    accesses = max((len(pass_.accesses) for pass_ in parts.passes), default=0)
    return Sweeps([*sweeps.values()], [space.lengths[index] for index in parts.sizes], accesses)


def _pieces(
    accesses: Sequence[tuple[int, ...]], windows: Sequence[Window], lengths: Mapping[int, int], length: int
) -> Iterator[tuple[int, tuple[Stream | None, ...]]]:
    pending = [range(length)]
    while pending:
        positions, streams = pending.pop(), []
        for slot, *path in accesses if positions else ():
            is_present = slot in lengths or slot in (COVERS, POSITION)
            found = _follow(path, windows, positions) if is_present else None
            if isinstance(found, list):
                pending += [positions[cut] for cut in reversed(found)]
                break
            is_fixed = slot == COVERS or lengths.get(slot) == 1
            streams.append(found and (Stream(slot, 0, 0) if is_fixed else Stream(slot, *found)))
        else:
            if positions:
                yield len(positions), tuple(streams)


def _follow(
    path: Sequence[int], windows: Sequence[Window], positions: range
) -> tuple[int, int] | list[slice] | None:
    """The step and the offset to which a path leads, or None, or the cuts to make if that varies."""
    offset, step, length = positions.start, positions.step, len(positions)
    for move in path:
        start, stride, count, whole = windows[abs(move) - 1]
        if (count if move > 0 else whole) == 1:  # a row of length 1 broadcasts
            offset = step = 0
        if move > 0:
            offset, step = start + stride * offset, stride * step
            continue
        offset, end = offset - start, stride * (count - 1)
        last = offset + step * (length - 1)
        if count == 0 or last < 0 or offset > end:
            return None
        # Cuts fall between whole strides, so that an even element stays in one piece with its odd one.
        low = -(start % stride)
        high = low + end + stride - 1
        if offset < low or last > high:
            cut = -((offset - low) // step) if offset < low else (high - offset) // step + 1
            return [slice(cut), slice(cut, None)]
        if length > 1 and step % stride:
            period = stride // math.gcd(step, stride)
            return [slice(first, None, period) for first in range(period)]
        if offset % stride:
            return None
        offset, step = offset // stride, step // stride
    return step if length > 1 else 0, offset
