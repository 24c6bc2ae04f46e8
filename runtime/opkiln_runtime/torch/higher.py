"""The higher derivatives that have no kernel, on PyTorch's tensors."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from ..core.spec.dtypes import DType
from ..core.spec.hints import Shape
from ..core.spec.orders import Order
from ..tape.transforms.recomputation import Function, Gradients, unfused
from . import private
from .call import Call
from .layout import kernel_options, outline, sizes, space_of, to_torch


def gradients(order: Order, tensors: Sequence[Any], call: Call, slots: Sequence[int]) -> Gradients:
    """The gradients in those slots, given the operands of that order."""
    op, kernel = order.kernels.op, order.kernels.backward
    present = [tensor for tensor in tensors if tensor is not None]
    operands = call.operands(op, tensors)
    outlines = [*map(outline, operands[: len(kernel.reads)])]
    space = space_of(kernel, outlines, kernel_options(kernel, call.settings(op)))
    has_history = private.functorch_is_active() or any(tensor.requires_grad for tensor in present)
    with torch.set_grad_enabled(has_history and torch.is_grad_enabled()):
        return unfused(_Tensors(present[0].device), order, space, operands, call.params(op), slots)


class _Tensors:
    """The `Namespace` of PyTorch's tensors."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def ops(self, package: ModuleType) -> ModuleType:
        return package.torch

    def is_array(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def number(self, value: float, dtype: DType) -> torch.Tensor:
        [number] = sizes([value])
        return torch.full((), number, dtype=torch.float64, device=self._device).to(to_torch(dtype))

    def astype(self, x: torch.Tensor, dtype: DType) -> torch.Tensor:
        return x.to(to_torch(dtype))

    def integers(self, x: torch.Tensor) -> torch.Tensor:
        return x.to(torch.int64)

    def constant(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def numbering(self, shape: Shape) -> torch.Tensor:
        return torch.arange(math.prod(sizes(shape)), device=self._device).reshape(sizes(shape))

    def take(self, x: torch.Tensor, axis: int, part: slice) -> torch.Tensor:
        return x[(*[slice(None)] * axis, slice(*sizes([part.start, part.stop, part.step])))]

    def put(self, x: torch.Tensor, axis: int, part: slice, shape: Shape) -> torch.Tensor:
        zeros = x.new_zeros(sizes(shape))
        return zeros.slice_scatter(x, axis, *sizes([part.start, part.stop, part.step]))

    def reshape(self, x: torch.Tensor, shape: Shape) -> torch.Tensor:
        return x.reshape(sizes(shape))

    def broadcast_to(self, x: torch.Tensor, shape: Shape) -> torch.Tensor:
        return x.expand(sizes(shape))

    def reduce(self, name: str, x: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
        # Nothing reads the maximum of an empty row, but PyTorch refuses to take it.
        is_sum = name == "sum" or any(x.shape[axis] == 0 for axis in axes)
        return getattr(torch, "sum" if is_sum else f"a{name}")(x, axes, keepdim=True) if axes else x

    def with_backward(self, backward: Function, value: Any, inputs: Sequence[Any]) -> Any:
        return _WrittenBackward.apply(backward, value, *inputs)  # type: ignore[no-untyped-call]

    def pull_back(self, function: Function, sources: Sequence[Any], weights: Sequence[Any]) -> Gradients:
        if private.functorch_is_active():
            return torch.func.vjp(lambda *given: [*function(*given)], *sources)[1]([*weights])
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad():
            # An alias takes only the gradient that reaches it here, even if one source comes from another.
            aliases = [source.view_as(source) for source in sources]
            aliases = [alias if alias.requires_grad else alias.detach().requires_grad_() for alias in aliases]
            results = function(*aliases)
        pairs = [(y, w) for y, w in zip(results, weights, strict=True) if y is not None and y.requires_grad]
        if not pairs:
            return [None] * len(sources)
        results, weights = zip(*pairs, strict=True)
        return torch.autograd.grad(results, aliases, weights, create_graph=is_recorded, allow_unused=True)


class _WrittenBackward(torch.autograd.Function):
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
