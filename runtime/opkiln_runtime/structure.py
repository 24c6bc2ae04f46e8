"""Ops that move elements and do no arithmetic. Each takes arrays or Tensors, so each serves as a backward."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import anomaly, dtypes, plumbing
from .arguments import plain_operand
from .arrays import beside, common_device, device_of, full, is_array, namespace, to_device
from .description import Input, kind_of
from .dtypes import DType
from .hints import Array, Shape
from .tape import record, snapshot, unwrap
from .traced import Traced, data_of, traced


def derived(
    name: str, inputs: Sequence[Any], result: Array, backward: Callable[..., Any], saved: Sequence[Any] = ()
) -> Any:
    """`result` as a Tensor, recorded as coming from `inputs`, if any of them is one."""
    cls = next((type(value) for value in inputs if isinstance(value, Traced)), None)
    if cls is None:
        return result
    _, keys = unwrap(name, inputs)
    return traced(cls, result) if keys is None else record(cls, name, keys, result, saved, backward)


def check_anomaly(name: str, result: Array) -> None:
    if anomaly.is_watching():
        anomaly.check(name, "result", [result])


def identity(x: Any) -> Any:
    return derived("identity", [x], data_of(x), lambda grad, _: grad)


def reshape(x: Any, shape: Sequence[int]) -> Any:
    data = data_of(x)
    before = data.shape
    try:
        with beside(data):
            result = data.reshape(shape)
    except ValueError:
        raise ValueError(
            f"reshape: shape must hold the {data.size} elements of {before}, got {shape}"
        ) from None
    return derived("reshape", [x], result, lambda grad, _: reshape(grad, before))


def transpose(x: Any, axes: Sequence[int]) -> Any:
    rank = x.ndim
    order = [axis % rank for axis in axes if -rank <= axis < rank]
    if sorted(order) != list(range(rank)) or len(axes) != rank:
        raise ValueError(f"transpose: axes must name each of the {rank} axes once, got {tuple(axes)}")
    back = sorted(range(rank), key=order.__getitem__)
    return derived("transpose", [x], data_of(x).transpose(order), lambda grad, _: transpose(grad, back))


def swapaxes(x: Any, first: int, second: int) -> Any:
    order = list(range(x.ndim))
    first, second = (check_axis("swapaxes", axis, x.ndim) for axis in (first, second))
    order[first], order[second] = second, first
    return transpose(x, order)


def check_axis(op: str, axis: int, rank: int) -> int:
    if not hasattr(axis, "__index__"):
        raise TypeError(f"{op}: axis must be an integer, got {axis!r}")
    if not -rank <= axis < rank:
        raise ValueError(f"{op}: axis must be from {-rank} to {rank - 1}, got {axis}")
    return axis % rank


def broadcast_to(x: Any, shape: Shape) -> Any:
    data = data_of(x)
    before = data.shape
    if before == shape:
        return x
    result = namespace(data).broadcast_to(data, shape)
    return derived("broadcast_to", [x], result, lambda grad, _: sum_to(grad, before))


def sum_to(x: Any, shape: Shape) -> Any:
    before = x.shape
    if before == shape:
        return x
    return derived("sum", [x], plumbing.sum_to(data_of(x), shape), lambda grad, _: broadcast_to(grad, before))


def astype(x: Any, dtype: DType) -> Any:
    data = data_of(x)
    if not dtypes.is_float(dtype):  # a step function, so there is no gradient to lose
        with beside(data):
            return traced(type(x), data.astype(dtype))
    result = plumbing.convert(data, dtype)
    check_anomaly("astype", result)
    before = np.dtype(data.dtype.type)

    def backward(grad: Any, _: object) -> Any:
        # Whatever takes the gradient next reads any dtype, and rounds once. Only float64 would spread.
        return astype(grad, before) if grad.dtype == dtypes.FLOAT64 != before else grad

    return derived("astype", [x], result, backward)


def move(x: Any, device: int) -> Any:
    before = device_of(data_of(x))
    return derived("to", [x], to_device(data_of(x), device), lambda grad, _: move(grad, before))


def take(x: Any, index: Any) -> Any:
    """`x[index]`, with NumPy's meaning."""
    data = data_of(x)
    parts = plain_index(data, index)
    shape = data.shape
    with beside(data):
        result = data[parts]
    if not is_array(result):
        result = np.asarray(result)
    return derived(
        "indexing", [x], result, lambda grad, *_: scatter(grad, shape, parts), _index_arrays(parts)
    )


def plain_index(data: Array, index: Any) -> tuple[Any, ...]:
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(map(snapshot, parts))
    if isinstance(data, np.ndarray):  # CuPy takes indices from the host, as they are mostly made there
        common_device("indexing", [("the array", data), *(("the index", part) for part in parts)])
    return tuple(
        np.array(p, dtype=None if p else np.intp) if isinstance(p, list | tuple) else p for p in parts
    )


def _index_arrays(parts: Sequence[Any]) -> list[Any]:
    """What a record saves to guard the index. The first place is the indexed array's, which is not read."""
    arrays = [part for part in parts if is_array(part)]
    return [None, *arrays] if arrays else []


def scatter(x: Any, shape: Shape, parts: tuple[Any, ...]) -> Any:
    """Zeros of `shape`, with `x` added at the index. Repeated positions add up, in a fixed order."""
    data = data_of(x)
    if not any(is_array(part) and part.dtype.kind != "b" and part.size > 1 for part in parts):
        result = full(data, shape, 0, data.dtype)
        with beside(data):
            result[parts] = data
    elif isinstance(data, np.ndarray):
        result = _scatter_add(data.astype(dtypes.arithmetic(data.dtype), copy=False), shape, parts)
    else:
        from .cuda import scatter_add

        result = scatter_add(data, shape, parts)
    return derived("indexing", [x], result, lambda grad, *_: take(grad, parts), _index_arrays(parts))


def _scatter_add(data: Array, shape: Shape, parts: tuple[Any, ...]) -> Array:
    result = np.zeros(shape, data.dtype)
    if len(parts) == 1 and math.prod(shape[1:]) >= 64:  # an embedding, whose whole rows `add.at` is slow on
        for row, values in zip(parts[0].ravel().tolist(), data.reshape(-1, *shape[1:]), strict=True):
            result[row] += values
    else:
        np.add.at(result, parts, data)
    return result


def concatenate(arrays: Sequence[Any], axis: int = 0) -> Any:
    values, pieces = _pieces("concatenate", arrays)
    shape = pieces[0].shape
    axis = check_axis("concatenate", axis, len(shape))
    for piece in pieces:
        if piece.ndim != len(shape) or any(
            a != b for k, (a, b) in enumerate(zip(piece.shape, shape, strict=True)) if k != axis
        ):
            raise ValueError(
                f"concatenate: shapes must agree outside axis {axis}, got {shape} and {piece.shape}"
            )
    ends = np.cumsum([piece.shape[axis] for piece in pieces]).tolist()
    slices = [(*[slice(None)] * axis, slice(*bounds)) for bounds in zip([0, *ends], ends, strict=False)]
    return _joined("concatenate", values, pieces, axis, slices)


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    values, pieces = _pieces("stack", arrays)
    axis = check_axis("stack", axis, pieces[0].ndim + 1)
    for piece in pieces:
        if piece.shape != pieces[0].shape:
            raise ValueError(f"stack: shapes must be the same, got {pieces[0].shape} and {piece.shape}")
    return _joined(
        "stack", values, pieces, axis, [(*[slice(None)] * axis, place) for place in range(len(pieces))]
    )


def _pieces(op: str, arrays: Sequence[Any]) -> tuple[list[Any], list[Array]]:
    """The arguments, and their arrays in the result's dtype."""
    if not isinstance(arrays, list | tuple):
        raise TypeError(f"{op}: arrays must be a list or a tuple, got {kind_of(arrays)}")
    if not arrays:
        raise ValueError(f"{op}: arrays must hold at least one array, got none")
    names = [f"arrays[{place}]" for place in range(len(arrays))]
    pieces = [plain_operand(op, Input(name), value) for name, value in zip(names, arrays, strict=True)]
    common_device(op, zip(names, pieces, strict=True))
    present = [piece for piece in pieces if is_array(piece)]
    dtype = dtypes.promote(piece.dtype for piece in present)
    neighbour = present[0] if present else np.empty(0)
    pieces = [piece if is_array(piece) else full(neighbour, (), piece, dtype) for piece in pieces]
    return list(arrays), [p if p.dtype == dtype else plumbing.convert(p, dtype) for p in pieces]


def _joined(op: str, values: list[Any], pieces: list[Array], axis: int, indices: Sequence[Any]) -> Any:
    def backward(grad: Any, wanted: Sequence[bool]) -> list[Any]:
        return [
            take(grad, index) if is_wanted else None for index, is_wanted in zip(indices, wanted, strict=True)
        ]

    with beside(pieces[0]):
        return derived(op, values, getattr(namespace(*pieces), op)(pieces, axis), backward)
