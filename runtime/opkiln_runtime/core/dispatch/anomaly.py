"""Finds the op in which a NaN or an infinity first appears."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable
from contextvars import ContextVar, copy_context
from types import FrameType
from typing import Any

import numpy as np

from ..backends.cpu import native
from .arrays import is_array, to_host
from .blocks import Block

_watching: ContextVar[bool] = ContextVar("opkiln_anomaly", default=False)
_lock = threading.Lock()
is_watching = _watching.get
open_blocks: set[Block] = set()  # of all threads. While there are any, every call is checked in Python.


class _Watch(Block, contextlib.ContextDecorator):
    def __init__(self) -> None:
        self._is_open = False

    def _recreate_cm(self) -> "_Watch":
        return _Watch()  # a decorated function may run in several threads, or call itself

    def __enter__(self) -> None:
        self._before = is_watching()
        self._is_open = True
        with _lock:
            open_blocks.add(self)
            native.bypass(len(open_blocks))
        _watching.set(True)

    def _close(self, failed: bool) -> None:
        _watching.set(self._before)
        with _lock:
            open_blocks.discard(self)
            native.bypass(len(open_blocks))
        self._is_open = False


def detect_anomaly() -> _Watch:
    """Inside this block, the first op whose result or gradient is not finite raises FloatingPointError.

    The error names the op and the line that called it. Every result is read back, so this is slow.
    """
    return _Watch()


def unwatched(function: Callable[..., Any], *args: Any) -> Any:
    context = copy_context()
    context.run(_watching.set, False)
    return context.run(function, *args)


def call_site() -> str:
    """The innermost line on the stack that is the user's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _is_internal(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def _is_internal(frame: FrameType) -> bool:
    runtime = sys.modules["opkiln_runtime"]
    is_generated = frame.f_globals.get("_rt") is runtime
    return is_generated or frame.f_globals.get("__name__", "").startswith("opkiln_runtime.")


def check(op: str, what: str, values: Iterable[Any], site: str | None = None) -> None:
    for value in values:
        if value is None:
            continue
        array = to_host(value) if is_array(value) else np.asarray(value)
        with np.errstate(invalid="ignore"):
            bad = ~np.isfinite(array)
        if bad.any():
            index = tuple(map(int, np.argwhere(bad)[0]))
            raise FloatingPointError(
                f"{op}: the {what} is not finite in {bad.sum()} of {bad.size} elements, "
                f"first {array[index]} at {index}; called at {site or call_site()}"
            )
