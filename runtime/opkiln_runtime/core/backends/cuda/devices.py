"""Finds CuPy and the GPUs, and gets memory and kernels onto them."""

from functools import cache
from pathlib import Path
from typing import Any

from . import compiler
from .steps import Hardware

_RESERVED_SHARED_BYTES = 1024  # which some GPUs count against a kernel
_STUB_DRIVER = 34  # cudaErrorStubLibrary
_OLD_DRIVER = 35  # cudaErrorInsufficientDriver, which is also the error for none at all
_NO_DEVICE = 100  # cudaErrorNoDevice


def load_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        state = "is not installed" if error.name == "cupy" else "is installed but does not load"
        raise RuntimeError(
            f"opkiln needs CuPy for CUDA, and it {state}; {compiler.install_hint()}"
        ) from error
    return cupy


def device_count() -> int:
    runtime = load_cupy().cuda.runtime
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        if error.status == _NO_DEVICE:
            problem = "sees no GPU; check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` lists one"
        else:
            problem = (
                "found no NVIDIA driver that is new enough for this CuPy; install one (on Ubuntu, `sudo "
                "ubuntu-drivers install`; in Docker, add `--gpus all`) and check `nvidia-smi`"
            )
        raise RuntimeError(f"opkiln {problem}") from error


def choose_device(number: int | None) -> int:
    """The GPU with that number, or CuPy's current one."""
    count = device_count()
    if number is None:
        return int(load_cupy().cuda.runtime.getDevice())
    if number >= count:
        raise ValueError(f"to: device must be from cuda:0 to cuda:{count - 1}, got cuda:{number}")
    return number


@cache
def hardware(device: int) -> Hardware:
    facts = load_cupy().cuda.runtime.getDeviceProperties(device)
    arch = 10 * facts["major"] + facts["minor"]
    if arch < compiler.OLDEST_ARCH:
        raise RuntimeError(
            f"opkiln needs a GPU of sm_{compiler.OLDEST_ARCH} or later, got sm_{arch} as cuda:{device}"
        )
    return Hardware(
        arch, facts["multiProcessorCount"], facts["sharedMemPerBlockOptin"] - _RESERVED_SHARED_BYTES
    )


@cache
def function(cubin: Path, name: str, device: int) -> Any:
    """A kernel on `device`, which is current. It takes (grid, block, arguments, shared bytes, stream)."""
    kernel = load_cupy().RawModule(path=str(cubin)).get_function(name)
    kernel.max_dynamic_shared_size_bytes = hardware(device).shared_bytes
    return kernel.kernel


def is_absence(error: BaseException) -> bool:
    """Whether an error from here says that there is no CuPy, driver or GPU, rather than a broken one."""
    cause = error.__cause__
    if isinstance(cause, ImportError):
        return cause.name == "cupy"
    status = getattr(cause, "status", None)
    return status in (_NO_DEVICE, _STUB_DRIVER) or (status == _OLD_DRIVER and driver_version() is None)


def driver_version() -> str | None:
    """The latest CUDA that the driver serves, or None if there is no driver."""
    number = load_cupy().cuda.runtime.driverGetVersion()
    return f"{number // 1000}.{number % 1000 // 10}" if number else None


def identify(device: int) -> dict[str, str]:
    """A GPU's name and architecture, even if it is too old to use."""
    facts = load_cupy().cuda.runtime.getDeviceProperties(device)
    return {"name": facts["name"].decode(), "arch": f"sm_{facts['major']}{facts['minor']}"}


def describe() -> dict[str, Any]:
    """What CUDA here consists of. Raises RuntimeError, with the way to mend it, if a part is missing."""
    cupy, count = load_cupy(), device_count()
    return {
        "cupy": cupy.__version__,
        "nvrtc": ".".join(map(str, compiler.require())),
        "driver": driver_version(),
        "devices": [identify(number) for number in range(count)],
    }
