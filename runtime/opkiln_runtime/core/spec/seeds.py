"""Seeds for the ops that draw random numbers."""

import functools
import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from .description import kind_of


@functools.cache
def _stream() -> "np.random.PCG64":
    return np.random.PCG64()  # from the system's entropy


_is_seeded = False


def _forget_in_child() -> None:
    """Workers must not repeat each other's draws, unless the user has chosen a seed."""
    if not _is_seeded:
        _stream.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


def manual_seed(seed: int) -> None:
    """Resets the stream from which ops take a seed when they are given none."""
    global _is_seeded
    _stream().state = np.random.PCG64(checked_seed("manual_seed", seed)).state
    _is_seeded = True


def fresh_seed() -> int:
    return int(_stream().random_raw())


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


def philox_bits(key: Sequence[Any], stream: int, index: Any) -> Any:
    """The 32 bits that the kernels draw at each index, on the int64 arrays of NumPy, CuPy or PyTorch."""
    word = 0xFFFFFFFF
    (low, high), (a, b, c, d) = key, (index >> 2 & word, index >> 34, stream + 0 * index, 0)
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57  # they wrap into the sign, which the masks undo
        a, b, c, d = (
            (second >> 32 ^ b ^ low) & word,
            second & word,
            (first >> 32 ^ d ^ high) & word,
            first & word,
        )
        low, high = low + 0x9E3779B9, high + 0xBB67AE85
    return sum(bits * (index & 3 == lane) for lane, bits in enumerate((a, b, c, d)))
