"""The table of edges in docs/precision.md."""

import math

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import opkiln as ok
from devices import float_type, host
from op_arguments import arguments
from opkiln_tool.schema import load
from sampling import each_variant

OPS = load.builtin().ops
SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
# The value and the gradient at minus infinity, then at plus infinity.
LIMITS = {
    **dict.fromkeys(["relu", "gelu", "silu", "mish", "softplus", "hardswish"], (0, 0, inf, 1)),
    **dict.fromkeys(["sigmoid", "hardsigmoid"], (0, 0, 1, 0)),
    **dict.fromkeys(["tanh", "softsign"], (-1, 0, 1, 0)),
    **dict.fromkeys(["elu", "celu"], (-1, 0, inf, 1)),
    "leaky_relu": (-inf, 0.01, inf, 1),
    "selu": (-SELU_SCALE * SELU_ALPHA, 0, inf, SELU_SCALE),
    "log_sigmoid": (-inf, 1, 0, 0),
    "relu6": (0, 0, 6, 0),
}


def f32(device, values):
    return device.put(values, np.float32)


def unreduced(op):
    return {"reduction": "none"} if op.loss else {"axis": -1} if op.axis == "any" else {}


@each_variant(["name"], OPS)
def test_nan_comes_out_as_nan(device, name, dtype):
    op = OPS[name]
    inputs, keywords = arguments(op, dtype=float_type(dtype))
    inputs = [
        np.full_like(x, nan) if item.kind == "plain" else x for item, x in zip(op.inputs, inputs, strict=True)
    ]
    results = getattr(ok, name)(*map(device.put, inputs), **keywords, **unreduced(op))
    assert all(np.isnan(host(y)).all() for y in (results if op.outputs else [results]))


@each_variant(["name", "params"], [*((name, {}) for name in LIMITS), ("gelu", {"approximate": "tanh"})])
def test_activation_reaches_its_limits(device, name, params, dtype):
    dtype = float_type(dtype)
    low, low_slope, high, high_slope = LIMITS[name]
    huge = {"float16": inf, "float64": 2.0**1000}.get(dtype.name, 2.0**120)
    x = device.put([[-inf, -huge, huge, inf]], dtype)
    values = [
        low,
        -huge * low_slope if low == -inf else low,
        huge * high_slope if high == inf else high,
        high,
    ]
    slopes = [low_slope, low_slope, high_slope, high_slope]
    got = (
        getattr(ok, name)(x, **params),
        getattr(ok, f"{name}_backward")(x, device.put([[1] * 4], dtype), **params),
    )
    for result, expected in zip(got, (values, slopes), strict=True):
        assert_allclose(host(result)[0].astype(float), np.array(expected, dtype).astype(float), 1e-6, 1e-35)


@pytest.mark.parametrize(
    ("name", "params", "slope"),
    [
        ("relu", {}, 0),
        ("relu6", {}, 0),
        ("abs", {}, 0),
        ("leaky_relu", {}, 1),
        ("elu", {"alpha": 0.375}, 0.375),
        ("celu", {"alpha": 0.375}, 1),
    ],
)
def test_gradient_at_zero(device, name, params, slope):
    got = getattr(ok, f"{name}_backward")(f32(device, [0.0, -0.0]), f32(device, [1, 1]), **params)
    assert_array_equal(host(got), [slope, slope])


def test_prelu_has_gradient_one_at_zero(device):
    dx, dw = ok.prelu_backward(f32(device, [[0, -0.0]]), f32(device, [0.5, 0.25]), f32(device, [[1, 1]]))
    assert (host(dx).tolist(), host(dw).tolist()) == ([[1, 1]], [0, 0])


def test_ties_share_the_gradient(device):
    x = f32(device, [[2, 2, 1]])
    assert_array_equal(host(ok.max_backward(x, f32(device, [3]), axis=-1)), [[1.5, 1.5, 0]])
    assert [host(g).tolist() for g in ok.maximum_backward(x, x, x)] == [[[1, 1, 0.5]]] * 2


@each_variant(["name"], ["relu", "tanh", "softsign"])
def test_subnormal_inputs_are_not_flushed(device, name, dtype):
    dtype = float_type(dtype)
    x = np.array([[1, 6]], f"u{dtype.itemsize}").view(dtype)
    assert host(getattr(ok, name)(device.put(x))).tobytes() == x.tobytes()


def test_prelu_weight_is_one_number_or_one_for_each_channel(device):
    x = f32(device, np.full((2, 3, 4), -2))
    assert_array_equal(host(ok.prelu(x, f32(device, [1, 2, 3])))[1, :, 3], [-2, -4, -6])
    assert_array_equal(host(ok.prelu(x, f32(device, [0.5]))), np.full((2, 3, 4), -1))
    assert_array_equal(host(ok.prelu(f32(device, [-2, 2]), f32(device, [0.5]))), [-1, 2])


@pytest.mark.parametrize(("x", "weight"), [((2, 3, 4), (4,)), ((2, 3), (1, 3)), ((3,), (3,)), ((), (1,))])
def test_prelu_refuses_other_weights(device, x, weight):
    with pytest.raises(ValueError, match="prelu"):
        ok.prelu(f32(device, np.ones(x)), f32(device, np.ones(weight)))


@pytest.mark.parametrize("shape", [(3,), (1, 3), (), (3, 2), (2, 3, 1)])
@pytest.mark.parametrize("name", ["relu", "softmax", "logsumexp"])
def test_grad_must_have_the_shape_of_the_result(device, name, shape):
    with pytest.raises(ValueError, match=f"{name}.*grad"):
        getattr(ok, f"{name}_backward")(f32(device, np.ones((2, 3))), f32(device, np.ones(shape)))


@pytest.mark.parametrize("name", OPS)
def test_empty_input_gives_an_empty_result_and_zero_weight_gradients(device, name):
    op = OPS[name]
    inputs, keywords = arguments(op, (0, 6))
    inputs, options = [*map(device.put, inputs)], keywords | unreduced(op)
    results = getattr(ok, name)(*inputs, **options)
    shapes = (0, 6), (0, 3), (0,), (0, 2), (0, 2, 2)
    assert all(y.shape in shapes for y in (results if op.outputs else [results]))
    floats = [array for array in inputs if array.dtype.kind == "f"]
    found = getattr(ok, f"{name}_backward")(*inputs, results, **options)
    found = [gradient for gradient in found if gradient is not None] if isinstance(found, tuple) else [found]
    for array, gradient in zip(floats, found, strict=True):
        assert_array_equal(host(gradient), np.zeros(array.shape, np.float32), strict=True)


@pytest.mark.parametrize(("name", "identity"), [("logsumexp", -inf), ("sum", 0)])
def test_reduction_over_an_empty_axis_gives_its_identity(device, name, identity):
    assert_array_equal(host(getattr(ok, name)(f32(device, np.ones((2, 0))), axis=-1)), [identity] * 2)


@pytest.mark.parametrize("masked", [1, 40])
def test_minus_infinity_in_a_row_has_no_probability(device, masked):
    x = f32(device, [[0, math.log(3), *[-inf] * masked]])
    grad = f32(device, [[2, 1, *[5] * masked]])
    assert_allclose(host(ok.softmax(x))[0], [0.25, 0.75, *[0] * masked], 1e-6)
    assert_allclose(host(ok.softmax_backward(x, grad))[0], [3 / 16, -3 / 16, *[0] * masked], 1e-6)
    assert_allclose(host(ok.log_softmax(x))[0], [math.log(0.25), math.log(0.75), *[-inf] * masked], 1e-6)
    total = 3 + 5 * masked
    expected = [2 - total / 4, 1 - total * 3 / 4, *[5] * masked]
    assert_allclose(host(ok.log_softmax_backward(x, grad))[0], expected, 0, 1e-6 * total)


def test_a_row_of_only_minus_infinity(device):
    x = f32(device, [[-inf] * 3, [0] * 3])
    assert_allclose(host(ok.softmax(x)), [[nan] * 3, [1 / 3] * 3], 1e-6)
    assert_allclose(host(ok.log_softmax(x)), [[nan] * 3, [-math.log(3)] * 3], 1e-6)
    assert_allclose(host(ok.logsumexp(x)), [-inf, math.log(3)], 1e-6)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_row_op_refuses_rank_zero(device, name):
    with pytest.raises(ValueError, match=name):
        getattr(ok, name)(f32(device, 1))


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_plus_infinity_in_a_row_is_as_in_pytorch(device, name):
    torch = pytest.importorskip("torch")
    x = np.float32([[1, inf, 2], [inf, inf, -inf]])
    assert_array_equal(host(getattr(ok, name)(device.put(x))), getattr(torch, name)(torch.tensor(x), -1))


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_squares_that_overflow_in_a_norm_are_as_in_pytorch(device, name):
    torch = pytest.importorskip("torch")
    x = np.float32([[3e19, -3e19, 2e19, -2e19], [1, 2, inf, 3]])
    expected = getattr(torch.nn.functional, name)(torch.tensor(x), [4])
    assert_array_equal(host(getattr(ok, name)(device.put(x))), expected)


@pytest.mark.parametrize("index", [3, -1, 2**40])
def test_class_index_out_of_range(device, index):
    logits, target = f32(device, np.zeros((2, 3))), device.put([1, index])
    if device.name == "cpu":
        with pytest.raises(ValueError, match=r"cross_entropy.*target"):
            ok.cross_entropy(logits, target, reduction="none")
    else:
        assert_allclose(host(ok.cross_entropy(logits, target, reduction="none")), [math.log(3), nan], 1e-6)


@pytest.mark.parametrize("filling", [nan, inf, -inf, 7])
def test_an_ignored_row_has_no_gradient_whatever_it_holds(device, filling):
    logits, target = f32(device, [[0, 0], [filling] * 2]), device.put([1, -100])
    assert_allclose(host(ok.cross_entropy(logits, target)), math.log(2), 1e-6)
    assert_array_equal(host(ok.cross_entropy_backward(logits, target, f32(device, 1))), [[0.5, -0.5], [0, 0]])


def test_the_mean_of_only_ignored_targets_is_nan(device):
    logits, target = f32(device, np.ones((2, 3))), device.put([-100, -100])
    assert np.isnan(host(ok.cross_entropy(logits, target)))
    assert host(ok.cross_entropy(logits, target, reduction="sum")) == 0
    assert not host(ok.cross_entropy_backward(logits, target, f32(device, 1))).any()


def test_the_slope_in_an_exponent_is_finite_where_only_the_power_overflows(device):
    x, y, one = (f32(device, [value]) for value in (1.25, 402, 1))
    assert host(ok.pow(x, y)) == inf
    assert_allclose(host(ok.pow_backward(x, y, one)[1]), 1.25**402 * math.log(1.25), 1e-4)
