"""A GPU faults on an element whose address is no multiple of its size, so such arrays move byte by byte."""

import sys

import numpy as np

from ..arrays import is_cupy
from ..hints import Array


def is_unaligned(value: Array) -> bool:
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
    with target.device:
        if is_unaligned(target):
            _bytes(target)[...] = _bytes(source)
        else:
            target[...] = source


def _bytes(array: Array) -> Array:
    """A view with one more axis. `view` would refuse an array whose last axis has gaps."""
    shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
    return sys.modules["cupy"].ndarray(shape, np.uint8, array.data, strides)
