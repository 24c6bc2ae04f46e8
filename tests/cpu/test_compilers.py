"""Every compiler and instruction set gives working kernels and a working launcher."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import scripts
from opkiln_runtime.core.backends.cpu import processor
from sampling import only

HERE = Path(__file__).parent

# Each kind of loop: plain, staged, along and across rows, an index, both ways of summing a gradient, tables,
# rows of several runs, parts of rows and random numbers. Then every size of transposition.
WORKOUT = """
    import hashlib, ml_dtypes
    rng = np.random.default_rng(0)
    x = rng.standard_normal((301, 203), np.float32)
    wide, short, target = x.astype(float), x[:, :7], rng.integers(0, 203, 301)
    close = lambda got, want, slack=1e-5: np.testing.assert_allclose(got.astype(float), want, slack, slack)
    softmax = lambda v, axis: np.exp(v) / np.exp(v).sum(axis, keepdims=True)

    close(ok.silu(x[::2, ::3]), (wide / (1 + np.exp(-wide)))[::2, ::3])
    close(ok.softmax(x, 0), softmax(wide, 0))
    close(ok.softmax(short.astype(ml_dtypes.bfloat16)), softmax(wide[:, :7], 1), 2e-2)
    close(ok.cross_entropy(wide, target), -np.log(softmax(wide, 1)[np.arange(301), target]).mean(), 1e-13)
    close(ok.mul_backward(x, x[0], x)[1], (wide * wide).sum(0))
    half = x.astype(ml_dtypes.bfloat16)
    close(ok.gelu(half), ok.gelu(half.astype(float)), 1e-2)
    exact = ok.swiglu_backward(half.astype(float), half, half)
    close(np.array(ok.swiglu_backward(half, half, half)), exact, 1e-2)

    images = x[:300, :200].reshape(3, 100, 200).copy().transpose(0, 2, 1)
    groups = images.astype(float).reshape(3, 50, -1)
    normed = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    close(ok.group_norm(images, groups=50), normed.reshape(images.shape))
    cos, sin = np.cos(x[:, :100]), np.sin(x[:, :100])
    turned = (half[:, :200].astype(float).view(complex) * (cos + 1j * sin)).view(float)
    close(ok.rope(half, cos, sin, interleaved=True), np.hstack([turned, wide[:, 200:]]), 1e-2)
    dropped = ok.dropout(x[:, :200].copy(), 0.5, seed=7)
    close(dropped, np.where(dropped == 0, 0, 2 * wide[:, :200]))

    for values in (x, half, wide):
        np.testing.assert_array_equal(ok.neg(values.T, out=np.empty(values.T.shape, values.dtype)), -values.T)
        np.testing.assert_array_equal(ok.neg(values, out=np.empty_like(values, order="F")), -values)
    print(ok.cpu_info(), hashlib.sha256(ok.silu(x).tobytes() + dropped.tobytes()).hexdigest())
"""


@pytest.fixture(scope="module")
def usual():
    return scripts.run(WORKOUT)[0].split()


NARROWER = [vectors.name for vectors in processor.supported()[1:]]


@pytest.mark.parametrize("name", only(NARROWER[-2:], NARROWER))
def test_narrower_instruction_sets(usual, name):
    words = scripts.run(WORKOUT, OPKILN_CPU_ISA=name)[0].split()
    assert words[1] == f"{name},"
    assert words[-1] == usual[-1] or name == "sse2"  # which has no fused multiply-add


@pytest.mark.parametrize("name", only(["g++"], ["g++", "clang++"]))  # zig, below, is a clang
def test_each_system_compiler_gives_the_same_bits(usual, name):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    assert scripts.run(WORKOUT, CXX=name)[0].split() == usual


def test_the_cc_extra_serves_where_there_is_no_compiler(usual):
    if not importlib.util.find_spec("ziglang"):
        pytest.skip("ziglang is not installed")
    assert scripts.run(WORKOUT, CXX=None, PATH="")[0].split() == usual


@pytest.mark.slow
def test_aarch64_under_qemu_gives_the_same_bits(usual, request):
    if not all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-g++", "apt-get"])):
        pytest.skip("it needs Debian's qemu-user and g++-aarch64-linux-gnu")
    root = request.config.cache.mkdir("aarch64")
    if not (root / "wheels").exists():
        subprocess.run([HERE / "make_arm_root.sh", root], check=True)
    python = ["qemu-aarch64", "-L", str(root), str(root / "usr/bin/python3")]
    paths = os.pathsep.join([os.environ["PYTHONPATH"], str(root / "wheels")])
    process = scripts.start(WORKOUT + "    check()", python, CXX="aarch64-linux-gnu-g++", PYTHONPATH=paths)
    words = scripts.finish(process)[0].split()
    assert (words[1], words[-1]) == ("neon,", usual[-1])


@pytest.mark.slow
def test_the_layout_tests_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    names = ("libasan.so", "libubsan.so")
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip() for name in names
    ]
    # Arrays may be misaligned. Kernels read them through memcpy, but from typed pointers.
    checked = "g++ -fsanitize=address,undefined -fno-sanitize=alignment -fno-sanitize-recover=all"
    environment = os.environ | {"CXX": checked, "LD_PRELOAD": ":".join(libraries), "OPKILN_POOL_MB": "0"}
    environment |= {"ASAN_OPTIONS": "detect_leaks=0", "OPKILN_CACHE_DIR": str(tmp_path)}
    files = ["dispatch/test_layouts", "dispatch/test_calls", "cpu/test_tables", "cpu/test_long_rows"]
    files.append("recurrences/test_recurrences")
    tests = [str(HERE.parent / f"{name}.py") for name in files]
    subprocess.run(
        [sys.executable, "-m", "pytest", "-xqs", "-k", "not cuda", *tests], env=environment, check=True
    )
    assert all(b"__asan_" in path.read_bytes() for path in tmp_path.rglob("*.so"))
