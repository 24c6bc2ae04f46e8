"""Differentiating a function never changes its value: it is right, or it raises."""

import operator

import numpy as np
import pytest

import opkiln as ok
from autograd_peer import assert_close, normal
from devices import host

X = 1 + np.arange(6.0).reshape(2, 3) / 4


def assert_as_on_arrays(f, device, x=X):
    """The value is NumPy's, and the gradient that of NumPy's by finite differences."""
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    slopes = np.reshape([(f(x + step) - f(x - step)) / 2e-6 for step in steps], x.shape)
    value, gradient = ok.value_and_grad(f)(device.put(x))
    assert_close(value, f(x.copy()))
    assert_close(gradient, slopes, 1e-6)


RELATIVES = {
    "a row": lambda h: h[1],
    "reversed columns": lambda h: h[:, ::-2],
    "a view of a view": lambda h: h.T[1:][0],
    "reshape": lambda h: h.reshape(3, 2),
    "a custom function's": ok.custom_gradient(lambda h: (h.T, lambda grad: grad.T)),
    "a copy by plus": lambda h: +h,
    "a copy by ravel": lambda h: h.reshape(6)[::2].ravel(),
    "a copy by an index": lambda h: h[[0, 1]],
}


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("name", RELATIVES)
def test_an_update_reaches_views_and_bases_but_no_copy(device, name, is_saved):
    def f(x):
        h = x * 2
        relative, sibling = RELATIVES[name](h), h[:, 1:]
        before = (h * h).sum() if is_saved else 0
        h += x
        relative *= x[0, 1]
        return before + (relative * relative).sum() + (h * x).sum() + (sibling * sibling).sum()

    assert_as_on_arrays(f, device)


def test_an_update_reaches_a_broadcast_view_which_itself_takes_none(device):
    def f(x):
        h = x * 2
        wide = np.broadcast_to(h, (2, 2, 3))
        h *= h
        return (wide * x).sum()

    assert_as_on_arrays(f, device)
    with pytest.raises(TypeError, match="a broadcast view"):
        ok.grad(lambda x: np.broadcast_to(x * 2, (2, 2, 3)).__iadd__(x).sum())(device.put(X))


def test_a_second_derivative_follows_an_update_through_a_view(device):
    def f(x):
        h = x * x
        first = h[:1]
        first *= x[:1]
        return h.sum()

    assert host(ok.grad(lambda x: ok.grad(f)(x).sum())(device.put([2.0, 5.0]))).tolist() == [12, 2]


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_detached_tensor_sees_an_update_and_stays_a_constant(device, is_saved):
    x = device.tensor([1.0, 2.0])
    with ok.GradientTape() as tape:
        h = x * 2
        constant = h.detach()[:1]
        if is_saved:
            h.exp()
        h += x
        total = (constant * x).sum()
    assert (total.item(), tape.gradient(total, x).tolist()) == (9, [3, 3])


def test_a_view_of_a_constant_gains_the_gradient_of_an_update(device):
    x = device.tensor([1.0, 2.0])
    with ok.GradientTape() as tape:
        total = ok.Tensor(device.put([0.0, 0.0]))
        last = total[1:]
        total += x * x
    assert (last.item(), tape.gradient(last, x).tolist()) == (4, [0, 4])


@pytest.mark.parametrize("update", [operator.iadd, operator.imul, operator.itruediv, operator.ipow])
def test_an_update_changes_the_array_under_a_tensor(cpu, update):
    array, x = np.array([2.0, 3.0]), cpu.tensor([4.0, 2.0])
    with ok.GradientTape():
        update(ok.Tensor(array), x)
    assert_close(array, update(np.array([2.0, 3.0]), x.data))


def test_a_tensor_whose_data_was_replaced_is_no_longer_a_view(cpu):
    x = cpu.tensor([1.0, 2.0])
    with ok.GradientTape():
        h = x * 2
        former = h.detach()
        former.data = own = np.zeros(2)
        h += h * h
    assert former.data is own
    assert (own.tolist(), h.tolist()) == ([0, 0], [6, 20])


@pytest.mark.parametrize("shape", [(2, 3), (2, 1, 3)])
def test_a_bias_and_a_residual_are_added_in_place(device, shape):
    def f(x):
        h = x.reshape(shape) @ x.T
        h += x[0, :2]
        h += np.tanh(h)
        h = h.reshape(-1)
        h -= x[1, 0]
        return (h * h).sum()

    assert_as_on_arrays(f, device, X / 3)


def test_an_argument_of_grad_is_updated_in_a_copy(device):
    def f(x):
        row = x[0]
        x *= x
        return row.sum()

    x = device.put(X)
    assert_as_on_arrays(f, device)
    ok.grad(f)(x)
    assert_close(x, X)
    with pytest.raises(TypeError, match="shares memory with another"):
        ok.grad(lambda a, b: f(a) + b.sum())(x, x[1])


def test_a_number_is_accumulated_in_place(device):
    def f(x):
        total = x[0, 0] * 2
        for row in x:
            total += (row * row).sum()
        return total

    assert_as_on_arrays(f, device)


@pytest.mark.parametrize(("start", "x"), [(np.sum, X), (lambda x: x[0, 0], X), (lambda x: x, 2.0)])
def test_a_scalar_that_was_updated_under_another_name_is_refused(start, x):
    def f(x):
        first = total = start(x)
        total += 1
        return first * total

    with pytest.raises(ValueError, match=r"write t = t \+"):
        ok.grad(f)(x)


class Counter:
    def __init__(self, value):
        self.value = value

    def __index__(self):
        return self.value

    def __iadd__(self, step):
        self.value += step
        return self


@pytest.mark.parametrize("integer", [np.array, Counter])
def test_an_index_is_read_when_it_is_used(device, integer):
    def f(x):
        at, total = integer(0), 0
        for scale in (1, 10):
            total = total + scale * (x[at].sum() + x[:, at:].sum() + x[:, :at].sum() * 2)
            at += 1
        return total

    assert_as_on_arrays(f, device)


def test_a_counter_on_the_gpu_is_read_when_it_is_used(cuda):
    def f(x):
        at = cuda.put(1)
        total = x[at] + x[:at].sum() * 2
        at += 1
        return total

    assert host(ok.grad(f)(cuda.put([1.0, 2.0, 3.0]))).tolist() == [2, 1, 0]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
class TestMatrix:
    @pytest.mark.parametrize(
        "f",
        [
            lambda m, x: m * x,
            lambda m, x: x * m,
            lambda m, x: (x + m) * x,
            lambda m, x: np.tanh(m @ x) ** 2,
            lambda m, x: (x - m).sum(1) - x[0],
            lambda m, x: (x @ m)[0][0],
        ],
    )
    def test_what_means_something_else_is_refused(self, f):
        with pytest.raises(TypeError, match=r"np\.matrix.*np\.asarray"):
            ok.grad(lambda x: f(np.matrix(normal(2, 2)), x).sum())(np.ones((2, 2)))

    def test_it_is_followed_from_an_argument(self):
        with pytest.raises(TypeError, match=r"np\.matrix"):
            ok.grad(lambda x: (x * x).sum())(np.matrix(normal(2, 2)))

    def test_what_means_the_same_is_differentiated(self, cpu):
        m = np.matrix(normal(2, 2))
        assert_as_on_arrays(lambda x: np.tanh(2 * (m @ x) @ x.T + m).sum() ** 2 * (x * x).sum(), cpu, X / 9)


def test_numpys_dtype_argument_is_not_taken_for_keepdims():
    with pytest.raises(TypeError, match="sum: keepdims must be a bool"):
        ok.Tensor(X).sum(0, np.float64)
