"""`x[index]` with NumPy's meaning, and its backward. Each of the two is the other's gradient."""

import math
from typing import Any

import numpy as np

from . import dtypes
from .arrays import HOST, beside, common_device, device_of, full, is_array, to_device
from .backprop import Fresh
from .cpu import native
from .hints import Array, Shape
from .structure import derived
from .traced import data_of

Index = tuple[Any, ...]  # of integers, slices, None, Ellipsis, and arrays on the indexed array's device

_WIDE_ROW = 64  # from this width on, a Python loop over rows is faster than `np.add.at`


def take(x: Any, index: Any) -> Any:
    data = data_of(x)
    parts, shape = plain_index(data, index), data.shape
    with beside(data):
        result = data[parts]
    if not is_array(result):
        result = np.asarray(result)
    backward = Fresh(lambda grad, *_: scatter(grad, shape, parts))
    return derived("indexing", [x], result, backward, _to_guard(parts))


def scatter(x: Any, shape: Shape, parts: Index) -> Any:
    """Zeros of `shape`, with `x` added at the index. Repeated positions add up, in a fixed order."""
    data = data_of(x)
    may_repeat = any(is_array(part) and part.dtype.kind != "b" and part.size > 1 for part in parts)
    if not may_repeat:
        result = _zeros(data, shape)
        with beside(data):
            result[parts] = data
    elif isinstance(data, np.ndarray):
        result = _scatter_add(data.astype(dtypes.arithmetic(data.dtype), copy=False), shape, parts)
    else:
        from .cuda import scatter_add

        result = scatter_add(data, shape, parts)
    return derived("indexing", [x], result, lambda grad, *_: take(grad, parts), _to_guard(parts))


def plain_index(data: Array, index: Any) -> Index:
    parts = tuple(map(_plain_part, index if isinstance(index, tuple) else (index,)))
    device = device_of(data)
    if device != HOST and any(isinstance(part, np.ndarray) for part in parts):
        # CuPy takes indices from the host, where they are mostly made. The copy is also the tape's own.
        _check_bounds(data.shape, parts)
        parts = tuple(to_device(part, device) if isinstance(part, np.ndarray) else part for part in parts)
    common_device("indexing", [("the array", data), *(("the index", part) for part in parts)])
    return parts


def _plain_part(part: Any) -> Any:
    part = data_of(part)
    if part is None or part is ... or isinstance(part, int | slice | np.integer) or is_array(part):
        return part
    array = np.array(part)  # a list or any other sequence, which may repeat a position and may change later
    if array.ndim == 0:
        return part
    return array if array.size else array.astype(np.intp)


def _check_bounds(shape: Shape, parts: Index) -> None:
    """CuPy wraps an index that is out of range. Of one on the host, that can be told at no cost."""
    covered = [_axes_covered(part) for part in parts]
    axis = 0
    for part, count in zip(parts, covered, strict=True):
        if isinstance(part, np.ndarray) and part.dtype.kind in "iu" and 0 <= axis < len(shape):
            outside = part[(part < -shape[axis]) | (part >= shape[axis])]
            if outside.size:
                size = shape[axis]
                raise IndexError(f"index {outside[0]} is out of bounds for axis {axis} with size {size}")
        axis += len(shape) - sum(covered) if part is ... else count


def _axes_covered(part: Any) -> int:
    if part is None or part is ... or isinstance(part, bool | np.bool_):
        return 0
    return part.ndim if is_array(part) and part.dtype.kind == "b" else 1


def _to_guard(parts: Index) -> list[Any]:
    """What a record saves. The first place is the indexed array's, which the backward does not read."""
    arrays = [part for part in parts if is_array(part)]
    return [None, *arrays] if arrays else []


def _zeros(data: Array, shape: Shape) -> Array:
    if isinstance(data, np.ndarray) and math.prod(shape) * data.itemsize >= native.POOLED_BYTES:
        return native.pooled(np.zeros, shape, data.dtype)
    return full(data, shape, 0, data.dtype)


def _scatter_add(data: Array, shape: Shape, parts: Index) -> Array:
    result = _zeros(data, shape)
    if len(parts) == 1 and math.prod(shape[1:]) >= _WIDE_ROW:  # an embedding
        for row, values in zip(parts[0].ravel().tolist(), data.reshape(-1, *shape[1:]), strict=True):
            result[row] += values
    else:
        np.add.at(result, parts, data)
    return result
