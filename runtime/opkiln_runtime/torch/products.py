"""Which of PyTorch's two BLAS libraries multiplies float32 matrices on the CPU."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from . import private

# Below these, its set-up costs more than it saves: rows and columns, and with fewer rows a weight's elements.
_FEWEST_FOR_ONEDNN, _LARGE_WEIGHT = 64, 1 << 18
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
        and x.shape[:-1].numel() >= (1 if weight.numel() >= _LARGE_WEIGHT else _FEWEST_FOR_ONEDNN)
        and onednn_is_faster()
        and bool(torch.backends.mkldnn.enabled)
        and x.dtype == weight.dtype == torch.float32
        and x.shape[-1] == weight.shape[1]
        and min(weight.shape) >= _FEWEST_FOR_ONEDNN
        and (weight.is_contiguous() or weight.T.is_contiguous())
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. oneDNN has no gradient, so it is used only where none is recorded."""
    if not torch.is_grad_enabled() and suits_onednn(x, weight):
        return private.onednn_linear(x, weight, None if bias is None else bias.contiguous(), "none", [], "")
    return F.linear(x, weight, bias)
