"""What a call accepts, what it gives back, and what it says when it refuses."""

import re

import ml_dtypes
import numpy as np
import pytest

import opkiln as ok

X = np.linspace(-2, 2, 24, dtype=np.float32).reshape(3, 8)
BFLOAT16 = ml_dtypes.bfloat16


@pytest.mark.parametrize(
    ("x", "y", "dtype"),
    [
        (np.float16, 2.5, np.float16),
        (np.float16, np.int64, np.float16),
        (np.float32, np.bool_, np.float32),
        (np.float16, BFLOAT16, np.float32),
        (np.float32, np.float64, np.float64),
        (np.uint8, 2, np.float64),
        (np.float32, [1, 1], np.float64),
    ],
)
def test_only_floats_widen_a_result(x, y, dtype):
    x, y = (np.ones(2, value) if isinstance(value, type) else value for value in (x, y))
    result = ok.add(x, y)
    assert result.dtype == dtype
    np.testing.assert_array_equal(result.astype(float), x.astype(float) + np.asarray(y, float))


def test_numbers_alone_are_float64_and_have_a_gradient():
    assert ok.sigmoid(0).dtype == np.float64
    assert ok.sigmoid_backward(0, 2) == 0.5


def test_numbers_and_integers_beside_a_float_have_no_gradient():
    assert ok.mul_backward(X, 2.0, X)[1] is None
    assert ok.mul_backward(np.ones(8, int), X, X)[0] is None


def test_a_number_is_not_rounded_to_a_half_operand():
    assert ok.mul(np.float16([60000]), 1e-8)[0] == np.float16(6e-4)


def test_a_weight_sets_the_arithmetic_but_not_the_result():
    x, weight = np.float16([[-1, -1]]), np.array([1 + 2.0**-11 + 2.0**-40])  # a tie, but for its last bit
    result = ok.prelu(x, weight)
    assert result.dtype == np.float16
    assert result[0, 0] == -(1 + 2.0**-10)
    assert [g.dtype for g in ok.prelu_backward(x, weight, x)] == [np.float16, np.float64]


def test_what_is_not_wanted_is_none():
    dx, dw = ok.prelu_backward(X, np.float32([0.1]), np.ones_like(X), wanted=(False, True))
    assert dx is None
    np.testing.assert_allclose(dw, [X[X < 0].sum()], rtol=1e-6)


def test_params_are_run_time_values():
    for slope in (0.5, np.float32(0.25), 2, np.array(3.0)):
        np.testing.assert_array_equal(ok.leaky_relu(X, slope), np.where(X < 0, X * np.float32(slope), X))


def test_a_subclass_and_a_read_only_array_are_read():
    class Tagged(np.ndarray):
        pass

    frozen = X.copy()
    frozen.flags.writeable = False
    for x in (X.view(Tagged), frozen):
        np.testing.assert_array_equal(ok.relu(x), np.maximum(X, 0))


def test_a_tensor_as_out_comes_back():
    out = ok.Tensor(np.zeros_like(X))
    assert ok.relu(ok.Tensor(X), out=out) is out
    np.testing.assert_array_equal(out.data, np.maximum(X, 0))


def test_ever_new_shapes_do_not_pile_up_plans():
    from opkiln._ops.relu import _TAPE

    for size in range(2, 1200):
        assert ok.relu(np.full(size, 2, np.float32))[-1] == 2
    assert len(_TAPE.arrays.plans) < 1000


def read_only():
    array = np.zeros_like(X)
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: ok.relu("text"),
            TypeError,
            "relu: x must be a NumPy or CuPy array, a Tensor or a number, got str",
        ),
        (lambda: ok.relu(None), TypeError, "got None"),
        (lambda: ok.relu(X.astype(complex)), TypeError, "got dtype complex128"),
        pytest.param(
            *(lambda: ok.relu(X.astype(np.longdouble)), TypeError, "relu: x must be float16"),
            marks=pytest.mark.skipif(np.longdouble().itemsize == 8, reason="long double is float64 here"),
        ),
        (lambda: ok.relu(np.ma.array(X)), TypeError, "got numpy.MaskedArray"),
        (lambda: ok.relu([[1], [1, 2]]), ValueError, "relu: x must be rectangular"),
        (lambda: ok.relu(10**400), ValueError, "relu: x is too large"),
        (lambda: ok.elu(X, "1"), TypeError, "elu: alpha must be a number, got str"),
        (lambda: ok.elu(X, X), TypeError, "elu: alpha must be a number"),
        (lambda: ok.celu(X, 0), ValueError, "celu: alpha must meet alpha != 0, got 0"),
        (lambda: ok.gelu(X, "erf"), ValueError, "gelu: approximate must be 'none' or 'tanh', got 'erf'"),
        (
            lambda: ok.add(X, X.T),
            ValueError,
            "add: x and y must broadcast together, got shapes (3, 8) and (8, 3)",
        ),
        (
            lambda: ok.prelu(X, X[0, :4]),
            ValueError,
            "prelu: weight must have length 1 or 8 (x.shape[1]), got shape (4,)",
        ),
        (lambda: ok.layer_norm(X[0], X), ValueError, "layer_norm: weight must broadcast to shape (8,)"),
        (lambda: ok.layer_norm(X, (8,)), TypeError, "got (8,), which looks like a shape"),
        (lambda: ok.sum(X[0, 0], 0), ValueError, "sum: axis must be None for shape ()"),
        (lambda: ok.softmax(X, np.array([1])), TypeError, "softmax: axis must be an integer"),
        (lambda: ok.cross_entropy(X, [1, 9, -100]), ValueError, "or be ignored, got 9"),
        (lambda: ok.softmax(X, 2), ValueError, "softmax: axis must be from -2 to 1 for shape (3, 8), got 2"),
        (lambda: ok.softmax(X, 1.0), TypeError, "softmax: axis must be an integer, got 1.0"),
        (
            lambda: ok.softmax(X, None),
            TypeError,
            "softmax: axis must be an integer or a tuple of them, got None",
        ),
        (lambda: ok.softmax(X, dtype=int), TypeError, "softmax: dtype must be float16"),
        (lambda: ok.sum(X, (0, -2)), ValueError, "sum: axis must name each axis once"),
        (lambda: ok.relu_backward(X, X[0]), ValueError, "relu: grad must have shape (3, 8)"),
        (lambda: ok.softmax_backward_from_output(X[0], X), ValueError, "y must have shape (3, 8)"),
        (lambda: ok.softmax_backward_from_output(X, X[0]), ValueError, "grad must have shape (3, 8)"),
        (lambda: ok.relu_backward(X, 1.0), ValueError, "relu: grad must have shape (3, 8)"),
        (
            lambda: ok.mul_backward(X, X, X, wanted=(True,)),
            ValueError,
            "mul: wanted must have 2 entries, got 1",
        ),
        (lambda: ok.mse_loss(X, X, reduction="avg"), ValueError, "mse_loss: reduction must be 'mean'"),
        (lambda: ok.cross_entropy(X, X[:, 0]), TypeError, "cross_entropy: target must hold integer indices"),
        (lambda: ok.cross_entropy(X, [0, 1]), ValueError, "cross_entropy: target must have shape (3,)"),
        (lambda: ok.cross_entropy(X, np.array([0, 8, 1])), ValueError, "target must be from 0 to 7"),
        (lambda: ok.relu(X, out=X[:2].copy()), ValueError, "relu: out must have shape (3, 8), got (2, 8)"),
        (
            lambda: ok.relu(X, out=X.astype(float)),
            TypeError,
            "relu: out must have dtype float32, got float64",
        ),
        (lambda: ok.relu(X, out=read_only()), ValueError, "relu: out must be writeable"),
        (lambda: ok.relu(X, out=[]), TypeError, "relu: out must be a NumPy or CuPy array"),
        (lambda: ok.add_rms_norm(X, X, out=(X.copy(),) * 2), ValueError, "must not share memory"),
        (lambda: ok.set_num_threads(0), ValueError, "set_num_threads: count must be at least 1, got 0"),
    ],
)
def test_a_bad_call_is_refused_by_name(call, error, message):
    # The good calls come first: a refusal must not depend on whether a plan has been made.
    ok.relu(X, out=np.empty_like(X)), ok.elu(X), ok.softmax(X, 1), ok.cross_entropy(X, np.array([0, 1, 2]))
    ok.add_rms_norm(X, X, out=(X.copy(), X.copy()))
    with pytest.raises(error, match=re.escape(message)):
        call()


def test_a_bad_index_leaves_out_as_it_was():
    out = np.full(3, 7, np.float32)
    ok.cross_entropy(X, np.array([0, 1, 2]), reduction="none", out=out.copy())
    with pytest.raises(ValueError, match="got 9"):
        ok.cross_entropy(X, np.array([0, 9, 2]), reduction="none", out=out)
    assert out.tolist() == [7, 7, 7]


def test_stop_gradient_hides_an_infinite_slope_beneath_it():
    assert ok.grad(lambda x: x + ok.stop_gradient(ok.sqrt(x)))(0.0) == 1
