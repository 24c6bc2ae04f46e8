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


def check_writable(op: str, name: str, array: Array) -> None:
    if isinstance(array, np.ndarray):
        near = native.loaded.saved_near(array) if native.loaded else []
    else:
        guards = (reference() for reference in _device_guards.valuerefs())
        near = [a for guard in guards if guard for a in guard.arrays if device_of(a) == device_of(array)]
    read_only = isinstance(array, np.ndarray) and not array.flags.writeable
    if any(overlap(array, saved) or (read_only and _same_base(array, saved)) for saved in near):
        raise ValueError(
            f"{op}: {name} holds a value that a tape has saved for its backward; "
            "take the gradient first, or drop the tape"
        )
    if read_only:
        raise ValueError(f"{op}: {name} must be writeable, got a read-only array")


def _same_base(a: Array, b: Array) -> bool:
    return (a if a.base is None else a.base) is (b if b.base is None else b.base)
