"""A package that a user generated and checked in keeps working, or says at import why it cannot."""

import importlib
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opkiln as ok
from devices import host

V1 = Path(__file__).parents[1] / "formats" / "v1"
X = np.array([[1.25, 2.75], [3.0, 5.0]])


@pytest.fixture
def frozen(monkeypatch):
    monkeypatch.syspath_prepend(V1)
    return importlib.import_module("frozen_v1")


def twice(function):
    return ok.grad(lambda x: ok.grad(function)(x).sum())


def test_version_1_ops_run_and_have_two_derivatives(frozen, device):
    x, target = device.put(X), device.put([1, -1])
    assert_allclose(host(frozen.scaled(x, scale=3, rounded=True)), 3 * X.round() ** 2)
    assert_allclose(host(twice(lambda x: frozen.scaled(x, rounded=True).sum())(x)), 4 * (X * X + X.round()))
    assert_allclose(host(frozen.shares(x)[0]), X / X.sum(1, keepdims=True))
    assert_allclose(host(ok.grad(lambda x: frozen.shares(x)[1].sum())(x)), 1)
    assert_allclose(host(frozen.picked_loss(x, target)), 2.75**2 + 2.75 / 2)
    assert_allclose(host(twice(lambda x: frozen.picked_loss(x, target))(x)), [[0, 2], [0, 0]])


def test_version_1_kernels_keep_and_look_up_their_costly_values(frozen, device):
    assert_allclose(host(frozen.softened(device.put(X))), np.exp(X) / np.exp(X).sum(1, keepdims=True))
    x = np.linspace(-4, 4, 4096).astype(np.float16)
    wide, half = x.astype(float), device.put(x)
    assert_allclose(host(frozen.gated(half, half)), wide * wide / (1 + np.exp(-wide)), 1e-3, 1e-7)


def test_version_1_optimisers_step(frozen, device):
    p = device.put(X)
    optimizer = frozen.optim.Decay([p], lr=0.5)
    for _ in range(2):
        optimizer.step([device.put(X)])
    assert_allclose(host(p), X * (1 - 0.5 - 1 / np.sqrt(2)))


def test_version_1_runs_through_pytorch(frozen):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, requires_grad=True)
    (slope,) = torch.autograd.grad(frozen.torch.scaled(x, rounded=True).sum(), x, create_graph=True)
    slope.sum().backward()
    assert_allclose(x.grad, 4 * (X * X + X.round()))
    frozen.torch.optim.Decay([x], lr=0.5).step()
    assert_allclose(x.detach(), X - 2 * (X * X + X.round()))


@pytest.mark.parametrize(("schema", "op"), [("ops.yaml", "through"), ("every_name.yaml", "functions")])
def test_version_1_schemas_still_generate(tmp_path, schema, op):
    pytest.importorskip("jsonschema")
    from opkiln_tool.cli import main

    assert main(["generate", str(V1 / schema), "--out", str(tmp_path)]) == 0
    assert list(tmp_path.glob(f"*/_ops/{op}.py"))


@pytest.mark.parametrize(("version", "advice"), [(0, "; run `opkiln generate`"), (999, "upgrade opkiln")])
def test_a_package_of_a_version_that_is_not_served_says_so_first(tmp_path, monkeypatch, version, advice):
    folder = shutil.copytree(V1 / "frozen_v1", tmp_path / "unserved", ignore=shutil.ignore_patterns("*.pyc"))
    for path in folder.rglob("*.py"):
        # Another version's ops may use anything, so the check must come before they are imported.
        text = re.sub(r"\bversion=1\)", f"version={version})", path.read_text())
        path.write_text(text.replace("_rt.Op(", "_rt.Unheard("))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match=f"unserved was made by version {version} .*{advice}"):
        importlib.import_module("unserved")
