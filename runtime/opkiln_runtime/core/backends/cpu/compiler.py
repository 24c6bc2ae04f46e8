"""Finds the host's C++ compiler, and makes shared libraries with it."""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from ...cache import store as kernel_cache
from ...cache.store import CompileError
from .. import headers
from .processor import instruction_set

# No headers and no libraries: that keeps compiling short, and a bare compiler is enough.
_FLAGS = [
    *("-x", "c++", "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"),
    *("-fno-stack-protector", "-g0", "-pipe"),
    *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ("-nostdlib",)),
]
# These interleave the vectors in flight. No flag makes clang do that as well.
_GCC_FLAGS = ["-fschedule-insns", "-fsched-pressure"]
# A compiler's own default may be more than this: zig's is the host. An instruction set's flags add to it.
_BASELINE_FLAGS = {
    "x86_64": ["-march=x86-64", "-mtune=generic"],
    "aarch64": ["-march=armv8-a", "-mno-outline-atomics"],  # those are in libgcc, which is not linked
}


class Compiler(NamedTuple):
    command: tuple[str, ...]
    identity: str  # changes when it is upgraded; known without running it


@cache
def find() -> Compiler | None:
    """`CXX`, or else the system's compiler, or else the `ziglang` wheel's."""
    if chosen := os.environ.get("CXX", "").strip():
        import shlex

        return _locate([chosen] if os.access(chosen, os.X_OK) else shlex.split(chosen))
    names = () if _lacks_apples_tools() else ("c++", "g++", "clang++")
    return next(filter(None, (_locate([name]) for name in names)), None) or _zig()


def _lacks_apples_tools() -> bool:
    """A Mac without them still has `c++`, `g++` and `clang++`, which only offer to install them."""
    if not (select := _locate(["xcode-select"])):
        return False
    import subprocess

    return subprocess.run([*select.command, "--print-path"], capture_output=True).returncode != 0


def _locate(command: Sequence[str]) -> Compiler | None:
    name = command[0]
    for path in [Path(name)] if os.sep in name else (Path(folder, name) for folder in os.get_exec_path()):
        if os.access(path, os.X_OK) and path.is_file():
            status = path.stat()
            identity = f"{path.resolve()} {status.st_size} {int(status.st_mtime)} {command[1:]}"
            return Compiler((str(path.absolute()), *command[1:]), identity)
    return None


def _zig() -> Compiler | None:
    from importlib.util import find_spec

    spec = find_spec("ziglang")
    return _locate([str(Path(spec.origin).with_name("zig")), "cc"]) if spec and spec.origin else None


def require() -> Compiler:
    if compiler := find():
        return compiler
    if chosen := os.environ.get("CXX"):
        raise CompileError(
            f"CXX is {chosen!r}, which is not a program. Unset it, and opkiln uses the system's C++ compiler "
            'or the one in its `cc` extra (pip install "opkiln[cc]")'
        )
    raise CompileError(
        "opkiln needs a C++ compiler for its CPU kernels and found none. Install g++ or clang++, "
        'or opkiln\'s `cc` extra, which brings one (pip install "opkiln[cc]")'
    )


@cache
def version() -> str:
    # Without -E, zig for macOS also writes an empty a.o in the current folder, over any that is there.
    command = [*require().command, "--version", "-E"]
    return _call(command, "ask the compiler for its version").partition("\n")[0]


def library(
    name: str, source: Path, flags: Sequence[str], includes: Sequence[Path] = (), text: bytes | None = None
) -> Path:
    """The cached library made from `source`, or from its `text` if that has been read.

    It may include the kernel headers and `includes`.
    """
    flags = [*_BASELINE_FLAGS[instruction_set().machine], *flags]
    compiler = find()
    texts = [path.read_bytes() for path in includes]
    code = source.read_bytes() if text is None else text
    key = [code, *texts, headers.digest("cpu"), *flags, *_FLAGS, *_GCC_FLAGS, sys.platform]
    build = partial(_build, source, code, flags)
    return kernel_cache.fetch(name, key, compiler and compiler.identity, ".so", build)


def open_library(loader: type[ctypes.CDLL], find_library: Callable[[], Path]) -> ctypes.CDLL:
    while True:
        path = find_library()
        try:
            return loader(str(path))
        except OSError as error:
            if path.exists():  # if not, another process has just cleared the cache
                raise CompileError(
                    f"opkiln cannot load a compiled kernel ({error}). If that folder does not allow programs "
                    "to run, set OPKILN_CACHE_DIR to one that does"
                ) from None


def _build(source: Path, text: bytes, flags: Sequence[str]) -> bytes:
    import tempfile

    if "clang" in version():  # to which -Og means -O1, and under zig a sanitizer as well
        flags = ["-O1" if flag == "-Og" else flag for flag in flags]
    else:
        flags = [*_GCC_FLAGS, *flags]
    if any(Path(word).name in ("zig", "ziglang", "python-zig") for word in require().command):
        # It has names of its own for processors.
        flags = ["-mcpu=baseline", *(flag for flag in flags if not flag.startswith(("-march=", "-mtune=")))]
    try:
        scratch = tempfile.TemporaryDirectory(prefix="opkiln-")
    except OSError as error:
        raise CompileError(f"opkiln needs a temporary folder to compile in; set TMPDIR ({error})") from None
    with scratch as folder:
        copy, output = Path(folder, "source.cpp"), Path(folder, "library.so")
        copy.write_bytes(text)  # the file may have changed since the cache key was taken
        paths = [f"-I{source.parent}", f"-I{headers.INCLUDE}", str(copy), "-o", str(output)]
        arguments = [*_FLAGS, *flags, *paths]
        _call([*require().command, *arguments], f"compile {source}")
        return output.read_bytes()


def _call(command: Sequence[str], purpose: str) -> str:
    import subprocess

    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise CompileError(f"opkiln could not {purpose} with {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise CompileError(
            f"opkiln could not {purpose} with {command[0]}, which must be g++ 10, clang 12 or later "
            f"(exit status {done.returncode}):\n{done.stderr[:3000]}"
        )
    return done.stdout
