"""What can be checked of macOS without a Mac: zig compiles and links for arm64, and nothing is run."""

import ctypes
import re
import struct
from importlib.util import find_spec
from pathlib import Path

import pytest

import scripts

if not (_spec := find_spec("ziglang")):
    pytest.skip("ziglang is not installed", allow_module_level=True)
ZIG = Path(_spec.origin).parent

# From Apple's <mach-o/loader.h> and <mach-o/nlist.h>.
MH_MAGIC_64, CPU_TYPE_ARM64, MH_DYLIB = 0xFEEDFACF, 0x0100000C, 6
LC_SYMTAB, LC_CODE_SIGNATURE = 0x2, 0x1D
IMPORTED, EXPORTED = 0x01, 0x0F

# The runtime picks its flags as it would on a Mac. Each op gives its last kernel, which is mostly a backward.
COMPILE = """
    import os, sys, types, ml_dtypes
    sys.platform, os.uname = "darwin", lambda: types.SimpleNamespace(machine="arm64")
    for name in [name for name in sys.modules if name.startswith("opkiln")]:
        del sys.modules[name]
    from opkiln_runtime.core.backends.cpu import launch, native
    from opkiln_tool import precompile

    print(native.library(), launch.copier_library(), sep="\\n")
    for op, dtype in {sample}:
        calls = precompile.ordinary_calls("opkiln", [op], np.dtype(dtype))
        own = [(source, variant) for source, variant in precompile.cpu_variants(calls) if source.stem == op]
        print(launch.library(*own[-1]))
"""
# Tables, the C library's sine, an index, random numbers and an update, with each conversion of floats.
SAMPLE = [("gelu", "bfloat16"), ("sin", "float64"), ("cross_entropy", "float32"), ("AdamW", "float16")]
SOURCES = sorted(Path(find_spec("opkiln").origin).parent.glob("_cpu/*.cpp"))
OPS = [source.stem for source in SOURCES if "cpu/kernel.h" in source.read_text()]


def read_library(path):
    """The kinds of its load commands, and the kind of each symbol."""
    data = Path(path).read_bytes()
    magic, processor, _, kind, count = struct.unpack_from("<5I", data)
    assert (magic, processor, kind) == (MH_MAGIC_64, CPU_TYPE_ARM64, MH_DYLIB)
    commands, offset = {}, 32
    for _ in range(count):
        command, size = struct.unpack_from("<2I", data, offset)
        commands[command], offset = offset, offset + size
    table, count, names = struct.unpack_from("<3I", data, commands[LC_SYMTAB] + 8)
    entries = struct.iter_unpack("<IB11x", data[table : table + 16 * count])
    return commands, {data[names + at : data.index(0, names + at)].decode(): kind for at, kind in entries}


@pytest.mark.parametrize(
    "sample",
    [SAMPLE, pytest.param([(op, "bfloat16") for op in OPS], marks=pytest.mark.slow)],
    ids=["a sample", "every op"],
)
def test_the_launcher_and_kernels_are_signed_and_need_only_pythons_and_the_systems_symbols(sample):
    output, _ = scripts.run(COMPILE.format(sample=sample), CXX=f"'{ZIG / 'zig'}' cc -target aarch64-macos")
    system = set(re.findall(r"[\w$]+", (ZIG / "lib/libc/darwin/libSystem.tbd").read_text()))
    entry_points = ["_opkiln_start", "_opkiln_copy", *["_opkiln_kernel"] * len(sample)]
    for path, entry_point in zip(output.splitlines(), entry_points, strict=True):
        commands, symbols = read_library(path)
        assert LC_CODE_SIGNATURE in commands  # arm64 Macs load no code without one
        assert symbols[entry_point] == EXPORTED
        # These are bound only when the library is loaded, so the linker accepts one that only Linux has.
        others = {name for name, kind in symbols.items() if kind == IMPORTED} - system
        assert [n for n in others if not (n.startswith(("_Py", "__Py")) and ctypes.pythonapi[n[1:]])] == []


@pytest.mark.parametrize(("status", "compiler"), [(0, "c++"), (2, "zig")])
def test_the_cc_extra_serves_where_apples_compilers_are_only_stubs(tmp_path, status, compiler):
    for name in ("xcode-select", "c++"):
        (tmp_path / name).write_text(f"#!/bin/sh\nexit {status}\n")
        (tmp_path / name).chmod(0o755)
    code = "from opkiln_runtime.core.backends.cpu import compiler; print(compiler.find().command[0])"
    assert Path(scripts.run(code, CXX=None, PATH=tmp_path)[0].strip()).name == compiler
