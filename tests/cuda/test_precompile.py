"""`opkiln precompile`, and machines that lack a part of CUDA."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from cuda_checks import assert_close, normal, softmax

import cuda_on_host
import opkiln as ok
import scripts
from opkiln_runtime.core.backends import cuda as launcher
from opkiln_runtime.core.backends.cuda import compiler, plans
from opkiln_runtime.core.cache import store as cache
from sampling import only


@pytest.fixture(scope="module")
def command():
    for module in ("jsonschema", "ml_dtypes", "yaml"):
        pytest.importorskip(module)
    from opkiln_tool.cli import main

    return lambda *arguments: main(["precompile", *arguments])


@pytest.fixture
def without_nvrtc(monkeypatch, forget_plans):
    def forget():
        forget_plans()
        plans.load_function.cache_clear()
        compiler.version.cache_clear()

    def remove():
        monkeypatch.setitem(sys.modules, "cuda.bindings", None)
        forget()

    yield remove
    forget()


def test_a_precompiled_cache_serves_a_machine_with_no_nvrtc(
    command, cupy, tmp_path, monkeypatch, without_nvrtc
):
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "kernels"))
    arch = launcher.describe()["devices"][0]["arch"]
    # With the import of CuPy blocked, and no stand-in.
    output, progress = scripts.run(f"""
        import sys
        sys.modules["cupy"] = None
        from opkiln_tool.cli import main
        sys.exit(main(["precompile", "--arch", "{arch}", "--op", "relu", "--dtype", "float16"]))
    """)
    assert f"3 kernels of opkiln for {arch} are in {tmp_path}" in output and "3/3" in progress

    without_nvrtc()
    for shape in [(5,), (3, 5, 1001)]:
        x = normal(*shape, dtype=np.float16)
        np.testing.assert_array_equal(ok.relu(cupy.asarray(x)).get(), np.maximum(x, 0))
    with pytest.raises(cache.CompileError, match=r"needs NVRTC .* not in its cache; run pip install"):
        ok.neg(cupy.asarray(x))


@pytest.mark.parametrize(
    "shape", only([(9, 5), (2, 3, 768)], [(1, 16), (9, 5), (2, 3, 768), (70, 1000), (2, 40001)])
)
def test_the_variants_that_are_precompiled_cover_other_shapes(command, cupy, planning, shape):
    from opkiln_tool import precompile

    x, weight, target = map(cupy.asarray, (normal(*shape), normal(shape[-1]), np.zeros(shape[:-1], np.int64)))
    ok.grad(lambda x, w, b: ok.cross_entropy(ok.layer_norm(x, w, b), target), argnums=(0, 1, 2))(
        x, weight, weight
    )
    assert_close(ok.softmax(x), softmax(x.get()))
    calls = precompile.ordinary_calls("opkiln", ["cross_entropy", "layer_norm", "softmax"], x.dtype)
    assert {(step.source, step.variant) for step in planning.steps} <= {*precompile.cuda_variants(calls)}


@pytest.mark.parametrize("shape", [(9, 5), (2, 3, 768)])
def test_the_variants_that_are_precompiled_cover_the_broadcast_gradient_of_a_sum(
    command, cupy, planning, shape
):
    from opkiln_tool import precompile

    x, weight = cupy.asarray(normal(*shape)), cupy.asarray(normal(shape[-1]))
    grad = cupy.broadcast_to(cupy.asarray(np.ones((), np.float32)), shape)
    np.testing.assert_array_equal(ok.relu_backward(x, grad).get(), x.get() > 0)
    ok.layer_norm_backward(x, weight, weight, grad)
    calls = precompile.ordinary_calls("opkiln", ["relu", "layer_norm"], x.dtype, with_rare=True)
    assert {(step.source, step.variant) for step in planning.steps} <= {*precompile.cuda_variants(calls)}


def test_a_precompiled_cache_serves_a_cpu_with_no_compiler(command, tmp_path, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "kernels"))
    assert command("--op", "relu", "--dtype", "float32", "--dtype", "float64") == 0
    scripts.run(
        """
        check()
        x = np.array([[-1.0, 2.0]])
        assert ok.relu_backward(x, x).tolist() == [[0, 2]]
        assert ok.relu_backward(x, np.broadcast_to(3.0, x.shape)).tolist() == [[0, 3]]
        """,
        CXX="no-such-compiler",
    )


PROGRAM = """
import sys
import numpy as np
import opkiln as ok
from opkiln_tool import op

def step(xp, width):
    x, weight = xp.asarray(np.ones((width, 300), np.float16)).T, xp.asarray(np.ones(width, np.float32))
    return ok.grad(lambda x: op("sum(x * x * weight)")(x, weight))(x[0].copy()), ok.softmax(x)

if __name__ == "__main__":
    step(np, int(sys.argv[2]))
"""


def test_a_run_on_the_cpu_precompiles_its_calls_for_a_gpu(
    command, cupy, tmp_path, monkeypatch, without_nvrtc
):
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "kernels"))
    (program := tmp_path / "train.py").write_text(PROGRAM)
    arch = launcher.describe()["devices"][0]["arch"]
    scripts.run(f"""
        from opkiln_tool.cli import main
        assert main(["precompile", "--arch", "{arch}", "--run", "{program}", "--width", "24"]) == 0
    """)
    without_nvrtc()
    gradient, probabilities = runpy.run_path(program)["step"](cupy, 24)
    np.testing.assert_array_equal(gradient.get(), np.full(24, 2))
    np.testing.assert_array_equal(probabilities.get(), np.full((300, 24), 1 / 24, np.float16))
    with pytest.raises(cache.CompileError, match="not in its cache"):
        ok.softmax(cupy.asarray(np.ones((300, 24), np.float32)))


def test_the_whole_package_includes_the_runtimes_own_kernels_and_every_op(command):
    from opkiln_tool import precompile

    lengths = {"tap": [4], "n": [16], "key": [16]}
    calls = precompile.ordinary_calls("opkiln", None, np.dtype(np.float16), lengths=lengths)
    variants = precompile.cuda_variants(calls)
    sources = (Path(ok.__file__).parent / "_cuda").glob("*.cu")
    assert {source.stem for source, _ in variants} == {"plumbing", *(path.stem for path in sources)}
    own = {source.entry.name for source, _ in variants if source.stem == "plumbing"}
    assert own == {"copy", "add", "fold", "square"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--op", "rleu"], 'opkiln has no op "rleu"; did you mean "relu"?'),
        (["--package", "json"], "--package must name a generated package that can be imported, got 'json'"),
        (["--run", "missing.py"], "--run takes a Python file, or -m and a module, got 'missing.py'"),
        (["--run", "-m", "opkiln_tool", "--no-such-option"], "--no-such-option exited with 2"),
        (["--run", "-m", "opkiln_tool", "--version"], "called no op in its own process"),
        (["--op", "relu", "--run", "train.py"], "it takes no option but --arch"),
        (["--op", "causal_conv"], "is compiled for the length of its row; give --length tap=N"),
        (["--op", "relu", "--length", "tap=4"], 'no chosen op has the axis "tap"'),
        (["--op", "causal_conv", "--length", "tap=2000"], "may be at most 1024 long, got 2000"),
        (["--arch", "hopper"], "--arch must be cpu or such as sm_90, got 'hopper'"),
        (["--arch", "sm_60", "--op", "relu"], "sm_120"),
    ],
)
def test_a_bad_call_exits_with_2_and_says_why(command, capsys, arguments, message):
    assert command(*arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:opkiln cannot use its kernel cache")
def test_a_cache_that_cannot_be_written_is_an_error(command, capsys, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "file" / "kernels"))
    monkeypatch.setattr(cache, "_private", None)
    assert command("--arch", "sm_90", "--op", "neg") == 2
    assert "set OPKILN_CACHE_DIR" in capsys.readouterr().err


def test_describe_names_each_part(cupy):
    facts = launcher.describe()
    assert facts["cupy"] == cupy.__version__
    assert facts["nvrtc"] == "{}.{}".format(*cupy.cuda.nvrtc.getVersion())
    assert facts["devices"][0]["arch"] == f"sm_{cupy.cuda.Device(0).compute_capability}"


def test_a_missing_cupy_names_the_extra_that_brings_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    for call in (launcher.describe, lambda: ok.Tensor([1.0]).to("cuda")):
        with pytest.raises(
            RuntimeError, match=r"needs CuPy for CUDA, and it is not installed; run pip install"
        ):
            call()


def test_a_missing_nvrtc_names_the_extra_that_brings_it(cupy, without_nvrtc):
    without_nvrtc()
    major = cupy.cuda.runtime.runtimeGetVersion() // 1000
    with pytest.raises(RuntimeError, match=rf"needs NVRTC .* pip install .*cuda{major}"):
        launcher.describe()


@pytest.mark.parametrize(
    ("installed", "extra"),
    [("cupy-cuda12x", 'cuda12]"'), ("cupy-cuda13x", 'cuda13]"'), (None, 'cuda12]" (or cuda13, for CUDA 13)')],
)
def test_the_hint_names_the_extra_that_suits_the_installed_cupy(monkeypatch, installed, extra):
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [name] * (name == installed))
    assert compiler.install_hint() == f'run pip install "opkiln[{extra} where opkiln is already installed'


@pytest.mark.skipif(cuda_on_host.has_real_gpu(), reason="there is a driver")
def test_a_missing_driver_is_one_sentence(cupy):
    _, errors = scripts.run("ok.Tensor([1.0]).to('cuda')", status=1)
    assert errors.splitlines()[-1].startswith("RuntimeError: opkiln ") and "nvidia-smi" in errors


def test_importing_the_launcher_imports_neither_cupy_nor_nvrtc():
    scripts.run("""
        import sys, opkiln_runtime.core.backends.cuda
        assert not {"cupy", "cuda.bindings"} & set(sys.modules)
    """)
