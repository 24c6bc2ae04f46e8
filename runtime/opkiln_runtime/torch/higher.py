"""Derivatives of a backward.

As on the tape, a backward gets its value from its fused kernel, and is computed a second time, from ops that
have gradients, only when that value is differentiated. The functions that do so are those of the op's module.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch

from ..kernel import Kernels
from .call import Call
from .layout import kernel_options, outline, sizes, space_of, to_torch


def gradients(
    kernels: Kernels, tensors: Sequence[Any], call: Call, incoming: Sequence[Any], needed: Sequence[bool]
) -> list[Any]:
    """The gradient of each of a backward's operands, given those of its results."""
    slots = [slot for slot in range(len(tensors)) if needed[slot]]
    places = [place for place, grad in enumerate(incoming) if call.wanted[place] and grad is not None]

    def slopes(*sources: torch.Tensor) -> list[Any]:
        """The gradients, before each is summed to the shape of its input."""
        replaced = dict(zip(slots, sources, strict=True))
        again = _Recomputation(kernels, [replaced.get(*pair) for pair in enumerate(tensors)], call)
        return [again.whole(_over_torch(kernels.gradients[place])(again)) for place in places]

    spread = _Recomputation(kernels, tensors, call)
    weights = [spread.whole(spread.aligned(incoming[p], kernels.backward.floats[p])) for p in places]
    found = dict(zip(slots, _pull_back(slopes, [tensors[slot] for slot in slots], weights), strict=True))
    return [found.get(slot) for slot in range(len(tensors))]


def _pull_back(function: Callable[..., Any], sources: Sequence[Any], weights: list[Any]) -> Sequence[Any]:
    if torch._C._are_functorch_transforms_active():
        return torch.func.vjp(function, *sources)[1](weights)
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        # An alias takes only the gradient that reaches it here, even if one source was computed from another.
        aliases = [source.view_as(source) for source in sources]
        aliases = [alias if alias.requires_grad else alias.detach().requires_grad_() for alias in aliases]
        pairs = [pair for pair in zip(function(*aliases), weights, strict=True) if pair[0].requires_grad]
    if not pairs:
        return [None] * len(sources)
    results, weights = map(list, zip(*pairs, strict=True))
    return torch.autograd.grad(results, aliases, weights, create_graph=is_recorded, allow_unused=True)


def _over_torch(function: Any) -> Any:
    """The same function, calling `opkiln.torch`'s ops where it calls `opkiln`'s."""
    names = function.__globals__
    return (
        FunctionType(function.__code__, {**names, "_ok": names["_ok"].torch}) if "_ok" in names else function
    )


class _Recomputation:
    """The runtime's `Recomputation`, over PyTorch's tensors."""

    def __init__(self, kernels: Kernels, tensors: Sequence[Any], call: Call) -> None:
        op, kernel = kernels.op, kernels.backward
        self._reads, self._operands, self._params = kernel.reads, call.operands(op, tensors), call.params(op)
        outlines = [outline(value) for value in self._operands]
        self._space = space_of(kernel, outlines, kernel_options(kernel, call.settings(op), None))
        self._shape, self._rows = sizes(self._space.shape), self._space.row_axes
        self._width = math.prod(self._shape[axis] for axis in self._rows)
        self._real = to_torch(self._space.real)
        self._device = next(tensor.device for tensor in tensors if tensor is not None)

    def number(self, value: Any) -> Any:
        return torch.full((), value, dtype=torch.float64, device=self._device).to(self._real)

    def param(self, place: int) -> Any:
        return self.number(self._params[place])

    def operand(self, slot: int) -> Any:
        value, role, space = self._operands[slot], self._reads[slot], self._space
        if isinstance(value, torch.Tensor):
            return self.aligned(value.to(self._real), slot)
        if role.kind == "count":
            return self.number(math.prod(sizes(space.unreduced(space.op.results[0].per_row).shape)))
        return self.number((role.default or 0) if value is None else value)

    def aligned(self, tensor: Any, slot: int) -> Any:
        """A tensor with the shape of an operand, reshaped to broadcast as that operand does."""
        along = dict(zip(self._space.places[slot].axes, tensor.shape, strict=True))
        return tensor.reshape([along.get(axis, 1) for axis in range(len(self._shape))])

    def given(self, slot: int) -> Any:
        is_count = self._reads[slot].kind == "count"
        return (
            self.number(self._space.reduction == "mean" if is_count else self._operands[slot] is not None)
            != 0
        )

    def width(self) -> Any:
        return self.number(self._width)

    def position(self) -> Any:
        return self._positions().to(self._real)

    def picked(self, slot: int) -> Any:
        return self._positions() == self._index(slot)

    def in_row(self, slot: int) -> Any:
        return (self._index(slot) >= 0) & (self._index(slot) < self._width)

    def sum(self, x: Any) -> Any:
        return self._reduce(torch.sum, x)

    def max(self, x: Any) -> Any:
        return self._reduce(torch.amax, x)

    def min(self, x: Any) -> Any:
        return self._reduce(torch.amin, x)

    def whole(self, x: Any) -> Any:
        return self._tensor(x).expand(self._shape)

    def detached(self, x: Any) -> Any:
        return self._tensor(x).detach()

    def per_row(self, x: Any) -> Any:
        return self._tensor(x).expand(sizes(self._space.rows(keepdims=True).shape))

    def written(self, backward: Callable[..., Sequence[Any]], value: Any, *arguments: Any) -> Any:
        """The value of an inlined op, with its written gradients in `arguments` beside the derived ones."""
        parts = partial(_over_torch(backward), self)
        return _Written.apply(parts, value, *map(self._tensor, arguments))  # type: ignore[no-untyped-call]

    def _tensor(self, x: Any) -> Any:
        return x if isinstance(x, torch.Tensor) else self.number(x)

    def _reduce(self, function: Callable[..., Any], x: Any) -> Any:
        x = self.whole(x)
        if self._width == 0:  # nothing reads the result, but PyTorch refuses the maximum of no values
            function = torch.sum
        return function(x, self._rows, keepdim=True) if self._rows else x

    def _index(self, slot: int) -> Any:
        return self.aligned(self._operands[slot].to(torch.int64), slot)

    def _positions(self) -> Any:
        shape = [size if axis in self._rows else 1 for axis, size in enumerate(self._shape)]
        return torch.arange(self._width, device=self._device).reshape(shape)


class _Written(torch.autograd.Function):
    @staticmethod
    def forward(parts: Any, value: Any, *inputs: Any) -> Any:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.parts = inputs[0]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        inputs = ctx.saved_tensors
        pairs = zip(ctx.parts(grad, *inputs), inputs, strict=True)
        return None, grad, *(None if part is None else part.sum_to_size(x.shape) for part, x in pairs)

    generate_vmap_rule = True
