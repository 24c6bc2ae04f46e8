"""Compiles and loads the launcher's C++ half, which `launcher/module.cpp` describes."""

import ctypes
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import anomaly
from ..arrays import Like
from ..environment import whole_number
from . import compiler

_SOURCES = Path(__file__).with_name("launcher")
_DEFAULT_POOL_MEGABYTES = 512
POOLED_BYTES = 1 << 17  # from this size on, malloc gives NumPy fresh pages

_lock = threading.RLock()
loaded: Any = None
threads: int | None = None  # as the user set them


def library() -> Path:
    # -O1 would take twice as long, which the very first call waits for, and save 50 ns a call.
    flags = ["-Og", f"-DOK_OBJECT_BYTES={object.__basicsize__}"]
    return compiler.library("launcher", _SOURCES / "module.cpp", flags, sorted(_SOURCES.glob("*.h")))


def load() -> Any:
    global loaded
    with _lock:
        if loaded is None:
            loaded = _start(compiler.open_library(ctypes.PyDLL, library))
    return loaded


def pooled(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a NumPy function whose result is large, with its memory from the pool."""
    return loaded.pooled(function, *arguments) if loaded else function(*arguments)


def thread_count() -> int:
    if threads is not None:
        return threads
    if (chosen := whole_number("OPKILN_NUM_THREADS", least=1)) is not None:
        return chosen
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost):
        return int(outermost)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _start(opened: ctypes.CDLL) -> Any:
    from numpy._core._multiarray_umath import _ARRAY_API  # type: ignore[import-not-found]

    count, megabytes = thread_count(), whole_number("OPKILN_POOL_MB", least=0)
    start = opened.opkiln_start
    start.argtypes = [ctypes.py_object] * 3 + [ctypes.c_size_t]
    functions: dict[str, Any] = {}
    start(functions, _ARRAY_API, Like, (_DEFAULT_POOL_MEGABYTES if megabytes is None else megabytes) << 20)
    module = type(os)("opkiln_launcher")
    vars(module).update(functions)
    module.set_threads(min(count, 1 << 20))
    module.detour(anomaly.open_blocks)
    return module


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # the thread that held it is gone
    if loaded:
        loaded.forget_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
