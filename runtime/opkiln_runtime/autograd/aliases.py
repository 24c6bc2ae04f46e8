"""Tensors that share memory, so that an update in place can reach them all."""

import weakref
from typing import TypeVar

import numpy as np

from ..spec.hints import Array, Tree
from .traced import Traced

T = TypeVar("T", bound=Traced)


class Memory(set[weakref.ref[Traced]]):
    """The live Tensors over one piece of memory."""

    # If the memory is an argument of `grad`, which must not change: all the arguments of that call.
    arguments: Tree = None


class Views:
    """Shared by a Tensor and its views. `detach` starts another over the same memory."""

    __slots__ = ("memory",)

    def __init__(self, memory: Memory) -> None:
        self.memory = memory


def views_of(tensor: Traced) -> Views:
    if not hasattr(tensor, "_views"):
        join(Views(Memory()), tensor)
    views: Views = tensor._views
    return views


def join(views: Views, tensor: T) -> T:
    tensor._views, memory = views, views.memory
    memory.add(weakref.ref(tensor, memory.discard))
    return tensor


def detached(tensor: Traced, alias: T) -> T:
    """Notes that `alias` has the memory of `tensor`, but not its gradient."""
    return join(Views(views_of(tensor).memory), alias)


def others(tensor: Traced) -> list[Traced]:
    """The other live Tensors over its memory. One whose `data` has been replaced no longer counts."""
    found, memory = [reference() for reference in list(views_of(tensor).memory)], allocation(tensor.data)
    return [t for t in found if t is not None and t is not tensor and allocation(t.data) is memory]


def allocation(array: Array) -> object:
    """The object that holds an array's memory."""
    if not isinstance(array, np.ndarray):
        return array.data.mem
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return array
