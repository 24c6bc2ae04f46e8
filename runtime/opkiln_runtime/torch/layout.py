"""The shapes, dtypes and memory order of a call's results: one rule for real tensors and for fake ones."""

import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from ..core.jobs.space import Options, Space
from ..core.spec import dtypes
from ..core.spec.buffers import ShapeDtype
from ..core.spec.description import Axis, InputKind, Reduction
from ..core.spec.dtypes import DType
from ..core.spec.kernel import Kernel
from . import private

_INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
NOT_TENSORS = frozenset({type(None), float, ShapeDtype})  # what else an operand may be

# A call's dim, keepdim, dtype, reduction and size params: a plain tuple, since every eager call makes one.
Settings = tuple[int | tuple[int, ...] | None, bool, torch.dtype | None, str, tuple[int, ...]]
Wanted = tuple[bool, ...] | None
ELEMENTWISE: Settings = (None, False, None, Reduction.NONE.value, ())


class ResultLayout(NamedTuple):
    shape: tuple[Any, ...]
    order: list[int]  # the axes as they lie in memory, slowest first
    dtype: torch.dtype

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device=device)


@cache
def to_numpy(dtype: torch.dtype) -> DType:
    parsed = dtypes.parse(str(dtype).removeprefix("torch."))  # imports ml_dtypes only for bfloat16
    assert parsed is not None
    return parsed


def to_torch(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def kernel_options(kernel: Kernel, settings: Settings, wanted: Wanted = None) -> Options:
    dim, keepdim, dtype, reduction, size_params = settings
    options: dict[str, Any] = {"axis": dim} if kernel.op.axis else {}
    if keepdim:
        options["keepdims"] = True
    if dtype is not None:
        options["dtype"] = to_numpy(dtype)
    if kernel.op.loss:
        options["reduction"] = reduction
    if size_params:
        options["sizes"] = size_params
    if wanted:
        options["wanted"] = tuple(map(bool, wanted))
    return options


def common_device(kernel: Kernel, operands: Sequence[Any]) -> torch.device:
    """Checks that the kernel can read each tensor, and that they are all in one place."""
    name = kernel.op.name
    tensors = [pair for pair in zip(kernel.reads, operands, strict=True) if type(pair[1]) not in NOT_TENSORS]
    if not tensors:
        raise TypeError(f"{name}: at least one input must be a torch.Tensor, got only numbers")
    first, device = tensors[0][0].name, tensors[0][1].device
    for read, tensor in tensors:
        if tensor.layout is not torch.strided or tensor.is_nested:
            got = "a nested tensor" if tensor.is_nested else tensor.layout
            raise TypeError(f"{name}: {read.name} must be a dense tensor, got {got}")
        if read.kind is InputKind.INDEX and tensor.dtype not in _INTEGERS:
            raise TypeError(f"{name}: {read.name} must hold integer indices, got dtype {tensor.dtype}")
        if tensor.dtype not in (*FLOATS, *FLOAT8, *_INTEGERS, torch.bool):
            raise TypeError(
                f"{name}: {read.name} must be {dtypes.FLOAT_NAMES}, integer or boolean, "
                f"got dtype {tensor.dtype}"
            )
        if tensor.device != device:
            raise ValueError(
                f"{name}: {read.name} must be on {device}, as {first} is, got a tensor on {tensor.device}"
            )
    if device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{name}: {first} must be on the CPU or on CUDA, got a tensor on {device}")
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


def space_of(kernel: Kernel, outlines: Sequence[Any], options: Options) -> Space:
    try:
        return Space(kernel, outlines, options)
    except ValueError as error:
        raise ValueError(str(error).replace(": axis must", ": dim must")) from None


def sizes(shape: Sequence[Any]) -> tuple[Any, ...]:
    """A shape of a `Space` as PyTorch takes it."""
    return tuple(size.symbol if type(size) is _Symbolic else size for size in shape)


def result_layouts(kernel: Kernel, operands: Sequence[Any], options: Options) -> list[ResultLayout | None]:
    outlines = [outline(value) for value in operands]
    space = space_of(kernel, outlines, options)
    strides = [None if type(v) in NOT_TENSORS else [*map(_comparable, v.stride())] for v in operands]
    order = memory_order(space, strides)
    return [
        output
        and ResultLayout(
            sizes(output.placed.shape),
            [output.placed.axes.index(axis) for axis in order if axis in output.placed.axes],
            to_torch(output.dtype),
        )
        for output in space.outputs()
    ]


def memory_order(space: Space, operand_strides: Sequence[Sequence[Any] | None]) -> Sequence[int]:
    """As in PyTorch, a reduction's results are contiguous, and others follow the first full operand.

    Those of an op with parts or groups follow it too, as those of slices and of `group_norm` do there.
    """
    axes = range(len(space.shape))
    if space.op.axis not in (None, Axis.GROUPS) and not space.kernel.parts:
        return axes
    for given, placed in zip(operand_strides, space.places, strict=True):
        if given is not None and placed == space.whole:
            strides = space.spread(placed, given)
            moving = [axis for axis in axes if space.shape[axis] != 1]
            if not any(strides[axis] < 1 for axis in moving):
                ranked = iter(sorted(moving, key=strides.__getitem__, reverse=True))
                return [next(ranked) if axis in moving else axis for axis in axes]
    return axes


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

    def __neg__(self) -> Any:
        return _comparable(-self.symbol)

    __add__, __radd__ = _on_symbols(operator.add)
    __sub__, __rsub__ = _on_symbols(operator.sub)
    __mul__, __rmul__ = _on_symbols(operator.mul)
    __floordiv__, __rfloordiv__ = _on_symbols(operator.floordiv)
    __mod__, __rmod__ = _on_symbols(operator.mod)

    def __repr__(self) -> str:
        return repr(self.symbol)
