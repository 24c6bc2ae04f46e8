"""What NumPy's and CuPy's arrays have in common, and where each lives. This never imports CuPy."""

import sys
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ..spec.buffers import HOST, ShapeDtype, span
from ..spec.dtypes import DType
from ..spec.hints import Array, Shape


def like(value: Any) -> Any:
    """What a tape keeps of an operand that no gradient reads."""
    has_layout = type(value) is np.ndarray or is_array(value)
    return tuple.__new__(ShapeDtype, (value.shape, value.dtype)) if has_layout else value


def is_cupy(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_cupy(value)


def namespace(*values: object) -> ModuleType:
    """`cupy` if any of the values is a CuPy array, and otherwise `numpy`."""
    return sys.modules["cupy"] if any(map(is_cupy, values)) else np


def device_of(array: Array) -> int:
    return HOST if isinstance(array, np.ndarray) else int(array.device.id)


def device_name(device: int) -> str:
    return "cpu" if device == HOST else f"cuda:{device}"


def common_device(op: str, named: Iterable[tuple[str, object]]) -> int:
    devices = [(name, device_of(value)) for name, value in named if is_array(value)]
    require_one_device(op, "an array", [(name, device_name(device)) for name, device in devices])
    return devices[0][1] if devices else HOST


def require_one_device(op: str, noun: str, devices: Sequence[tuple[str, object]]) -> None:
    for name, device in devices:
        if device != devices[0][1]:
            first, expected = devices[0]
            raise ValueError(f"{op}: {name} must be on {expected}, as {first} is, got {noun} on {device}")


class _Anywhere:
    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...


def device_context(array: Array) -> Any:
    """A context in which CuPy works on the array's device."""
    return _Anywhere() if isinstance(array, np.ndarray) else array.device


def address_of(array: Array) -> int:
    return array.__array_interface__["data"][0] if isinstance(array, np.ndarray) else array.data.ptr


def is_unaligned(value: Array) -> bool:
    """A GPU faults on an element whose address is no multiple of its size. Such arrays move as bytes."""
    if not is_cupy(value) or not value.size:
        return False
    steps = (stride for size, stride in zip(value.shape, value.strides, strict=True) if size > 1)
    return any(offset % value.itemsize for offset in (value.data.ptr, *steps))


def aligned(value: Array) -> Array:
    """The value itself, or a copy if a kernel could not read it."""
    if not is_unaligned(value):
        return value
    with value.device:
        copy = sys.modules["cupy"].empty(value.shape, value.dtype)
        _bytes(copy)[...] = _bytes(value)
    return copy


def assign(target: Array, source: Array) -> None:
    """Fills an array of any alignment from one of its shape, dtype and device."""
    with device_context(target):
        if is_unaligned(target):
            _bytes(target)[...] = _bytes(source)
        else:
            target[...] = source


def _bytes(array: Array) -> Array:
    """A view with one more axis. `view` would refuse an array whose last axis has gaps."""
    shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
    return sys.modules["cupy"].ndarray(shape, np.uint8, array.data, strides)


def full(neighbour: Array, shape: Shape, value: float, dtype: DType) -> Array:
    """A new array on the neighbour's device."""
    if isinstance(neighbour, np.ndarray):
        return np.full(shape, value, dtype) if value else np.zeros(shape, dtype)
    with neighbour.device:
        return namespace(neighbour).full(shape, value, dtype)


def to_host(array: Array) -> "np.ndarray[Any, Any]":
    return array if isinstance(array, np.ndarray) else aligned(array).get()


def to_device(array: Array, device: int) -> Array:
    if device == device_of(array):
        return array
    if device == HOST:
        return to_host(array)
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(device):
        if isinstance(array, np.ndarray):
            return cupy.array(array.astype(array.dtype.type, copy=False))
        return aligned(array).copy()


def extent(array: Array) -> tuple[int, int]:
    """The lowest address of the array's memory, and the one past its highest."""
    start, (low, high) = address_of(array), span(array.shape, array.strides, array.itemsize)
    return start + low, start + high


def overlap(a: Array, b: Array) -> bool:
    """Whether two arrays on one device share an element. Where that is hard to tell, it is assumed."""
    if not (a.size and b.size):
        return False
    if isinstance(a, np.ndarray):
        try:
            return bool(np.shares_memory(a, b, max_work=10_000))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True
    (a_low, a_high), (b_low, b_high) = extent(a), extent(b)
    return a_low < b_high and b_low < a_high
