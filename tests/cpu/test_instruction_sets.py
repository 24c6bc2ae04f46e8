"""Each compiler builds for the chosen x86 instruction set and no other, whatever the host has."""

import importlib.util
import platform
import re
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from opkiln_runtime.core.backends.cpu import compiler, launch, native, processor, tiling
from opkiln_tool import load, precompile

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("objdump"), reason="it needs x86-64 and objdump"
)

# Each pattern matches lines of objdump's listing: an instruction's bytes, a tab, and its text.
AVX512 = r"^62 |%zmm|%k\d"
SCALAR_EXTENSIONS = r"\t(andn|bextr|bls\w+|bzhi|lzcnt|movbe|mulx|pdep|pext|rorx|sarx|sh[lr]x) "
AFTER_SSE2 = (
    r"\t(v|p?blend|round|pshufb|palignr|pabs|pmov[sz]x|pmulld|packusdw|p(ins|ext)r[bdq]|movddup|popcnt)"
)
BEYOND = {
    "avx512bf16": SCALAR_EXTENSIONS,
    "avx512": f"bf16 |{SCALAR_EXTENSIONS}",
    "avx2": f"{AVX512}|{SCALAR_EXTENSIONS}",
    "sse2": f"{AVX512}|{SCALAR_EXTENSIONS}|{AFTER_SSE2}",
}
REGISTERS = {"avx512bf16": "%zmm", "avx512": "%zmm", "avx2": "%ymm", "sse2": "%xmm"}
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
SETS = [option for option in processor.INSTRUCTION_SETS if option.machine == "x86_64"]

# An op, its arithmetic and its operands: tables, reductions, rounding, roots and each float conversion.
SAMPLE = [
    ("gelu", "float", ["bf16", "bf16"]),
    ("rms_norm", "double", ["f16", "float", "bf16"]),
    ("pow", "float", ["double", "f16", "f16"]),
]


@pytest.fixture(params=["g++", "clang++", "zig"])
def each_compiler(request, monkeypatch):
    if request.param == "zig":
        spec = importlib.util.find_spec("ziglang")
        command = spec and f"'{Path(spec.origin).with_name('zig')}' cc"
    else:
        command = shutil.which(request.param)
    if not command:
        pytest.skip(f"{request.param} is not installed")
    monkeypatch.setenv("CXX", command)
    monkeypatch.setattr(compiler, "find", compiler.find.__wrapped__)
    monkeypatch.setattr(compiler, "version", compiler.version.__wrapped__)


def listing(library):
    text = subprocess.check_output(["objdump", "-d", "--insn-width=16", library], text=True)
    lines = re.findall(r"^ *[0-9a-f]+:\t(.*)", text, re.MULTILINE)
    assert lines
    return lines


def matching(pattern, lines):
    return list(filter(re.compile(pattern).search, lines))


def sample_kernel(name, real, elements):
    calls = list(precompile.ordinary_calls("opkiln", [name], np.dtype(np.float32)))
    source, _ = next(pair for pair in precompile.cpu_variants(calls) if "forward" in pair[0].entry.name)
    operands = tuple((element, "VECTOR") for element in elements)
    return launch.library(source, tiling.Variant(real, False, operands))


@pytest.mark.parametrize("vectors", SETS, ids=lambda vectors: vectors.name)
def test_kernels_hold_the_chosen_set_alone(each_compiler, monkeypatch, vectors):
    monkeypatch.setattr(launch, "instruction_set", lambda: vectors)
    for kernel in SAMPLE:
        lines = listing(sample_kernel(*kernel))
        assert matching(REGISTERS[vectors.name], lines), kernel
        assert matching(BEYOND[vectors.name], lines) == [], kernel


LANGUAGE = {
    "schema_version": 1,
    "package": "instruction_sets",
    "ops": {
        "quantize": {
            "outputs": [{"name": "q", "dtype": "int8"}, {"name": "f", "dtype": "float8_e4m3fn"}],
            "formula": ["q = x / max(abs(x)) * 127", "f = x"],
        }
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("vectors", SETS, ids=lambda vectors: vectors.name)
def test_parts_groups_draws_and_small_results_hold_the_chosen_set_alone(each_compiler, monkeypatch, vectors):
    calls = precompile.ordinary_calls("opkiln", ["rope", "packed_glu", "dropout", "group_norm"], BFLOAT16)
    own = precompile.ordinary_calls(load(LANGUAGE).__name__, ["quantize"], BFLOAT16)
    monkeypatch.setattr(launch, "instruction_set", lambda: vectors)
    for source, variant in dict(precompile.cpu_variants([*calls, *own])).items():
        lines = listing(launch.library(source, variant))
        assert matching(BEYOND[vectors.name], lines) == [], source


def test_the_baseline_launcher_and_copier_run_on_any_processor(each_compiler, monkeypatch):
    for module in (native, launch):
        monkeypatch.setattr(module, "instruction_set", lambda: SETS[-1])
    for library in (native.library(), launch.copier_library()):
        assert matching(BEYOND["sse2"], listing(library)) == []
