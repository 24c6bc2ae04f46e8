"""Recurrences under other compilers and vector widths, and what NVRTC makes of them."""

import importlib
import os
import shutil
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from recurrence_cases import inputs

from cuda_on_host import sass
from devices import float_type
from opkiln_runtime.core.backends.cpu import processor
from opkiln_runtime.core.backends.cuda import compiler
from opkiln_runtime.core.spec.buffers import Layout
from opkiln_runtime.core.spec.description import Choices
from opkiln_tool import precompile

slow = pytest.mark.slow
# The sizes of real models.
SIZES = {
    "selective_scan": {"channel": 256, "n": 16},
    "mamba2_scan": {"head": 2, "channel": 64, "n": 128},
    "gated_delta_rule": {"head": 2, "key": 128, "value": 128},
    "causal_conv": {"channel": 256, "tap": 4},
}


def run_the_cpu_tests(**settings):
    tests = Path(__file__).with_name("test_recurrences.py")
    command = [sys.executable, "-m", "pytest", "-qx", "-m", "not cuda and not slow", tests]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-3000:]


@slow
@pytest.mark.parametrize("name", [option.name for option in processor.supported()[1:]])
def test_each_instruction_set_follows_the_plain_loop(name):
    run_the_cpu_tests(OPKILN_CPU_ISA=name)


@slow
@pytest.mark.skipif(not find_spec("ziglang"), reason="ziglang is not installed")
def test_clang_follows_the_plain_loop():
    run_the_cpu_tests(CXX=f"'{Path(find_spec('ziglang').origin).with_name('zig')}' cc")


def training_variants(name, dtype, arch):
    """The kernels of a forward and its backward, in the op's last case."""
    built = importlib.import_module(f"opkiln._ops.{name}")._OP
    op = [*built.table.values()][-1] if isinstance(built, Choices) else built
    arrays = [x if x.dtype == bool else x.astype(dtype) for x in inputs(name, (2,), **SIZES[name])]
    operands = [*(Layout(x.shape, x.strides, np.dtype(x.dtype)) for x in arrays), None]
    forward = precompile.PlannedCall(op.saving.steps[0], operands, {})
    result, _, checkpoints = forward.job().results
    backward = precompile.PlannedCall(op.saving.backward.steps[0], [*operands, result, None, checkpoints], {})
    return [pair for pair in precompile.cuda_variants([forward, backward], arch) if pair[0].stem == name]


needs_nvrtc = pytest.mark.skipif(compiler.version() is None, reason="NVRTC is not installed")


@needs_nvrtc
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(
            name, dtype, marks=pytest.mark.cuda if (name, dtype) == ("mamba2_scan", "bfloat16") else slow
        )
        for name in SIZES
        for dtype in ("float32", "bfloat16")
    ],
)
def test_a_state_stays_in_registers_and_nothing_is_atomic(name, dtype):
    if not (any(metadata.distributions(name="nvidia-cuda-cuobjdump")) or shutil.which("cuobjdump")):
        pytest.skip("cuobjdump is not installed")
    variants = training_variants(name, float_type(dtype), 90)
    assert len(variants) >= 2
    for source, variant in variants:
        cubin, function = compiler.kernel(source, variant, 90), compiler.kernel_name(source)
        code, used = sass.instructions(cubin, function), sass.resources(cubin, function)
        assert used.stack == used.local == 0, (function, variant)
        assert not any(sass.count(code, word) for word in ("LDL", "STL", "ATOMG", "ATOMS", "RED", "REDG"))


@slow
@needs_nvrtc
@pytest.mark.parametrize("arch", [75, 120])
@pytest.mark.parametrize("name", SIZES)
def test_kernels_compile_for_the_oldest_and_the_newest_architecture(name, arch):
    for source, variant in training_variants(name, float_type("bfloat16"), arch):
        assert compiler.kernel_name(source).encode() in compiler.kernel(source, variant, arch).read_bytes()
