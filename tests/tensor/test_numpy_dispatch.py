"""NumPy's own functions on a Tensor: the right gradient, or an error that names the function."""

import contextlib
import warnings

import numpy as np
import pytest

import opkiln as ok
from autograd_peer import assert_close, normal
from devices import host
from sampling import only

X = np.exp(0.3 * normal(2, 3))

CALLS = {
    "ufuncs": lambda x: np.exp(x) * np.log(x) - np.divide(np.tanh(x), np.sqrt(x)),
    "renamed ufuncs": lambda x: np.power(np.absolute(np.negative(x)), np.subtract(x, 0.5)),
    "rewritten ufuncs": lambda x: np.square(x) + np.reciprocal(np.positive(x)),
    "sum": lambda x: np.sum(x),
    "mean": lambda x: np.mean(x, axis=1, keepdims=True),
    "amax": lambda x: np.amax(x, 1),
    "where": lambda x: np.where(np.greater(x, 1), x, 0.5),
    "clip": lambda x: np.clip(x, None, 1.1) * np.clip(x, 0.9, None),
    "dot": lambda x: np.dot(x, np.transpose(x)),
    "matmul": lambda x: np.matmul(x, np.matrix_transpose(x)),
    "concatenate": lambda x: np.concatenate([x, x], axis=1),
    "stack": lambda x: np.moveaxis(np.stack([x, x * x]), 0, -1),
    "shapes": lambda x: np.ravel(np.swapaxes(np.squeeze(np.expand_dims(np.reshape(x, (3, 2)), 1)), 0, 1)),
    "broadcast_to": lambda x: np.broadcast_to(x, (2, 2, 3)),
}


def scipy(name):
    return lambda t: getattr(pytest.importorskip("scipy.special"), name)(t)


def finite_differences(f, x):
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(f(x + step) - f(x - step)) / 2e-6 for step in steps], x.shape)


@pytest.mark.parametrize("name", only(["sum", "where", "matmul", "stack"], CALLS, pytest.mark.slow_on_cuda))
def test_numpy_code_is_differentiated_as_it_is(device, name):
    call = CALLS[name]
    weights = normal(*np.shape(call(X)))
    value, gradient = ok.value_and_grad(lambda x: np.sum(call(x) * device.put(weights)))(device.put(X))
    assert_close(value, np.sum(call(X) * weights))
    assert_close(gradient, finite_differences(lambda x: np.sum(call(x) * weights), X), 1e-7)


def test_an_array_on_the_left_defers_to_the_tensor(device):
    a = device.put([[1.0, 2.0], [3.0, 4.0]])
    gradient = ok.grad(lambda t: (a @ t + a[0] * t - (a[1] - t) + np.float64(2) * t).sum())(a[0].copy())
    assert host(gradient).tolist() == [4 + 1 + 1 + 2, 6 + 2 + 1 + 2]


def test_questions_about_values_are_answered_inside_a_tape(device):
    t = device.tensor([1.0, np.nan])
    with ok.GradientTape():
        assert (np.shape(t), np.ndim(t), np.size(t), np.result_type(t)) == ((2,), 1, 2, np.float64)
        assert np.isnan(t).tolist() == [False, True]
        assert np.any(np.isnan(t))
        assert host(np.zeros_like(t)).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (np.i0, "np.i0 does not take a Tensor"),
        (np.subtract.reduce, "np.subtract.reduce does not take a Tensor"),
        (lambda t: np.exp(t, where=False), "np.exp takes a Tensor, but not .* where="),
        (lambda t: np.sum(t, 0, None, t[0]), "np.sum takes a Tensor, but not .* 4 positional"),
        (lambda t: np.take(t, [0], out=t[0]), "np.take takes a Tensor, but not with out="),
        (lambda t: np.reshape(t, 6, order="A"), "order must be 'C' or 'F'"),
        (lambda t: np.pad(t, 1, "mean"), "np.pad takes a Tensor only with a mode that copies"),
        (lambda t: np.pad(t, 1, constant_values=t[0, 0]), "would drop the gradient"),
        (np.asarray, "np.asarray would drop the gradient"),
        (lambda t: np.array([t[0, 0], t[0, 1]]), "np.asarray would drop the gradient"),
    ],
)
def test_the_rest_raise_by_name(device, call, message):
    with ok.GradientTape(), pytest.raises(TypeError, match=message):
        call(device.tensor(X))


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (np.fft.fft, r"np\.fft\.fft .*opkiln\.custom_gradient"),
        (np.linalg.svd, r"np\.linalg\.svd .*opkiln\.custom_gradient"),
        (lambda t: np.linalg.norm(t, 2), r"SVD.*opkiln\.custom_gradient"),
        (scipy("softmax"), r"opkiln\.softmax"),
        (scipy("j0"), r"^j0 .*opkiln\.custom_gradient"),
        (np.ones(2).dot, "array @ t"),
        (lambda t: np.array([t[0], t[1]]), r"opkiln\.stack"),
        (lambda t: t.__setitem__(0, 1), r"opkiln\.where"),
    ],
)
def test_a_refusal_names_what_keeps_the_gradient(cpu, call, advice):
    with ok.GradientTape(), pytest.raises(TypeError, match=advice) as caught:
        call(cpu.tensor(X))
    assert "detach" not in str(caught.value)
    assert ".data" not in str(caught.value)


def test_no_numpy_function_gives_a_wrong_value_or_silently_drops_a_gradient():
    from numpy.testing import overrides

    functions = overrides.get_overridable_numpy_array_functions() | overrides.get_overridable_numpy_ufuncs()
    constant = {"zeros_like", "ones_like", "empty_like"}
    refusals = (TypeError, ValueError, IndexError, AttributeError)
    square, taken = np.exp(0.3 * normal(3, 3)), set()
    for function in functions:
        if getattr(np, function.__name__, None) is not function:
            continue
        if function.__name__.startswith("save"):
            continue  # it writes a file
        if not (isinstance(function, np.ufunc) or hasattr(function, "_implementation")):
            continue  # it dispatches only on `like=`
        for count in [function.nin] if isinstance(function, np.ufunc) else [1, 2]:
            t, result = ok.Tensor(square.copy(), requires_grad=True), None
            with warnings.catch_warnings(), ok.GradientTape(), contextlib.suppress(*refusals):
                warnings.simplefilter("ignore")
                expected = function(*[square.copy()] * count)
                result = function(*[t] * count)
            if getattr(result, "dtype", None) == np.float64 and function.__name__ not in constant:
                assert getattr(result, "requires_grad", False), function.__name__
                assert result.shape == np.shape(expected), function.__name__
                assert_close(result, expected)
                taken.add(function.__name__)
    assert {"exp", "sum", "dot", "maximum"} <= taken


def test_asarray_shares_the_memory_of_a_tensor_that_is_not_being_recorded(cpu):
    t = cpu.tensor(X)
    assert np.shares_memory(np.asarray(t), t.data)
    with ok.GradientTape():
        assert np.array_equal(np.asarray(t.detach()), X)


def test_asarray_does_not_move_a_tensor_from_a_gpu(cuda):
    with pytest.raises(TypeError, match="would move a Tensor from cuda:0"):
        np.asarray(cuda.tensor(X))


def test_cupy_does_not_silently_drop_a_gradient(cuda):
    with ok.GradientTape():
        for call in (cuda.xp.asarray, cuda.xp.arctan, cuda.xp.cumsum):
            with pytest.raises((TypeError, ValueError)):
                call(cuda.tensor(X))


def test_adding_a_tensor_into_an_array_leaves_an_array_or_raises(cpu):
    array = same = np.ones(2)
    array += cpu.tensor([1.0, 2.0])
    assert array is same
    assert array.tolist() == [2, 3]
    with ok.GradientTape(), pytest.raises(ValueError, match="add: out cannot be used while a tape records"):
        array += cpu.tensor([1.0, 2.0])
