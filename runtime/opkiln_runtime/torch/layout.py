"""The shapes, dtypes and memory order of a call's results: one rule for real tensors and for fake ones."""

import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from ..core.dispatch.arguments import check_dtype
from ..core.dispatch.arrays import require_one_device
from ..core.jobs.space import Options, Space, make_space
from ..core.spec import dtypes
from ..core.spec.buffers import ShapeDtype
from ..core.spec.description import InputSpec
from ..core.spec.dtypes import DType
from ..core.spec.kernel import Step
from . import private

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
NOT_TENSORS = frozenset({type(None), float, ShapeDtype})  # what else an operand may be


@cache
def to_numpy(dtype: torch.dtype) -> DType:
    parsed = dtypes.parse(str(dtype).removeprefix("torch."))  # imports ml_dtypes only for bfloat16
    return np.dtype(object) if parsed is None else parsed


def to_torch(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def common_device(op: str, reads: Sequence[InputSpec], operands: Sequence[Any]) -> torch.device:
    """Checks that a kernel can read each tensor, and that they are all in one place."""
    tensors = [pair for pair in zip(reads, operands, strict=False) if type(pair[1]) not in NOT_TENSORS]
    if not tensors:
        raise TypeError(f"{op}: at least one input must be a torch.Tensor, got only numbers")
    for read, tensor in tensors:
        if tensor.layout is not torch.strided or tensor.is_nested:
            got = "a nested tensor" if tensor.is_nested else tensor.layout
            raise TypeError(f"{op}: {read.name} must be a dense tensor, got {got}")
        check_dtype(op, read, to_numpy(tensor.dtype), tensor.dtype)
    require_one_device(op, "a tensor", [(read.name, tensor.device) for read, tensor in tensors])
    first, device = tensors[0][0].name, tensors[0][1].device
    if device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{op}: {first} must be on the CPU or on CUDA, got a tensor on {device}")
    return device


def have_one_shape(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Sizes that depend on data are taken to be equal, which the compiled code checks. Dynamo traces this."""
    if first.is_nested or second.is_nested:  # they have no shape, and `common_device` refuses them
        return True
    if first.ndim != second.ndim:
        return False
    if not torch.compiler.is_compiling() and type(first) in PLAIN_TENSORS and type(second) in PLAIN_TENSORS:
        # `torch.jit.trace` makes sizes tensors, and warns when they are compared.
        return first.is_same_size(second) if private.is_tracing() else first.shape == second.shape
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    for one, other in zip(first.shape, second.shape, strict=True):
        if guard_or_false(one != other):
            return False
        private.check(one == other)
    return True


def outline(value: Any) -> Any:
    """An operand as `Space` reads it."""
    if type(value) in NOT_TENSORS:
        return value
    return ShapeDtype(tuple(map(_comparable, value.shape)), to_numpy(value.dtype))


def space_of(step: Step, outlines: Sequence[Any], options: Options) -> Space:
    """Any operands that the outlines stop short of are absent."""
    if isinstance(dtype := options.get("dtype"), torch.dtype):
        options = {**options, "dtype": to_numpy(dtype)}
    try:
        return make_space(step, [*outlines, *[None] * (len(step.reads) - len(outlines))], options, True)
    except ValueError as error:
        raise ValueError(str(error).replace(": axis must", ": dim must")) from None


def sizes(shape: Sequence[Any]) -> tuple[Any, ...]:
    """A shape of a `Space` as PyTorch takes it."""
    return tuple(size.symbol if type(size) is _Symbolic else size for size in shape)


def empty_results(step: Step, operands: Sequence[Any], options: Options) -> Any:
    """What `run` gives, without the values: for fake tensors, and those on the meta device."""
    device = common_device(step.op.name, step.reads, operands)
    space = space_of(step, [*map(outline, operands)], options)
    strides = [None if type(v) in NOT_TENSORS else [*map(_comparable, v.stride())] for v in operands]
    results = tuple(
        output
        and torch.empty_permuted(
            sizes(output.placed.shape),
            space.result_order(output.placed, strides),
            dtype=to_torch(output.dtype),
            device=device,
        )
        for output in space.outputs()
    )
    return results if len(results) > 1 else results[0]


def _comparable(size: Any) -> Any:
    return size if type(size) is int else _Symbolic(size)


def _on_symbols(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator of `_Symbolic`, and its reflection."""
    return (
        lambda self, other: _comparable(function(*sizes([self, other]))),
        lambda self, other: _comparable(function(*sizes([other, self]))),
    )


class _Symbolic:
    """A size under `torch.compile`. Comparing it works even if it depends on data, as that of `x[mask]` does.

    Such a size is taken not to be 1, and to be what it is compared with; the compiled code checks the latter.
    """

    def __init__(self, symbol: Any) -> None:
        from torch.fx.experimental import symbolic_shapes  # slow to import, and loaded by now

        self.symbol, self._guards = symbol, symbolic_shapes

    def __eq__(self, other: object) -> bool:
        equal = self.symbol == sizes([other])[0]
        if type(other) is int and other == 1:
            return self._guards.guard_or_false(equal)
        if not self._guards.guard_or_true(equal):
            return False
        private.check(equal)
        return True

    def __lt__(self, other: object) -> bool:
        return self._guards.guard_or_false(self.symbol < sizes([other])[0])

    def __gt__(self, other: object) -> bool:
        return self._guards.guard_or_false(self.symbol > sizes([other])[0])

    def __abs__(self) -> "_Symbolic":
        return self  # it is a size or a stride

    def __neg__(self) -> Any:
        return _comparable(-self.symbol)

    __add__, __radd__ = _on_symbols(operator.add)
    __sub__, __rsub__ = _on_symbols(operator.sub)
    __mul__, __rmul__ = _on_symbols(operator.mul)
    __floordiv__, __rfloordiv__ = _on_symbols(operator.floordiv)
    __mod__, __rmod__ = _on_symbols(operator.mod)

    def __repr__(self) -> str:
        return repr(self.symbol)
