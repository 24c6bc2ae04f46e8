"""`x[index]` with NumPy's meaning, and its backward. Each of the two is the other's gradient."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...core.backends.cpu import native
from ...core.dispatch.arrays import (
    common_device,
    device_context,
    device_of,
    full,
    is_array,
    is_cupy,
    namespace,
    to_device,
)
from ...core.spec import dtypes
from ...core.spec.buffers import HOST
from ...core.spec.hints import Array, Shape
from ..autograd.backprop import IndexedGrad
from ..autograd.traced import any_tensor, data_of
from .structure import derived, viewed

Index = tuple[Any, ...]  # of integers, slices, None, Ellipsis, and arrays on the indexed array's device

_BASIC = frozenset({int, slice, type(None), type(...)})
_INTEGERS = (int, np.integer)
_WIDE_ROW = 64  # from this width on, a Python loop over rows is faster than `np.add.at`


def take(x: Any, index: Any) -> Any:
    data = data_of(x)
    (parts, arrays), shape = plain_index(data, index), data.shape
    if isinstance(data, np.ndarray):
        result = np.asarray(data[parts])
    else:
        with device_context(data):
            result = data[parts]
            if arrays and dtypes.is_float(data.dtype):
                # CuPy wraps an index that is out of range. To raise, the host would have to wait for the GPU.
                for _, _, is_outside in _outside(shape, parts, is_cupy):
                    nan = full(data, (), np.nan, data.dtype)
                    result = (
                        namespace(data).where(is_outside.any(), nan, result).astype(data.dtype, copy=False)
                    )

    if not arrays:
        return viewed("indexing", x, result, functools.partial(_take_backward, shape, parts))
    # Saving the index guards its arrays. The input's slot is None, as the backward does not read it.
    return derived("indexing", [x], result, functools.partial(_take_backward, shape, ()), [None, *parts])


def _take_backward(shape: Shape, basic: Index, grad: Any, _: object, *saved: Any) -> list[IndexedGrad]:
    parts = basic or tuple(map(data_of, saved[1:]))
    return [IndexedGrad(grad, parts, math.prod(shape), functools.partial(scatter, shape))]


def scatter(shape: Shape, pieces: Sequence[tuple[Any, ...]]) -> Any:
    """Zeros of `shape`, plus each piece's values at its index. Repeats add up, in a fixed order."""
    inputs, indices, *_ = zip(*pieces, strict=True)
    arrays = tuple(map(data_of, inputs))
    with device_context(arrays[0]):
        if len(pieces) == 1 and not _may_repeat(indices[0]):
            result = _zeros(arrays[0], shape, arrays[0].dtype)
            result[indices[0]] = arrays[0]
        else:
            result = sum_at(shape, arrays, indices)
    if not any_tensor(*inputs):
        return result

    def backward(grad: Any, wanted: Sequence[bool], *_: object) -> list[Any]:
        return [take(grad, parts) if flag else None for parts, flag in zip(indices, wanted, strict=True)]

    saved = [array for parts in indices for array in _arrays_in(parts)]
    return derived("indexing", inputs, result, backward, [*[None] * len(inputs), *saved] if saved else ())


@np.errstate(all="ignore")
def sum_at(shape: Shape, arrays: Sequence[Array], indices: Sequence[Index]) -> Array:
    dtype = dtypes.arithmetic(*(array.dtype for array in arrays))
    repeating: list[tuple[Array, Index]] = []
    distinct: list[tuple[Array, Index]] = []
    for array, parts in zip(arrays, indices, strict=True):
        (repeating if _may_repeat(parts) else distinct).append((array, parts))
    if repeating and is_cupy(arrays[0]):
        result = _scatter_add_on_gpu(shape, repeating).astype(dtype, copy=False)
    else:
        result = _zeros(arrays[0], shape, dtype)
        for array, parts in repeating:
            _add_at(result, parts, array.astype(dtype, copy=False))
    for array, parts in distinct:
        result[parts] += array.astype(dtype, copy=False)
    return result


def _may_repeat(parts: Index) -> bool:
    arrays = _arrays_in(parts)
    return bool(arrays) and any(array.dtype.kind != "b" and array.size > 1 for array in arrays)


def plain_index(data: Array, index: Any) -> tuple[Index, list[Array]]:
    """A normalised copy of the index, and the arrays in it."""
    parts = tuple(map(_plain_part, index if isinstance(index, tuple) else (index,)))
    if not _arrays_in(parts):
        return parts, []
    device = device_of(data)
    if device != HOST and any(isinstance(part, np.ndarray) for part in parts):
        # Host indices are accepted, as in CuPy, and copied to the device once.
        for axis, part, is_outside in _outside(data.shape, parts, lambda part: isinstance(part, np.ndarray)):
            if is_outside.any():
                first, size = part[is_outside][0], data.shape[axis]
                raise IndexError(f"index {first} is out of bounds for axis {axis} with size {size}")
        parts = tuple(to_device(part, device) if isinstance(part, np.ndarray) else part for part in parts)
    common_device("indexing", [("the array", data), *(("the index", part) for part in parts)])
    return parts, _arrays_in(parts)


def _plain_part(part: Any) -> Any:
    if type(part) is slice:
        return slice(_integer(part.start), _integer(part.stop), _integer(part.step))
    if part is None or part is ... or isinstance(part, _INTEGERS):
        return part
    part = data_of(part)
    if is_array(part):
        with device_context(part):
            return part if part.ndim else part.copy()  # it may be a loop's counter, updated in place
    array = np.array(part)  # a list or any other sequence, which may repeat a position and may change later
    if array.ndim == 0:
        return part if isinstance(part, np.bool_) else _integer(part)
    return array if array.size else array.astype(np.intp)


def _integer(value: Any) -> Any:
    """The present value of an integer that may change before the backward, as an array of rank 0 can."""
    if value is None or type(value) is int:
        return value
    if is_cupy(value):
        value = value.get()
    return operator.index(value) if hasattr(value, "__index__") else value


def _outside(
    shape: Shape, parts: Index, is_chosen: Callable[[Any], bool]
) -> Iterator[tuple[int, Array, Array]]:
    """For each chosen array of integers in the index: its axis, itself, and where it is out of range."""
    covered = [_axes_covered(part) for part in parts]
    axis = 0
    for part, count in zip(parts, covered, strict=True):
        if is_chosen(part) and part.dtype.kind in "iu" and 0 <= axis < len(shape):
            wide = part.astype(np.int64, copy=False)  # a narrow dtype may not hold the axis's size
            yield axis, part, (wide < -shape[axis]) | (wide >= shape[axis])
        axis += len(shape) - sum(covered) if part is ... else count


def _axes_covered(part: Any) -> int:
    if part is None or part is ... or isinstance(part, bool | np.bool_):
        return 0
    return part.ndim if is_array(part) and part.dtype.kind == "b" else 1


def _arrays_in(parts: Index) -> list[Array]:
    return [part for part in parts if type(part) not in _BASIC and is_array(part)]


def _zeros(reference: Array, shape: Shape, dtype: dtypes.DType) -> Array:
    if isinstance(reference, np.ndarray) and math.prod(shape) * dtype.itemsize >= native.POOLED_BYTES:
        return native.pooled(np.zeros, shape, dtype)
    return full(reference, shape, 0, dtype)


def _add_at(result: Array, parts: Index, data: Array) -> None:
    if len(parts) == 1 and math.prod(result.shape[1:]) >= _WIDE_ROW:  # an embedding
        for row, values in zip(parts[0].ravel().tolist(), data.reshape(-1, *result.shape[1:]), strict=True):
            result[row] += values
    else:
        np.add.at(result, parts, data)


def _scatter_add_on_gpu(shape: Shape, pieces: Sequence[tuple[Array, Index]]) -> Array:
    from .gpu_scatter import scatter_add

    (data, parts), *more = pieces
    if not more:
        return scatter_add(data, shape, parts)
    # Each call fills a whole new array, so several indices are joined into one.
    cupy, size = namespace(data), math.prod(shape)
    dtype = dtypes.arithmetic(*(array.dtype for array, _ in pieces))
    data = cupy.concatenate([array.astype(dtype, copy=False).ravel() for array, _ in pieces])
    positions = cupy.arange(size).reshape(shape)
    index = cupy.concatenate([positions[parts].ravel() for _, parts in pieces])
    return scatter_add(data, (size,), (index,)).reshape(shape)
