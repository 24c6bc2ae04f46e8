"""What the rules build values with."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from . import origins, private
from .axes import Dim, Dims, flat, holds, identify, new_dim, resolved
from .nodes import Along, Array, Leaf, Node, Number, Value, free_axes
from .origins import FuseError

FLOAT32_WHOLES = 2**24


def leaf(array: Array, dims: Dims | None = None) -> Value:
    """Each use of an array gets axes of its own, so that `x + x.T` reads it twice."""
    dims = tuple(map(new_dim, array.shape)) if dims is None else dims
    return Value(Leaf(dtype=array.dtype, array=array, dims=dims), dims, array.dtype, array.device, array)


def called(like: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Array:
    """What PyTorch will compute outside the kernels. `like` has its shape, dtype and device."""
    args, kwargs = private.map_only(Value, array_of, (args, kwargs))
    name = next((item.name for item in args if isinstance(item, Array)), "")
    return Array([*like.shape], like.dtype, like.device, name, function, args, kwargs)


def array_of(value: Value) -> Array:
    """The value in memory, where an op of its own stores it if need be."""
    return value.array or Array(value.shape, value.dtype, value.device, value.node.name, stage=[value])


def unrounded(dtype: torch.dtype) -> torch.dtype:
    """Values between two ops are not rounded to half precision either."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def number(value: Any, name: str = "") -> Number:
    """A literal of the source stays one. Any other number is a param, so that a new one compiles nothing."""
    origin = origins.current.get()
    variables = origin.variables
    if isinstance(value, complex):
        raise FuseError("a formula has no complex numbers")
    if isinstance(value, private.SYMBOLS):
        is_param, name = True, variables.get(private.hint(value)) or name
    else:
        if isinstance(value, float) and value not in origin.numbers:  # `rms_norm` rounds its eps
            value = next((given for given in origin.numbers if ctypes.c_float(given).value == value), value)
        # PyTorch may have worked a float out from a variable, as it does 1 - p.
        is_derived = bool(variables) and isinstance(value, float) and value not in (0, 1)
        is_param = math.isfinite(value) and (value in variables or is_derived)
        name = variables.get(value) or name
    dtype = torch.float32 if isinstance(value, float | torch.SymFloat) else torch.int64
    return Number(dtype=dtype, value=value, is_param=is_param, name=name)


def literal(value: float) -> Number:
    return replace(number(value), is_param=False)


def node_of(operand: Any) -> Node:
    return (
        operand.node
        if isinstance(operand, Value)
        else operand
        if isinstance(operand, Node)
        else number(operand)
    )


def broadcast(values: Sequence[Value]) -> Dims:
    dims: list[Dim] = [()] * max(len(value.dims) for value in values)
    for value in values:
        for index, dim in enumerate(value.dims, len(dims) - len(value.dims)):
            if dims[index] and dim:
                identify(dims[index], dim)
            dims[index] = dims[index] or dim
    return tuple(dims)


def step(form: str, *operands: Any, dtype: torch.dtype | None = None) -> Value:
    """An elementwise step on values and numbers. Unless it is given, the dtype is that of the first value."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    dtype = dtype or values[0].dtype
    device = max(values, key=lambda value: value.device.type != "cpu").device
    if origins.current.get().is_compiled:
        operands = tuple(_in_memory(operand, dtype, device) for operand in operands)
    node = Node(dtype=dtype, form=form, args=tuple(map(node_of, operands)))
    return Value(node, broadcast(values), dtype, device)


def _in_memory(operand: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """A number that depends on a size, as a tensor. As a param, it would fix that size in the graph."""
    if not (private.symbols(operand) and dtype.is_floating_point):
        return operand
    options = {"dtype": unrounded(dtype), "device": device}
    return leaf(Array([], unrounded(dtype), device, "c", torch.full, [[], operand], options))


def filled(like: Any, fill: Any) -> Value:
    return Value(node_of(fill), tuple(map(new_dim, like.shape)), like.dtype, like.device)


def spread(value: Value, indices: Sequence[int] | None = None) -> Value:
    """The value, varying along these dims or all. A kernel has only the axes that its inputs have."""
    found = free_axes([value.node])
    dims = tuple(
        dim
        if (indices is None or index in indices) and not found[value.node].issuperset(resolved(dim))
        else ()
        for index, dim in enumerate(value.dims)
    )
    if not any(dims) and any(isinstance(node, Leaf) for node in found):
        return value
    shape, options = value.viewed(dims).shape, {"dtype": torch.bool, "device": value.device}
    zeros = Array(shape, torch.bool, value.device, "zeros", torch.zeros, [shape], options)
    return replace(step("a + b", value, leaf(zeros, dims)), order=value.order)


def along(form: str, x: Value, dims: Sequence[int], *more: Any, keeps: bool = False, **fields: Any) -> Value:
    """A step along these dims of `x`. Unless it `keeps` them, they get size 1."""
    row = flat(dim for index, dim in enumerate(x.dims) if index in dims)
    fields = {"dtype": x.dtype, "sources": (row,), "target": row if keeps else (), **fields}
    node = Along(form=form, args=(spread(x, dims).node, *map(node_of, more)), dims=x.dims, **fields)
    left = x.dims if keeps else tuple(() if index in dims else dim for index, dim in enumerate(x.dims))
    return Value(node, left, node.dtype, x.device)


def is_wide_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype.itemsize >= 4


def fits_float32(operand: Any) -> bool:
    """Whether float32 surely holds it as well as its own dtype does."""
    node = node_of(operand)
    if not is_wide_integer(node.dtype) or node.form in ("argmax(a)", "argmin(a)"):
        return True
    if isinstance(node, Number):
        return holds(node.value < FLOAT32_WHOLES) and holds(node.value > -FLOAT32_WHOLES)
    if isinstance(node, Leaf) and node.array.function is torch.ops.aten.arange.default:
        return holds(node.array.shape[0] < FLOAT32_WHOLES)
    return False
