"""Kernels that take or join parts of rows, in each launch strategy, against float64."""

import numpy as np
import pytest
from cuda_checks import SMALL_GPU, assert_close, generate, normal, strategy

import opkiln as ok

pytestmark = pytest.mark.launch_strategy


@pytest.fixture(scope="module")
def mine():
    return generate(
        turned={
            "inputs": ["x", {"name": "w", "kind": "weight"}, {"name": "r", "kind": "row"}],
            "formula": ["a, b = split(x * w, 2)", "concat(b * r, a - mean(b))"],
        },
        thinned={
            "outputs": ["y", {"name": "at", "dtype": "int32"}],
            "formula": ["y = interleave(x[::3], x[:1])", "at = position[1::2] + len(y)"],
        },
        distance={"loss": {}, "formula": ["a, b = split(x, 2)", "(a - b) ** 2"]},
    )


def rope(x, cos, sin, grad, interleaved):
    """The result and the three gradients."""
    x, cos, sin, grad = (array.astype(np.float64) for array in (x, cos, sin, grad))
    n = cos.shape[-1]
    pair = (
        (np.s_[..., : 2 * n : 2], np.s_[..., 1 : 2 * n : 2])
        if interleaved
        else (np.s_[..., :n], np.s_[..., n : 2 * n])
    )
    (a, b), (da, db), y, dx = (x[part] for part in pair), (grad[part] for part in pair), x.copy(), grad.copy()
    y[pair[0]], y[pair[1]] = a * cos - b * sin, b * cos + a * sin
    dx[pair[0]], dx[pair[1]] = da * cos + db * sin, db * cos - da * sin
    return y, dx, (a * da + b * db).sum(0), (a * db - b * da).sum(0)


@pytest.mark.parametrize(
    ("shape", "n", "interleaved", "dtype", "pack"),
    [
        ((70, 3, 64), 32, False, np.float32, 4),
        ((3, 70, 64), 32, True, np.float16, 8),
        ((5, 3, 40), 8, True, np.float32, 4),
        ((5, 3, 11), 5, False, np.float16, 1),
        ((5, 3, 12), 5, True, np.float32, 1),
        ((2, 2, 9000), 4500, False, np.float32, 4),  # a row is shared among blocks
    ],
)
def test_rope_is_one_kernel_each_way_that_moves_packs(cupy, planning, shape, n, interleaved, dtype, pack):
    x, grad = (normal(*shape, dtype=dtype, seed=seed) for seed in (0, 1))
    cos, sin = (normal(shape[1], n, dtype=dtype, seed=seed) for seed in (0, 1))
    *inputs, upstream = map(cupy.asarray, (x, cos, sin, grad))
    got = (
        ok.rope(*inputs, interleaved=interleaved),
        *ok.rope_backward(*inputs, upstream, interleaved=interleaved),
    )
    for one, expected in zip(got, rope(x, cos, sin, grad, interleaved), strict=True):
        assert_close(one, expected, ulps=0.6 if dtype is np.float16 else 4)
    forward, backward, *folds = planning.steps
    assert [(step.variant.pack, len(step.launches)) for step in (forward, backward)] == [(pack, 1)] * 2
    assert [fold.source.entry.name for fold in folds] == ["fold", "fold"]


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_may_write_over_its_input(cupy, interleaved):
    x, cos = normal(2, 3, 64), normal(3, 32)
    array = cupy.asarray(x)
    assert ok.rope(array, *[cupy.asarray(cos)] * 2, interleaved=interleaved, out=array) is array
    assert_close(array, rope(x, cos, cos, x, interleaved)[0])


VIEWS = {
    "misaligned": lambda a: a[:, 1:33],
    "one half misaligned": lambda a: a[:, :12],
    "reversed": lambda a: a[::-1, ::-1],
    "transposed": lambda a: a.T,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_parts_are_taken_from_any_layout(cupy, view):
    base = normal(6, 40)
    gate, up = np.split(view(base).astype(np.float64), 2, axis=1)
    assert_close(ok.packed_glu(view(cupy.asarray(base))), gate / (1 + np.exp(-gate)) * up)


@pytest.mark.parametrize(
    ("shape", "axis", "forward", "backward"),
    [
        ((70, 16), 1, "global", "global"),
        ((37, 1030), 1, "global", "global"),
        ((18, 40), 0, "global", "global"),
        ((2, 70000), 1, "split", "split"),
        ((2, 70000), 1, "cluster", "split"),
    ],
)
def test_parts_are_reduced_and_their_gradients_summed(cupy, planning, mine, shape, axis, forward, backward):
    planning.choose(forward)
    x, grad, r = normal(*shape), normal(*shape, seed=1), normal(shape[1 - axis])
    w = np.expand_dims(normal(shape[axis]), 1 - axis)
    (a, b), (left, right) = np.split(x * w.astype(np.float64), 2, axis), np.split(grad.astype(float), 2, axis)
    per_row = np.expand_dims(r, axis)
    product = np.concatenate([right, left * per_row - right.mean(axis, keepdims=True)], axis)
    *inputs, upstream = map(cupy.asarray, (x, w, r, grad))
    y = mine.turned(*inputs, axis=axis)
    assert_close(y, np.concatenate([b * per_row, a - b.mean(axis, keepdims=True)], axis))
    dx, dw, dr = mine.turned_backward(*inputs, upstream, axis=axis)
    assert_close(dx, product * w)
    assert_close(dw, (product * x).sum(1 - axis, keepdims=True))
    assert_close(dr, (left * b).sum(axis), ulps=8)
    assert [strategy(step) for step in planning.steps[:2]] == [forward, backward]


def test_steps_single_elements_positions_and_lengths(cupy, mine):
    x = normal(5, 16)
    y, at = mine.thinned(cupy.asarray(x))
    np.testing.assert_array_equal(
        y.get(), np.stack(np.broadcast_arrays(x[:, ::3], x[:, :1]), 2).reshape(5, 12)
    )
    np.testing.assert_array_equal(
        at.get(), np.tile(np.arange(1, 16, 2, dtype=np.int32) + 12, (5, 1)), strict=True
    )


def test_a_loss_sums_its_parts(cupy, planning, mine):
    planning.hardware = SMALL_GPU
    x = normal(300, 24)
    assert_close(mine.distance(cupy.asarray(x)), ((x[:, :12] - x[:, 12:].astype(float)) ** 2).mean())


def test_no_rows_give_zero_gradients_and_an_empty_table_turns_nothing(cupy):
    x, cos = cupy.empty((0, 8), np.float32), cupy.asarray(normal(4))
    assert ok.rope_backward(x, cos, cos, x)[1].get().tolist() == [0] * 4
    np.testing.assert_array_equal(ok.rope(cupy.asarray(normal(3, 8)), cos[:0], cos[:0]).get(), normal(3, 8))
