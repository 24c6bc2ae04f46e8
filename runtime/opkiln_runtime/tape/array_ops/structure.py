"""Ops that move elements and do no arithmetic. They take arrays or Tensors, as a backward must."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...core.dispatch import anomaly, plumbing
from ...core.dispatch.arrays import device_context, device_of, namespace, to_device
from ...core.spec import dtypes
from ...core.spec.buffers import HOST
from ...core.spec.dtypes import DType
from ...core.spec.hints import Array, Shape
from ..autograd import aliases
from ..autograd.tape import record, unwrap
from ..autograd.traced import Traced, data_of, is_recording, traced


def derived(
    name: str, inputs: Sequence[Any], result: Array, backward: Callable[..., Any], saved: Sequence[Any] = ()
) -> Any:
    """`result` as a Tensor, recorded as coming from `inputs`, if any of them is one."""
    for value in inputs:
        if isinstance(value, Traced):
            cls, keys = type(value), unwrap(name, inputs)[1]
            return traced(cls, result) if keys is None else record(cls, name, keys, result, saved, backward)
    return result


def viewed(name: str, x: Any, result: Array, backward: Callable[..., Any]) -> Any:
    """Like `derived`, for a result that may be a view of `x`."""
    if not isinstance(x, Traced):
        return result
    if x._key is not None and is_recording():
        tensor = record(type(x), name, (x._key,), result, (), backward)
    else:
        tensor = traced(type(x), result)
    aliases.note_if_view(tensor, x)
    return tensor


def check_anomaly(name: str, result: Array) -> None:
    if anomaly.is_watching():
        anomaly.check(name, "result", [result])


def identity(x: Any) -> Any:
    return derived("identity", [x], data_of(x), lambda grad, _: grad)


def reshape(x: Any, shape: Sequence[int]) -> Any:
    data = data_of(x)
    before = data.shape
    try:
        if type(data) is np.ndarray:  # the context would cost more than the call
            result = data.reshape(shape)
        else:
            with device_context(data):
                result = data.reshape(shape)
    except ValueError:
        raise ValueError(
            f"reshape: shape must hold the {data.size} elements of {before}, got {shape}"
        ) from None
    return viewed("reshape", x, result, lambda grad, _: reshape(grad, before))


def transpose(x: Any, axes: Sequence[int]) -> Any:
    rank = x.ndim
    order = [axis % rank for axis in axes if -rank <= axis < rank]
    if sorted(order) != list(range(rank)) or len(axes) != rank:
        raise ValueError(f"transpose: axes must name each of the {rank} axes once, got {tuple(axes)}")
    return _transposed(x, order)


def _transposed(x: Any, order: Sequence[int]) -> Any:
    def backward(grad: Any, _: object) -> Any:
        return _transposed(grad, sorted(range(len(order)), key=order.__getitem__))

    return viewed("transpose", x, data_of(x).transpose(order), backward)


def swapaxes(x: Any, first: int, second: int) -> Any:
    order = list(range(x.ndim))
    first, second = (check_axis("swapaxes", axis, x.ndim) for axis in (first, second))
    order[first], order[second] = second, first
    return _transposed(x, order)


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
    try:
        result = namespace(data).broadcast_to(data, shape)
    except ValueError:
        raise ValueError(
            f"broadcast_to: shape must be one that {before} broadcasts to, got {shape}"
        ) from None
    return viewed("broadcast_to", x, result, lambda grad, _: sum_to(grad, before))


def sum_to(x: Any, shape: Shape) -> Any:
    before = x.shape
    if before == shape:
        return x
    return derived("sum", [x], plumbing.sum_to(data_of(x), shape), lambda grad, _: broadcast_to(grad, before))


def astype(x: Any, dtype: DType) -> Any:
    data = data_of(x)
    if not dtypes.is_float(dtype):  # a step function, so there is no gradient to lose
        with device_context(data):
            return traced(type(x), data.astype(dtype))
    result = plumbing.convert(data, dtype)
    check_anomaly("astype", result)
    before = np.dtype(data.dtype.type)

    def backward(grad: Any, _: object) -> Any:
        # The next kernel reads any dtype and rounds once. Only float64 is narrowed, as it would promote.
        return astype(grad, before) if grad.dtype == dtypes.FLOAT64 != before else grad

    return derived("astype", [x], result, backward)


def move(x: Any, device: int) -> Any:
    before = device_of(data_of(x))
    is_bfloat16 = x.dtype.type.__name__ == "bfloat16"
    if device != HOST and is_bfloat16 and np.lib.NumpyVersion(np.__version__) < "2.1.2":
        raise RuntimeError(f"to: CuPy needs NumPy 2.1.2 or later for bfloat16, got NumPy {np.__version__}")
    return derived("to", [x], to_device(data_of(x), device), lambda grad, _: move(grad, before))
