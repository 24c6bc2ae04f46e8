"""A gated MLP's plain `nn.Linear`s: the last one saves no input, and all use the CPU's faster BLAS."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Module
from torch.nn.utils.parametrize import is_parametrized

from ..torch import private
from .forms import is_autocast, is_hooked, is_plain_float

_LINEAR_FORWARD = Linear.forward
_FEWEST_FOR_ONEDNN = 64  # rows and columns. Below this, its set-up costs more than it saves.


def project(layer: Module, x: Tensor) -> Tensor:
    """`layer(x)`."""
    if x.is_cpu and _is_plain_linear(layer) and not is_autocast(x) and _suits_onednn(x, layer.weight):
        return _Linear.apply(x, layer.weight, layer.bias, lambda x: x, x)  # type: ignore[no-untyped-call]
    return layer(x)


def project_product(layer: Module, multiply: Callable[..., Tensor], *parts: Tensor) -> Tensor:
    """`layer(multiply(*parts))`. The backward recomputes the product, a third of what an MLP saves."""
    x = multiply(*parts)
    if not (torch.is_grad_enabled() and _is_plain_linear(layer) and layer.weight.requires_grad):
        return project(layer, x)
    weight: Tensor = layer.weight
    bias: Tensor | None = layer.bias
    if is_autocast(x):
        if x.dtype != torch.get_autocast_dtype(x.device.type) or weight.dtype == torch.float64:
            return layer(x)
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    return _Linear.apply(x, weight, bias, multiply, *parts)  # type: ignore[no-untyped-call]


def _is_plain_linear(layer: Module) -> TypeGuard[Linear]:
    """Whether calling it is just `F.linear`, with no hook, tracer or transform to see the call."""
    return (
        private.is_eager()
        and type(layer).forward is _LINEAR_FORWARD
        and not (is_hooked(layer) or is_parametrized(layer))
        and is_plain_float(layer.weight)
    )


class _Linear(torch.autograd.Function):
    """`F.linear(x, weight, bias)`, which saves `parts` in place of x, and recomputes x from them."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        recompute: Callable[..., Tensor],
        *parts: Tensor,
    ) -> Tensor:
        wants_x, wants_weight = ctx.needs_input_grad[:2]
        ctx.recompute = recompute
        ctx.save_for_backward(weight if wants_x else None, *(parts if wants_weight else ()))
        return _linear(x, weight, bias).detach()  # autograd forbids changing a returned view in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *parts = ctx.saved_tensors
        found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        rows = _rows(grad)
        if ctx.needs_input_grad[0]:
            found[0] = _linear(grad, weight.T)
        if ctx.needs_input_grad[1]:
            found[1] = _linear(rows.T, _rows(ctx.recompute(*parts)).T)
        if ctx.needs_input_grad[2]:
            found[2] = rows.sum(0)
        return tuple(found)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _suits_onednn(x, weight) and private.is_eager() and not torch.is_grad_enabled():
        return private.onednn_linear(x, weight, None if bias is None else bias.contiguous(), "none", [], "")
    return F.linear(x, weight, bias)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        x.is_cpu
        and onednn_is_faster()
        and bool(torch.backends.mkldnn.enabled)
        and x.dtype == weight.dtype == torch.float32
        and x.ndim > 1
        and x.shape[-1] == weight.shape[1]
        and min(x.shape[:-1].numel(), *weight.shape) >= _FEWEST_FOR_ONEDNN
        and (weight.is_contiguous() or weight.T.is_contiguous())
    )


@cache
def onednn_is_faster() -> bool:
    """PyTorch multiplies float32 with MKL, which does not use AVX-512 on AMD's CPUs. Its oneDNN does."""
    return (
        private.onednn_linear is not None
        and torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and private.cpu_capabilities().get("cpu_name", "").startswith("AMD")
    )
