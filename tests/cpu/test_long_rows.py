"""Threads share a long row if there are few rows. Neither that nor the thread count changes a bit."""

import numpy as np
import pytest

import opkiln as ok

WIDTH = 70_001  # several segments, and a last one that ends inside a vector


@pytest.fixture(scope="module")
def x():
    return np.random.default_rng(0).standard_normal((9, WIDTH), np.float32)


def results(x):
    """Kept values, several passes, per-row results alone, an index in a late segment, and no reduction."""
    target, weight = np.full(len(x), WIDTH - 2), np.linspace(1, 2, WIDTH, dtype=np.float32)
    loss = ok.cross_entropy(x, target, reduction="none")
    slope = ok.cross_entropy_backward(x, target, loss, reduction="none")
    return [ok.softmax(x), loss, slope, ok.layer_norm_backward(x, weight, weight, x[:, ::-1].copy())[0]]


@pytest.mark.parametrize("rows", [1, 2])
def test_a_shared_row_has_the_bits_that_it_has_in_a_batch(x, rows, threads):
    threads(1)
    batch = results(x)
    for count in (1, 2, 5):
        threads(count)
        for alone, among_others in zip(results(x[:rows]), batch, strict=True):
            np.testing.assert_array_equal(alone, among_others[:rows])


def test_the_values_are_right(x):
    x, wide = x[:2], x[:2].astype(float)
    probabilities, loss, _, _ = results(x)
    expected = np.exp(wide) / np.exp(wide).sum(1, keepdims=True)
    np.testing.assert_allclose(probabilities, expected, rtol=1e-6)
    np.testing.assert_allclose(loss, -np.log(expected[:, -2]), rtol=3e-7)
    _, dweight, dbias = ok.layer_norm_backward(x, x[0], x[1], x)
    normed = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(dweight, (normed * wide).sum(0), rtol=1e-6, atol=1e-6)
    np.testing.assert_array_equal(dbias, x[0] + x[1])


def test_a_strided_row_can_be_its_own_result(x):
    columns = x[:2].T.copy()
    ok.softmax(columns, 0, out=columns)
    np.testing.assert_array_equal(columns.T, ok.softmax(x[:2]))


def test_a_weights_gradient_can_overwrite_the_weight(x):
    weight = x[2].copy()
    expected = ok.layer_norm_backward(x[:2], weight, weight, x[:2])
    got = ok.layer_norm_backward(x[:2], weight, weight, x[:2], out=(None, weight, None))
    for result, wanted in zip(got, expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


def test_an_index_out_of_range_is_refused(x):
    with pytest.raises(ValueError, match=f"from 0 to {WIDTH - 1}"):
        ok.cross_entropy(x[:1], np.array([WIDTH]), reduction="none")
