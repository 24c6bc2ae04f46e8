"""Row ops keep their limits at any width. The references are the plain definitions, in NumPy."""

import math

import numpy as np
import pytest

import opkiln as ok
from devices import host
from sampling import only


def total(x):
    return x.sum(-1, keepdims=True)


def mean(x):
    return x.mean(-1, keepdims=True)


def shifted(x):
    return x - x.max(-1, keepdims=True)


def softmax(x, g):
    y = np.exp(shifted(x)) / total(np.exp(shifted(x)))
    return y, y * (g - total(g * y))


def log_softmax(x, g):
    y = shifted(x) - np.log(total(np.exp(shifted(x))))
    return y, g - softmax(x, g)[0] * total(g)


def logsumexp(x, g):
    return x.max(-1) + np.log(np.exp(shifted(x)).sum(-1)), softmax(x, x)[0] * g[:, None]


def rms_norm(x, g, eps=1e-6):
    deviation = np.sqrt(mean(x * x) + eps)
    y = x / deviation
    return y, (g - y * mean(g * y)) / deviation


def layer_norm(x, g):
    y, slope = rms_norm(x - mean(x), g, 1e-5)
    return y, slope - mean(slope)


def cross_entropy(x, g):
    first = np.arange(x.shape[-1]) == 0
    return -log_softmax(x, x)[0][:, 0], (softmax(x, x)[0] - first) * g[:, None]


def run(device, name, x, grad):
    rest = {"layer_norm": [None, None], "rms_norm": [None]}.get(name, [])
    options = {}
    if name == "cross_entropy":
        rest, options = [device.put(np.zeros(len(x), np.int64))], {"reduction": "none"}
    y = getattr(ok, name)(device.put(x), *rest, **options)
    dx = getattr(ok, f"{name}_backward")(device.put(x), *rest, device.put(grad), **options)
    return host(y), host(dx[0] if isinstance(dx, tuple) else dx)


DEFINITIONS = [softmax, log_softmax, logsumexp, rms_norm, layer_norm, cross_entropy]


@pytest.mark.parametrize("width", [1, 3, 1025, 50_257, 1_000_000])
@pytest.mark.parametrize("define", only([softmax, layer_norm], DEFINITIONS, pytest.mark.slow_on_cuda))
def test_error_does_not_grow_with_the_width(device, define, width):
    random = np.random.default_rng(width)
    rows = 1 if width > 100_000 else max(16, 20_000 // width)  # one row's error in NumPy is a matter of luck
    x = random.normal(1, 3, (rows, width)).astype(np.float32)
    grad = random.normal(size=len(x) if define in (logsumexp, cross_entropy) else x.shape).astype(np.float32)
    exact, stepwise = define(x.astype(np.float64), grad.astype(np.float64)), define(x, grad)
    for got, expected, plain in zip(run(device, define.__name__, x, grad), exact, stepwise, strict=True):
        limit = max(4 * np.spacing(np.float32(abs(expected).max())), 2 * abs(plain - expected).max())
        assert abs(got - expected).max() <= limit


def test_layer_norm_of_one_element_is_its_bias_and_has_no_gradient(device):
    x, grad = map(device.put, np.random.default_rng(0).normal(size=(2, 100, 1)).astype(np.float32))
    weight, bias = device.put([0.7], np.float32), device.put([0.25], np.float32)
    source = ok.Tensor(x, requires_grad=True)
    with ok.GradientTape() as tape:
        y = ok.layer_norm(source, weight, bias)
    assert (host(y) == 0.25).all()
    assert not host(tape.gradient(y, source, grad=grad)).any()
    assert not host(ok.layer_norm_backward(x, weight, bias, grad)[0]).any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log_softmax_keeps_the_digits_of_a_result_near_zero(device, dtype):
    got = host(ok.log_softmax(device.put([[17, 0]], dtype)))[0, 0]
    assert got == pytest.approx(-math.log1p(math.exp(-17)), rel=1e-5, abs=0)


@pytest.mark.parametrize("width", [8, 33, 768, 100_000])
def test_layer_norm_is_accurate_at_a_large_mean(device, width):
    x, grad = np.random.default_rng(0).normal(size=(2, 3, width))
    x, grad = np.float32(x + 1e4), np.float32(grad)
    exact = layer_norm(x.astype(np.float64), grad.astype(np.float64))
    for got, expected in zip(run(device, "layer_norm", x, grad), exact, strict=True):
        assert abs(got - expected).max() <= 1e-3
