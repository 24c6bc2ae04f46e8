"""The project as a whole: its layers, its demo, its types and its doctor."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cuda_on_host
import scripts

ROOT = Path(__file__).parent.parent.parent
OPS = json.loads((ROOT / "schema/ml_training.json").read_bytes())["ops"]


def imports(folder):
    """The top-level packages that the modules under a folder import, anywhere in them."""
    found = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found.add(node.module.partition(".")[0])
    return found


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def test_imports_run_one_way():
    assert "numpy" in imports("runtime")
    assert not imports("runtime") & {"opkiln", "opkiln_tool"}
    assert "opkiln_runtime" in imports("generated")
    importers = [
        path.name for path in (ROOT / "generated").rglob("*.py") if "opkiln_tool" in path.read_text()
    ]
    assert sorted(importers) == [
        "__init__.py",
        "_schema.py",
    ]  # when `fuse` or `load` has something to generate


def test_generating_needs_neither_the_generated_package_nor_the_runtime():
    code = (
        "import sys; sys.modules.update(opkiln=None, opkiln_runtime=None); from opkiln_tool.cli import main; "
    )
    done = python("-c", code + "sys.exit(main(['generate', '--check']))", cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr


def test_importing_and_calling_load_nothing_heavy():
    at_start = set(python("-c", "import sys; print(*sys.modules)").stdout.split())
    loaded = set(scripts.run("import sys; check(); print(*sys.modules)")[0].split()) - at_start
    assert "opkiln_runtime" in loaded
    assert not loaded & {
        "opkiln_tool",
        "cupy",
        "cuda",
        "torch",
        "jinja2",
        "jsonschema",
        "yaml",
        "mpmath",
        "ml_dtypes",
    }


def test_no_built_in_op_has_a_written_backward():
    assert [name for name, op in OPS.items() if "backward" in op] == []


def accuracy(output):
    return float(re.search(r"held-out images: ([\d.]+)%", output)[1])


def test_the_demo_learns_the_digits_and_names_its_kernels():
    done = python(ROOT / "examples/digits.py", check=True)
    assert accuracy(done.stdout) >= 96
    assert re.match(r"kernels: cpu, (avx512bf16|avx512|avx2|sse2|neon), \d+ thread", done.stdout)
    assert "1000/1000" in done.stderr


def on_cuda(request, *arguments):
    request.getfixturevalue("cuda")
    runner = [] if cuda_on_host.has_real_gpu() else [ROOT / "tests/support/cuda_on_host/run.py"]
    environment = os.environ | {"CUDA_ON_HOST_CACHE": str(request.config.cache.mkdir("cuda_on_host"))}
    done = python(*runner, *arguments, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.cuda
def test_the_demo_takes_the_same_steps_on_cuda(request):
    for package in ("sklearn", "threadpoolctl", "tqdm"):
        pytest.importorskip(package)
    demo = (ROOT / "examples/digits.py", "--steps", 20)
    output = on_cuda(request, *demo, "--device", "cuda")
    assert output.startswith("kernels: cuda:0")
    assert accuracy(output) == pytest.approx(accuracy(python(*demo, check=True).stdout), abs=0.3)
    assert accuracy(output) > 70


@pytest.mark.cuda
def test_the_doctor_runs_a_kernel_on_the_cpu_and_on_cuda(request, tmp_path):
    (tmp_path / "doctor.py").write_text(
        "from opkiln_tool.cli import main; raise SystemExit(main(['doctor']))"
    )
    output = on_cuda(request, tmp_path / "doctor.py")
    assert re.search(r"kernel +ran, and is right", output)
    assert re.search(r"cuda:0 .*sm_\d+: ran, and is right", output)


def test_the_doctor_says_how_to_mend_a_missing_compiler(tmp_path):
    environment = os.environ | {"CXX": "no-such-compiler", "OPKILN_CACHE_DIR": str(tmp_path)}
    done = python("-m", "opkiln_tool", "doctor", env=environment)
    assert (done.returncode, done.stderr) == (1, "")
    assert "[cc]" in done.stdout


def test_a_type_checker_sees_every_op_and_method(tmp_path):
    pytest.importorskip("mypy")
    lines = ["import numpy as np", "import opkiln as ok", "t = ok.Tensor(np.ones(3))"]
    for name, op in OPS.items():
        is_method = len(op.get("inputs", ["x"])) == 1
        lines.append(f"ok.{name}, ok.{name}_backward{f', t.{name}' * is_method}")
    lines += [
        "reveal_type((t @ t + 1).gelu())",
        "reveal_type(ok.relu(np.ones(3)))",
        "reveal_type((np.ones(3) * t).var())",
        "reveal_type(ok.mul(np.ones(3), t))",
        "reveal_type(ok.layer_norm(np.ones(3), t, [0.0]))",
        "reveal_type(ok.layer_norm(np.ones(3), np.ones(3)))",
        "ok.relu_backward(np.ones(3), t).gelu(), ok.relu([1.0]).shape, np.sum(t)",
        "ok.elu(t, alpha='1')",
        "t.glu",
        "t.gelu('tanh'), ok.mse_loss(t, 1.0, reduction='sum')",
        "t.gelu('tan')",
        "ok.mse_loss(t, t, reduction='batchmean')",
    ]
    (tmp_path / "user.py").write_text("\n".join(lines))
    output = python("-m", "mypy", tmp_path / "user.py", cwd=ROOT).stdout
    assert [kind.rpartition(".")[2] for kind in re.findall(r'Revealed type is "([\w.]+)', output)] == [
        "Tensor",
        "ndarray",
        "Tensor",
        "Tensor",
        "Tensor",
        "ndarray",
    ]
    assert re.findall(r"error: .*\[([\w-]+)\]", output) == [
        "arg-type",
        "attr-defined",
        "arg-type",
        "arg-type",
    ]
