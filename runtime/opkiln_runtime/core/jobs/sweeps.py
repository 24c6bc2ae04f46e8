"""Plans the loops over a row for a kernel that takes or joins parts of rows. include/parts.h runs them.

A pass is cut into pieces, in each of which every access has one offset and one step, or is out of range.
Pieces of one length share a loop, called a sweep, and so share their loads. A rotary embedding thus writes
both halves of a row from one read of each half.

Each piece is compiled as a copy of its pass, and a filter has two pieces for each tap. So where a pass has
many, its short ones are merged. There an access is in range between bounds that are tested at run time.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from ..spec.parts import COVERS, POSITION, Window
from .space import Space

_MOST_PIECES = 256
_FEW_PIECES = 6  # a pass with no more than these has none merged
_MOST_LONG_PIECES, _LONG_PIECE = 8, 16  # the pieces that stay as they are, and their least length


class Spacing(StrEnum):
    FIXED = "FIXED"  # one element
    DENSE = "DENSE"
    EVEN = "EVEN"  # every second element, and the next stream has those in between
    ODD = "ODD"
    STRIDED = "STRIDED"
    BOUNDED = "BOUNDED"  # any step, and in range in only a part of the sweep


class Stream(NamedTuple):
    """The elements `offset + step * i` of an operand's row, for each i of a sweep."""

    slot: int
    step: int
    offset: int
    bounds: tuple[int, ...] = ()  # the first i that is in range and the first after those, unless all are

    @property
    def numbers(self) -> tuple[int, ...]:
        """What a launch says of it. A GPU takes only 4 KB of arguments, so nothing more."""
        if self.slot == COVERS:
            return self.bounds
        return (*self.bounds, self.offset, self.step) if self.bounds or self.step > 1 else (self.offset,)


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
        present = {stream for piece in self.pieces for stream in piece.streams if stream}
        for stream in sorted(present, key=lambda stream: (stream.bounds, stream)):
            slot, step, offset, bounds = stream
            if bounds:
                found[stream] = Spacing.BOUNDED
            elif step != 2 or slot < 0:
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
    scatters: list[tuple[int, int]]  # how many terms each adds, and to a row of what length
    allows_in_place: bool  # each element that is stored depends on no other of an input as long as its row

    def defines(self) -> dict[str, str]:
        """What a kernel is compiled for. It does not depend on the lengths, only on how they relate."""
        sweeps: list[str] = []
        streams: list[str] = []
        pieces: list[str] = []
        place = len(self.sweeps) + len(self.sizes)
        for sweep in self.sweeps:
            spacings = sweep.streams
            numbers = {None: 0} | {stream: k for k, stream in enumerate(spacings, len(streams) + 1)}
            sweeps.append(
                f"{{{sweep.stage},{len(streams)},{len(spacings)},{len(pieces)},{len(sweep.pieces)}}},"
            )
            for stream, spacing in spacings.items():
                streams.append(f"{{{len(sweeps) - 1},{stream.slot},{spacing},{place}}},")
                place += len(stream.numbers)
            for number, accesses in sweep.pieces:
                pieces.append(
                    f"{{{number},{len(accesses)},{{{','.join(str(numbers[s]) for s in accesses)}}}}},"
                )
        return {
            "SWEEPS": "".join(sweeps),
            "STREAMS": "".join(streams),
            "PIECES": "".join(pieces),
            "ACCESSES": str(self.accesses),
        }

    def numbers(self) -> list[int]:
        """The kernel's run-time arguments."""
        streams = (stream for sweep in self.sweeps for stream in sweep.streams)
        addresses = [number for stream in streams for number in stream.numbers]
        return [*(sweep.length for sweep in self.sweeps), *self.sizes, *addresses]


def plan_sweeps(space: Space, lengths: Mapping[int, int]) -> Sweeps:
    """`lengths` has the length of each operand that is present, by slot."""
    parts, reads = space.kernel.parts, len(space.kernel.reads)
    assert parts
    sweeps: dict[tuple[int, int], Sweep] = {}
    moved: set[int] = set()  # the lengths of the operands that a storing pass does not take in order
    stores = [[slot for slot, *_ in pass_.accesses if slot >= reads] for pass_ in parts.passes]
    first_storing = sum(not slots for slots in stores)
    for number, pass_ in enumerate(parts.passes):
        if stores[number] and lengths.keys().isdisjoint(stores[number]):
            continue
        stage, cutter = min(number, first_storing), _Cutter(pass_.accesses, space.windows, lengths)
        pieces = [*itertools.islice(cutter.pieces(range(space.lengths[pass_.length])), _MOST_PIECES + 1)]
        if len(pieces) > _MOST_PIECES:
            raise ValueError(f"{space.op.name}: its slices cut a row into more than {_MOST_PIECES} pieces")
        if stores[number]:
            moved |= {lengths[slot] for slot in pass_.gathers if slot in lengths}
            moved |= {
                lengths[s.slot] for at, streams in pieces for s in streams if s and _is_moved(s, at, lengths)
            }
        for positions, streams in cutter.merged(pieces) if len(pieces) > _FEW_PIECES else pieces:
            key = stage, len(positions)
            sweeps.setdefault(key, Sweep(*key, [])).pieces.append(Piece(number, streams))
    accesses = max((len(pass_.accesses) for pass_ in parts.passes), default=0)
    sizes = [space.lengths[index] for index in parts.sizes]
    scatters = [(space.lengths[count], space.lengths[whole]) for count, whole in parts.scatters]
    in_place = moved.isdisjoint(length for slot, length in lengths.items() if slot >= reads)
    return Sweeps([*sweeps.values()], sizes, accesses, scatters, in_place)


def _is_moved(stream: Stream, positions: range, lengths: Mapping[int, int]) -> bool:
    is_whole_row = (stream.step, stream.offset, len(positions)) == (1, 0, lengths.get(stream.slot))
    return stream.slot in lengths and not is_whole_row


_Cut = tuple[range, tuple[Stream | None, ...]]  # a piece's positions in its pass, and its streams


class _Cutter(NamedTuple):
    """Cuts one pass into pieces."""

    accesses: Sequence[tuple[int, ...]]
    windows: Sequence[Window]
    lengths: Mapping[int, int]

    def pieces(self, whole: range, is_merged: bool = False) -> Iterator[_Cut]:
        """A merged piece is cut only where the steps of windows ask for it."""
        pending = [whole]
        while pending:
            positions, streams = pending.pop(), []
            for slot, *path in self.accesses if positions else ():
                found = self._follow(slot, path, positions, is_merged)
                if isinstance(found, list):
                    pending += [positions[cut] for cut in reversed(found)]
                    break
                streams.append(found)
            else:
                if positions:
                    yield positions, tuple(streams)

    def merged(self, pieces: Sequence[_Cut]) -> Iterator[_Cut]:
        spans: list[list[_Cut]] = []  # pieces whose elements alternate stay together
        end = 0
        for piece in sorted(pieces, key=lambda piece: piece[0].start):
            if piece[0].start >= end:
                spans.append([])
            spans[-1].append(piece)
            end = max(end, piece[0][-1] + 1)
        longest = sorted(spans, key=lambda span: -len(span[0][0]))[:_MOST_LONG_PIECES]
        kept = [span for span in longest if len(span[0][0]) >= _LONG_PIECE]
        for is_kept, neighbours in itertools.groupby(spans, kept.__contains__):
            run = [piece for span in neighbours for piece in span]
            whole = range(run[0][0].start, max(positions[-1] for positions, _ in run) + 1)
            yield from run if is_kept else self.pieces(whole, is_merged=True)

    def _follow(
        self, slot: int, path: Sequence[int], positions: range, is_merged: bool
    ) -> Stream | list[slice] | None:
        """The stream to which a path leads, or None, or the cuts to make if that varies."""
        if slot not in self.lengths and slot not in (COVERS, POSITION):
            return None
        offset, step, length = positions.start, positions.step, len(positions)
        inside = range(length)
        for move in path:
            start, stride, count, whole = self.windows[abs(move) - 1]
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
                first, stop = -((offset - low) // step), (high - offset) // step + 1
                if not is_merged:
                    cut = first if offset < low else stop
                    return [slice(cut), slice(cut, None)]
                inside = range(max(inside.start, first), min(inside.stop, stop))
            if length > 1 and step % stride:
                period = stride // math.gcd(step, stride)
                return [slice(first, None, period) for first in range(period)]
            if offset % stride or not inside:
                return None
            offset, step = offset // stride, step // stride
        bounds = (inside.start, inside.stop) if len(inside) < length else ()
        if slot == COVERS or self.lengths.get(slot) == 1:
            return Stream(slot, 0, 0, bounds if slot == COVERS else ())
        # A value that is out of range is never chosen. So bounds only keep a load within its operand.
        return Stream(slot, step if length > 1 else 0, offset, bounds if step and slot != POSITION else ())
