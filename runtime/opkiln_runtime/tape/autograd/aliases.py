"""Tensors that share memory, so that an update in place can reach them all."""

import weakref

from ...core.dispatch.guards import allocation
from ...core.spec.hints import Tree
from .traced import Traced


class Memory(set[weakref.ref[Traced]]):
    """The live Tensors over one piece of memory."""

    # If the memory is an argument of `grad`, which must not change: all the arguments of that call.
    arguments: Tree = None


class Views:
    """A Tensor and its views have the same instance. `detach` starts a new one over the same memory."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory


def views_of(tensor: Traced) -> Views:
    if not hasattr(tensor, "_views"):
        _join(Views(Memory()), tensor)
    views: Views = tensor._views
    return views


def _join(views: Views, tensor: Traced) -> None:
    tensor._views, memory = views, views.memory
    memory.add(weakref.ref(tensor, memory.discard))


def note_if_view(result: Traced, x: Traced) -> None:
    if result._data.base is x._data or allocation(result._data) is allocation(x._data):
        _join(views_of(x), result)


def note_detached(alias: Traced, x: Traced) -> None:
    """`alias` has the memory of `x`, but not its gradient."""
    _join(Views(views_of(x).memory), alias)


def others(tensor: Traced) -> list[Traced]:
    """The other live Tensors over its memory. One whose `data` has been replaced no longer counts."""
    found, memory = [reference() for reference in list(views_of(tensor).memory)], allocation(tensor._data)
    return [t for t in found if t is not None and t is not tensor and allocation(t._data) is memory]
