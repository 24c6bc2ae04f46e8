"""A module runs only the kernels that were generated with it."""

import importlib
import sys

import numpy as np
import pytest

import opkiln as ok
from devices import host


@pytest.fixture
def regenerate(tmp_path, monkeypatch):
    generate = pytest.importorskip("opkiln_tool.generate", exc_type=ImportError).generate
    write = pytest.importorskip("opkiln_tool.output").write
    monkeypatch.syspath_prepend(tmp_path)

    def regenerate(scale):
        schema = {"schema_version": 1, "package": "notebook", "ops": {"f": {"formula": f"{scale} * x * x"}}}
        schema["optimizers"] = {"Shrink": {"update": [f"p = p / {scale}"]}}
        write(generate(schema).files, tmp_path / "notebook")
        importlib.invalidate_caches()
        return importlib.import_module("notebook")

    yield regenerate
    for name in [name for name in sys.modules if name.partition(".")[0] == "notebook"]:
        del sys.modules[name]


def test_an_old_op_keeps_its_compiled_kernels_and_refuses_new_ones(regenerate, device):
    old, x = regenerate(2), device.put([3.0])
    assert host(old.f(x)) == 18
    regenerate(5)
    assert host(old.f(x)) == 18
    for call in (lambda: old.f_backward(x, x), lambda: old.optim.Shrink([x]).step([x])):
        with pytest.raises(RuntimeError, match=r"generated again .*importlib\.reload"):
            call()
    regenerate(2)
    assert host(old.f_backward(x, x)) == 36


def test_reloading_runs_the_new_formula(regenerate, device):
    x = device.put([3.0])
    for scale in (2, 5):
        package = importlib.reload(regenerate(scale))
        value, grad = ok.value_and_grad(lambda t, f=package.f: f(t).sum())(x)
        assert (host(value), host(grad)) == (9 * scale, 6 * scale)
    package.optim.Shrink([x]).step([x])
    assert host(x) == 3 / 5


def test_missing_sources_are_called_package_data(regenerate, tmp_path, device):
    package = regenerate(7)
    for path in tmp_path.glob("notebook/_c*/*"):
        path.unlink()
    with pytest.raises(FileNotFoundError, match=r"f: its kernel source .* package data"):
        package.f(device.put(np.ones(1)))


def test_a_new_bridge_refuses_an_old_op(regenerate):
    pytest.importorskip("torch")
    old = regenerate(2)
    regenerate(5)
    with pytest.raises(RuntimeError, match=r"f: the package .* generated again"):
        importlib.import_module(".torch", old.__name__)
