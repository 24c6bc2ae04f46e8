"""The part of a Tensor that the tape knows."""

from typing import Any, TypeVar

from .hints import Array

T = TypeVar("T", bound="Traced")
_new = object.__new__


class Traced:
    __slots__ = ("__weakref__", "_key", "data")

    data: Array
    # What tapes know this value by; None if it has no gradient. They do not hold the Tensor itself,
    # so that its array is freed unless a backward reads it.
    _key: object | None


def traced(cls: type[T], data: Array, key: object | None = None) -> T:
    tensor = _new(cls)
    tensor.data = data
    tensor._key = key
    return tensor


def wrap(cls: type[Traced], result: Any) -> Any:
    """An op's result as Tensors that have no gradient. An `out` that was a Tensor stays that Tensor."""
    if type(result) is tuple:
        return tuple([wrap(cls, part) for part in result])
    return result if result is None or isinstance(result, Traced) else traced(cls, result)


def data_of(value: Any) -> Any:
    return value.data if isinstance(value, Traced) else value


def any_tensor(*values: object) -> bool:
    for value in values:  # noqa: SIM110 - a generator would triple the cost of this check in every call
        if isinstance(value, Traced):
            return True
    return False
