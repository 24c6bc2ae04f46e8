"""The derivatives of a backward, for PyTorch."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from ..spec.dtypes import DType
from ..spec.hints import Shape
from ..spec.kernel import OpKernels
from ..transforms.recomputation import Recomputation, WrittenBackward
from . import private
from .call import Call
from .layout import kernel_options, outline, sizes, space_of, to_torch


def gradients(
    kernels: OpKernels, tensors: Sequence[Any], call: Call, incoming: Sequence[Any], needed: Sequence[bool]
) -> list[Any]:
    """The gradient of each of a backward's operands, given those of its results."""
    op, kernel, places = kernels.op, kernels.backward, kernels.backward.differentiated
    slots = [slot for slot in range(len(tensors)) if needed[slot]]
    indices = [index for index, grad in enumerate(incoming) if call.wanted[index] and grad is not None]
    operands = call.operands(op, tensors)
    space = space_of(kernel, [*map(outline, operands)], kernel_options(kernel, call.settings(op)))
    xp = _Tensors(next(tensor.device for tensor in tensors if tensor is not None))

    def recompute(*sources: torch.Tensor) -> list[Any]:
        """The gradients, before each is summed to the shape of its input."""
        replaced = dict(zip(slots, sources, strict=True))
        again = Recomputation(
            xp, space, [replaced.get(*pair) for pair in enumerate(operands)], call.params(op)
        )
        return [again.spread(kernels.gradients[i](again), places[i]) for i in indices]

    given = Recomputation(xp, space, operands, ())
    weights = [given.spread(given.aligned(incoming[i], places[i]), places[i]) for i in indices]
    found = dict(zip(slots, _pull_back(recompute, [tensors[slot] for slot in slots], weights), strict=True))
    return [found.get(slot) for slot in range(len(tensors))]


def _pull_back(function: Callable[..., Any], sources: Sequence[Any], weights: list[Any]) -> Sequence[Any]:
    if private.functorch_is_active():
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

    def with_backward(self, backward: WrittenBackward, value: Any, inputs: Sequence[Any]) -> Any:
        return _Written.apply(backward, value, *inputs)  # type: ignore[no-untyped-call]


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
