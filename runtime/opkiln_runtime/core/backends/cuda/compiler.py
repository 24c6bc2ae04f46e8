"""Makes cubins with NVRTC, and keeps them in the kernel cache. Needs neither a GPU nor CuPy."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ...cache import store as kernel_cache
from ...cache.store import CompileError
from ...spec.kernel import Source
from .. import headers
from .structs import Variant

OLDEST_ARCH = 75
_TEGRA_ARCHS = (87, 101)  # whose code runs on no other GPU
# Only the products that a source fuses are fused, as on the CPU. Line tables change no instruction; they let
# a profiler name the source line, and they put the PTX in the cubin.
_FLAGS = ("-std=c++17", "-default-device", "--fmad=false", "--ftz=false", "-lineinfo")
_REFUSE_SPILLS = ("--ptxas-options=--warn-on-spills", "--ptxas-options=--warning-as-error")


class _SpillError(CompileError):
    """A kernel needs more registers than its launch bounds leave it."""


def install_hint(cuda_in_use: str | None = None) -> str:
    """How to install the extra for the CUDA at hand. `cuda_in_use` is another library's, such as "13.0".

    An installed CuPy decides, since two would clash. opkiln is on no index, so pip must find it installed.
    """
    from importlib.metadata import distributions

    def installed(wheels: dict[str, str]) -> str | None:
        return next((major for name, major in wheels.items() if any(distributions(name=name))), None)

    major = installed({"cupy-cuda12x": "12", "cupy-cuda13x": "13"})
    if not major and cuda_in_use and cuda_in_use.startswith(("12.", "13.")):
        major = cuda_in_use[:2]
    major = major or installed({"nvidia-cuda-nvrtc-cu12": "12", "nvidia-cuda-nvrtc": "13"})
    command = f'pip install "opkiln[cuda{major or 12}]"{"" if major else " (or cuda13, for CUDA 13)"}'
    return f"run {command} where opkiln is already installed"


@cache
def version() -> tuple[int, int] | None:
    """NVRTC's, or None if it is not installed."""
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):  # the second is for bindings that find no library
        return None
    return major, minor


def require() -> tuple[int, int]:
    if found := version():
        return found
    raise CompileError(
        "opkiln needs NVRTC and cuda-bindings to compile a CUDA kernel that is not in its cache; "
        + install_hint()
    )


def check_arch(arch: int) -> int:
    """What to compile for: `arch` or, if NVRTC is older than that GPU, the nearest whose code runs there."""
    major, minor = require()
    from cuda.bindings import nvrtc

    known = [number for number in nvrtc.nvrtcGetSupportedArchs()[1] if number >= OLDEST_ARCH]
    earlier = [number for number in range(arch - arch % 10, arch) if number not in _TEGRA_ARCHS]
    runnable = {*earlier, arch}.intersection(known)
    if not runnable:
        raise CompileError(
            f"opkiln with NVRTC {major}.{minor} compiles for {', '.join(f'sm_{n}' for n in known)}, "
            f"got sm_{arch}"
        )
    return max(runnable)


def kernel_name(source: Source) -> str:
    return re.sub(r"\W", "_", f"opkiln_{source.stem}_{source.entry.name}", flags=re.ASCII)


def kernel(source: Source, variant: Variant, arch: int) -> Path:
    """The cubin of one variant of a kernel."""
    defines = {
        f"OK_ENTRY_{source.entry.name}": 1,
        "OK_NAME": kernel_name(source),
        "OK_READS": source.reads,
        "OK_PARAMS": source.params,
        "OK_PASSES": source.entry.passes - source.entry.merged,
        "OK_COST": source.entry.cost,
        "OK_UPDATE": int(source.is_update),
        **variant.defines(),
    }
    path, text = source.read("cuda")
    return cubin(f"{source.stem}-{source.entry.name}", path, defines, arch, text)


def cubin(name: str, source: Path, defines: Mapping[str, object], arch: int, text: bytes = b"") -> Path:
    text = text or source.read_bytes()
    key: list[str | bytes] = [text, headers.digest("cuda"), *_flags(defines, arch)]
    compiler = version() and f"NVRTC {version()}"

    def build() -> bytes:
        nearest = check_arch(arch)
        flags = _flags(defines, nearest)
        if defines.get("OK_RESIDENT", 1) == 1:
            return _build(source, text, flags)
        try:
            return _build(source, text, [*flags, *_REFUSE_SPILLS])
        except _SpillError:  # running fewer threads at once costs less
            return _build(source, text, _flags({**defines, "OK_RESIDENT": 1}, nearest))

    return kernel_cache.fetch(f"{name}-sm_{arch}", key, compiler, ".cubin", build)


def _flags(defines: Mapping[str, object], arch: int) -> list[str]:
    return [f"-arch=sm_{arch}", *_FLAGS, *(f"-D{macro}={value}" for macro, value in defines.items())]


def _build(source: Path, text: bytes, flags: list[str]) -> bytes:
    from cuda.bindings import nvrtc

    texts = headers.read("cuda")
    names = [name.encode() for name in texts]
    _, program = nvrtc.nvrtcCreateProgram(text, source.name.encode(), len(names), [*texts.values()], names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        if status:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            error = _SpillError if b"Registers are spilled" in log else CompileError
            raise error(f"NVRTC could not compile {source}:\n{log[:-1].decode(errors='replace')[:3000]}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(get_size(program)[1])
    get(program, buffer)
    return bytes(buffer)
