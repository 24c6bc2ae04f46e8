"""Kernels that take several rows at once: bundles of short rows, and runs that are interleaved in memory."""

import numpy as np
import pytest

import opkiln as ok
from opkiln_tool import op

INPUTS = ["x", {"name": "k", "kind": "index"}, {"name": "w", "kind": "row"}]
# Each kind of per-row value is read in a pass: a float, a condition and an exact whole number.
FORMULA = [
    "top = argmax(x)",
    "y = where(position > top + k, x * w, where(w > 0, softmax(x), min(x))) + pick(x, k)",
]


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.fixture(scope="module")
def mixed():
    return op(FORMULA, inputs=INPUTS, outputs=["y", "top"])


def expected_of_mixed(x, k, w):
    x, k, w = x.astype(float), k[:, None], w[:, None]
    top, softmax = x.argmax(1, keepdims=True), np.exp(x) / np.exp(x).sum(1, keepdims=True)
    y = np.where(np.arange(x.shape[1]) > top + k, x * w, np.where(w > 0, softmax, x.min(1, keepdims=True)))
    return y + np.take_along_axis(x, k, 1), top[:, 0]


@pytest.mark.parametrize("width", [100, 128, 700])
def test_a_row_in_a_bundle_has_the_bits_that_it_has_alone(mixed, width):
    x, k, w = noise(37, width), np.arange(74)[::2] % 5, noise(37)
    y, top = mixed(x, k, w)
    for got, expected in zip((y, top), expected_of_mixed(x, k, w), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-6)
    for row in (0, 5, 15, 36):
        np.testing.assert_array_equal(mixed(*(a[row : row + 1] for a in (x, k, w)))[0][0], y[row])


def test_a_nan_stays_in_its_own_row_of_a_bundle():
    x = noise(20, 128)
    expected = ok.softmax(x)
    x[3, 77] = expected[3] = np.nan
    np.testing.assert_array_equal(ok.softmax(x), expected)


@pytest.mark.parametrize("row", [0, 9, 18])
def test_an_index_out_of_range_is_found_in_any_row_of_a_bundle(mixed, row):
    with pytest.raises(ValueError, match="from 0 to 127"):
        mixed(noise(19, 128), np.where(np.arange(19) == row, 128, 0), noise(19))


def test_interleaved_runs_keep_their_positions(mixed):
    x, k, w = noise(37, 21, 3).transpose(1, 2, 0), np.arange(21) * 5, noise(21)
    y, top = mixed(x, k, w, axis=(1, 2))
    for got, expected in zip(
        (y.reshape(21, -1), top), expected_of_mixed(x.reshape(21, -1), k, w), strict=True
    ):
        np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("images", "channels", "groups", "side"), [(2, 128, 32, 9), (1, 70, 7, 6), (3, 40, 1, 5), (5, 38, 19, 2)]
)
def test_group_norm_with_channels_last(images, channels, groups, side, threads):
    x, grad = (part.transpose(0, 3, 1, 2) for part in noise(2, images, side, side, channels) + 10)
    weight, bias = noise(2, channels)

    def results(dtype, order):
        operands = [np.asarray(a, dtype, order) for a in (x, weight, bias, grad)]
        return [
            ok.group_norm(*operands[:3], groups=groups),
            *ok.group_norm_backward(*operands, groups=groups),
        ]

    threads(1)
    alone = results(np.float32, "K")
    for got, expected in zip(alone, results(np.float64, "C"), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-6 * max(abs(expected).max(), 10))
    threads(3)
    for got, expected in zip(results(np.float32, "K"), alone, strict=True):
        np.testing.assert_array_equal(got, expected)
