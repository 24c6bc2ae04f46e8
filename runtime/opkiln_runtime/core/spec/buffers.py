"""How every array library's memory is described to the rest of the runtime."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from .dtypes import DType
from .hints import Shape

HOST = -1  # the device number of main memory; GPUs count from 0

# An array: its address, device, NumPy scalar type, shape and strides in bytes. `Buffer` in
# launcher/buffers.h is the same. This is a plain tuple because a call makes one for each operand.
Buffer: TypeAlias = tuple[int, int, type, Shape, Shape]


class ShapeDtype(NamedTuple):
    """An operand of which only the shape and the dtype matter."""

    shape: Shape
    dtype: DType


class Layout(NamedTuple):
    """An array without its address."""

    shape: Shape
    strides: Shape  # in bytes
    dtype: DType

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


# An operand as planning sees it. A float stands for any number, and None for an absent operand.
AbstractOperand: TypeAlias = Layout | ShapeDtype | float | None


def dense_strides(shape: Sequence[int], item_size: int, order: Sequence[int] | None = None) -> Shape:
    """The strides of a gapless array whose axes lie in memory in `order`, slowest first."""
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = item_size
        item_size *= max(shape[axis], 1)
    return tuple(strides)


def span(shape: Sequence[int], strides: Sequence[int], item_size: int) -> tuple[int, int]:
    """The offsets of an array's lowest byte and of the one past its highest, from its first element."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + item_size


def is_broadcast(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether several elements share an address, so that the array cannot be written."""
    axes = zip(shape, strides, strict=True)
    return 0 in strides and 0 not in shape and any(size > 1 and not stride for size, stride in axes)
