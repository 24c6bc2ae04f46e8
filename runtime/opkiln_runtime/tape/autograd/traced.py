"""The part of a Tensor that tapes know, and whether one is recording it."""

from contextvars import ContextVar
from sys import getrefcount
from typing import Any, TypeVar

import numpy as np

from ...core.dispatch import guards
from ...core.spec.hints import Array

T = TypeVar("T", bound="Traced")
_new = object.__new__


# A context variable, so that tapes belong to their thread or task.
open_tapes: ContextVar[tuple[Any, ...]] = ContextVar("opkiln_tapes", default=())
# If it is set, it gains each Tensor with a gradient whose `data` is read. The runtime reads `_data` instead.
escapes: ContextVar[list["Traced"] | None] = ContextVar("opkiln_escapes", default=None)


class Leaf:
    """The key of a Tensor that was given `requires_grad`, as opposed to computed from one."""

    __slots__ = ()


class Traced:
    __slots__ = ("__weakref__", "_data", "_key", "_views")

    _data: Array
    # Identifies the value on tapes; None if it has no gradient. Tapes hold the key and not the Tensor,
    # so that its array is freed unless a backward reads it.
    _key: object | None
    _views: Any  # an `aliases.Views`; unset until the memory is shared

    @property
    def data(self) -> Array:
        """The array itself. No gradient follows it."""
        if self._key is not None and (escaped := escapes.get()) is not None:
            escaped.append(traced(type(self), self._data, self._key))
        return bare(self)

    @data.setter
    def data(self, array: Array) -> None:
        self._data = array


def is_recording() -> bool:
    # A task that was started inside a tape's block still lists that tape after the block.
    for tape in open_tapes.get():  # noqa: SIM110 - a generator would cost more than the op
        if tape._is_open:
            return True
    return False


def stands_for_numpy() -> bool:
    """Whether `grad` is running a function on Tensors in place of the NumPy arrays or numbers that it got."""
    return any(tape._is_open and tape._for_numpy for tape in open_tapes.get())


def is_recorded(value: object) -> bool:
    return isinstance(value, Traced) and value._key is not None and is_recording()


def note_overwritten(value: object) -> None:
    """Cuts an overwritten Tensor off from its history, which no longer describes its values."""
    if isinstance(value, Traced) and value._key is not None and type(value._key) is not Leaf:
        value._key = Leaf()


def traced(cls: type[T], data: Array, key: object | None = None) -> T:
    tensor = _new(cls)
    tensor._data = data
    tensor._key = key
    return tensor


def wrap(cls: type[Traced], result: Any) -> Any:
    """An op's result as Tensors that have no gradient. An `out` that was a Tensor stays that Tensor."""
    if type(result) is tuple:
        return tuple([wrap(cls, part) for part in result])
    return result if result is None or isinstance(result, Traced) else traced(cls, result)


def data_of(value: Any) -> Any:
    """A Tensor's array, for the runtime's own use. One that may reach the user's code comes from `bare`."""
    if not isinstance(value, Traced):
        return value
    may_pay = type(value._data) is not np.ndarray or value._data.nbytes > guards.SMALL_ON_HOST
    # Every view, and every library that borrows the memory, holds a reference. These two are the Tensor's and
    # the call's.
    if may_pay and getrefcount(value._data) == 2 and open_tapes.get():
        guards.note_private(value._data)
    return value._data


def bare(value: Any) -> Any:
    if not isinstance(value, Traced):
        return value
    if guards.private:
        guards.expose(value._data)
    return value._data


def any_tensor(*values: object) -> bool:
    for value in values:  # noqa: SIM110 - a generator would triple the cost of this check in every call
        if isinstance(value, Traced):
            return True
    return False
