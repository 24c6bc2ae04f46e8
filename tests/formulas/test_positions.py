"""Positions as results, `pick` at a computed position, and `var`."""

import numpy as np
import pytest
from formula_reference import package
from numpy.testing import assert_allclose, assert_array_equal

import opkiln as ok
from devices import host
from opkiln_tool import op
from opkiln_tool.generate import analyse_schema

INDEX = {"name": "k", "kind": "index"}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def test_a_position_is_not_rounded_to_the_inputs_dtype(device):
    f = op(["top = argmax(x)", "moved = top + shift"], outputs=["top", "moved"], params={"shift": 0})
    top, moved = f(device.put(np.arange(4000) == 2049, np.float16), 0.5)
    assert_array_equal(host(top), np.int64(2049), strict=True)
    assert_array_equal(host(moved), np.float64(2049.5), strict=True)


@pytest.mark.parametrize(
    ("formula", "fields", "dtype"),
    [
        ("argmin(x)", {}, "int64"),
        ("(width - 1 - argmax(x[1:])) // 2 + k", {}, "int64"),
        ("where(max(x) > 0, argmax(x), -1)", {}, "int64"),
        ("max(where(x > 0, position, -1))", {}, "int64"),
        ("argmax(x)", {"dtype": "float16"}, "float16"),
        ("argmax(x)", {"backward": {"x": "grad * softmax(x)"}}, "float64"),
        ("argmax(x) + floor(max(x))", {}, "float64"),
        ("argmax(x) / width", {}, None),
        ("position == argmax(x)", {}, None),
        ("position * step", {"params": {"step": 1}}, None),
        ("abs(argmax(x) - k)", {"loss": True}, None),
    ],
)
def test_which_results_are_positions(formula, fields, dtype):
    entry = {"inputs": ["x", INDEX], "formula": formula, **fields}
    analysed = analyse_schema({"schema_version": 1, "package": "mine", "ops": {"f": entry}})
    assert analysed.ops["f"].op.result_dtypes == (dtype,)


@pytest.mark.parametrize(("formula", "width"), [("argmax(x)", 0), ("x * argmin(x[3:])", 3)])
def test_an_empty_row_has_no_argmax(formula, width):
    with pytest.raises(ValueError, match="op: argmax and argmin need a row with elements"):
        op(formula)(np.ones((2, width)))


PICKS = "pick(v, argmax(u)) ** 2 + pick(v, k - 1) * pick(v, sum(u > 0) - 1)"


def picks_call():
    v, u = normal(3, 70), normal(1, 3, 70)[0]
    return v, u, np.array([1, 70, 9])


def test_pick_takes_any_whole_number_for_each_row(device):
    f, (v, u, k), rows = op(PICKS, inputs=["v", "u", INDEX]), picks_call(), np.arange(3)
    places = [(rows, index) for index in (u.argmax(1), k - 1, (u > 0).sum(1) - 1)]
    a, b, c = (v[place] for place in places)
    assert_allclose(host(f(*map(device.put, (v, u, k)))), a**2 + b * c, 1e-14)
    expected = np.zeros_like(v)
    for place, slope in zip(places, (2 * a, c, b), strict=True):
        expected[place] += slope
    dv, du = f.backward(*map(device.put, (v, u, k, np.ones(3))))
    assert_allclose(host(dv), expected, 1e-14)
    assert not host(du).any()


def test_a_computed_index_out_of_range_is_refused_or_nan(device):
    f, (v, u, k) = op(PICKS, inputs=["v", "u", INDEX]), picks_call()
    arrays, out = [*map(device.put, (v, u, k - 1))], device.put(np.zeros(3))
    if device.name == "cuda":
        assert np.isnan(host(f(*arrays))).tolist() == [True, False, False]
        return
    for _ in range(2):
        with pytest.raises(ValueError, match="op: an index that its formula computes is outside the row"):
            f(*arrays, out=out)
    assert not out.any()


def test_a_param_that_picks_must_be_whole():
    f = op("pick(x, n)", params={"n": 0})
    assert f(np.arange(5.0), 3) == 3
    with pytest.raises(ValueError, match="outside the row"):
        f(np.arange(5.0), 2.5)


def test_an_inlined_op_with_a_written_backward_takes_a_computed_index():
    at = {"inputs": ["x", INDEX], "formula": "pick(x, k)", "backward": {"x": "2 * grad * (position == k)"}}
    f = package({"at": at, "f": "at(x, argmax(x) - 1)"}).f
    assert ok.grad(f)(np.array([1.0, 2, 5, 3])).tolist() == [0, 2, 0, 0]


@pytest.mark.slow
def test_higher_derivatives_of_a_computed_pick():
    f = op("pick(x, argmax(x) - 1) ** 4")
    assert ok.grad(ok.grad(ok.grad(lambda s: f(s * np.array([1.0, 2, 5])))))(1.0) == 24 * 16


def test_var_keeps_its_digits_beside_a_large_mean(device):
    f, x = op("var(x)"), np.float32(1e6 + normal(4, 300))
    x[1], x[2] = 0.1, 1e30 * normal(300)
    with np.errstate(over="ignore"):
        assert_allclose(host(f(device.put(x))), np.float32(x.var(1, np.float64)), 5e-7, 1e-20)
    x = x[[0, 1, 3, 3]]
    slopes = 2 * (x - x.mean(1, np.float64, keepdims=True)) / 300
    assert_allclose(host(f.backward(device.put(x), device.put(np.ones(4, np.float32)))), slopes, 0, 1e-8)


def test_a_position_is_exact_unless_its_dtype_argument_is_given():
    top, row = op("argmax(x)", dtype_argument=True), np.float16(np.arange(4000) == 2049)
    assert_array_equal(top(row), np.float64(2049), strict=True)
    assert_array_equal(top(row, dtype=np.float32), np.float32(2049), strict=True)
