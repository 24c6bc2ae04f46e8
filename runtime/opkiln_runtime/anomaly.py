"""Finds the op in which a NaN or an infinity first appears."""

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

import numpy as np

from .arrays import is_array, to_host
from .traced import data_of

_watching: ContextVar[bool] = ContextVar("opkiln_anomaly", default=False)
_lock = threading.Lock()
is_watching = _watching.get
open_blocks = 0  # in any thread. While there are some, launchers leave their short cuts.


@contextlib.contextmanager
def detect_anomaly() -> Iterator[None]:
    """Inside this block, the first op whose result or gradient is not finite raises FloatingPointError.

    The error names the op and the line that called it. Every result is read back, so this is slow.
    """
    _count(1)
    try:
        with watching(True):
            yield
    finally:
        _count(-1)


def _count(change: int) -> None:
    from .cpu import native

    global open_blocks
    with _lock:
        open_blocks += change
        if native.loaded:
            native.loaded.detour(open_blocks)


@contextlib.contextmanager
def watching(on: bool) -> Iterator[None]:
    token = _watching.set(on)
    try:
        yield
    finally:
        _watching.reset(token)


def call_site() -> str:
    """The innermost line on the stack that is the user's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _is_ours(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def _is_ours(frame: FrameType) -> bool:
    runtime = sys.modules[__package__]
    is_generated = frame.f_globals.get("_rt") is runtime
    return is_generated or frame.f_globals.get("__name__", "").startswith(f"{__package__}.")


def check(op: str, what: str, values: Iterable[Any], site: str | None = None) -> None:
    for value in values:
        if value is None:
            continue
        data = data_of(value)
        array = to_host(data) if is_array(data) else np.asarray(data)
        with np.errstate(invalid="ignore"):
            bad = ~np.isfinite(array)
        if bad.any():
            index = tuple(map(int, np.argwhere(bad)[0]))
            raise FloatingPointError(
                f"{op}: the {what} is not finite in {bad.sum()} of {bad.size} elements, "
                f"first {array[index]} at {index}; called at {site or call_site()}"
            )
