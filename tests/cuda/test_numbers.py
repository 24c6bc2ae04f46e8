"""Random numbers, exact whole numbers, and the element types that are not one of the four floats."""

import numpy as np
import pytest
from cuda_checks import generate, normal, strategy

import opkiln as ok

pytestmark = pytest.mark.launch_strategy

SEED = 0xFEDCBA98_76543210
INTEGERS = ["int8", "uint8", "int32", "int64"]
FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]


@pytest.fixture(scope="module")
def mine():
    def converted(names):
        outputs = [{"name": f"as_{name}", "dtype": name} for name in names]
        return {"outputs": outputs, "formula": [f"as_{name} = x" for name in names]}

    return generate(
        noise={"formula": "x + rand()"},
        row_noise={"formula": "max(x) + rand() - rand()"},
        part_noise={"formula": "concat(rand()[1:], x[:1])"},
        top={"dtype": "int64", "formula": "argmax(x)"},
        following={
            "inputs": ["x", {"name": "k", "kind": "index"}],
            "dtype": "int64",
            "formula": "k + position",
        },
        integers=converted([*INTEGERS, "bool"]),
        bytes=converted(FLOAT8),
        scaled={
            "outputs": ["y", {"name": "scale", "dtype": "float32"}],
            "formula": ["scale = 1 / max(x)", "y = x"],
        },
    )


def test_the_first_draws_are_philoxs_published_answer(cupy, mine):
    words = np.array([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])  # for a key and a counter of zeros
    np.testing.assert_array_equal(mine.noise(cupy.zeros(4, np.float32), seed=0).get(), (words >> 8) / 2**24)


@pytest.mark.parametrize(
    ("view", "dtype", "shares_blocks"),
    [
        (lambda a: a, np.float16, True),
        (lambda a: a.ravel()[:-3], np.float32, True),
        (lambda a: a[:, :302], np.float32, False),
        (lambda a: a.T, np.float32, False),
        (lambda a: a[:1, :1], np.float64, False),
    ],
)
def test_dropout_drops_what_the_cpu_drops(cupy, planning, view, dtype, shares_blocks):
    x = normal(30, 304, dtype=dtype)
    array, kept = view(cupy.asarray(x)), ok.dropout(np.ones(view(x).shape, np.float32), seed=SEED)
    np.testing.assert_array_equal(ok.dropout(array, seed=SEED).get(), kept * view(x))
    np.testing.assert_array_equal(ok.dropout_backward(array, array, seed=SEED).get(), kept * view(x))
    assert planning.steps[0].variant.dense_draws == shares_blocks


@pytest.mark.parametrize(
    ("shape", "axis", "expected"),
    [
        ((5, 64), 1, "registers"),
        ((5, 259), 1, "registers"),
        ((3, 5, 8), (0, 2), "registers"),
        ((2, 40000), 1, "split"),
        ((2, 40000), 1, "cluster"),
    ],
)
def test_a_row_op_draws_as_on_the_cpu(cupy, planning, mine, shape, axis, expected):
    planning.choose(expected)
    x = np.zeros(shape, np.float32)
    got = mine.row_noise(cupy.asarray(x), axis=axis, seed=SEED).get()
    np.testing.assert_array_equal(got, mine.row_noise(x, axis=axis, seed=SEED))
    assert strategy(planning.steps[0]) == expected


def test_a_part_has_the_draws_of_the_whole_row(cupy, mine):
    x = cupy.zeros((3, 5, 9), np.float32)
    whole = mine.noise(x, seed=SEED).get()
    np.testing.assert_array_equal(mine.part_noise(x, seed=SEED).get()[..., :-1], whole[..., 1:])


@pytest.mark.parametrize(("width", "expected"), [(301, "registers"), (40001, "split"), (40001, "cluster")])
def test_argmax_finds_the_first_largest_or_a_nan(cupy, planning, mine, width, expected):
    planning.choose(expected)
    x = normal(3, width, dtype=np.float16)
    x[0, -1], x[1, [7, -2]], x[2, -5] = 9, 9, np.nan
    assert mine.top(cupy.asarray(x)).get().tolist() == [width - 1, 7, width - 5]
    assert strategy(planning.steps[0]) == expected


def test_whole_numbers_are_exact_beyond_float32(cupy, mine):
    k = np.array([2**53 - 20, 2**24 + 1, -(2**40)])
    got = mine.following(cupy.zeros((3, 16), np.float16), cupy.asarray(k))
    np.testing.assert_array_equal(got.get(), k[:, None] + np.arange(16), strict=True)


def test_integers_round_to_even_and_saturate(cupy, mine):
    values = [
        0.5,
        1.5,
        -2.5,
        127.5,
        -128.6,
        255.5,
        2.0**31,
        -(2.0**32),
        2.0**63,
        -np.inf,
        np.nan,
        -0.0,
        3e-42,
    ]
    x = np.float32(values * 3)
    *integers, truths = mine.integers(cupy.asarray(x))
    for name, got in zip(INTEGERS, integers, strict=True):
        limits = np.iinfo(name)
        rounded = [min(max(round(value), limits.min), limits.max) for value in np.nan_to_num(x).tolist()]
        np.testing.assert_array_equal(got.get(), np.array(rounded, name), strict=True)
    np.testing.assert_array_equal(truths.get(), x != 0, strict=True)


@pytest.mark.parametrize("name", FLOAT8)
def test_every_float8_is_read_and_values_between_them_are_rounded(cupy, mine, name):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    dtype, patterns = np.dtype(getattr(ml_dtypes, name)), np.arange(256, dtype=np.uint8)
    values = patterns.view(dtype).astype(np.float32)
    np.testing.assert_array_equal(ok.neg(cupy.asarray(patterns).view(dtype)).get(), -values, strict=True)
    with np.errstate(invalid="ignore"):
        x = np.concatenate(
            [values, (values[1:] + values[:-1]) / 2, values * 1.03, [np.inf]], dtype=np.float32
        )
    largest = float(ml_dtypes.finfo(dtype).max)
    got = mine.bytes(cupy.asarray(x))[FLOAT8.index(name)].get()
    np.testing.assert_array_equal(
        got.astype(float), np.clip(x, -largest, largest).astype(dtype).astype(float)
    )


def test_a_float32_result_beside_a_half_keeps_its_digits(cupy, planning, mine):
    x = np.abs(normal(200, 8, dtype=np.float16))
    _, scale = mine.scaled(cupy.asarray(x))
    np.testing.assert_allclose(scale.get(), 1 / x.max(1).astype(float), rtol=2.0**-24 * 1.01)
    assert not planning.steps[0].variant.coarse
