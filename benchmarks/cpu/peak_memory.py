"""The memory that a call needs at its peak. This needs Linux with glibc."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path

import opkiln as ok


def release_free_memory(beyond_megabytes: float = 0) -> None:
    """Gives free memory back to the system, if the process has more than that much."""
    if _megabytes("VmRSS") > beyond_megabytes:
        gc.collect()
        ok.release_memory()
        ctypes.CDLL(None).malloc_trim(0)


def peak_megabytes(call: Callable[[], object]) -> float:
    """The largest resident set during the call, less that before it."""
    release_free_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _megabytes("VmRSS")
    call()
    return _megabytes("VmHWM") - before


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
