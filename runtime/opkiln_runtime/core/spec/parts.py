"""How a generated module describes an op that takes or joins parts of rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

Size: TypeAlias = Any  # an int, or one of PyTorch's symbolic sizes

# The positions `start + step * i`, for i below `count`, in a row of length `whole`.
Window: TypeAlias = tuple[Size, int, Size, Size]
Measures: TypeAlias = tuple[list[Size], list[Window]]  # lengths, of which the results' come first

# An access with one of these for its slot loads nothing. It gives whether it is in range, or its position.
COVERS, POSITION = -1, -2


class Pass(NamedTuple):
    """One loop over a row. It loads and stores through its accesses, which it refers to by index.

    An access is a slot and then a path of windows, which count from 1. A positive one takes a part of a
    longer row. A negative one puts a shorter row into a part of this one, and is out of range outside
    that part.
    """

    length: int  # an index into the lengths
    accesses: Sequence[tuple[int, ...]]
    gathers: Sequence[int] = ()  # the slots that it reads at positions which it computes


class Parts(NamedTuple):
    measure: Callable[..., Measures]  # of `Rows`, the inputs' lengths and the size params
    passes: Sequence[Pass]
    sizes: Sequence[int]  # the lengths that the kernel's arithmetic reads
    classes: Mapping[int, int]  # for the slot of an index, the length of the row that it indexes
    scatters: Sequence[tuple[int, int]] = ()  # the lengths of each one's terms and of its row


class Rows:
    """The arithmetic of lengths, for one op's `measure`."""

    def __init__(self, op: str, step: Size = 1) -> None:
        """`step` is how far apart a row's neighbours are in C order."""
        self._op, self.step = op, step

    def meet(self, *lengths: Size) -> Size:
        common = lengths[0]
        for length in lengths[1:]:
            if common == 1:
                common = length
            elif length != 1 and length != common:
                raise ValueError(
                    f"{self._op}: rows that meet in a step must have one length, or 1, "
                    f"got lengths {common} and {length}"
                )
        return common

    def bound(self, index: Size, length: Size) -> Size:
        """An end of a slice, by Python's rules."""
        return max(index + length, 0) if index < 0 else min(index, length)

    def steps(self, first: Size, last: Size, step: int) -> Size:
        return max((last - first + (step - 1)) // step, 0)

    def split(self, length: Size, parts: int) -> Size:
        if length % parts != 0:
            raise ValueError(f"{self._op}: a row of length {length} cannot be split into {parts} equal parts")
        return length // parts

    def nonempty(self, length: Size) -> Size:
        if length == 0:
            raise ValueError(f"{self._op}: argmax and argmin need a row with elements, got length 0")
        return length
