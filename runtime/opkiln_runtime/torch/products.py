"""Which of PyTorch's two BLAS libraries multiplies float32 matrices on the CPU."""

from functools import cache
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from . import private

# Below these, its set-up costs more than it saves: rows and columns, and a weight's elements.
_FEWEST_FOR_ONEDNN, _LARGE_WEIGHT = 64, 1 << 18
_MOST_TERMS = 384  # oneDNN adds longer runs of terms one by one than MKL does, which doubles the error
BLOCK = 1024  # rows or columns. oneDNN has no `out`, so it makes a large result in blocks.


@cache
def onednn_is_faster() -> bool:
    """PyTorch multiplies float32 with MKL, which does not use AVX-512 on AMD's CPUs. Its oneDNN does."""
    return (
        private.onednn_linear is not None
        and torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and private.cpu_capabilities().get("cpu_name", "").startswith("AMD")
    )


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        private.is_eager()
        and x.is_cpu
        and x.ndim > 1
        and _has_enough_rows(x.shape[:-1].numel(), weight)
        and onednn_is_faster()
        and bool(torch.backends.mkldnn.enabled)
        and x.dtype == weight.dtype == torch.float32
        and x.shape[-1] == weight.shape[1]
        and min(weight.shape) >= _FEWEST_FOR_ONEDNN
        and (weight.is_contiguous() or weight.T.is_contiguous())
    )


def _has_enough_rows(rows: int, weight: Tensor) -> bool:
    """Several rows must also repay the copies of the weight's parts, and a call for each."""
    if rows == 1:
        return weight.numel() >= _LARGE_WEIGHT
    return rows >= _FEWEST_FOR_ONEDNN * (1 if weight.numel() >= 16 * _LARGE_WEIGHT else 2)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. oneDNN has no gradient, so it is used only where none is recorded."""
    if torch.is_grad_enabled() or not suits_onednn(x, weight):
        return F.linear(x, weight, bias)
    bias, (columns, terms) = None if bias is None else bias.contiguous(), weight.shape
    if terms <= _MOST_TERMS or (x.numel() == terms and weight.is_contiguous()):  # one row is summed in lanes
        return private.onednn_linear.default(x, weight, bias, "none", [], "")
    rows, result = x.reshape(-1, terms), x.new_empty(*x.shape[:-1], columns)
    for top, left in product(range(0, len(rows), BLOCK), range(0, columns, BLOCK)):
        down, across = slice(top, top + BLOCK), slice(left, left + BLOCK)
        own_bias = None if bias is None else bias[across]
        result.view(-1, columns)[down, across] = _in_parts(rows[down], weight[across], own_bias)
    return result


def _in_parts(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    count = -(-x.shape[1] // _MOST_TERMS)
    pairs = (
        (a.contiguous(), b.contiguous() if b.stride(1) == 1 else b.T.contiguous().T)
        for a, b in zip(x.chunk(count, 1), weight.chunk(count, 1), strict=True)
    )
    total: Tensor = private.onednn_linear.default(*next(pairs), bias, "none", [], "")
    for a, b in pairs:
        total = private.onednn_linear.binary(a, total, b, None, "add")
    return total
