"""The generated `torch` subpackage: when it loads, and how versions of it live together."""

import subprocess
import sys

import pytest

from opkiln_tool import loading
from opkiln_tool.generate import generate
from opkiln_tool.output import write


def schema(**formulas):
    return {"schema_version": 1, "package": "twice", "ops": {k: {"formula": v} for k, v in formulas.items()}}


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_pytorch_is_imported_only_on_request():
    done = python("import sys; from opkiln import *; print('torch' in sys.modules)")
    assert done.stdout == "False\n", done.stderr


def test_a_missing_pytorch_is_named_with_the_remedy():
    done = python("import sys; sys.modules['torch'] = None; import opkiln; opkiln.torch")
    assert "needs PyTorch; install it with `pip install torch`" in done.stderr.splitlines()[-1]


def test_adding_an_op_changes_no_other_ops_file():
    before, after = generate(schema(f="2 * x")).files, generate(schema(f="2 * x", g="3 * x")).files
    assert after["torch/_ops/f.py"] == before["torch/_ops/f.py"]
    assert "#/ops/f " in after["torch/_ops/f.py"].splitlines()[1]


def test_two_versions_of_a_schema_keep_their_own_registered_ops():
    torch = pytest.importorskip("torch")
    old, new = (loading.load(schema(f=formula)).torch for formula in ("2 * x", "3 * x"))
    assert [torch.vmap(package.f)(torch.ones(2)).tolist() for package in (old, new)] == [[2, 2], [3, 3]]


def test_the_same_op_can_be_in_two_packages():
    torch = pytest.importorskip("torch")
    packages = [loading.load(schema(f="2 * x", **more)).torch for more in ({}, {"g": "x"})]
    assert [torch.vmap(package.f)(torch.ones(2)).tolist() for package in packages] == [[2, 2], [2, 2]]


def test_a_package_on_disk_may_use_the_names_that_generated_code_needs(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    ops = {
        "name": {"inputs": ["torch", "float"], "params": {"int": 2}, "formula": "int * torch - float"},
        "tuple": {"params": {"keepdim": 2}, "axis": "any", "formula": "keepdim * sum(x)"},
    }
    write(generate({"schema_version": 1, "package": "awkward", "ops": ops}).files, tmp_path / "awkward")
    monkeypatch.syspath_prepend(tmp_path)
    import awkward.torch

    x = torch.ones(2)
    assert torch.vmap(awkward.torch.name)(x, 5 * x).tolist() == [-3, -3]
    assert awkward.torch.tuple(x).item() == 4


def test_ops_that_share_a_name_and_a_signature_let_the_process_exit():
    pytest.importorskip("torch")
    done = python("""
from opkiln_tool import load
switch = {"formula": "x * x if square else x", "params": {"square": False}}
for entry in [{"formula": "2 * x"}, switch, {"formula": "mean(x) ** 2", "loss": True}, {"formula": "3 * x"}]:
    load({"schema_version": 1, "package": "twice", "ops": {"f": entry}}).torch
""")
    assert (done.returncode, done.stderr) == (0, "")


def test_which_ops_need_a_dim_does_not_depend_on_the_installed_pytorch(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.nn.functional, "center", torch.mean, raising=False)
    monkeypatch.delattr(torch.nn.functional, "normalize")
    ops = loading.load(schema(center="x - mean(x)", normalize="x * rsqrt(sum(x * x))")).torch
    x = torch.empty(2, 3, 4, device="meta")
    assert ops.center(x).shape == x.shape
    with pytest.raises(ValueError, match="normalize: dim must be given"):
        ops.normalize(x)
