"""The reference for `rand()`: Philox4x32-10, on NumPy's integers."""

import numpy as np

from .arithmetic import Array

SEED = 0xC0FFEE15_600DF00D  # of every call. Both of its halves count.
_WORD = 0xFFFFFFFF


def draws(indices: Array, stream: int) -> Array:
    """The draws of the elements at these indices. Four neighbours share a block, and take a word each."""
    blocks = (indices // 4).astype(np.uint64)
    a, b, c, d = blocks & _WORD, blocks >> 32, np.full_like(blocks, stream), np.zeros_like(blocks)
    low, high = SEED & _WORD, SEED >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (second >> 32) ^ b ^ low, second & _WORD, (first >> 32) ^ d ^ high, first & _WORD
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    return (np.choose(indices % 4, [a, b, c, d]) >> 8) * 2.0**-24
