"""`vjp`, `jvp`, `jacobian` and `hessian`, and backwards that are written on Tensors."""

from collections import namedtuple

import numpy as np
import pytest

import opkiln as ok
from autograd_peer import assert_close, assert_like_torch, normal
from devices import host

A, X = normal(3, 2), normal(2)


def layer(a, x):
    return np.tanh(a @ x)


def layer_jacobians(a, x):
    slope = 1 - np.tanh(a @ x) ** 2
    return np.diag(slope)[:, :, None] * x, slope[:, None] * a


def test_vjp_pulls_back_any_number_of_times(device):
    value, pull_back = ok.vjp(layer, device.put(A), device.put(X))
    assert_close(value, layer(A, X))
    for v in (normal(3), np.ones(3)):
        grads = pull_back(device.put(v))
        assert type(grads) is tuple
        for got, block in zip(grads, layer_jacobians(A, X), strict=True):
            assert isinstance(got, device.xp.ndarray)
            assert_close(got, np.tensordot(v, block, 1))


def test_jvp_pushes_tangents_forward(device):
    da, dx = normal(3, 2, seed=1), normal(2, seed=1)
    value, pushed = ok.jvp(layer, [*map(device.put, (A, X))], [*map(device.put, (da, dx))])
    in_a, in_x = layer_jacobians(A, X)
    assert_close(value, layer(A, X))
    assert_close(pushed, np.tensordot(in_a, da) + in_x @ dx)


@pytest.mark.parametrize("rows", [3, 30], ids=["reverse", "forward"])
def test_a_jacobian_has_the_axes_of_the_result_and_then_of_the_argument(device, rows):
    a = normal(rows, 2)
    found = ok.jacobian(lambda x: layer(device.put(a), x[0]).reshape(-1, 3))(device.put(X[None]))
    assert_close(found, layer_jacobians(a, X)[1].reshape(-1, 3, 1, 2))


def test_a_hessian_has_a_block_for_each_pair_of_arguments(device):
    blocks = ok.hessian(lambda x, s: (x * x * x).sum() * s, argnums=(0, 1))(device.put(X), device.put(2.0))
    expected = [[np.diag(12 * X), 3 * X * X], [3 * X * X, 0.0]]
    for row, expected_row in zip(blocks, expected, strict=True):
        for block, expected_block in zip(row, expected_row, strict=True):
            assert_close(block, expected_block)


def trees(p):
    y = p["x"] * p["s"]
    return {"twice": [y, y], "same": p["x"], "constant": 1.0, "mask": y > 0, "absent": None}, "note"


def test_results_and_arguments_may_be_trees():
    p, ones = {"x": X, "s": 3.0, "absent": None}, np.ones(2)
    blocks, aux = ok.jacobian(trees, has_aux=True)(p)
    assert (aux, blocks["absent"], blocks["same"]["absent"]) == ("note", None, None)
    assert_close(blocks["twice"][1]["x"], 3 * np.eye(2))
    assert_close(blocks["twice"][0]["s"], X)
    assert_close(blocks["constant"]["x"], np.zeros(2))
    _, pushed, aux = ok.jvp(trees, (p,), ({"s": 1.0, "x": ones},), has_aux=True)
    assert_close(pushed["twice"][1], 3 + X)
    assert (aux, pushed["same"].tolist(), pushed["constant"]) == ("note", [1, 1], 0)
    _, pull_back, aux = ok.vjp(trees, p, has_aux=True)
    (grads,) = pull_back({"same": ones, "twice": (ones, ones), "constant": 5.0, "mask": ones})
    assert (aux, grads["x"].tolist()) == ("note", [7, 7])
    assert ok.hessian(lambda x: (x**3, x + 1), has_aux=True)(2.0) == (12, 3)


def test_they_nest():
    def f(x):
        return x**4

    assert ok.grad(lambda x: ok.jvp(f, (x,), (x,))[1])(2.0) == 16 * 2**3
    assert ok.jvp(lambda x: ok.jvp(f, (x,), (1.0,))[1], (2.0,), (1.0,))[1] == 12 * 2**2
    assert ok.grad(lambda x: ok.vjp(f, x)[1](x)[0])(2.0) == 16 * 2**3
    assert ok.grad(lambda v: ok.vjp(f, 2.0)[1](v)[0])(5.0) == 4 * 2**3
    assert ok.jacobian(ok.hessian(f))(2.0) == 24 * 2


def test_dtypes_and_empty_arrays():
    x = X.astype(np.float32)
    assert ok.jacobian(np.tanh)(x).dtype == ok.jvp(np.tanh, (x,), (X,))[1].dtype == np.float32
    assert ok.jacobian(lambda x: x[:0])(X).shape == (0, 2)
    assert ok.jacobian(lambda x: x.sum() + np.ones(20))(X[:0]).shape == (20, 0)


def test_only_a_live_pull_back_keeps_an_argument_read_only():
    x = X.copy()
    ok.jvp(np.tanh, (x,), (x,)), ok.hessian(np.tanh)(x)
    assert x.flags.writeable
    _, pull_back = ok.vjp(np.tanh, x)
    assert not x.flags.writeable
    del pull_back
    assert x.flags.writeable


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ok.jvp(np.tanh, X, X), TypeError, "jvp: primals must be a tuple or a list"),
        (lambda: ok.jvp(np.tanh, (X,), (X, X)), TypeError, "jvp: tangents must have the structure of"),
        (lambda: ok.jvp(np.tanh, (X,), (A,)), ValueError, r"jvp: tangents .* got \(3, 2\) for \(2,\)"),
        (lambda: ok.vjp(np.tanh, X)[1](1.0), ValueError, "vjp: the cotangent must have the shapes of"),
        (lambda: ok.hessian(np.tanh)(np.arange(2)), TypeError, "hessian: .* got dtype int64"),
        (lambda: ok.jacobian(str)(X), TypeError, "jacobian: f must return numbers or arrays"),
    ],
)
def test_a_wrong_call_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def solve_backward(grad, x, a, b):
    db = solve(a.T, grad)
    return -db[:, None] * x, db


solve = ok.custom_gradient(np.linalg.solve, solve_backward)


def test_a_backward_on_tensors_has_derivatives(cpu):
    torch = pytest.importorskip("torch")
    assert_like_torch(cpu, solve, normal(3, 3), normal(3), theirs=torch.linalg.solve)


def test_a_backward_on_tensors_gets_results_options_and_a_grad_of_its_own(device):
    def backward(grads, results, x, *, scale):
        first, second = grads
        first *= results[0]
        return first + scale * second

    both = ok.custom_gradient(lambda x, scale: (ok.exp(x), x * scale), backward)

    def f(x):
        first, second = both(x, scale=3.0)
        return (first + second).sum()

    assert_close(ok.grad(f)(device.put(X)), np.exp(X) + 3)
    assert_close(ok.hessian(f)(device.put(X)), np.diag(np.exp(X)))


def test_a_backward_on_arrays_has_a_jacobian_but_no_forward_mode():
    spread = ok.custom_gradient(lambda x: (np.full(40, 2 * x), lambda grad: 2 * grad.sum()))
    assert host(ok.jacobian(spread)(1.0)).tolist() == [2] * 40
    with pytest.raises(TypeError, match=r"custom_gradient\(f, backward\)"):
        ok.jvp(spread, (1.0,), (1.0,))


TALL = normal(40, 2)
READERS = {
    "data": lambda t: t.data,
    "numpy": lambda t: t.numpy(),
    "tolist": lambda t: np.array(t.tolist()),
    "item": lambda t: np.array([element.item() for element in t]),
    "detach": lambda t: t.detach(),
    "asarray": np.asarray,
    "of a step": lambda t: (2 * t).data / 2,
    "of a half": lambda t: t / 2 + t.data / 2,
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_backward_that_reads_its_grads_array_has_a_jacobian_and_refuses_the_rest(read):
    f = ok.custom_gradient(lambda x: TALL @ x, lambda grad, y, x: TALL.T @ read(grad))
    assert_close(ok.jacobian(f)(X), TALL)
    with pytest.raises(TypeError, match="custom_gradient"):
        ok.jvp(f, (X,), (X,))
    with pytest.raises(TypeError, match="custom_gradient"):
        ok.hessian(lambda x: (f(x) * f(x)).sum())(X)


@pytest.mark.parametrize("slope", [lambda y, x: np.exp(x.data), lambda y, x: y.numpy()], ids=["x", "y"])
def test_a_backward_that_reads_a_values_array_refuses_only_second_derivatives(slope):
    f = ok.custom_gradient(np.exp, lambda grad, y, x: grad * slope(y, x))
    assert_close(ok.jvp(f, (X,), (X,))[1], X * np.exp(X))
    with pytest.raises(TypeError, match="exp: this backward reads plain arrays"):
        ok.hessian(lambda x: f(x).sum())(X)


def test_a_backward_may_read_the_arrays_of_constants_and_masks():
    def backward(grad, y, x, scale):
        assert f"{x:.0f}" in repr(x)  # as a print would
        return grad * 2 * x * scale.data * (x > 0).data, None

    f = ok.custom_gradient(lambda x, scale: scale * np.maximum(x, 0) ** 2, backward)
    assert ok.hessian(lambda x: f(x, np.array(3.0)))(2.0) == 6


def in_place_backward(grad, y, x):
    grad[0] = 0
    return grad


@pytest.mark.parametrize(
    "f",
    [
        ok.custom_gradient(np.copy, lambda grad, y, x: np.clip(grad, -0.5, 0.5)),
        ok.custom_gradient(np.copy, lambda grad, y, x: np.maximum(grad, 0)),
        ok.custom_gradient(np.copy, in_place_backward),
        lambda x: np.sqrt(x - X + [0, 1]),
        lambda x: np.where(x > 9, np.sqrt(x - 9), x),
        lambda x: ok.linear_log_probs(x * TALL[:2], TALL[:7], np.arange(2))[0],
    ],
    ids=["clips", "rectifies", "assigns", "is infinite", "masks a NaN", "over linear"],
)
def test_a_tall_jacobian_has_the_rows_that_backwards_give(f):
    def tall(x):
        return TALL @ f(x)

    _, pull_back = ok.vjp(tall, X)
    assert_close(ok.jacobian(tall)(X), [pull_back(unit)[0] for unit in np.eye(40)])


def test_jvp_is_not_hidden_by_a_backward_that_clips():
    f = ok.custom_gradient(np.copy, lambda grad, y, x: np.clip(grad, -0.1, 0.1))
    assert_close(ok.jvp(f, (X,), (X,))[1], X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_tall_jacobian_takes_few_backwards(dtype):
    calls, a = [], normal(500, 2).astype(dtype)
    f = ok.custom_gradient(np.copy, lambda grad, y, x: calls.append(1) or grad)
    found, _ = ok.jacobian(lambda x: (layer(a, f(x)), x > 0))(X.astype(dtype))
    assert_close(found, layer_jacobians(a, X)[1], 1e-5)
    assert len(calls) == 3


def test_unused_arguments_and_constant_results_of_different_shapes():
    point = np.ones(2), np.ones(3), 1.0

    def f(x, y, z):
        return 2 * z + np.zeros(60), np.ones(2), np.ones(3), y > 0

    assert [t.sum() for t in ok.jvp(f, point, point)[1]] == [120, 0, 0, 0]
    value, pull_back = ok.vjp(f, *point)
    assert [g.sum() for g in pull_back(value)] == [0, 0, 240]
    assert [block.sum() for block in ok.jacobian(f, (0, 1, 2))(*point)[0]] == [0, 0, 120]


Pair = namedtuple("Pair", "square double")


@pytest.mark.parametrize("on_tensors", [True, False])
@pytest.mark.parametrize("pack", [lambda x: (x * x,), lambda x: Pair(x * x, 2 * x)], ids=["one", "named"])
def test_a_custom_gradient_keeps_the_kind_of_tuple(pack, on_tensors):
    kind = type(pack(X))

    def backward(grad, result, x):
        assert type(grad) is type(result) is kind
        return 2 * x * grad[0]

    def with_backward(x):
        return pack(x), lambda grad: backward(grad, pack(x), x)

    f = ok.custom_gradient(pack, backward) if on_tensors else ok.custom_gradient(with_backward)
    value, pull_back = ok.vjp(f, X)
    assert type(value) is type(f(X)) is type(f(ok.Tensor(X))) is kind
    assert_close(pull_back(value)[0], 2 * X**3)
