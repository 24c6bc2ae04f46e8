"""Kinds of fault that implementations of these ops are known to have had."""

import math
from math import exp, inf, log, nan

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opkiln as ok
from devices import host
from sampling import only

TANH = {"approximate": "tanh"}
SELU = 1.0507009873554805 * 1.6732632423543772


def ndtr(x):
    return math.erfc(-x / math.sqrt(2)) / 2


def gelu_slope(x):
    return ndtr(x) + x * exp(-x * x / 2) / math.sqrt(2 * math.pi)


# The op, its params, and (input, value, slope) at each point.
FLOAT32 = {
    "gelu_has_limits_at_infinity": ("gelu", {}, [(inf, inf, 1), (-inf, 0, 0), (-(2.0**126), 0, 0)]),
    "mish_has_limits_at_infinity": ("mish", {}, [(inf, inf, 1), (-inf, 0, 0)]),
    "tanh_gelu_survives_an_overflowed_square": ("gelu", TANH, [(2.0**70, 2.0**70, 1), (-(2.0**90), 0, 0)]),
    "tanh_gelu_survives_an_overflowed_exponential": ("gelu", TANH, [(13, 13, 1), (42, 42, 1), (-19, 0, 0)]),
    "tanh_saturates": ("tanh", {}, [(55, 1, 0), (-700, -1, 0), (2.0**80, 1, 0)]),
    "mish_gradient_does_not_overflow": ("mish", {}, [(26, 26, 1), (120, 120, 1), (-900, 0, 0)]),
    "celu_ignores_the_branch_not_taken": ("celu", {"alpha": 0.5}, [(70, 70, 1), (5000, 5000, 1)]),
    "softplus_is_linear_past_the_range_of_exp": ("softplus", {"beta": 8.0}, [(12, 12, 1), (4e5, 4e5, 1)]),
    "softplus_takes_a_huge_beta": ("softplus", {"beta": 1e37}, [(0.5, 0.5, 1), (90, 90, 1), (-90, 0, 0)]),
    "softsign_saturates": ("softsign", {}, [(2.0**127, 1, 0), (-3.3e38, -1, 0)]),
    "gelu_keeps_its_negative_tail": ("gelu", {}, [(x, x * ndtr(x), gelu_slope(x)) for x in (-5, -6.5, -10)]),
    "selu_keeps_its_digits_near_zero": ("selu", {}, [(x, SELU * x, SELU) for x in (-6e-8, -1e-14, -1e-25)]),
    "hardsigmoid_does_not_cancel": ("hardsigmoid", {}, [(3e8, 1, 0), (inf, 1, 0), (-5e17, 0, 0)]),
    "tanh_keeps_its_gradient_tail": ("tanh", {}, [(x, x / abs(x), math.cosh(x) ** -2) for x in (11, -21)]),
    "elu_picks_its_branch_by_the_input": (
        "elu",
        {"alpha": -2.0},
        [(-1, 2 - 2 / math.e, -2 / math.e), (3, 3, 1)],
    ),
    "silu_has_a_gradient_at_zero": ("silu", {}, [(0.0, 0, 0.5), (-0.0, 0, 0.5)]),
    "log_sigmoid_has_a_gradient_at_zero": ("log_sigmoid", {}, [(0.0, -log(2), 0.5), (-0.0, -log(2), 0.5)]),
}
FLOAT64 = {
    "elu_keeps_its_digits_near_zero": ("elu", {}, [(x, x + x * x / 2, 1 + x) for x in (-7e-11, -1e-150)]),
    "sigmoid_keeps_its_gradient_tail": ("sigmoid", {}, [(x, 1, exp(-x)) for x in (41, 75, 400)]),
}


OF_GELU = [behaviour for behaviour, (name, *_) in FLOAT32.items() if name == "gelu"]


@pytest.mark.parametrize("behaviour", only(OF_GELU, FLOAT32 | FLOAT64, pytest.mark.slow_on_cuda))
def test_activation(device, behaviour):
    name, params, points = (FLOAT32 | FLOAT64)[behaviour]
    dtype, rtol, atol = (np.float32, 2e-6, 1e-36) if behaviour in FLOAT32 else (np.float64, 1e-14, 0)
    x, values, slopes = zip(*points, strict=True)
    x, grad = device.put(x, dtype), device.put([-3] * len(x), dtype)
    assert_allclose(host(getattr(ok, name)(x, **params)), values, rtol, atol)
    assert_allclose(host(getattr(ok, f"{name}_backward")(x, grad, **params)) / -3, slopes, rtol, atol)


@pytest.mark.parametrize(
    "points",
    [
        pytest.param(
            [(inf, 1, 0, 0), (-inf, 0, 0, 0), (-inf, 1, inf, -1), (inf, 0.5, inf, 0.5)], id="infinite"
        ),
        pytest.param(
            [(33, 0, 33, 1), (-210, 0.75, 157.5, -0.75), (30, 1, exp(-30), -exp(-30))], id="confident"
        ),
    ],
)
def test_binary_cross_entropy_of_extreme_logits(device, points):
    logits, target, losses, slopes = zip(*points, strict=True)
    logits, target, grad = (device.put(v, np.float32) for v in (logits, target, [1] * len(points)))
    assert_allclose(host(ok.binary_cross_entropy_with_logits(logits, target, reduction="none")), losses, 1e-6)
    got, _ = ok.binary_cross_entropy_with_logits_backward(logits, target, grad, reduction="none")
    assert_allclose(host(got), slopes, 1e-6)


def test_log_softmax_of_a_dominant_logit_is_not_zero(device):
    got = host(ok.log_softmax(device.put([[2, 24, 1]], np.float32)))[0]
    assert_allclose(got, [-22, -exp(-22) - exp(-23), -23], 1e-6)


def test_logsumexp_keeps_a_result_near_zero(device):
    assert_allclose(host(ok.logsumexp(device.put([[-60.0, -61.0, 0.0]]))), [exp(-60) + exp(-61)], 1e-14)


def test_layer_norm_variance_does_not_cancel(device):
    got = ok.layer_norm(device.put([[30001, 29999] * 3], np.float32), eps=0.0)
    assert_allclose(host(got), [[1, -1] * 3], 1e-6)


@pytest.mark.parametrize("place", [0, 15, 16, 63, 66])
def test_relu_keeps_nan_in_every_lane_and_in_the_tail(device, place):
    x = np.where(np.arange(67) == place, nan, -4).astype(np.float32)
    assert_allclose(host(ok.relu(device.put(x))), np.where(np.arange(67) == place, nan, 0))


def test_float16_log_softmax_sums_a_wide_row_in_float32(device):
    got = host(ok.log_softmax(device.put(np.full((1, 90_000), 2), np.float16)))
    assert (got == np.float16(-log(90_000))).all()


def test_float16_cross_entropy_mean_does_not_overflow(device):
    logits, target = device.put(np.tile([20, 0], (5000, 1)), np.float16), device.put(np.ones(5000, np.int64))
    assert host(ok.cross_entropy(logits, target)) == 20


def test_float16_huber_mean_does_not_overflow(device):
    x, target = (device.put(np.full(3000, value), np.float16) for value in (40, -10))
    assert host(ok.huber_loss(x, target)) == 49.5


def test_float16_weight_gradient_is_summed_in_float32(device):
    x, grad = (device.put(np.full((5000, 2), value), np.float16) for value in (-2, 1))
    _, dw = ok.prelu_backward(x, device.put([0.5, 0.5], np.float16), grad)
    assert host(dw).tolist() == [-10_000, -10_000]


def test_float16_rms_norm_squares_in_float32(device):
    got = ok.rms_norm(device.put([[700, -700, 700], [60_000, 60_000, -60_000]], np.float16))
    assert host(got).tolist() == [[1, -1, 1], [1, 1, -1]]


def test_softmax_of_a_mostly_masked_row(device):
    x, grad, expected = (
        np.full((1, 5000), -inf, np.float32),
        np.ones((1, 5000), np.float32),
        np.zeros((1, 5000)),
    )
    x[0, [2600, 4999]], grad[0, 2600], expected[0, [2600, 4999]] = 3, 5, 0.5
    assert_allclose(host(ok.softmax(device.put(x))), expected)
    assert_allclose(host(ok.softmax_backward(device.put(x), device.put(grad))), expected * (grad - 3))


def test_cross_entropy_with_a_masked_class(device):
    logits, target = device.put([[-inf, 4, 4]], np.float32), device.put([2])
    assert_allclose(host(ok.cross_entropy(logits, target)), log(2), 1e-6)
    got = ok.cross_entropy_backward(logits, target, device.put(1, np.float32))
    assert_allclose(host(got), [[0, 0.5, -0.5]], 1e-6)


def test_cross_entropy_with_an_ignored_row_of_minus_infinity(device):
    logits, target = device.tensor([[-inf] * 4, [1] * 4], np.float32), device.put([9, 3])
    with ok.GradientTape() as tape:
        loss = ok.cross_entropy(logits, target, ignore_index=9)
    assert_allclose(host(tape.gradient(loss, logits)), [[0] * 4, [0.25, 0.25, 0.25, -0.75]], 1e-6)


def test_float32_softmax_of_float16_along_the_first_axis(device):
    x, grad = device.put([[1, 3], [2, 3]], np.float16), device.put([[4, 0], [0, 8]], np.float32)
    y, p = ok.softmax(x, axis=0, dtype="float32"), 1 / (1 + math.e)
    dx = ok.softmax_backward(x, grad, axis=0, dtype="float32")
    assert (y.dtype, dx.dtype) == (np.float32, np.float16)
    assert_allclose(host(y), [[p, 0.5], [1 - p, 0.5]], 1e-6)
    assert_allclose(host(dx), [[4 * p * (1 - p), -2], [-4 * p * (1 - p), 2]], 1e-3)
