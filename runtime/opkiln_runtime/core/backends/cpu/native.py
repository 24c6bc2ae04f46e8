"""Compiles and loads the launcher's C++ half, which `launcher/module.cpp` describes."""

import ctypes
import os
import struct
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...cache.environment import whole_number
from ...cache.store import CompileError
from ...spec.buffers import Layout, ShapeDtype
from . import compiler, structs
from .processor import instruction_set

_SOURCES = Path(__file__).with_name("launcher")
_DEFAULT_POOL_MEGABYTES = 512
POOLED_BYTES = 1 << 17  # from this size on, malloc gives NumPy fresh pages

_lock = threading.RLock()
loaded: Any = None
threads: int | None = None  # as the user set them
_bypass_count = 0
_OPENMP = ("GOMP_parallel", "omp_get_thread_num")  # as launcher/threads.h has them
_openmp = [0] * len(_OPENMP)
_tensors_limit: Callable[[], int] | None = None


def library() -> Path:
    # -O1 would take twice as long, which the very first call waits for, and save 50 ns a call.
    flags = ["-Og", f"-DOK_OBJECT_BYTES={object.__basicsize__}", f"-DOK_STRUCTS_MATCH={structs.assertions()}"]
    flags += [*instruction_set().flags, f"-DOK_VECTOR_BYTES={instruction_set().vector_bytes}"]
    return compiler.library("launcher", _SOURCES / "module.cpp", flags, sorted(_SOURCES.glob("*.h")))


def load() -> Any:
    global loaded
    with _lock:
        if loaded is None:
            _require_gil()
            loaded = _start(compiler.open_library(ctypes.PyDLL, library))
    return loaded


def bypass(count: int) -> None:
    """While the count is above 0, the launcher hands every call to Python."""
    global _bypass_count
    _bypass_count = count
    if loaded:
        loaded.bypass(count)


def borrow_threads(path: str, limit: Callable[[], int]) -> None:
    """Runs calls on tensors on `limit()` threads: OpenMP's, if the library at that path has them."""
    global _tensors_limit
    opened, _tensors_limit = ctypes.CDLL(path), limit
    with _lock:
        if all(hasattr(opened, name) for name in _OPENMP):
            _openmp[:] = [ctypes.cast(opened[name], ctypes.c_void_p).value or 0 for name in _OPENMP]
        if loaded:
            loaded.borrow_threads(structs.pack(_openmp), limit)


def array_allocator(layout: Layout, result_index: int) -> Callable[[], Any]:
    """What makes a NumPy array, from the pool if it is large."""
    head = structs.NewArray(layout.bytes, result_index, len(layout.shape))
    try:
        return partial(loaded.new_array, layout.dtype, structs.pack(head, layout.shape, layout.strides))
    except struct.error:
        raise MemoryError("the result is too large for any machine") from None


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


def _require_gil() -> None:
    if "t" in sys.abiflags and not sys._is_gil_enabled():  # type: ignore[attr-defined]
        raise RuntimeError(
            "opkiln's CPU kernels do not run on free-threaded Python with the GIL off; "
            "start it with `-X gil=1` or PYTHON_GIL=1, or use a Python that has the GIL"
        )


def _check_layouts(module: Any) -> None:
    """Reads a known array through CPython's and NumPy's structs, which launcher/python.h declares by hand."""
    base = np.zeros((3, 10), ">i2")
    view = base[1:, ::2]
    address = view.__array_interface__["data"][0]
    if not module.reads_as(
        view, base, view.dtype, np.int16, structs.pack([address], view.shape, view.strides)
    ):
        raise CompileError(
            f"opkiln does not know how NumPy {np.__version__} lays out its arrays under Python "
            f"{sys.version.split()[0]}; upgrade opkiln"
        )


def _start(opened: ctypes.CDLL) -> Any:
    from numpy._core._multiarray_umath import _ARRAY_API  # type: ignore[import-not-found]

    count, megabytes = thread_count(), whole_number("OPKILN_POOL_MB", least=0)
    start = opened.opkiln_start
    start.argtypes = [ctypes.py_object] * 3 + [ctypes.c_size_t]
    functions: dict[str, Any] = {}
    start(
        functions, _ARRAY_API, ShapeDtype, (_DEFAULT_POOL_MEGABYTES if megabytes is None else megabytes) << 20
    )
    module = type(os)("opkiln_launcher")
    vars(module).update(functions)
    _check_layouts(module)
    module.set_threads(min(count, 1 << 20))
    module.bypass(_bypass_count)
    module.borrow_threads(structs.pack(_openmp), _tensors_limit)
    return module


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # the thread that held it is gone
    _openmp[:] = [0] * len(_OPENMP)  # so are OpenMP's, and it would wait for them
    if loaded:
        loaded.forget_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
