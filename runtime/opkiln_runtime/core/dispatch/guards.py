"""Guards the values that tapes have saved against being overwritten."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends.cpu import native
from ..spec.hints import Array
from .arrays import device_of, is_cupy, overlap


class _DeviceGuard:
    """CuPy arrays have no read-only flag, so only opkiln's own writes can be refused."""

    def __init__(self, saved: Sequence[Any]) -> None:
        self.arrays = [value for value in saved if is_cupy(value)]
        _device_guards[id(self)] = self


_device_guards: weakref.WeakValueDictionary[int, _DeviceGuard] = weakref.WeakValueDictionary()


def hold(result: Array, saved: Sequence[Any]) -> object:
    """An object that guards the arrays among `saved`, which are on the result's device, while it lives."""
    if type(result) is np.ndarray or not is_cupy(result):
        return (native.loaded or native.load()).hold(saved)
    return _DeviceGuard(saved)


def any_on_device() -> bool:
    return bool(_device_guards)


def may_be_saved(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return not array.flags.writeable or _is_saved(array)
    return any_on_device()  # searching them at each update would make a loop quadratic


def check_writable(op: str, name: str, array: Array) -> None:
    if _is_saved(array):
        raise ValueError(
            f"{op}: {name} holds a value that a tape has saved for its backward; "
            "take the gradient first, or drop the tape"
        )
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError(f"{op}: {name} must be writeable, got a read-only array")


def _is_saved(array: Array) -> bool:
    if not isinstance(array, np.ndarray):
        guards = filter(None, (reference() for reference in _device_guards.valuerefs()))
        arrays = (saved for guard in guards for saved in guard.arrays)
        return any(device_of(saved) == device_of(array) and overlap(array, saved) for saved in arrays)
    near, read_only = native.loaded.saved_near(array) if native.loaded else [], not array.flags.writeable
    return any(overlap(array, saved) or (read_only and _base(array) is _base(saved)) for saved in near)


def _base(array: Array) -> Array:
    return array if array.base is None else array.base
