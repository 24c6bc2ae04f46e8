"""A schema that was stored with 0.1 keeps its meaning."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opkiln as ok
from devices import host
from opkiln_tool import load

X = np.array([[1.25, 2.75], [3.0, 5.0]])


@pytest.fixture(scope="module")
def frozen():
    pytest.importorskip("yaml")
    return load(Path(__file__).with_name("v1") / "ops.yaml")


def twice(function):
    return ok.grad(lambda x: ok.grad(function)(x).sum())


def test_its_ops_run_and_have_two_derivatives(frozen, device):
    x, target = device.put(X), device.put([1, -1])
    assert_allclose(host(frozen.scaled(x, scale=3, rounded=True)), 3 * X.round() ** 2)
    assert_allclose(host(twice(lambda x: frozen.scaled(x, rounded=True).sum())(x)), 4 * (X * X + X.round()))
    assert_allclose(host(frozen.shares(x)[0]), X / X.sum(1, keepdims=True))
    assert_allclose(host(ok.grad(lambda x: frozen.shares(x)[1].sum())(x)), 1)
    assert_allclose(host(frozen.picked_loss(x, target)), 2.75**2 + 2.75 / 2)
    assert_allclose(host(twice(lambda x: frozen.picked_loss(x, target))(x)), [[0, 2], [0, 0]])


def test_its_kernels_keep_and_look_up_their_costly_values(frozen, device):
    assert_allclose(host(frozen.softened(device.put(X))), np.exp(X) / np.exp(X).sum(1, keepdims=True))
    x = np.linspace(-4, 4, 4096).astype(np.float16)
    wide, half = x.astype(float), device.put(x)
    assert_allclose(host(frozen.gated(half, half)), wide * wide / (1 + np.exp(-wide)), 1e-3, 1e-7)


def test_its_optimisers_step(frozen, device):
    p = device.put(X)
    optimizer = frozen.optim.Decay([p], lr=0.5)
    for _ in range(2):
        optimizer.step([device.put(X)])
    assert_allclose(host(p), X * (1 - 0.5 - 1 / np.sqrt(2)))


def test_it_runs_through_pytorch(frozen):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, requires_grad=True)
    (slope,) = torch.autograd.grad(frozen.torch.scaled(x, rounded=True).sum(), x, create_graph=True)
    slope.sum().backward()
    assert_allclose(x.grad, 4 * (X * X + X.round()))
    frozen.torch.optim.Decay([x], lr=0.5).step()
    assert_allclose(x.detach(), X - 2 * (X * X + X.round()))
