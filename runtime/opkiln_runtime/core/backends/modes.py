"""How a kernel reaches each operand. The names are those of `Mode` in each target's headers."""

from enum import StrEnum


class Mode(StrEnum):
    ABSENT = "ABSENT"  # reads as 0, and is not written
    VECTOR = "VECTOR"  # varies in the direction of the kernel's vectors
    SPLAT = "SPLAT"  # constant in that direction
    ADD = "ADD"  # a result that is summed over rows
    TOTAL = "TOTAL"  # a result that is summed along each row

    # Only on CUDA.
    NUMBER = "NUMBER"  # comes with the launch
    NUMBERING = "NUMBERING"  # has no memory: its addresses are the elements' indices
    BLOCK_SUM = "BLOCK_SUM"  # a per-row result that one block sums over all the rows
