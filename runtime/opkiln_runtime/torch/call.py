"""What a registered op takes beside its tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..core.spec.description import Axis, OpSpec, whole_number
from .layout import Settings

SCHEMA = "float[] numbers, int[]? dim, bool keepdim, ScalarType? dtype, str reduction, int[] wanted"


class Call(NamedTuple):
    numbers: list[float]  # for each input, its value if it is no tensor; then the params
    dim: list[int] | None
    keepdim: bool
    dtype: torch.dtype | None
    reduction: str
    wanted: list[bool]  # a backward's; otherwise empty. `torch.jit.trace` takes no list of bools.

    def operands(self, op: OpSpec, tensors: Sequence[Any]) -> list[Any]:
        """The tensors, with the inputs that are numbers in their places."""
        operands = list(tensors)
        for slot, read in enumerate(op.inputs):
            if tensors[slot] is None and read.default is None:
                operands[slot] = self.numbers[slot]
        return operands

    def params(self, op: OpSpec) -> tuple[float, ...]:
        return tuple(self.numbers[len(op.inputs) :])

    def settings(self, op: OpSpec) -> Settings:
        dim = None if self.dim is None else tuple(self.dim)
        one = dim[0] if dim and len(dim) == 1 and op.axis is not Axis.ANY else dim
        return one, self.keepdim, self.dtype, self.reduction, size_params(op, self.params(op))


def size_params(op: OpSpec, params: Sequence[float]) -> tuple[int, ...]:
    return tuple([whole_number(op.name, name, params[op.params.index(name)]) for name in op.size_params])


def describe(
    inputs: Sequence[Any], params: Sequence[float], settings: Settings, wanted: Sequence[bool] = ()
) -> tuple[list[Any], Call]:
    """The arguments of a registered op. Each input is a tensor, a float or None."""
    dim, keepdim, dtype, reduction, _ = settings
    tensors = [None if isinstance(value, float) else value for value in inputs]
    numbers = [value if isinstance(value, float) else 0.0 for value in inputs]
    dims = None if dim is None else list(dim) if isinstance(dim, tuple) else [dim]
    return tensors, Call([*numbers, *params], dims, keepdim, dtype, reduction, list(wanted))
