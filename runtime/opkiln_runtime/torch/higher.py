"""The derivatives of a backward, for PyTorch."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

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
    op, kernel = kernels.op, kernels.backward
    slots = [slot for slot in range(len(tensors)) if needed[slot]]
    indices = [index for index, grad in enumerate(incoming) if call.wanted[index] and grad is not None]
    operands = call.operands(op, tensors)
    space = space_of(kernel, [*map(outline, operands)], kernel_options(kernel, call.settings(op)))
    xp = _Tensors(next(tensor.device for tensor in tensors if tensor is not None), to_torch(space.real))

    def recompute(*sources: torch.Tensor) -> list[Any]:
        """The gradients, before each is summed to the shape of its input."""
        replaced = dict(zip(slots, sources, strict=True))
        again = Recomputation(
            xp, space, [replaced.get(*pair) for pair in enumerate(operands)], call.params(op)
        )
        return [again.whole(kernels.gradients[index](again)) for index in indices]

    given = Recomputation(xp, space, operands, ())
    weights = [given.whole(given.aligned(incoming[i], kernel.differentiated[i])) for i in indices]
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

    def __init__(self, device: torch.device, real: torch.dtype) -> None:
        self._device, self._real = device, real

    def ops(self, package: ModuleType) -> ModuleType:
        return package.torch

    def is_array(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def number(self, value: float) -> torch.Tensor:
        return torch.full((), value, dtype=torch.float64, device=self._device).to(self._real)

    def as_real(self, x: torch.Tensor) -> torch.Tensor:
        return x.to(self._real)

    def as_index(self, x: torch.Tensor) -> torch.Tensor:
        return x.to(torch.int64)

    def arange(self, count: int) -> torch.Tensor:
        return torch.arange(count, device=self._device)

    def reshape(self, x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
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
