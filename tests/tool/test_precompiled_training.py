"""`opkiln precompile` makes every kernel that ordinary training asks for."""

from functools import partial

import numpy as np
import pytest

import opkiln as ok
from opkiln_runtime.core.dispatch.array_launcher import ArrayLauncher
from opkiln_runtime.core.dispatch.launcher import Launcher
from opkiln_runtime.core.spec.kernel import Kernel
from opkiln_tool import load, precompile
from opkiln_tool.ordinary_calls import PlannedCall, ordinary_calls

OPS = ["add", "mul", "mean", "gelu", "dropout", "packed_glu", "rope", "group_norm", "layer_norm"]
OPS += ["mse_loss", "cross_entropy", "linear_cross_entropy", "add_rms_norm"]


def regression(rows, width):
    x, y = np.ones((rows, 5), np.float32), np.ones((rows, width), np.float32)
    return lambda w, b: ok.mse_loss(ok.gelu(x @ w + b) * 0.5, y), [(5, width), (width,)]


def frozen_norm(rows, width):
    weight, target = np.ones(width, np.float32), np.zeros(rows, np.int64)
    return lambda x: ok.cross_entropy(ok.dropout(ok.layer_norm(x, weight, weight)), target), [(rows, width)]


def language_model(rows, width):
    cos, target = np.ones((rows, 32), np.float32), np.zeros((2, rows), np.int64)

    def loss(x, head):
        return ok.linear_cross_entropy(ok.packed_glu(ok.rope(x, cos, cos)), head, target)

    return loss, [(2, rows, 64), (width, 32)]


def first_layer_on_images(rows, width):
    images = np.ones((2, 12, rows, 8), np.float32)
    return lambda w, b: ok.mean(ok.group_norm(images, w, b, groups=3)), [(12,), (12,)]


def instance_norm(rows, width):
    return lambda x, w, b: ok.mean(ok.group_norm(x, w, b, groups=4)), [(rows, 4, 16, 16), (4,), (4,)]


def constant_residual(rows, width):
    residual = np.ones((rows, width), np.float32)
    return lambda x, w: ok.mean(ok.add_rms_norm(x, residual, w)[0]), [(rows, width), (width,)]


MODELS = [regression, frozen_norm, language_model, first_layer_on_images, instance_norm, constant_residual]


def variants_of(package, names, with_rare=False):
    calls = [*ordinary_calls(package, names, np.dtype(np.float32), with_rare)]
    return {find: set(find(calls)) for find in (precompile.cpu_variants, precompile.cuda_variants)}


def assert_covered(calls, precompiled):
    of_ops = [call for call in calls if call.kernel.op.name != "plumbing"]
    assert any(call.kernel.differentiated for call in of_ops)
    for find, variants in precompiled.items():
        assert [pair for pair in find(of_ops) if pair not in variants] == []


@pytest.fixture(scope="module")
def precompiled():
    return {with_rare: variants_of("opkiln", OPS, with_rare) for with_rare in (False, True)}


@pytest.fixture
def calls(monkeypatch):
    """The calls that a test makes. They give zeros, so nothing is compiled."""
    seen = []

    def launch(self, operands, params, outs, options):
        if not isinstance(self.kernel, Kernel):  # its own calls come back here
            return self.kernel.compute(self, operands, params, options)
        seen.append(PlannedCall(self.kernel, self.outline(operands)[0], options))
        return tuple(layout and np.zeros(layout.shape, layout.dtype) for layout in seen[-1].job().results)

    monkeypatch.setattr(Launcher, "launch", launch)
    unplanned = property(lambda self: self.check_and_run, lambda self, run: vars(self).update(run=run))
    monkeypatch.setattr(ArrayLauncher, "run", unplanned, raising=False)
    return seen


@pytest.mark.parametrize("size", [(9, 5), (33, 768), (700, 1000), (2, 40001)], ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_a_training_step_needs_no_other_kernel(precompiled, calls, model, size):
    loss, shapes = model(*size)
    ok.grad(loss, argnums=range(len(shapes)))(*(np.ones(shape, np.float32) for shape in shapes))
    is_rare = model in (frozen_norm, constant_residual) and size[1] % 8 > 0
    assert_covered(calls, precompiled[is_rare])


def test_a_bound_with_no_default_may_take_any_share_of_a_row(calls):
    op = {"params": {"n": {}}, "formula": "concat(rms_norm(x[:n]), x[n:])"}
    mine = load({"schema_version": 1, "package": "mine", "ops": {"head": op}})
    for width, n in [(128, 32), (128, 64), (128, 128), (768, 64), (768, 384), (768, 768)]:
        x = np.ones((9, width), np.float32)
        ok.vjp(partial(mine.head, n=n), x)[1](x)
    assert_covered(calls, variants_of(mine.__name__, ["head"]))


@pytest.mark.parametrize("fixed", ["x", "y"])
def test_an_input_that_does_not_broadcast_gets_only_its_full_shape(calls, fixed):
    op = {"inputs": [{"name": name, "broadcast": name != fixed} for name in "xy"], "formula": "x * y"}
    mine, x = load({"schema_version": 1, "package": "mine", "ops": {"f": op}}), np.ones(64, np.float32)
    ok.grad(lambda x: (mine.f(x, 2.0) if fixed == "x" else mine.f(2.0, x)).sum())(x)
    assert_covered([call for call in calls if call.kernel.op.name == "f"], variants_of(mine.__name__, ["f"]))
