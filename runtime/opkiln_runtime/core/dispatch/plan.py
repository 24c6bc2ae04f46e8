"""A call that has been checked and compiled. It serves later calls whose operands have the same layouts."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..backends.cpu.structs import Hazard
from ..backends.executable import Executable
from ..spec.buffers import AbstractOperand, Layout, span
from ..spec.hints import Array

Allocator = Callable[[], Array]


class Plan(NamedTuple):
    """launcher/calls.h reads the first three fields."""

    native: bytes | None
    allocators: tuple[Allocator | None, ...]  # for each result; None if it is not wanted
    packed_hazards: bytes
    hazards: list[Hazard]
    executable: Executable
    device: int
    classes: Callable[[int], int]  # the length of the row in which the index in a slot picks
    defaults: list[tuple[int, float]]  # the slot and the value of each operand that is None
    workspace: Allocator | None
    resize: "Callable[[Any], Plan] | None" = None  # in a size class's plan, gives that of a call in the class


def find_hazards(
    operands: Sequence[AbstractOperand], outs: Sequence[AbstractOperand], in_place: bool
) -> list[Hazard]:
    layouts = {slot: o for slot, o in enumerate((*operands, *outs)) if type(o) is Layout and o.bytes}
    spans = {slot: span(o.shape, o.strides, o.dtype.itemsize) for slot, o in layouts.items()}

    def may_coincide(out: int, other: int) -> bool:
        alike = layouts[out][:2] == layouts[other][:2] and spans[out] == spans[other]
        return in_place and alike and other < len(operands)

    return [
        Hazard(out, other, start - high, end - low, may_coincide(out, other))
        for out, (low, high) in spans.items()
        for other, (start, end) in spans.items()
        if out >= len(operands) and other < out
    ]


def overlaps(hazards: Sequence[Hazard], addresses: Sequence[float]) -> bool:
    for out, other, low, high, may_coincide in hazards:
        apart = addresses[out] - addresses[other]
        if low < apart < high and (apart or not may_coincide):
            return True
    return False
