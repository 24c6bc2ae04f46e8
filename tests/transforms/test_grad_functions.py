"""`ok.grad`, `ok.value_and_grad` and `ok.custom_gradient`."""

import collections

import numpy as np
import pytest

import opkiln as ok
from autograd_peer import assert_close, assert_like_torch, normal
from devices import host

Layer = collections.namedtuple("Layer", "w b")


def test_a_gradient_has_the_structure_of_its_argument(device):
    params = collections.OrderedDict(
        layers=[Layer(device.put([1.0, 2.0]), None)], scale=(device.put(3.0),), unused=device.put([5], "f2")
    )
    value, grads = ok.value_and_grad(lambda p: (p["layers"][0].w * p["scale"][0]).sum())(params)
    assert type(value) is type(grads["unused"]) is device.xp.ndarray
    assert (type(grads), type(grads["layers"]), type(grads["scale"])) == (type(params), list, tuple)
    assert (value, host(grads["layers"][0].w).tolist(), grads["scale"][0]) == (9, [3, 3], 3)
    assert grads["layers"][0].b is None
    assert (grads["unused"].dtype, host(grads["unused"]).tolist()) == (np.float16, [0])


def test_argnums_chooses_arguments_and_the_rest_pass_untouched():
    def f(a, name, b, *, power):
        assert name == "text"
        return a * b**power

    assert ok.grad(f, argnums=-1)(2.0, "text", 3.0, power=2) == 12
    assert ok.grad(f, argnums=(2, 0))(2.0, "text", 3.0, power=2) == (12, 9)


def test_one_array_in_two_places_gets_two_gradients(device):
    x = device.put(3.0)
    assert ok.grad(lambda pair: pair[0] * 2 + pair[1] * 5)([x, x]) == [2, 5]


def test_aux_comes_back_as_plain_arrays(device):
    def f(x):
        return x * x, {"double": x * 2, "note": "text"}

    gradient, aux = ok.grad(f, has_aux=True)(device.put(3.0))
    assert (gradient, aux, type(aux["double"])) == (6, {"double": 6, "note": "text"}, device.xp.ndarray)
    assert ok.value_and_grad(f, has_aux=True)(device.put(3.0)) == ((9, aux), 6)


def test_tensors_in_give_tensors_out(device):
    x = ok.Tensor(device.put(3.0))
    gradient = ok.grad(lambda x: x * x)(x)
    assert (type(gradient), gradient.item(), x.requires_grad) == (ok.Tensor, 6, False)


def test_a_function_may_change_the_containers_that_it_gets():
    params = {"a": 2.0, "b": 3.0}
    assert ok.grad(lambda p: p.pop("a") * p.pop("b"))(params) == {"a": 3, "b": 2}
    assert params == {"a": 2, "b": 3}


def test_derivatives_of_any_order_end_in_zero(device):
    f, found = (lambda x: x * x * x), []
    for _ in range(5):
        f = ok.grad(f)
        found.append(float(f(device.put(2.0))))
    assert found == [12, 12, 6, 0, 0]


def test_an_inner_derivative_is_not_confused_with_an_outer_one(device):
    x = device.put(3.0)
    assert ok.grad(lambda x: x * ok.grad(lambda y: x + y)(x))(x) == 1
    assert ok.grad(lambda x: x * ok.grad(lambda y: x * y)(x))(x) == 6
    assert ok.grad(lambda x: ok.grad(lambda y: x * y * y)(device.put(2.0)))(x) == 4


def test_an_inner_value_and_its_aux_keep_their_gradient(device):
    def outer(x):
        (value, aux), _ = ok.value_and_grad(lambda y: (y * y, y * 5), has_aux=True)(x)
        return value + aux

    assert ok.grad(outer)(device.put(3.0)) == 11


def test_an_argument_is_writeable_again_after_a_function_fails():
    x = np.ones(2)
    with pytest.raises(ValueError, match="one number") as kept:
        ok.grad(lambda x: x * x)(x)
    assert kept.traceback
    assert x.flags.writeable


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ok.grad(3), TypeError, "f must be a function, got int"),
        (lambda: ok.grad(abs, argnums="x"), TypeError, "argnums must be an integer .* got 'x'"),
        (lambda: ok.grad(abs, True), TypeError, "argnums must be an integer .* got True"),
        (lambda: ok.grad(abs, 1)(1.0), ValueError, "argnums is 1, but f got 1 positional"),
        (lambda: ok.grad(abs)(np.arange(2)), TypeError, "must be float16, .* got dtype int64"),
        (lambda: ok.grad(abs)({"name": "text"}), TypeError, "an argument in argnums must be .* got str"),
        (lambda: ok.grad(abs)(np.ones(2)), ValueError, r"one number, got shape \(2,\)"),
        (lambda: ok.grad(lambda x: None)(1.0), TypeError, "one number, got None"),
        (lambda: ok.grad(abs, has_aux=True)(1.0), TypeError, "must return a pair"),
    ],
)
def test_a_bad_call_of_grad_is_named(call, error, message):
    with pytest.raises(error, match=f"grad: .*{message}"):
        call()


@ok.custom_gradient
def arctan2(y, x):
    squares = x * x + y * y
    return np.arctan2(y, x), lambda grad: (grad * x / squares, -grad * y / squares)


def test_a_custom_gradient_joins_the_tape(device):
    theirs = pytest.importorskip("torch").atan2
    assert_like_torch(device, arctan2, normal(3), normal(3, seed=3), theirs=theirs, order=1)


def test_a_custom_function_gives_back_the_kind_that_it_was_given(device):
    x = device.put([1.0])
    assert type(arctan2(x, x)) is device.xp.ndarray
    assert type(arctan2(x, ok.Tensor(x))) is ok.Tensor


def test_several_results_options_and_constants(device):
    @ok.custom_gradient
    def split(x, count, *, scale):
        def backward(grads):
            return np.concatenate([grads[0] * scale, grads[1]]), None

        return (x[:count] * scale, x[count:], x > 0), backward

    def f(x):
        head, tail, positive = split(x, 1, scale=ok.Tensor(device.put(5.0)))
        assert (tail.requires_grad, positive.requires_grad) == (True, False)
        return head.sum()

    assert host(ok.grad(f)(device.put([1.0, 2.0]))).tolist() == [5, 0]


def test_a_backward_may_change_its_grad_in_place(device):
    @ok.custom_gradient
    def reverse(x):
        def backward(grad):
            grad *= -1
            return grad

        return x, backward

    da, db = ok.grad(lambda a, b: a + reverse(b), (0, 1))(device.put(1.0), device.put(1.0))
    assert (da, db) == (1, -1)


def test_a_gradient_is_not_an_array_that_the_backward_keeps(device):
    kept = device.put([2.0])
    gradient = ok.grad(lambda x: ok.custom_gradient(lambda x: (x, lambda _: kept))(x).sum())(
        device.put([1.0])
    )
    gradient += 1
    assert kept == 2


def test_a_backward_may_give_a_number(device):
    assert_close(ok.grad(ok.custom_gradient(lambda x: (1.0, lambda _: 7)))(device.put(1.0)), 7.0)


def test_what_a_custom_backward_may_read_is_guarded(device):
    x = device.tensor([1.0])
    with ok.GradientTape() as tape:
        angle = arctan2(x, device.put([1.0]))
    for saved in (x, angle):
        with pytest.raises(ValueError, match="a tape has saved"):
            saved[0] = 0
    assert tape.gradient(angle, x) == 0.5


def test_a_second_derivative_through_a_custom_backward_raises(device):
    with pytest.raises(TypeError, match=r"arctan2: .* has no gradient itself"):
        ok.grad(ok.grad(lambda y: arctan2(y, y * y)))(device.put(2.0))


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda x: x, TypeError, r"must return \(result, backward\), got numpy.ndarray"),
        (lambda x: ("text", abs), TypeError, "the result must be .* got str"),
        (lambda x: (x, lambda grad: (grad, grad)), ValueError, "must give 1 gradient.* got 2"),
        (lambda x: (x, lambda grad: grad[:1]), ValueError, r"gradient 0 must have shape \(2,\), got \(1,\)"),
    ],
)
def test_a_bad_custom_function_is_named(f, error, message):
    with pytest.raises(error, match=f"<lambda>: .*{message}"):
        ok.grad(lambda x: ok.custom_gradient(f)(x).sum())(np.ones(2))


@pytest.mark.parametrize(
    "call",
    [
        lambda t: arctan2(t, x=t),
        lambda t: arctan2([t], 1.0),
        lambda t: ok.custom_gradient(lambda x: (x * t, abs))(np.ones(())),
    ],
)
def test_a_tensor_that_a_custom_backward_cannot_reach_is_refused(call):
    with pytest.raises(TypeError, match=r"argument"):
        ok.grad(call)(1.0)
