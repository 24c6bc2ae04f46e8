"""The schema's formulas are arranged for stability. These are the definitions that they must still mean."""

import math

import mpmath
import numpy as np
import pytest

import opkiln as ok
from devices import host
from sampling import each_device

mp = mpmath.mp.clone()
mp.dps = 80
STEP = mp.mpf(10) ** -25


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return x / 2 * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3)))
    return x / 2 * (1 + mp.erf(x / mp.sqrt(2)))


def elu(x, alpha=1):
    return x if x > 0 else alpha * (mp.exp(x) - 1)


def bce(x, t):
    return -(t * mp.log(sigmoid(x)) + (1 - t) * mp.log(1 - sigmoid(x)))


def huber(x, t, delta=1):
    return (x - t) ** 2 / 2 if abs(x - t) < delta else delta * (abs(x - t) - delta / 2)


UNARY = {
    "relu": lambda x: max(x, 0),
    "sigmoid": sigmoid,
    "tanh": mp.tanh,
    "gelu": gelu,
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * mp.tanh(mp.log(1 + mp.exp(x))),
    "softplus": lambda x, beta=1: mp.log(1 + mp.exp(beta * x)) / beta,
    "leaky_relu": lambda x, negative_slope=0.01: max(x, 0) + negative_slope * min(x, 0),
    "elu": elu,
    "celu": lambda x, alpha=1: max(0, x) + min(0, alpha * (mp.exp(x / alpha) - 1)),
    "selu": lambda x: mp.mpf("1.0507009873554804934193") * elu(x, mp.mpf("1.6732632423543772848170")),
    "log_sigmoid": lambda x: mp.log(sigmoid(x)),
    "softsign": lambda x: x / (1 + abs(x)),
    "hardswish": lambda x: x * min(max(x + 3, 0), 6) / 6,
    "hardsigmoid": lambda x: min(max(x / 6 + 0.5, 0), 1),
    "relu6": lambda x: min(max(x, 0), 6),
    "neg": lambda x: -x,
    "abs": abs,
    "round": mp.nint,
    "ndtr": mp.ncdf,
    **{name: getattr(mp, name) for name in ("sign", "floor", "exp", "expm1", "sin", "cos", "erf", "erfc")},
}
POSITIVE = {"sqrt": mp.sqrt, "rsqrt": lambda x: x**-0.5, "log": mp.log, "log1p": lambda x: mp.log(1 + x)}
SEVERAL = {
    "prelu": lambda x, w: max(x, 0) + w * min(x, 0),
    "swiglu": lambda gate, up: gate * sigmoid(gate) * up,
    "geglu": lambda gate, up, approximate="none": gelu(gate, approximate) * up,
    "binary_cross_entropy_with_logits": bce,
    "mse_loss": lambda x, t: (x - t) ** 2,
    "huber_loss": huber,
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "minimum": min,
    "maximum": max,
}
OTHER_PARAMS = [
    ("gelu", {"approximate": "tanh"}),
    ("geglu", {"approximate": "tanh"}),
    ("softplus", {"beta": 2.5}),
    ("softplus", {"beta": -0.5}),
    ("leaky_relu", {"negative_slope": 0.25}),
    ("elu", {"alpha": 1.75}),
    ("celu", {"alpha": 0.5}),
    ("celu", {"alpha": -2.0}),
    ("huber_loss", {"delta": 2.5}),
]
ELEMENTWISE = UNARY | POSITIVE | SEVERAL | {"pow": mp.power, "clip": lambda x, a, b: min(max(x, a), b)}


def exact(array):
    return np.frompyfunc(mp.mpf, 1, 1)(np.asarray(array, np.float64))


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def assert_close(got, expected, scale=0.0):
    """For float32 kernels, which other tests compile anyway. A wrong definition is far outside this."""
    expected = np.asarray(expected).astype(np.float64)
    np.testing.assert_allclose(host(got), expected, rtol=2e-5, atol=2e-6 * scale + 1e-30)


@each_device(["name", "params"], [*((name, {}) for name in ELEMENTWISE), *OTHER_PARAMS])
def test_elementwise_op_is_its_definition(device, name, params):
    x = np.float32([-27.3, -9.1, -4.4, -2.9, -1.6, -0.3, -1e-3, 2e-4, 0.4, 0.9, 1.7, 3.2, 6.6, 18.2, 44.1])
    x = abs(x) if name in (*POSITIVE, "pow") else x
    second = np.linspace(0.05, 0.8, len(x), dtype=np.float32)[::-1]
    inputs = [x, second, second + 2][: 3 if name == "clip" else 2 if name in (*SEVERAL, "pow") else 1]
    options = {"reduction": "none"} if "loss" in name or "entropy" in name else {}
    arrays = [device.put(v if name == "prelu" and v is second else v[None]) for v in inputs]
    define = np.frompyfunc(lambda *numbers: ELEMENTWISE[name](*numbers, **params), len(inputs), 1)
    numbers = list(map(exact, inputs))

    assert_close(getattr(ok, name)(*arrays, **params, **options).ravel(), define(*numbers))
    grad = device.put(np.full((1, len(x)), -1.5, np.float32))
    for place, got in enumerate(listed(getattr(ok, f"{name}_backward")(*arrays, grad, **params, **options))):
        above, below = ([v + by * (k == place) for k, v in enumerate(numbers)] for by in (STEP, -STEP))
        assert_close(got.ravel(), (define(*above) - define(*below)) * -1.5 / (2 * STEP))


exp, log = np.frompyfunc(mp.exp, 1, 1), np.frompyfunc(mp.log, 1, 1)
TARGET = np.array([4, 0, 2])


def total(x):
    return x.sum(-1, keepdims=True)


def mean(x):
    return total(x) / x.shape[-1]


def softmax(x):
    return exp(x) / total(exp(x))


def layer_norm(x, weight, bias, eps=1e-5):
    return (x - mean(x)) / (mean((x - mean(x)) ** 2) + eps) ** 0.5 * weight + bias


def rms_norm(x, weight, eps=1e-6):
    return x / (mean(x**2) + eps) ** 0.5 * weight


def cross_entropy(x, label_smoothing=0.0, reduction="mean"):
    wanted = np.eye(x.shape[-1])[TARGET] * (1 - label_smoothing) + label_smoothing / x.shape[-1]
    losses = -(log(softmax(x)) * wanted).sum(-1)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / len(x)}[reduction]


ROWS, VECTOR = (3, 5), (5,)
ALONG_ROWS = [
    ("softmax", softmax, [ROWS], {}),
    ("log_softmax", lambda x: log(softmax(x)), [ROWS], {}),
    ("logsumexp", lambda x: log(exp(x).sum(-1)), [ROWS], {}),
    ("layer_norm", layer_norm, [ROWS, VECTOR, VECTOR], {}),
    ("layer_norm", layer_norm, [ROWS, VECTOR, VECTOR], {"eps": 0.5}),
    ("rms_norm", rms_norm, [ROWS, VECTOR], {"eps": 0.5}),
    ("add_rms_norm", lambda x, r, w: (rms_norm(x + r, w), x + r), [ROWS, ROWS, VECTOR], {}),
    ("cross_entropy", cross_entropy, [ROWS], {}),
    ("cross_entropy", cross_entropy, [ROWS], {"label_smoothing": 0.25, "reduction": "none"}),
    ("cross_entropy", cross_entropy, [ROWS], {"reduction": "sum"}),
    ("sum", lambda x, axis: x.sum(axis), [ROWS], {"axis": -1}),
    ("mean", lambda x, axis: x.sum(axis) / 5, [ROWS], {"axis": -1}),
    ("max", lambda x, axis: x.max(axis), [ROWS], {"axis": -1}),
    ("min", lambda x, axis: x.min(axis), [ROWS], {"axis": -1}),
]


def quotients(function, numbers, place):
    slopes = np.empty(numbers[place].shape, object)
    for at in np.ndindex(slopes.shape):
        moved = [array.copy() for array in numbers]
        moved[place][at] += STEP
        slopes[at] = (function(*moved) - function(*numbers)) / STEP
    return slopes


@each_device(["name", "define", "shapes", "params"], ALONG_ROWS)
def test_row_op_is_its_definition(device, name, define, shapes, params):
    random = np.random.default_rng(1)
    inputs = [random.normal(0.5, 2, shape).astype(np.float32) for shape in shapes]
    arrays = [*map(device.put, inputs), *[device.put(TARGET)] * (name == "cross_entropy")]
    numbers = list(map(exact, inputs))
    expected = listed(define(*numbers, **params))
    for got, value in zip(listed(getattr(ok, name)(*arrays, **params)), expected, strict=True):
        assert_close(got, value, scale=1)

    grads = [np.float32(random.normal(size=np.shape(value))) for value in expected]

    def weighted(*moved):
        return sum(np.sum(exact(g) * y) for g, y in zip(grads, listed(define(*moved, **params)), strict=True))

    grad = tuple(map(device.put, grads)) if len(grads) > 1 else device.put(grads[0])
    for place, got in enumerate(listed(getattr(ok, f"{name}_backward")(*arrays, grad, **params))):
        assert_close(got, quotients(weighted, numbers, place), scale=1)


@each_device(["name", "define"], [row[:2] for row in ALONG_ROWS[:2]])
def test_backward_from_output_is_the_gradient(device, name, define):
    x, grad = np.random.default_rng(2).normal(size=(2, *ROWS)).astype(np.float32)
    y = device.put(define(exact(x)).astype(np.float32))
    got = getattr(ok, f"{name}_backward_from_output")(y, device.put(grad))
    assert_close(got, quotients(lambda v: np.sum(define(v) * exact(grad)), [exact(x)], 0), scale=1)


def test_where_and_stop_gradient_route_values_and_gradients(device):
    condition, x, y = (device.put([row], np.float32) for row in ([0, 2], [3, 4], [5, 6]))
    assert host(ok.where(condition, x, y)).tolist() == [[5, 4]]
    assert [host(g).tolist() for g in ok.where_backward(condition, x, y, y)] == [[[0, 0]], [[0, 6]], [[5, 0]]]
    assert host(ok.stop_gradient(x)).tolist() == [[3, 4]]
    assert host(ok.stop_gradient_backward(x, y)).tolist() == [[0, 0]]


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_optimizer_is_its_published_algorithm(device, name):
    lr, decay, p, m, v = 0.125, 0.25, 1.5, 0.0, 0.0
    param = device.put([p], np.float32)
    extra = {"momentum": 0.75} if name == "SGD" else {}
    optimizer = getattr(ok.optim, name)([param], lr=lr, weight_decay=decay, **extra)
    for step, grad in enumerate([0.5, -2.0, 0.125, 1.0], 1):
        optimizer.step([device.put([grad], np.float32)])
        g = grad if name == "AdamW" else grad + decay * p
        if name == "SGD":
            m = 0.75 * m + g
            p -= lr * m
        else:
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            direction = m / (1 - 0.9**step) / (math.sqrt(v / (1 - 0.999**step)) + 1e-8)
            p -= lr * (direction + decay * p * (name == "AdamW"))
        assert_close(param, [p])
