"""Gives each virtual register a slot in a warp's frame."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

LANES = 32


@dataclass(eq=False, slots=True)
class Register:
    width: int  # bytes per lane: 4, also for predicates and narrower types, or 8
    constant: int | None = None
    slot: int = -1


class UsesRegisters(Protocol):
    registers: list[Register]
    written: int


def assign_slots(steps: Sequence[UsesRegisters], block_starts: Collection[int]) -> tuple[bytes, int]:
    """Set every register's slot. Returns the constants, which start the frame, and the frame's size.

    PTX names thousands of registers. Those that live inside one basic block share slots, which keeps the
    frame small enough for the host's cache.
    """
    home: dict[Register, int | None] = {}  # the one block that a register lives in, if there is one
    last_use: dict[Register, int] = {}
    block = 0
    for index, step in enumerate(steps):
        if index in block_starts:
            block = index
        for register in step.registers[step.written :]:
            if home.get(register) != block:
                home[register] = None
            last_use[register] = index
        for register in step.registers[: step.written]:
            if home.setdefault(register, block) != block:
                home[register] = None
            last_use[register] = index

    constants = bytearray()
    for register in home:
        if register.constant is not None:
            register.slot = len(constants)
            constants += register.constant.to_bytes(register.width, "little") * LANES

    size = len(constants)
    free: dict[int, list[int]] = {4: [], 8: []}
    for index, step in enumerate(steps):
        for register in step.registers:
            if register.slot >= 0:
                continue
            if home[register] is not None and free[register.width]:
                register.slot = free[register.width].pop()
            else:
                register.slot = size
                size += register.width * LANES
        for register in step.registers:
            if last_use[register] == index and home[register] is not None:
                free[register.width].append(register.slot)
                last_use[register] = -1
    return bytes(constants), size
