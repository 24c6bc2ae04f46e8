"""`v1/every_name.yaml` uses every part of the language of 0.1, and must keep its meaning.

Values come from the formulas in NumPy, and derivatives from their central differences.
"""

import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opkiln as ok
from devices import host
from opkiln_tool import load

X = np.array([[0.3, 1.7, 0.8], [1.2, 0.6, 2.1]])  # clear of every kink
Y = np.array([[1.1, -0.4, 0.9], [0.2, 1.3, -0.7]])
WEIGHT, TARGET = np.array([0.5, -1.0, 2.0]), np.array([2, -1])
erf = np.vectorize(math.erf)


def functions(x, power=1.25):
    terms = [abs(x - 1), np.sign(x - 1), np.floor(x), np.rint(x), np.minimum(x, 1), np.maximum(x, 1)]
    terms += [np.clip(x, 0.5, 1.5), x**0.5, x**-0.5, np.exp(x), np.expm1(x), np.log(x)]
    terms += [np.log1p(x), np.sin(x), np.cos(x), erf(x), 1 - erf(x), np.tanh(x)]
    terms += [1 / (1 + np.exp(-x)), np.logaddexp(0, x), (1 + erf(x / 2**0.5)) / 2, x**power, 1 / x]
    return sum(factor * term for factor, term in enumerate(terms, 1)) + x * np.exp(-x)


def row_loss(x, weight):
    row = x[0]  # the other is ignored
    mixed = np.mean(np.arange(3) * weight * np.exp(row) / np.exp(row).sum())
    return row[TARGET[0]] ** 4 + np.linalg.norm(row) + row.max() * row.min() + mixed


def summed_pair(ops, x, slope, unused):
    scaled, total = ops.pair(x, slope, unused)
    return scaled + total[:, None]


# A call of the package, its formula, and the float inputs.
CASES = {
    "functions": (lambda ops, _, x, y: ops.functions(x, y), lambda x, y: y * functions(x), [X, Y]),
    "row_loss": (lambda ops, target, x, w: ops.row_loss(x, target, w), row_loss, [X, WEIGHT]),
    "pair": (
        lambda ops, target, x, slope: summed_pair(ops, x, slope, target),
        lambda x, slope: slope * x * x + (x**3).sum(1, keepdims=True),
        [X, WEIGHT],
    ),
    "shifted": (
        lambda ops, _, x, y: ops.shifted(x, y, curve="sin", twice=True),
        lambda x, y: x + 2 * np.sin(y),
        [X, Y],
    ),
    "peak": (lambda ops, _, x: ops.peak(x), lambda x: (x * x).max(), [X]),
}
each_case = pytest.mark.parametrize("name", CASES)


def differences(function, arrays, step=1e-4):
    """The gradient of the function's sum in each array."""
    gradients = [np.zeros_like(array) for array in arrays]
    for slot, gradient in enumerate(gradients):
        for index in np.ndindex(gradient.shape):
            for sign in (1, -1):
                moved = [array.copy() for array in arrays]
                moved[slot][index] += sign * step
                gradient[index] += sign * np.sum(function(*moved)) / (2 * step)
    return gradients


def total(gradients):
    return sum(gradient.sum() for gradient in gradients)


def assert_first_order(name, value, gradients):
    _, formula, arrays = CASES[name]
    assert_allclose(value, formula(*arrays), 1e-12)
    for got, expected in zip(gradients, differences(formula, arrays), strict=True):
        assert_allclose(got, expected, 1e-6, 1e-7)


def assert_second_order(name, gradients):
    """They are those of the `total` of the first gradients."""
    _, formula, arrays = CASES[name]
    curvatures = differences(lambda *moved: total(differences(formula, moved)), arrays)
    for got, expected in zip(gradients, curvatures, strict=True):
        assert_allclose(got, expected, 1e-5, 1e-4)


def on_arrays(ops, device, name):
    """A case's function, its gradient function, and its inputs."""
    call, _, arrays = CASES[name]
    function = partial(call, ops, device.put(TARGET))
    gradient = ok.grad(lambda *values: function(*values).sum(), tuple(range(len(arrays))))
    return function, gradient, [device.put(array) for array in arrays]


@pytest.fixture(scope="module")
def ops():
    pytest.importorskip("yaml")
    return load(Path(__file__).with_name("v1") / "every_name.yaml")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@each_case
def test_an_op_and_its_gradients(ops, device, name):
    function, gradient, inputs = on_arrays(ops, device, name)
    assert_first_order(name, host(function(*inputs)), map(host, gradient(*inputs)))


# A second derivative runs the same Python on both targets, and compiles dozens of built-in kernels.
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
@each_case
def test_second_derivatives(ops, request, target, name):
    _, gradient, inputs = on_arrays(ops, request.getfixturevalue(target), name)
    second = ok.grad(lambda *values: total(gradient(*values)), tuple(range(len(inputs))))
    assert_second_order(name, map(host, second(*inputs)))


@each_case
def test_an_op_and_two_derivatives_through_pytorch(ops, torch, name):
    call, _, arrays = CASES[name]
    inputs = [torch.tensor(array, requires_grad=True) for array in arrays]
    value = call(ops.torch, torch.tensor(TARGET), *inputs)
    first = torch.autograd.grad(value.sum(), inputs, create_graph=True)
    assert_first_order(name, value.detach(), [gradient.detach() for gradient in first])
    assert_second_order(name, torch.autograd.grad(total(first), inputs, materialize_grads=True))


def test_half_precision_reads_a_table(ops, device):
    y = np.linspace(-4, 4, 4096).astype(np.float16)
    got = ops.shifted(device.put(y), device.put(y))
    assert_allclose(host(got), y + np.exp(y.astype(float)), 1e-3, 1e-6)


def test_an_op_that_stops_the_gradient(ops, device):
    assert_allclose(host(ok.grad(lambda x: (ops.cut(x) * x).sum())(device.put(X))), 2 * X)


def test_options_and_checks(ops, torch):
    x, target = torch.tensor(X), torch.tensor(TARGET)
    assert_allclose(ops.peak(X, axis=1, keepdims=True), [[1.7**2], [2.1**2]])
    assert_allclose(ops.torch.peak(x, 1, keepdim=True, indices=False), [[1.7**2], [2.1**2]])
    with pytest.raises(TypeError, match="indices=False"):
        ops.torch.peak(x, 1)
    losses = [row_loss(X, 1), 0]
    assert_allclose(ops.row_loss(X, TARGET, dtype=np.float64, reduction="none"), losses)
    assert_allclose(ops.torch.row_loss(x, target, dim=-1, dtype=torch.float64, reduction="none"), losses)
    with pytest.raises(ValueError, match="target must be from 0 to 2"):
        ops.row_loss(X, TARGET + 1)
    with pytest.raises(ValueError, match="power > 0"):
        ops.torch.functions(x, x, power=0)
    with pytest.raises(ValueError, match="2 entries"):
        ops.pair_backward(X, WEIGHT, TARGET, (X,))


MOVED = (functions(0.3) + 1.5 * functions(0.6)) * Y  # by two steps with lr=0.3 and the gradient Y


def test_an_optimiser_on_arrays(ops, device):
    p = device.put(X)
    optimizer = ops.optim.Scalars([p], lr=0.3)
    for _ in range(2):
        optimizer.step([device.put(Y)])
    assert_allclose(host(p), X - MOVED)


def test_an_optimiser_through_pytorch(ops, torch):
    p = torch.tensor(X, requires_grad=True)
    p.grad = torch.tensor(Y)
    optimizer = ops.torch.optim.Scalars([p], lr=0.3, betas=(0.5, 1.25), ascend=True)
    for _ in range(2):
        optimizer.step()
    assert_allclose(p.detach(), X + MOVED)
