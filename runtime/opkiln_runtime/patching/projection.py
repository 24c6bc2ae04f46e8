"""Matrix products: they use the CPU's faster BLAS, and one that follows a gate does not save its input."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Module

from ..torch import private, products
from .forms import Form, Ops, calls, count, form_of, is_autocast, is_hooked, is_plain_float

ONEDNN = "oneDNN"
_LINEAR_FORWARD = Linear.forward


@dataclass(frozen=True, eq=False)
class Projection(Form):
    """A linear layer. It calls no op, and is swapped only on some CPUs, so `patch` does not list it."""

    @property
    def op_names(self) -> tuple[str, ...]:
        return ()

    def members(self, base: type[Module]) -> dict[str, object]:
        original, is_transposed = base.forward, not issubclass(base, Linear)

        @functools.wraps(original)
        def forward(layer: Any, /, *args: Any, **keywords: Any) -> Any:
            x, weight = args[0] if len(args) == 1 else None, _weight(layer)
            if private.is_eager() and is_plain_float(x) and is_plain_float(weight):
                weight = weight.T if is_transposed else weight
                if products.suits_onednn(x, weight) and not is_autocast(x) and base.forward is original:
                    count(calls, layer, ONEDNN)
                    return (multiply if torch.is_grad_enabled() else products.linear)(x, weight, layer.bias)
            return base.forward(layer, *args, **keywords)

        return {"forward": forward}


_PROJECTION = Projection(products.linear)


def recognise(module: Module, ops: Ops) -> Projection | None:
    cls = type(module)
    is_linear = cls is Linear and cls.forward is _LINEAR_FORWARD
    is_gpt2s = (cls.__module__, cls.__name__) == ("transformers.pytorch_utils", "Conv1D")
    return _PROJECTION if (is_linear or is_gpt2s) and products.onednn_is_faster() else None


def is_linear(layer: Module) -> TypeGuard[Linear]:
    is_swapped = isinstance(layer, Linear) and isinstance(form_of(layer), Projection)
    return (Linear if is_swapped else type(layer)).forward is _LINEAR_FORWARD


def _weight(layer: Module) -> Tensor | None:
    """None if it is parametrized, since reading it would then compute it a second time."""
    return layer._parameters.get("weight")


def project_product(layer: Any, gate: Callable[..., Tensor], *parts: Tensor) -> Tensor:
    """`layer(gate(*parts))`. The backward recomputes the gate's result, a third of what an MLP saves."""
    x = gate(*parts)
    is_plain = is_linear(layer) and is_plain_float(_weight(layer)) and not is_hooked(layer)
    if not (torch.is_grad_enabled() and private.is_eager() and is_plain):
        return layer(x)
    weight: Tensor = layer.weight
    bias: Tensor | None = layer.bias
    if is_autocast(x):
        if x.dtype != torch.get_autocast_dtype(x.device.type) or weight.dtype == torch.float64:
            return layer(x)
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    if products.suits_onednn(x, weight):
        count(calls, layer, ONEDNN)
    return multiply(x, weight, bias, made_by=(gate, *parts))


def multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor | None = None, made_by: tuple[Any, ...] = ()
) -> Tensor:
    """`F.linear`, or with `ends` one for each expert, whose rows of x end there.

    `made_by` is a function and its arguments. They are saved in place of x, and make it again.
    """
    return _Linear.apply(x, weight, bias, ends, *(made_by or (lambda x: x, x)))  # type: ignore[no-untyped-call]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, ends: Any, make: Any, *parts: Tensor
    ) -> Tensor:
        wants_x, wants_weight = ctx.needs_input_grad[:2]
        ctx.ends, ctx.make, ctx.is_transposed = ends, make, weight.stride(-1) != 1
        ctx.save_for_backward(weight if wants_x else None, *(parts if wants_weight else ()))
        return _linear(x, weight, bias, ends).detach()  # autograd forbids changing a returned view in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *parts = ctx.saved_tensors
        found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        rows = _rows(grad)
        if ctx.needs_input_grad[0]:
            found[0] = _linear(grad, weight.mT, None, ctx.ends)
        if ctx.needs_input_grad[1]:  # in the weight's layout, or autograd would copy it
            x = _rows(ctx.make(*parts))
            found[1] = _outer(x, rows, ctx.ends).mT if ctx.is_transposed else _outer(rows, x, ctx.ends)
        if ctx.needs_input_grad[2]:
            found[2] = rows.sum(0)
        return tuple(found)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor | None) -> Tensor:
    if ends is None:
        return products.linear(x, weight, bias)
    if not _uses_onednn(x, weight[0]):
        return F.grouped_mm(x.contiguous(), weight.mT, offs=ends)
    result = x.new_empty(len(x), weight.shape[1])
    for rows, matrix in zip(_slices(ends), weight, strict=True):
        result[rows] = products.linear(x[rows], matrix)
    return result


def _outer(a: Tensor, b: Tensor, ends: Tensor | None) -> Tensor:
    """`a.T @ b`, or that of each expert's rows."""
    if ends is None:
        return products.linear(a.T, b.T)
    if not _uses_onednn(a.T, b.T):
        return F.grouped_mm(a.contiguous().T, b.contiguous(), offs=ends)
    result = a.new_empty(len(ends), a.shape[1], b.shape[1])
    for rows, matrix in zip(_slices(ends), result, strict=True):
        for start in range(0, len(matrix), products.BLOCK):
            block = slice(start, start + products.BLOCK)
            matrix[block] = products.linear(a[rows, block].T, b[rows].T)
    return result


def _uses_onednn(x: Tensor, weight: Tensor) -> bool:
    return not torch.is_grad_enabled() and products.suits_onednn(x, weight)


def _slices(ends: Tensor) -> list[slice]:
    return [slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()])]
