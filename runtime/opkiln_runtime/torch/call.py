"""A call's numbers and options as a `torch.library` op takes them.

A launcher takes options as a dict, with the keys that arrays have. On tensors its `dtype` is PyTorch's.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..core.jobs.space import Options
from ..core.spec.description import Axis, OpSpec, whole_number

SCHEMA = "float[] numbers, int[]? dim, bool keepdim, ScalarType? dtype, str reduction, int[] wanted"
SCHEMA += ", bool reverse"


class Call(NamedTuple):
    numbers: list[float]  # for each input, its value if it is no tensor; then the params
    dim: list[int] | None
    keepdim: bool
    dtype: torch.dtype | None
    reduction: str
    wanted: list[bool]  # empty for all. `torch.jit.trace` takes no list of bools.
    reverse: bool = False

    def unpack(
        self, op: OpSpec, tensors: Sequence[Any]
    ) -> tuple[tuple[Any, ...], tuple[float, ...], Options]:
        """The operands, the params and the options."""
        operands, params = list(tensors), tuple(self.numbers[len(op.inputs) :])
        for slot, read in enumerate(op.inputs):
            if tensors[slot] is None and read.default is None:
                operands[slot] = self.numbers[slot]
        dim = None if self.dim is None else tuple(self.dim)
        one = dim[0] if dim and len(dim) == 1 and op.axis is not Axis.ANY else dim
        options = options_of(op, params, one, self.keepdim, self.dtype, self.reduction, self.reverse)
        if self.wanted:
            options["wanted"] = tuple(map(bool, self.wanted))
        return tuple(operands), params, options


def pack(
    op: OpSpec, operands: Sequence[Any], params: Sequence[float], options: Options
) -> tuple[list[Any], Call]:
    """Each operand is a tensor, a float or None. Dynamo traces this."""
    tensors = [None if isinstance(value, float) else value for value in operands]
    numbers = [value if isinstance(value, float) else 0.0 for value in operands[: len(op.inputs)]]
    dim = options.get("axis")
    return tensors, Call(
        [*numbers, *[float(param) for param in params]],
        None if dim is None else list(dim) if isinstance(dim, tuple) else [dim],
        options.get("keepdims", False),
        options.get("dtype"),
        options.get("reduction", "none"),
        list(options.get("wanted", ())),
        options.get("reverse", False),
    )


def options_of(
    op: OpSpec,
    params: Sequence[float],
    dim: Any,
    keepdim: bool,
    dtype: torch.dtype | None,
    reduction: str,
    reverse: bool,
) -> dict[str, Any]:
    options: dict[str, Any] = {"axis": dim} if op.axis else {}
    if keepdim:
        options["keepdims"] = True
    if reverse:
        options["reverse"] = True
    if dtype is not None:
        options["dtype"] = dtype
    if op.loss:
        options["reduction"] = reduction
    if op.size_params:
        sizes = [whole_number(op.name, name, params[op.params.index(name)]) for name in op.size_params]
        options["sizes"] = tuple(sizes)
    return options
