import inspect
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opkiln as ok
import scripts
from devices import host


def at_line_of(function):
    return re.escape(f"called at {__file__}:{inspect.getsourcelines(function)[1]}") + "$"


@ok.custom_gradient
def poisoned(x):
    return x * np.nan, lambda grad: grad


FORWARDS = [
    ("log", lambda x: ok.log(x)),
    ("div", lambda x: ok.div(1, ok.mul(x, 0))),
    ("matmul", lambda x: ok.matmul(ok.mul(x, 1e200), ok.mul(x, 1e200))),
    ("poisoned", lambda x: poisoned(x)),
]


@pytest.mark.parametrize("kind", ["array", "Tensor", "recorded"])
@pytest.mark.parametrize(("op", "call"), FORWARDS)
def test_a_result_names_its_op_and_the_users_line(device, op, call, kind):
    x = device.put([1.0, -1.0])
    x = x if kind == "array" else ok.Tensor(x, requires_grad=kind == "recorded")
    assert not np.isfinite(host(call(x))).all()  # and from now on a launcher has a short cut for the call
    message = f"^{op}: the result is not finite .*{at_line_of(call)}"
    with pytest.raises(FloatingPointError, match=message), ok.detect_anomaly(), ok.GradientTape():
        call(x)


@pytest.mark.parametrize(
    "call",
    [
        lambda t: t.log(),
        lambda t: np.log(t),
        lambda t: t**0.5,
        lambda t: (t * 1e9).astype("float16"),
    ],
)
def test_methods_operators_and_numpy_functions_name_the_users_line(device, call):
    with pytest.raises(FloatingPointError, match=at_line_of(call)), ok.detect_anomaly():
        call(device.tensor([1.0, -1.0]))


def test_the_message_says_how_many_and_where(device):
    message = re.escape("in 2 of 4 elements, first -inf at (0, 1)")
    with pytest.raises(FloatingPointError, match=message), ok.detect_anomaly():
        ok.log(device.put([[1.0, 0.0], [-1.0, 1.0]]))


def test_a_gradient_names_the_line_of_the_forward_call(device):
    root = lambda x: x.sqrt()  # noqa: E731
    w = device.tensor([0.0, 1.0])
    with ok.detect_anomaly(), ok.GradientTape() as tape:
        total = (root(w * 2) * 3).sum()
    with pytest.raises(FloatingPointError, match=f"^sqrt: the gradient is not finite .*{at_line_of(root)}"):
        tape.gradient(total, w)
    w += 1  # the failed tape has let go


def test_a_backward_on_plain_arrays_is_checked(device):
    call = lambda x: ok.sqrt_backward(x, x + 1)  # noqa: E731
    message = f"^sqrt: the gradient is not finite .*{at_line_of(call)}"
    with pytest.raises(FloatingPointError, match=message), ok.detect_anomaly():
        call(device.put([0.0, 1.0]))


def test_a_gradient_that_nobody_asked_for_is_no_anomaly(device):
    with ok.detect_anomaly():
        assert ok.grad(lambda x, y: x**y)(device.put(-2.0), device.put(2.0)) == -4


def test_a_step_on_a_gradient_that_is_not_finite_changes_nothing(device):
    params = {"a": device.put([1.0]), "b": device.put([1.0])}
    optimizer = ok.optim.SGD(params, lr=1.0)
    with pytest.raises(FloatingPointError, match="SGD: the gradient of param b"), ok.detect_anomaly():
        optimizer.step([device.put([1.0]), device.put([np.nan])])
    assert params == {"a": 1, "b": 1}


def test_only_the_block_and_its_thread_are_watched():
    x = np.array([-1.0])
    with ok.detect_anomaly(), ThreadPoolExecutor(1) as pool:
        with ok.detect_anomaly():
            assert np.isnan(pool.submit(ok.log, x).result())
        with pytest.raises(FloatingPointError):
            ok.log(x)
    assert np.isnan(ok.log(x))


def test_the_first_op_of_a_process_may_be_inside_the_block():
    code = """
        with ok.detect_anomaly():
            ok.log(np.ones(2))
            ok.log(np.zeros(2))
    """
    assert "FloatingPointError: log" in scripts.run(code, status=1)[1]
