"""`v2/new_names.yaml` uses the parts of the language that 0.2 added, and must keep its meaning."""

import math
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_every_name import differences

import opkiln as ok
from devices import host
from opkiln_tool import load

X = np.array([[0.3, 0.7, 0.9, 0.1], [0.5, 0.2, 0.6, 0.95]])  # clear of every jump
W, TARGET = np.array([[0.5, -1.0, 2.0, 1.5], [1.0, 0.25, -0.5, 2.0], [0, 1, 0, -1]]), np.array([2, -1])
lgamma, erfc = np.vectorize(math.lgamma), np.vectorize(math.erfc)


def functions(x):
    terms = [np.tan(x), np.arctan(x), np.arctan2(x, 2), np.arcsin(x), np.ceil(x), np.exp2(x), np.log2(x)]
    terms += [np.log10(x), np.sinh(x), np.arcsinh(x), x % 0.4, x // 0.4]
    return sum(factor * term for factor, term in enumerate(terms, 1))


def logsumexp(x):
    return np.log(np.exp(x).sum(-1))


def moved(x, r):
    a, b = np.split(x, 2, -1)
    pairs = np.stack([a * r[:, None], b], -1).reshape(2, 4)
    return np.hstack([pairs, x[:, :2] * (b * b).mean(-1, keepdims=True), np.zeros((2, 1))])


def grouped(x, weight):
    return weight * (x - (x * x).reshape(2, 2, 2).mean(-1).repeat(2, -1))


# The formula of each op, and its float inputs.
CASES = {
    "functions": (functions, [X]),
    "special": (lambda x: lgamma(x) + np.log(erfc(-x / 2**0.5) / 2), [X]),
    "spread": (lambda x, weight: x[:, :2] * weight, [X, W[0, :2]]),
    "online": (lambda x: logsumexp(x) + (x - x.max(-1, keepdims=True)).sum(-1), [X]),
    "moved": (moved, [X, W[0, :2]]),
    "grouped": (grouped, [X, W[0]]),
    "head": (lambda h, w: logsumexp(w @ h[0]) - w[2] @ h[0], [X, W]),
}
each_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture(scope="module")
def ops():
    pytest.importorskip("yaml")
    return load(Path(__file__).with_name("v2") / "new_names.yaml")


def assert_right(name, value, gradients):
    formula, arrays = CASES[name]
    assert_allclose(value, formula(*arrays), 1e-12)
    for got, expected in zip(gradients, differences(formula, arrays, step=1e-6), strict=True):
        assert_allclose(got, expected, 1e-6, 1e-7)


@each_case
def test_an_op_and_its_gradients(ops, device, name):
    inputs = [device.put(array) for array in CASES[name][1]]
    targets = [device.put(TARGET)] if name == "head" else []
    value, pull_back = ok.vjp(lambda *values: getattr(ops, name)(*values, *targets), *inputs)
    assert_right(name, host(value), map(host, pull_back(device.put(np.ones(value.shape)))))


@each_case
def test_an_op_and_its_gradients_through_pytorch(ops, name):
    torch = pytest.importorskip("torch")
    inputs = [torch.tensor(array, requires_grad=True) for array in CASES[name][1]]
    value = getattr(ops.torch, name)(*inputs, *([torch.tensor(TARGET)] if name == "head" else []))
    assert_right(name, value.detach(), torch.autograd.grad(value, inputs, torch.ones_like(value)))


def test_derivatives_with_a_kernel_and_without(ops):
    def derivative(f):
        return ok.grad(lambda x: f(x).sum())

    def product(x):
        return ops.spread(x, x[0, :2]) * x[:, :2]

    assert derivative(derivative(derivative(product)))(X).tolist() == [[8, 8, 0, 0], [4, 4, 0, 0]]


def test_draws_are_those_of_the_same_seed(ops, device):
    kept = ok.dropout(X, 0.5, seed=3) != 0
    assert 0 < kept.sum() < kept.size
    assert_allclose(host(ops.noisy(device.put(X), seed=3)), X * X * kept)


def test_whole_results(ops, device):
    q, at = ops.typed(device.put(X), device.put(TARGET))
    assert (q.tolist(), at.tolist()) == (np.rint(100 * X).tolist(), [8, 6])


@pytest.mark.parametrize(("plain", "distance"), [(False, 1.25), (True, 1)])
def test_an_optimiser(ops, plain, distance):
    p = X.copy()
    optimizer = ops.optim.Heavy([p], plain=plain)
    for _ in range(2):
        optimizer.step([W[:2]])
    assert_allclose(p, X - distance * W[:2])
