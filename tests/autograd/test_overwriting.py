"""Changing a value never gives the gradient of some other function."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import opkiln as ok
import opkiln_tool
from devices import host


def test_a_per_row_result_may_overwrite_a_broadcast_input(device):
    op = {"inputs": ["a", "b"], "formula": "sum(a * b)"}
    dot = opkiln_tool.load({"schema_version": 1, "package": "dots", "ops": {"dot": op}}).dot
    matrix, vector = device.put(np.ones((100, 100))), device.put(np.ones(100))
    dot(matrix, vector, out=device.put(np.ones(100)))  # so that the next call finds its plan made
    dot(matrix, vector, out=vector)
    assert host(vector).tolist() == [100] * 100


def test_a_recorded_tensor_is_refused_as_out(cpu):
    with ok.GradientTape():
        h = cpu.tensor([1.0, 2.0]) + 1
        with pytest.raises(ValueError, match="mul: out must not be a Tensor that a tape is recording"):
            ok.mul(np.ones(2), 5.0, out=h)
    assert h.tolist() == [2, 3]


@pytest.mark.parametrize("change", [lambda t: t.__itruediv__(4), lambda t: ok.neg(t, out=t)])
def test_a_result_that_is_overwritten_after_the_block_loses_its_history(cpu, change):
    w = cpu.tensor([1.0, 2.0])
    with ok.GradientTape() as tape:
        loss = (w + 1).sum()
    change(loss)
    assert tape.gradient(loss, w) is None


def test_an_in_place_operator_means_the_same_under_a_tape():
    def double(h):
        h *= 2

    def f(x):
        h = x.reshape(1, 1, 2) @ np.eye(2)
        double(h)
        return h.sum()

    value, gradient = ok.value_and_grad(f)(np.ones(2))
    assert (value, gradient.tolist()) == (f(np.ones(2)), [2, 2])


def test_an_in_place_operator_on_a_source_or_its_view_is_refused_under_a_tape(cpu):
    w = cpu.tensor([1.0, 2.0])
    with ok.GradientTape():
        part = w[:1]
        with pytest.raises(TypeError, match=r"a view.*write t = t \* \.\.\."):
            part *= 10
        with pytest.raises(TypeError, match="a source"):
            w += 1


def lent(array):
    """The same memory, with nothing to say whose it is."""
    return np.from_dlpack(array)


@pytest.mark.parametrize(
    ("saved", "written"),
    [(lambda x: sliding_window_view(x, 4), np.asarray), (lent, np.asarray), (np.asarray, lent)],
)
def test_memory_that_is_saved_through_another_object_is_guarded(cpu, saved, written):
    x = np.arange(4.0)
    view, out = saved(x), written(x)
    ok.mul(out, 1.0, out=np.empty(4))
    with ok.GradientTape() as tape:
        loss = (cpu.tensor(np.ones(4)) * view).sum()
    with pytest.raises(ValueError, match="a tape has saved"):
        ok.mul(out, 100.0, out=out)
    del tape, loss
    assert x.flags.writeable
    assert x.tolist() == [0, 1, 2, 3]


def test_params_and_axes_count_as_they_were_in_the_call(cpu):
    x, slope, axes = cpu.tensor(-np.ones((2, 2))), np.array(0.5), [0]
    with ok.GradientTape() as tape:
        y = x.leaky_relu(slope).sum(axes)
    slope *= 10
    axes[0] = 1
    assert tape.gradient(y, x, np.array([2.0, 4.0])).tolist() == [[1, 2], [1, 2]]


def test_a_recorded_gradient_is_not_the_callers_own_array(cpu):
    w, grad = cpu.tensor([1.0, 2.0]), np.ones(2)
    with ok.GradientTape(), ok.GradientTape() as inner:
        assert not np.shares_memory(inner.gradient(w + 1, w, grad).data, grad)


@pytest.mark.parametrize("kind", [list, tuple, iter])
def test_flat_gradients_follow_the_params_order_whatever_their_keys(kind):
    params = {1: np.zeros(1), 0: np.zeros(1)}
    ok.optim.SGD(params, lr=1).step(kind([np.ones(1), np.zeros(1)]))
    assert (params[1][0], params[0][0]) == (-1, 0)


def test_the_second_derivative_of_gelu_is_0_at_infinity():
    assert [ok.grad(ok.grad(ok.gelu))(x) for x in (-np.inf, np.inf)] == [0, 0]
