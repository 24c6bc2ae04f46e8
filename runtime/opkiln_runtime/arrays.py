"""What NumPy's and CuPy's arrays have in common, and where each lives. CuPy is never imported here."""

import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from .dtypes import DType
from .hints import Array, Shape

HOST = -1  # the device of a NumPy array


class Like(NamedTuple):
    """Stands for an array of which only the shape and the dtype matter."""

    shape: Shape
    dtype: DType


def like(value: Any) -> Any:
    """What a tape keeps of an operand that no gradient reads."""
    return tuple.__new__(Like, (value.shape, value.dtype)) if is_array(value) else value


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
    first: tuple[str, int] | None = None
    for name, value in named:
        if is_array(value):
            first = first or (name, device_of(value))
            if device_of(value) != first[1]:
                raise ValueError(
                    f"{op}: {name} must be on {device_name(first[1])}, as {first[0]} is, "
                    f"got an array on {device_name(device_of(value))}"
                )
    return HOST if first is None else first[1]


class _Anywhere:
    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...


def beside(array: Array) -> Any:
    """A context in which CuPy works on the array's device."""
    return _Anywhere() if isinstance(array, np.ndarray) else array.device


def assign(target: Array, source: Array) -> None:
    if isinstance(target, np.ndarray):
        target[...] = source
    else:
        from . import cuda

        cuda.assign(target, source)


def full(neighbour: Array, shape: Shape, value: float, dtype: DType) -> Array:
    """A new array on the neighbour's device."""
    if isinstance(neighbour, np.ndarray):
        return np.full(shape, value, dtype) if value else np.zeros(shape, dtype)
    with neighbour.device:
        return namespace(neighbour).full(shape, value, dtype)


def to_host(array: Array) -> "np.ndarray[Any, Any]":
    if isinstance(array, np.ndarray):
        return array
    from .cuda import aligned

    return aligned(array).get()


def to_device(array: Array, device: int) -> Array:
    if device == device_of(array):
        return array
    if device == HOST:
        return to_host(array)
    from .cuda import upload

    return upload(array, device)


def extent(array: Array) -> tuple[int, int]:
    """The lowest address of the array's memory, and the one past its highest."""
    start = array.__array_interface__["data"][0] if isinstance(array, np.ndarray) else array.data.ptr
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    return start + low, start + high + array.itemsize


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


def coincide(a: Array, b: Array) -> bool:
    """Whether two arrays are the same elements in the same order."""
    return (a.shape, a.strides, extent(a)) == (b.shape, b.strides, extent(b))


def repeats_elements(array: Array) -> bool:
    """Whether it is a broadcast array, which cannot be written element by element."""
    axes = zip(array.shape, array.strides, strict=True)
    return 0 in array.strides and array.size > 0 and any(size > 1 and not stride for size, stride in axes)
