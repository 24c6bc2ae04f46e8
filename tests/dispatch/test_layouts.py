"""However an array lies in memory, an op gives what it gives for a contiguous copy."""

import numpy as np
import pytest

import opkiln as ok
from devices import FLOATS, host

SIZES = [1, 2, 3, 5, 16, 17, 33, 70, 130]


def random_shape(rng):
    shape = tuple(int(size) for size in rng.choice(SIZES, rng.integers(1, 5)))
    return shape if np.prod(shape) < 40_000 else random_shape(rng)


def scrambled(rng, values, device):
    """The same values with their axes in another order, gaps, reversals and an offset."""
    order = rng.permutation(values.ndim)
    steps = [int(step) for step in rng.choice([1, 1, 1, 2, -1, -3], values.ndim)]
    padded = [values.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    offset, size = int(rng.integers(4)), int(np.prod(padded))
    if device.name == "cpu":
        dtype = (
            values.dtype.newbyteorder() if values.dtype.kind == "f" and rng.random() < 0.1 else values.dtype
        )
        memory = np.zeros(offset + size * dtype.itemsize, np.uint8)[offset:].view(dtype)  # misaligned too
    else:
        memory = device.put(np.zeros(offset + size, values.dtype))[offset:]
    view = memory.reshape(padded)[(..., *(slice(None, None, step) for step in steps))]
    view = view.transpose([int(axis) for axis in np.argsort(order)])
    view[...] = device.put(values)
    return view


def same(got, expected, exact):
    assert (got.dtype.type, got.shape) == (expected.dtype.type, expected.shape)
    got, expected, bits = host(got).astype(float), host(expected).astype(float), 8 * got.dtype.itemsize
    slack = 0 if exact else {16: 2e-2, 32: 1e-5, 64: 1e-13}[bits] * max(np.abs(expected).max(), 1)
    np.testing.assert_allclose(got, expected, rtol=0, atol=slack)


def cases(quick, thorough):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, thorough))]


def draw(seed):
    """Most seeds take float32, so that they share their kernels."""
    rng = np.random.default_rng(seed)
    return rng, FLOATS[seed // 8 % 4] if seed % 8 == 7 else np.dtype(np.float32)


@pytest.mark.parametrize("seed", cases(32, 300))
def test_broadcast_operands_in_any_layout(device, seed):
    rng, dtype = draw(seed)
    shape = random_shape(rng)
    other = tuple(size if rng.random() < 0.5 else 1 for size in shape)[rng.integers(len(shape) + 1) :]
    x, y, grad = (rng.standard_normal(s).astype(dtype) for s in (shape, other, shape))
    odd = [scrambled(rng, array, device) for array in (x, y, grad)]
    exact = [array.astype(float) for array in (x, y, grad)]

    same(ok.mul(*odd[:2]), np.asarray(exact[0] * exact[1]).astype(dtype), exact=True)
    dx, dy = ok.mul_backward(*odd)
    same(dx, (exact[1] * exact[2]).astype(dtype), exact=True)
    padded = (1,) * (len(shape) - len(other)) + other
    summed = (exact[0] * exact[2]).sum(tuple(a for a, size in enumerate(padded) if size == 1))
    same(dy, np.asarray(summed).reshape(other).astype(dtype), exact=False)


@pytest.mark.parametrize("seed", cases(24, 300))
def test_rows_along_any_axis_in_any_layout(device, seed):
    rng, dtype = draw(seed)
    shape = random_shape(rng)
    axis = int(rng.integers(-len(shape), len(shape)))
    x, grad = rng.standard_normal((2, *shape)).astype(dtype)
    odd_x, odd_grad, out = (scrambled(rng, array, device) for array in (x, grad, x))
    last = [device.put(np.ascontiguousarray(np.moveaxis(array, axis, -1))) for array in (x, grad)]

    # On the CPU the order of a sum depends on the row's width alone.
    assert ok.softmax(odd_x, axis, out=out) is out
    same(out, np.moveaxis(host(ok.softmax(last[0])), -1, axis), exact=device.name == "cpu")
    expected = np.moveaxis(host(ok.softmax_backward(*last)), -1, axis)
    same(ok.softmax_backward(odd_x, odd_grad, axis=axis), expected, exact=device.name == "cpu")


@pytest.mark.parametrize("seed", cases(16, 200))
def test_sums_over_any_axes_in_any_layout(device, seed):
    rng = np.random.default_rng(seed)
    shape = random_shape(rng)
    axes = tuple(int(axis) for axis in rng.permutation(len(shape))[: rng.integers(len(shape) + 1)])
    x, keepdims = rng.standard_normal(shape).astype(np.float32), bool(seed % 2)
    expected = np.asarray(x.astype(float).sum(axes, keepdims=keepdims), np.float32)
    same(ok.sum(scrambled(rng, x, device), axes, keepdims), expected, exact=False)

    out = scrambled(rng, x, device)
    ok.sum_backward(device.put(x), scrambled(rng, expected, device), axis=axes, keepdims=keepdims, out=out)
    same(out, np.broadcast_to(expected if keepdims else np.expand_dims(expected, axes), shape), exact=True)


@pytest.mark.parametrize("seed", cases(12, 200))
def test_weight_gradients_of_rows_in_any_layout(device, seed):
    rng = np.random.default_rng(seed)
    shape = random_shape(rng)
    other = tuple(size if rng.random() < 0.6 else 1 for size in shape)
    x, weight, grad = (rng.standard_normal(s).astype(np.float32) for s in (shape, other, shape))
    odd = [scrambled(rng, array, device) for array in (x, weight, grad)]
    normed = x / np.sqrt((x.astype(float) ** 2).mean(-1, keepdims=True) + 1e-6)
    expected = (normed * grad).sum(tuple(a for a, size in enumerate(other) if size == 1), keepdims=True)
    same(ok.rms_norm_backward(*odd)[1], expected.astype(np.float32), exact=False)


@pytest.mark.parametrize(
    ("read", "written"),
    [
        (np.s_[:], np.s_[:]),
        (np.s_[:-1], np.s_[1:]),
        (np.s_[1:], np.s_[:-1]),
        (np.s_[:, :-1], np.s_[:, 1:]),
        (np.s_[:], np.s_[::-1]),
        (np.s_[:, ::2], np.s_[:, 1::2]),
    ],
)
@pytest.mark.parametrize("op", [ok.silu, ok.softmax])
def test_out_may_overlap_the_input(device, op, read, written):
    values = np.random.default_rng(0).standard_normal((300, 200)).astype(np.float32)
    expected = values.copy()
    expected[written] = host(op(device.put(values[read])))
    apart = device.put(values)
    op(device.put(values)[read], out=apart[written])  # so that the overlapping call finds its plan made
    array = device.put(values)
    op(array[read], out=array[written])
    np.testing.assert_allclose(host(array), expected, rtol=2e-6)


def test_out_may_be_an_input_that_is_broadcast_elsewhere(device):
    x = device.put(np.arange(5000.0).reshape(100, 50), np.float32)
    expected = host(x) + host(x)[0]
    ok.add(x, x[0], out=x)
    np.testing.assert_array_equal(host(x), expected)


def test_a_result_follows_its_input_in_memory(device):
    x = device.put(np.ones((40, 50)), np.float32).T
    assert ok.relu(x).strides == x.strides


def test_as_many_axes_as_numpy_allows():
    x = np.arange(-4.0, 4.0).reshape((2, 2, 2) + (1,) * 61).T
    np.testing.assert_array_equal(ok.relu(x), np.maximum(x, 0))


@pytest.mark.slow
@pytest.mark.parametrize("size", [2**31 + 77, 2**32 + 77])
def test_more_elements_than_32_bits_can_count(size):
    x = np.full(size, -1, np.float16)
    marks = [0, 2**31 - 1, 2**31, size - 1]
    x[marks] = [1, 2, 3, 4]
    ok.relu(x, out=x)
    assert x[marks].tolist() == [1, 2, 3, 4]
    assert float(ok.sum(x)) == 10
    assert ok.max(x[:-77].reshape(-1, 2**16), axis=1).nonzero()[0].tolist()[:2] == [0, 2**15 - 1]
    assert ok.max(x[77:].reshape(2, -1), axis=1)[1] == 4
