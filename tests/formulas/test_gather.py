"""`gather` and inputs of `kind: indices`, against NumPy."""

import numpy as np
import pytest
from formula_reference import package
from numpy.testing import assert_allclose, assert_array_equal

import opkiln as ok
from devices import FLOATS, host
from opkiln_tool import op

slow = pytest.mark.slow
INDICES = {"name": "i", "kind": "indices"}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def indices(below, *shape):
    return np.random.default_rng(shape).integers(below, size=shape)


def take(x, i):
    return np.take_along_axis(x, i, -1)


def scatter(values, i, length):
    sums = np.zeros((len(i), length))
    np.add.at(sums, (np.arange(len(i))[:, None], i), values)
    return sums


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def same(got, expected):
    assert_allclose(host(got), expected, rtol=1e-12, atol=1e-13, strict=True)


@pytest.fixture(scope="module")
def gather():
    return op("gather(x, i)", inputs=["x", INDICES])


@pytest.mark.parametrize(("width", "count"), [(70, 5), (9, 300), (3000, 40)])
def test_the_gradients_of_a_repeated_index_add_up(device, gather, width, count):
    x, i, grad = normal(3, width), indices(width, 3, count), normal(3, count)
    i[0], i[1, :5] = width - 1, np.arange(5)
    assert_array_equal(host(gather(device.put(x), device.put(i))), take(x, i), strict=True)
    dx = gather.backward(*map(device.put, (x, i, grad)))
    assert_array_equal(host(dx), scatter(grad, i, width), strict=True)  # in the indices' order, so to the bit


@slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("integer", [np.uint8, np.int32])
def test_a_gradient_is_rounded_once_in_any_dtype(device, gather, dtype, integer):
    x, i, grad = normal(2, 40).astype(dtype), indices(3, 2, 5000), np.full((2, 5000), 0.1, dtype)
    assert_array_equal(host(gather(device.put(x), device.put(i, integer))), take(x, i), strict=True)
    dx = gather.backward(device.put(x), device.put(i, integer), device.put(grad))
    assert_array_equal(host(dx), scatter(grad.astype(float), i, 40).astype(dtype), strict=True)


def test_an_index_out_of_range_is_refused_or_nan(device, gather):
    x, i = device.put(normal(3, 70)), np.tile([0, 70, 3, -1, 2**62], (3, 1))
    if device.name == "cuda":
        assert np.isnan(host(gather(x, device.put(i)))).tolist() == [[False, True, False, True, True]] * 3
        dx = host(gather.backward(x, device.put(i), device.put(np.ones((3, 5)))))
        assert (dx == np.isin(np.arange(70), [0, 3])).all()
        return
    out = np.zeros((3, 5))
    with pytest.raises(ValueError, match="op: i must be from 0 to 69, got -1, 70, 4611686018427387904"):
        gather(x, i, out=out)
    assert not out.any()
    with pytest.raises(ValueError, match="op: i must be from 0 to 69"):
        gather.backward(x, i, out)


@pytest.mark.parametrize(
    ("i", "error", "message"),
    [
        (np.zeros((2, 3)), TypeError, "i must hold integer indices, got dtype float64"),
        (
            np.zeros((3, 3), int),
            ValueError,
            r"x and i must broadcast together, got shapes \(2, 4\) and \(3, 3\)",
        ),
    ],
)
def test_bad_indices_are_refused(gather, i, error, message):
    with pytest.raises(error, match=f"op: {message}"):
        gather(normal(2, 4), i)


def test_only_the_elements_that_are_gathered_and_used_reach_a_gradient(device):
    f = op("where(i < 0, 0, gather(log(x), i))", inputs=["x", INDICES])
    x, i, grad = (
        device.put([[2.0, 0, 4, -1]]),
        device.put([[2, -100, 0, 2]]),
        device.put([[1.0, np.nan, 1, 1]]),
    )
    same(f(x, i), np.log([[4.0, 1, 2, 4]]))
    same(f.backward(x, i, grad), np.array([[0.5, 0, 0.5, 0]]))


@pytest.mark.parametrize("width", [50, pytest.param(70_000, marks=slow)])
def test_top_k_distillation_with_a_bias(device, width):
    inputs = ["x", {"name": "b", "kind": "weight"}, INDICES, "p"]
    f = op("-sum(p * gather(log_softmax(x + b), i))", inputs=inputs, loss=True)
    x, b, i, p = normal(19, width), normal(width), indices(width, 19, 6), normal(19, 6)
    arrays, chosen = [*map(device.put, (x, b, i, p))], take(np.log(softmax(x + b)), i)
    same(f(*arrays), -(p * chosen).sum(-1).mean())
    dx = (softmax(x + b) * p.sum(-1, keepdims=True) - scatter(p, i, width)) / 19
    for got, expected in zip(f.backward(*arrays, 1.0), (dx, dx.sum(0), -chosen / 19), strict=True):
        same(got, expected)


@slow
def test_indices_and_rows_broadcast_along_any_axis(device, gather):
    table, i, grad = normal(7), indices(7, 4, 5), normal(4, 5)
    same(gather(device.put(table), device.put(i)), table[i])
    same(gather.backward(*map(device.put, (table, i, grad))), scatter(grad, i, 7).sum(0))
    x = normal(7, 5)
    same(gather(device.put(x), device.put(i[:, :1]), axis=0), x[i[:, 0]])
    same(gather.backward(*map(device.put, (x, i, grad)), axis=0), scatter(grad.T, i.T, 7).T)


@slow
@pytest.mark.parametrize(("width", "count"), [(4, 0), (0, 0), (1, 3), (4, 1)])
def test_short_rows(device, gather, width, count):
    x, i, grad = normal(2, width), indices(width or 1, 2, count), normal(2, count)
    same(gather(device.put(x), device.put(i)), take(x, i))
    same(gather.backward(*map(device.put, (x, i, grad))), scatter(grad, i, width))


# Each is linear in x, so its Jacobian is its value on the identity.
COMPOSED = {
    "gather(concat(x[3::2], 2 * x, sum(x)), i + 4)[1:]": lambda x, i: take(
        np.hstack([x[:, 3::2], 2 * x, x.sum(1, keepdims=True)]), i + 4
    )[:, 1:],
    "gather(x, width - 1 - position)": lambda x, i: x[:, ::-1],
    "gather(gather(x * position, i), i % 4)": lambda x, i: take(take(x * np.arange(9), i), i % 4),
    "gather(interleave(x, -x), gather(i, i[:3] % 2))": lambda x, i: take(
        np.stack([x, -x], -1).reshape(-1, 18), take(i, i[:, :3] % 2)
    ),
    "gather(x[:1] + x, i) + gather(mean(x), i)": lambda x, i: take(
        x[:, :1] + x + x.mean(1, keepdims=True), i
    ),
}


@pytest.mark.parametrize(
    "formula", [pytest.param(f, marks=[slow] if k else []) for k, f in enumerate(COMPOSED)]
)
def test_gathers_compose_with_slices_joins_and_each_other(device, formula):
    f, x, i = op(formula, inputs=["x", INDICES]), normal(2, 9), np.tile([8, 0, 3, 3, 7, 1], (2, 1))
    jacobian = COMPOSED[formula](np.eye(9), np.tile(i[0], (9, 1)))
    grad = normal(2, jacobian.shape[1])
    same(f(device.put(x), device.put(i)), x @ jacobian)
    same(f.backward(*map(device.put, (x, i, grad))), grad @ jacobian.T)


def test_a_gathered_index_stays_exact():
    f = op("pick(i, argmax(gather(x, i % width)))", inputs=["x", INDICES])
    assert_array_equal(f(np.float16([1, 3, 2, 0]), 2**40 + np.arange(4)), np.int64(2**40 + 1), strict=True)


def test_second_and_third_derivatives():
    f, x, i = op("sum(gather(x * x, i) ** 2)", inputs=["x", INDICES]), np.array([1.0, 2, 3]), [2, 0, 2]
    counts = np.array([1, 0, 2])
    slope = ok.grad(lambda x: f(x, i))
    curvature = ok.grad(lambda x: slope(x).sum())
    same(curvature(x), 12 * counts * x**2)
    same(ok.grad(lambda x: curvature(x).sum())(x), 24 * counts * x)


@slow
def test_an_inlined_op_with_a_written_backward_takes_indices():
    scaled = {"inputs": ["x", INDICES, "s"], "formula": "s * gather(x, i)", "backward": {"s": "0 * grad"}}
    f = package(
        {"scaled": scaled, "f": {"inputs": ["x", INDICES], "formula": "sum(scaled(x, i - 1, max(x)))"}}
    ).f
    assert ok.grad(f)(np.array([1.0, 2, 5]), [1, 3, 1]).tolist() == [10, 0, 5]


@slow
def test_a_gathered_draw_is_that_of_its_position(device):
    x, i = normal(2, 9), indices(9, 2, 20)
    dropped = host(ok.dropout(device.put(x), seed=3))
    same(
        op("gather(dropout(x), i)", inputs=["x", INDICES])(device.put(x), device.put(i), seed=3),
        take(dropped, i),
    )


@slow
def test_a_gradient_may_overwrite_its_input(device):
    f, x, i = op("gather(x * x, i)", inputs=["x", INDICES]), normal(2, 9000), indices(9000, 2, 9000)
    array, given = device.put(x), device.put(i)
    same(f.backward(array, given, device.put(np.ones(i.shape)), out=array), 2 * x * scatter(1, i, 9000))
    array = device.put(x)
    same(f(array, given, out=array), take(x * x, i))
