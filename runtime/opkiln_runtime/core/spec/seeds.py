"""Seeds for the ops that draw random numbers."""

import operator
import os
from typing import Any

import numpy as np

from .description import kind_of

_stream: "np.random.PCG64 | None" = None  # made at first use, since `np.random` is slow to import


def manual_seed(seed: int) -> None:
    """Resets the stream from which ops take a seed when they are given none."""
    global _stream
    _stream = np.random.PCG64(checked_seed("manual_seed", seed))


def fresh_seed() -> int:
    global _stream
    _stream = _stream or np.random.PCG64()  # from the system's entropy
    return int(_stream.random_raw())


def _branch() -> None:
    global _stream
    _stream = _stream and _stream.spawn(1)[0]


# The nth forked child takes the nth stream that its parent's seed spawns. The parent spawns it too, to count
# it. So workers repeat neither each other nor an earlier epoch, and the parent's own draws do not change.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_branch, after_in_parent=lambda: _stream and _stream.spawn(1))


def checked_seed(op: str, seed: Any) -> int:
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= int(seed) < 2**64:
        got = repr(seed) if isinstance(seed, int | float | np.number) else kind_of(seed)
        raise ValueError(f"{op}: seed must be a whole number from 0 to 2**64 - 1, got {got}")
    return operator.index(seed)


def seed_operands(op: str, seed: Any) -> tuple[float, float, None]:
    """The seed's halves, each of which a float holds exactly, and None for the numbering operand."""
    if type(seed) is not int or not 0 <= seed < 2**64:
        seed = checked_seed(op, seed)
    return float(seed & 0xFFFFFFFF), float(seed >> 32), None
