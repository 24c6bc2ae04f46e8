"""Finds the Tensors whose values a user's code takes off the tape, by `data`, `numpy()` and their kin.

`data` is a plain slot, because every op reads it. Only while a watch is open does a property cover it.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..autograd.traced import Traced, is_recorded, traced
from ..tensor.base import TensorBase

_SLOT = vars(Traced)["data"]
_EXITS = {getattr(TensorBase, name).__code__ for name in ("numpy", "item", "tolist", "detach")}
_watches: dict[object, list[Traced]] = {}
_lock = threading.Lock()


@contextmanager
def watch_escapes(cls: Any) -> Iterator[list[Traced]]:
    """Gives a list that gains each recorded Tensor whose array is read outside the runtime."""
    token = object()
    try:
        with _lock:
            _watches[token], cls.data = [], property(_read, _SLOT.__set__)
        yield _watches[token]
    finally:
        with _lock:
            _watches.pop(token, None)
            if not _watches:
                cls.data = _SLOT


def _read(tensor: Traced) -> Any:
    data, frame = _SLOT.__get__(tensor), sys._getframe(1)
    while frame.f_code in _EXITS and frame.f_back:
        frame = frame.f_back
    if not frame.f_globals.get("__name__", "").startswith("opkiln_runtime.") and is_recorded(tensor):
        # Another thread's Tensor does no harm in a list, as nothing that is being differentiated leads to it.
        for escaped in [*_watches.values()]:
            escaped.append(traced(type(tensor), data, tensor._key))
    return data
