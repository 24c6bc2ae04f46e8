"""Results with a dtype of their own, float8 inputs, and whole numbers that float32 cannot hold."""

import numpy as np
import pytest
from formula_reference import package
from numpy import inf, nan
from numpy.testing import assert_array_equal

import opkiln as ok
from devices import float_type, host

INDEX = {"name": "k", "kind": "index"}
INTEGERS = ["int8", "uint8", "int32", "int64"]
FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]
slow = pytest.mark.slow


def same(got, expected, dtype):
    assert_array_equal(host(got), np.array(expected, dtype), strict=True)


def op(formula, **fields):
    return package({"f": {"formula": formula, **fields}}).f


def in_each(dtypes, formula="x", **fields):
    """An op that gives one value in each of the dtypes."""
    outputs = [{"name": f"as_{dtype}", "dtype": dtype} for dtype in dtypes]
    return op([f"as_{dtype} = {formula}" for dtype in dtypes], outputs=outputs, **fields)


def float8(name):
    return np.dtype(getattr(pytest.importorskip("ml_dtypes"), name))


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=slow)])
def test_integers_round_to_even_and_saturate_and_nan_gives_zero(device, dtype):
    values = [0.5, 1.5, 2.5, -0.5, -1.5, 0.51, 126.5, 127.5, -128.5, -129, 254.5, 255.5, 2**23 - 0.5]
    values += [2**31 - 128, 2**31, -(2**31), -(2**32), 2**63 - 2**39, 2**63, -(2**63), -(2**64)]
    *integers, truths = in_each([*INTEGERS, "bool"])(device.put([*values, inf, -inf, nan, 0], dtype))
    for name, got in zip(INTEGERS, integers, strict=True):
        low, high = np.iinfo(name).min, np.iinfo(name).max
        same(got, [*(min(max(round(value), low), high) for value in values), high, low, 0, 0], name)
    same(truths, [True] * (len(values) + 3) + [False], bool)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=slow)])
def test_float8_rounds_once_to_even_and_saturates(dtype):
    for index, name in enumerate(FLOAT8):
        patterns = np.arange(128, dtype=np.uint8)
        patterns = patterns[np.isfinite(patterns.view(float8(name)).astype(dtype))]
        held = patterns.view(float8(name)).astype(dtype)
        ties, top = (held[1:] + held[:-1]) / 2, patterns[-1]
        x = [*held, *np.nextafter(ties, 0), *ties, *np.nextafter(ties, inf), 1.2 * held[-1], 1e30, inf]
        expected = np.array([*patterns, *patterns[:-1], *patterns[1:] & 0xFE, *patterns[1:], top, top, top])
        got = in_each(FLOAT8)(np.array([*x, *np.negative(x), nan], dtype))[index]
        assert got.dtype == float8(name)
        same(got.view(np.uint8)[:-1], [*expected, *expected | 0x80], np.uint8)
        assert np.isnan(got.astype(dtype)[-1])


def test_a_float8_input_is_read_exactly_and_never_widens_a_result(cpu):
    e4m3, e5m2 = (np.arange(256, dtype=np.uint8).view(float8(name)) for name in FLOAT8)
    same(ok.neg(e4m3), -e4m3.astype(np.float32), np.float32)
    same(ok.mul(e5m2, np.ones(256, np.float16)), e5m2.astype(np.float16), np.float16)
    with ok.GradientTape() as tape:
        scale = cpu.tensor([1] * 256, np.float16)
        y = ok.Tensor(e5m2) * scale
    same(tape.gradient(y, scale, grad=scale), e5m2.astype(np.float16), np.float16)


def test_a_float_result_has_a_gradient_and_an_integer_one_has_none(device):
    outputs = [{"name": "q", "dtype": "int8"}, {"name": "scale", "dtype": "float32"}]
    quantize = op(["scale = max(abs(x)) / 127", "q = x / scale"], outputs=outputs)
    x = device.tensor([[1, -254, 3, 5], [0, 0, 0, 0]], np.float16)
    with ok.GradientTape() as tape:
        q, scale = quantize(x)
    same(q, [[0, -127, 2, 2], [0, 0, 0, 0]], np.int8)
    same(scale, [2, 0], np.float32)
    assert (q.requires_grad, scale.requires_grad) == (False, True)
    same(
        tape.gradient(scale, x, grad=device.put([127, 127], np.float32)), [[0, -1, 0, 0], [0] * 4], np.float16
    )
    with pytest.raises(TypeError, match=r"f: out\[0\] must have dtype int8, got float16"):
        quantize(x.data, out=(x.data, None))


def test_an_inlined_op_is_rounded_to_its_dtype():
    ops = package({"byte": {"dtype": "int8", "formula": "x"}, "f": "x * byte(x) + byte(100 * position)"})
    x = np.array([2.5, 300, -1.25])
    same(ops.f(x), [5, 38_200, 128.25], float)
    same(ops.f_backward(x, np.ones(3)), [2, 127, -1], float)


def test_argmax_is_the_first_such_position_in_any_dtype(device):
    outputs = [{"name": "high", "dtype": "int64"}, {"name": "low", "dtype": "int32"}]
    f = op(["high, low = argmax(x), argmin(x)"], outputs=outputs)
    x = np.zeros((4, 400), float_type("bfloat16"))
    x[0, [301, 399]], x[0, [303, 305]], x[1], x[2, [7, 35]], x[2, 3] = 1, -1, -inf, nan, inf
    high, low = f(device.put(x))
    same(high, [301, 0, 7, 0], np.int64)
    same(low, [303, 0, 7, 0], np.int32)


@slow
def test_argmax_is_exact_in_a_row_beyond_float32():
    x = np.zeros(2**24 + 4, np.float16)
    x[2**24 + 1 :] = 1
    same(op("argmax(x)", dtype="int64")(x), 2**24 + 1, np.int64)
    same(op("where(position == argmax(x), 1, 0)", dtype="bool")(x).nonzero()[0], [2**24 + 1], np.int64)


WHOLE = {
    "position + n": lambda p, k, n: p + n,
    "k - position": lambda p, k, n: k - p,
    "(k + position) % 7 + (position - n) // 3": lambda p, k, n: (k + p) % 7 + (p - n) // 3,
    "clip(k + position, n, None) + argmin(position)": lambda p, k, n: np.maximum(k + p, n),
    "(position + n == k) + 2 * (k > n) + 4 * (n % 2 == 1)": lambda p, k, n: (p + n == k) + 2 * (k > n) + 4,
    "k > x": lambda p, k, n: k > 2**52 + 0 * p,
    "concat(k + position[1::2], n, position[::2])[:width]": lambda p, k, n: np.hstack(
        [k + p[:, 1::2], n + 0 * k, p[:, ::2]]
    )[:, : p.shape[1]],
}


@pytest.mark.parametrize(
    ("formulas", "width"),
    [
        pytest.param([*WHOLE][:-1], 37, id="rows"),
        pytest.param([*WHOLE][:-1], 5, id="short rows", marks=slow),
        pytest.param([*WHOLE], 37, id="parts", marks=slow),
    ],
)
def test_whole_numbers_are_exact_up_to_2_to_the_53(device, formulas, width):
    outputs = [{"name": f"y{place}", "dtype": "int64"} for place in range(len(formulas))]
    lines = [f"y{place} = {formula}" for place, formula in enumerate(formulas)]
    f = op(lines, inputs=["x", INDEX], params={"n": 0}, outputs=outputs)
    k, n = 2**52 + np.array([0, 1, 5, 2**52 - 99]), 2**52 + 3
    results = f(device.put(np.full((4, width), 2.0**52), np.float32), device.put(k), n=n)
    for formula, got in zip(formulas, results, strict=True):
        same(got, WHOLE[formula](np.tile(np.arange(width), (4, 1)), k[:, None], n), np.int64)


def test_a_param_that_is_given_a_fraction_is_rounded_like_any_value(device):
    f = op("(position - 6) * step", params={"step": 1}, dtype="int32")
    same(f(device.put(np.zeros(13), np.float32), 0.25), np.rint(np.arange(-6, 7) / 4), np.int32)
    same(f(device.put(np.zeros(13), np.float32), 2**31 - 1)[4:9:2], [-(2**31), 0, 2**31 - 1], np.int32)


def test_a_param_beside_a_float_keeps_the_floats_precision():
    same(op("x == a", params={"a": 1}, dtype="bool")(np.float32([0.1, 1]), 0.1), [True, False], bool)


def test_a_sum_of_positions_is_exact():
    x = np.arange(20_000, dtype=np.float32) % 3
    same(op("sum(where(x > 0, position, 0))", dtype="int64")(x), np.flatnonzero(x).sum(), np.int64)
