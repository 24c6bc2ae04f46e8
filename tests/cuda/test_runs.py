"""Rows over several axes that do not merge, in each launch strategy, against float64."""

import numpy as np
import pytest
from cuda_checks import SMALL_GPU, assert_close, generate, normal, softmax, strategy

import opkiln as ok
from opkiln_runtime.core.backends.cuda import runs

pytestmark = pytest.mark.launch_strategy

WEIGHT = {"name": "w", "kind": "weight"}


@pytest.fixture(scope="module")
def mine():
    return generate(
        centred={"inputs": ["x", WEIGHT], "formula": "(x - mean(x)) * w"},
        located={
            "inputs": ["x", {"name": "k", "kind": "index"}],
            "outputs": ["ramp", "picked", {"name": "top", "dtype": "int64"}],
            "formula": ["ramp = x + position", "picked = pick(x, k)", "top = argmax(x)"],
        },
    )


@pytest.mark.parametrize(
    ("shape", "pack", "expected"),
    [
        ((3, 5, 8), 4, "registers"),
        ((3, 5, 7), 1, "registers"),
        ((70, 5, 6), 2, "registers"),
        ((5, 3, 301), 1, "registers"),
        ((5, 3, 1667), 1, "shared"),
        ((5, 3, 4000), 4, "global"),
        ((3, 3, 12000), 4, "split"),
        ((5, 3, 4000), 4, "cluster"),
    ],
)
def test_a_row_of_two_axes_takes_every_strategy(cupy, planning, shape, pack, expected):
    planning.choose(expected)
    x = normal(*shape)
    array = cupy.asarray(x)
    assert_close(ok.softmax(array, axis=(0, 2), out=array), softmax(x, (0, 2)))
    (step,) = planning.steps
    assert (strategy(step), step.variant.pack, step.variant.run_axes) == (expected, pack, 1)


def test_columns_follow_memory_and_positions_follow_the_axes(cupy, planning, mine):
    base, index = normal(5, 3, 7, 8), np.array([0, 279, 123])
    x, array = (each.transpose(3, 1, 0, 2) for each in (base, cupy.asarray(base)))
    rows = np.moveaxis(x, 1, 0).reshape(3, -1)
    ramp, picked, top = mine.located(array, cupy.asarray(index), axis=(0, 2, 3))
    np.testing.assert_array_equal(ramp.get(), x + np.arange(280, dtype=np.float32).reshape(8, 1, 5, 7))
    np.testing.assert_array_equal(picked.get(), rows[range(3), index])
    np.testing.assert_array_equal(top.get(), rows.argmax(1), strict=True)
    assert planning.steps[0].variant.pack == 4


def group_norm(x, weight, bias, grad, groups):
    """The result and the three gradients."""
    x, weight, bias, grad = (array.astype(np.float64) for array in (x, weight, bias, grad))
    weight, bias, grouped = weight[:, None, None], bias[:, None, None], (len(x), groups, -1)
    rows, scaled = x.reshape(grouped), (grad * weight).reshape(grouped)
    scale = 1 / np.sqrt(rows.var(2, keepdims=True) + 1e-5)
    normed = (rows - rows.mean(2, keepdims=True)) * scale
    dx = scale * (scaled - scaled.mean(2, keepdims=True) - normed * (scaled * normed).mean(2, keepdims=True))
    normed = normed.reshape(x.shape)
    return normed * weight + bias, dx.reshape(x.shape), (grad * normed).sum((0, 2, 3)), grad.sum((0, 2, 3))


@pytest.mark.parametrize(
    ("shape", "is_channels_last", "dtype", "pack", "expected"),
    [
        ((5, 8, 8, 8), False, np.float32, 4, "registers"),
        ((1, 8, 8, 8), False, np.float32, 4, "registers"),
        ((2, 8, 8, 8), True, np.float32, 4, "registers"),
        ((40, 6, 7, 7), False, np.float32, 1, "registers"),
        ((5, 6, 7, 7), True, np.float32, 1, "registers"),
        ((3, 8, 6, 6), True, np.float16, 4, "registers"),
        ((3, 8, 4, 8), False, np.float16, 8, "registers"),
        ((2, 6, 38, 38), False, np.float32, 4, "global"),
        ((2, 6, 50, 50), False, np.float32, 4, "split"),
        ((1, 24, 25, 25), True, np.float32, 4, "split"),
    ],
)
def test_group_norm_is_one_kernel_that_folds_its_channels_gradients(
    cupy, planning, shape, is_channels_last, dtype, pack, expected
):
    planning.hardware = SMALL_GPU

    def laid_out(array):
        if not is_channels_last:
            return cupy.asarray(array)
        return cupy.asarray(array.transpose(0, 2, 3, 1).copy()).transpose(0, 3, 1, 2)

    x, grad = (normal(*shape, dtype=dtype, seed=seed) for seed in (0, 1))
    weight, bias = (normal(shape[1], dtype=dtype, seed=seed) for seed in (0, 1))
    inputs = laid_out(x), cupy.asarray(weight), cupy.asarray(bias)
    got = ok.group_norm(*inputs, groups=2), *ok.group_norm_backward(*inputs, laid_out(grad), groups=2)
    for one, wanted in zip(got, group_norm(x, weight, bias, grad, 2), strict=True):
        assert_close(one, wanted, ulps=0.6 if dtype is np.float16 else 4)
    forward, backward, *folds = planning.steps
    assert (forward.variant.pack, backward.variant.pack, strategy(backward)) == (pack, pack, expected)
    assert [fold.source.entry.name for fold in folds] == ["fold", "fold"]
    assert all(fold.launches[0].width <= shape[0] * backward.launches[0].splits for fold in folds)


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 300))]
)
def test_random_axes_layouts_and_weights_agree_with_float64(cupy, planning, mine, seed):
    random = np.random.default_rng(seed)
    planning.hardware = {"processors": 2, "shared_bytes": int(random.choice([8, 60])) << 10}
    shape = [int(size) for size in random.choice([1, 2, 3, 4, 8, 17, 40], 4)]
    shape[0] = min(shape[0], 1 + 30_000 // np.prod(shape[1:]))
    axes = tuple(random.permutation(4)[: random.integers(2, 4)].tolist())
    order, step = random.permutation(4), int(random.choice([1, 1, 1, -1]))
    base, grad = (normal(*(shape[axis] for axis in order), seed=number) for number in (0, 1))
    x, array, grad, upstream = (
        each.transpose(np.argsort(order).tolist())[:, ::step]
        for each in (base, cupy.asarray(base), grad, cupy.asarray(grad))
    )
    w = normal(*(size if random.integers(2) else 1 for size in shape))
    centred, scaled = x - x.mean(axes, np.float64, keepdims=True), grad * w.astype(np.float64)
    summed = tuple(axis for axis in range(4) if w.shape[axis] == 1)
    dx, dw = mine.centred_backward(array, cupy.asarray(w), upstream, axis=axes)
    np.testing.assert_allclose(dx.get(), scaled - scaled.mean(axes, keepdims=True), 0, 1e-5)
    terms = centred * grad
    limit = 1e-6 * (1 + np.sqrt((terms**2).sum(summed)).max())
    np.testing.assert_allclose(dw.get(), terms.sum(summed, keepdims=True), 0, limit)


def test_a_column_of_63_bits_is_divided_exactly():
    random = np.random.default_rng(0)
    for size in [2, 3, 7, 641, 2**32, 2**32 + 1, 2**62 + 1, *random.integers(2, 2**40, 200).tolist()]:
        _, magic, shift = runs._long_divisor(size)
        last = (2**63 - 1) // size * size
        for number in (0, size - 1, size, last - 1, last, 2**63 - 1):
            assert ((number * magic >> 64) + number) % 2**64 >> shift == number // size
