"""A stand-in GPU for tests: two devices (models) under unmodified CuPy, with every access checked.

    cubin -> its PTX (ptx) -> steps (program) -> C for each form of step (instructions, arithmetic)
          -> cached host code (toolchain) -> a grid, run warp by warp (kernel, c/)

It runs PTX, not machine code, and finishes each call before returning. So it cannot show what ptxas does,
how fast a kernel is, or a missing dependency between streams.
"""

import atexit
import ctypes
import os
import sys
from pathlib import Path

from .blas import Blas
from .driver_api import DriverApi
from .errors import Fault
from .hooks import redirect
from .machine import Launch, Machine, Record, Sync
from .runtime_api import RuntimeApi

__all__ = ["Fault", "Launch", "Machine", "Record", "Sync", "has_real_gpu", "install"]

_installed: Machine | None = None


def has_real_gpu() -> bool:
    """Whether the NVIDIA driver is there and has a device. Does not import CuPy."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def install(folder: Path) -> Machine:
    """Put the stand-in under CuPy, which must not be imported yet. Later calls return the same machine.

    `folder` keeps compiled host code and CuPy's kernel cache. Processes may share it.
    """
    global _installed
    if _installed is not None:
        return _installed
    if "cupy" in sys.modules:
        raise RuntimeError("cuda_on_host.install must be called before cupy is imported")

    folder = Path(folder).resolve()
    machine = Machine(folder)
    os.environ["CUPY_CACHE_DIR"] = str(folder / "cupy")
    os.environ["CUPY_COMPILE_WITH_PTX"] = "1"
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB is linked into CuPy as machine code

    from cupy_backends.cuda import libs
    from cupy_backends.cuda.api import driver, runtime

    core = machine.toolchain.core
    redirect(runtime, RuntimeApi(machine, runtime.PointerAttributes), core)
    redirect(driver, DriverApi(machine), core)
    atexit.register(core.gpu_close_hooks)
    libs.cublas = Blas(machine, lambda: cupy.cuda.get_current_stream().ptr)

    import cupy

    # With the pool, an overrun would land in spare room and a new array would look initialised.
    cupy.cuda.set_allocator(None)
    _installed = machine
    return machine
