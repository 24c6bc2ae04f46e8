"""Makes cubins with NVRTC, and keeps them in the kernel cache. Needs neither a GPU nor CuPy."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from .. import cache as kernel_cache
from ..cache import CompileError
from ..job import Source
from .geometry import Variant

OLDEST_ARCH = 75
# Only the products that a source fuses are fused, as on the CPU. Line tables change no instruction; they let
# a profiler name the source line, and they put the PTX in the cubin.
_FLAGS = ("-std=c++17", "-default-device", "--fmad=false", "--ftz=false", "-lineinfo")
_REFUSE_SPILLS = ("--ptxas-options=--warn-on-spills", "--ptxas-options=--warning-as-error")


class _SpillError(CompileError):
    """A kernel needs more registers than its launch bounds leave it."""


def install_hint() -> str:
    """opkiln is on no index: pip finds the installed one, and adds its extra. Two CuPys would clash."""
    from importlib.metadata import distributions

    majors = [major for major in (12, 13) if any(distributions(name=f"cupy-cuda{major}x"))]
    command = f'pip install "opkiln[cuda{majors[0] if majors else 12}]"'
    return f"run {command}{'' if majors else ' (or cuda13, for CUDA 13)'} where opkiln is already installed"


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


def check_arch(arch: int) -> None:
    major, minor = require()
    from cuda.bindings import nvrtc

    known = [number for number in nvrtc.nvrtcGetSupportedArchs()[1] if number >= OLDEST_ARCH]
    if arch not in known:
        raise CompileError(
            f"opkiln with NVRTC {major}.{minor} compiles for {', '.join(f'sm_{n}' for n in known)}, "
            f"got sm_{arch}"
        )


def kernel_name(source: Source) -> str:
    return re.sub(r"\W", "_", f"opkiln_{source.stem}_{source.entry.name}", flags=re.ASCII)


def kernel(source: Source, variant: Variant, arch: int) -> Path:
    """The cubin of one variant of a kernel."""
    defines = {
        f"OK_ENTRY_{source.entry.name}": 1,
        "OK_NAME": kernel_name(source),
        "OK_READS": source.reads,
        "OK_PARAMS": source.params,
        "OK_PASSES": source.entry.passes,
        **variant.defines(),
    }
    path, text = source.read("cuda")
    return cubin(f"{source.stem}-{source.entry.name}", path, defines, arch, text)


def cubin(name: str, source: Path, defines: Mapping[str, object], arch: int, text: bytes = b"") -> Path:
    text = text or source.read_bytes()
    flags = _flags(defines, arch)
    key: list[str | bytes] = [text, kernel_cache.headers_fingerprint("cuda"), *flags]
    compiler = version() and f"NVRTC {version()}"

    def build() -> bytes:
        check_arch(arch)
        if defines.get("OK_RESIDENT", 1) == 1:
            return _build(source, text, flags)
        try:
            return _build(source, text, [*flags, *_REFUSE_SPILLS])
        except _SpillError:  # running fewer threads at once costs less
            return _build(source, text, _flags({**defines, "OK_RESIDENT": 1}, arch))

    return kernel_cache.fetch(f"{name}-sm_{arch}", key, compiler, ".cubin", build)


def _flags(defines: Mapping[str, object], arch: int) -> list[str]:
    return [f"-arch=sm_{arch}", *_FLAGS, *(f"-D{macro}={value}" for macro, value in defines.items())]


def _build(source: Path, text: bytes, flags: list[str]) -> bytes:
    from cuda.bindings import nvrtc

    headers = kernel_cache.headers("cuda")
    names = [name.encode() for name in headers]
    _, program = nvrtc.nvrtcCreateProgram(text, source.name.encode(), len(names), [*headers.values()], names)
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
