"""Each way of sharing out a loop, on both sides of its threshold, against float64."""

import numpy as np
import pytest
from cuda_checks import SMALL_GPU, assert_close, layer_norm_backward, normal, softmax, where_rows_are

import opkiln as ok
from opkiln_runtime.core.backends.cuda import geometry, structs

pytestmark = pytest.mark.launch_strategy


def put(cupy, *arrays):
    return [cupy.asarray(array) for array in arrays]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("size", [1, 3, 4, 7, 8, 9, 1023, 4095, 4096, 4097, 8191, 8192, 8193, 20011])
def test_a_contiguous_array_moves_in_packs_with_any_tail(cupy, planning, size, dtype):
    x = normal(size, dtype=dtype)
    np.testing.assert_array_equal(ok.relu(cupy.asarray(x)).get(), np.maximum(x, 0))
    assert [step.variant.pack * x.itemsize for step in planning.steps] == [16]


VIEWS = {
    "misaligned": lambda a: a.ravel()[1:],
    "stepped": lambda a: a[:, :, ::3],
    "reversed": lambda a: a[::-1, :, ::-1],
    "transposed": lambda a: a.transpose(2, 0, 1),
    "cropped": lambda a: a[1:, 2:5, 4:36],
    "cropped off the packs": lambda a: a[:, :, :39],
    "one column": lambda a: a[:, :, 5],
    "of many axes": lambda a: a.reshape(3, 2, 2, 2, 2, 2, 2, 10).transpose(1, 3, 5, 7, 0, 2, 4, 6),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_layout_is_read_and_written(cupy, view):
    x = normal(6, 8, 40)
    y = np.ascontiguousarray(view(normal(6, 8, 40, seed=1)))
    np.testing.assert_array_equal(ok.mul(view(cupy.asarray(x)), cupy.asarray(y)).get(), view(x) * y)
    target = cupy.asarray(x)
    ok.mul(*put(cupy, y, y), out=view(target))
    view(x)[...] = y * y
    np.testing.assert_array_equal(target.get(), x)


@pytest.mark.parametrize(
    ("shape", "other", "pack"),
    [
        ((33, 64), (64,), 4),
        ((33, 64), (33, 1), 4),
        ((5, 6, 8, 8), (6, 1, 1), 4),
        ((5, 7, 4100), (5, 1, 4100), 4),
        ((300, 5000), (5000,), 4),
        ((700, 3), (3,), 1),
        ((5, 6, 7, 7), (6, 1, 1), 1),
        ((20000,), (), 4),
    ],
)
def test_a_broadcast_keeps_its_packs_and_its_gradient_needs_no_large_temporary(
    cupy, planning, shape, other, pack
):
    x, y, grad = normal(*shape), normal(*other, seed=1), normal(*shape, seed=2)
    np.testing.assert_array_equal(ok.mul(*put(cupy, x, y)).get(), x * y)
    dx, dy = ok.mul_backward(*put(cupy, x, y, grad))
    np.testing.assert_array_equal(dx.get(), grad * y)
    padded = (1,) * (len(shape) - len(other)) + other
    summed = tuple(axis for axis, size in enumerate(padded) if size == 1)
    terms = (x * grad).astype(np.float64)
    limit = 2e-7 * np.sqrt((terms**2).sum(summed)).max() * 4
    np.testing.assert_allclose(dy.get(), terms.sum(summed).reshape(other), rtol=0, atol=limit)
    forward, backward, fold, *_ = planning.steps
    assert (forward.variant.pack, backward.variant.pack) == (pack, pack)
    assert fold.launches[0].rows * fold.launches[0].width <= x.size / 7


@pytest.mark.parametrize(
    ("width", "pack", "team_size"),
    [
        *[(1, 1, 1), (4, 4, 1), (7, 1, 4), (8, 4, 2), (32, 4, 2), (36, 4, 4)],  # several rows to a warp
        *[(256, 4, 16), (260, 4, 32), (255, 1, 32), (512, 4, 32)],  # a warp to a row
        *[(516, 4, 64), (2048, 4, 128), (2052, 4, 256), (8196, 4, 512)],  # a block to a row
        *[(257, 4, 16), (1023, 4, 64), (1025, 4, 64), (1027, 4, 64)],  # rows that start between packs
        (12288, 4, 512),  # more shared memory than a kernel has unasked
    ],
)
def test_a_row_takes_a_team_of_its_size_and_is_read_once(cupy, planning, width, pack, team_size):
    x = normal(37 if width < 1000 else 5, width)
    assert_close(ok.softmax(cupy.asarray(x)), softmax(x))
    (step,) = planning.steps
    assert (step.variant.pack, step.launches[0].team_size) == (pack, team_size)
    assert len(step.launches) == 1
    assert (step.variant.held > 0, step.launches[0].caches) == (width <= 8192, width > 8192)


@pytest.mark.parametrize(
    ("shape", "kept_in", "launches"),
    [
        ((2, 8192), "registers", 1),
        ((2, 8196), "shared", 1),
        ((2, 8200), "shared", 1),
        ((2, 10244), "global", 1),
        ((3, 32768), "global", 1),
        ((3, 32772), "global", 2),
        ((3, 70001), "global", 2),
        ((4, 32772), "global", 1),
    ],
)
def test_a_long_row_is_read_again_and_a_few_are_split(cupy, planning, monkeypatch, shape, kept_in, launches):
    monkeypatch.setattr(geometry, "_CLUSTER_ARCH", 1000)
    planning.hardware = {**SMALL_GPU, "shared_bytes": 41 << 10}
    x = normal(*shape)
    array = cupy.asarray(x)
    assert_close(ok.softmax(array), softmax(x))
    (step,) = planning.steps
    assert (where_rows_are(step), len(step.launches)) == (kept_in, launches)
    assert_close(ok.softmax(array, out=array), softmax(x))


@pytest.mark.parametrize(
    ("shape", "kept_in", "cluster"),
    [
        ((5, 8196), "shared", 8),
        ((5, 20001), "shared", 8),
        ((3, 40001), "shared", 8),
        ((1, 100_000), "global", 8),
        ((4, 100_000), "global", 1),
        ((1, 270_000), "global", 1),
    ],
)
def test_a_cluster_shares_a_long_row_in_one_launch(cupy, planning, shape, kept_in, cluster):
    if int(cupy.cuda.Device().compute_capability) < 90:
        pytest.skip("this GPU has no clusters")
    planning.hardware = SMALL_GPU
    x = normal(*shape)
    array = cupy.asarray(x)
    assert_close(ok.softmax(array, out=array), softmax(x))
    (step,) = planning.steps
    assert (where_rows_are(step), step.variant.cluster) == (kept_in, cluster)
    assert cluster == 1 or len(step.launches) == 1


def test_a_sum_of_a_million_fills_the_gpu_and_keeps_its_digits(cupy, planning):
    planning.hardware = {"processors": 100}
    x = normal(1_000_003) + np.float32(100)
    assert_close(ok.sum(cupy.asarray(x), axis=None), x.sum(dtype=np.float64), ulps=1)
    assert [plan.blocks >= 100 for plan in planning.steps[0].launches] == [True, False]


def test_one_team_sums_a_long_row_without_drift(cupy, planning):
    planning.hardware = {"processors": 0}
    x = np.full((32, 20000), 0.1, np.float32).T.copy()
    assert_close(ok.sum(cupy.asarray(x), axis=0), x.sum(0, np.float64), ulps=1)
    assert planning.steps[0].launches[0].splits == 1


@pytest.mark.parametrize(
    "shape", [(3, 500), (9, 33), (100, 70), (400, 5), (1024, 33), (1025, 33), (3, 50, 40)]
)
def test_an_axis_that_is_not_the_fastest_is_read_across_rows(cupy, planning, shape):
    x = normal(*shape)
    assert_close(ok.softmax(cupy.asarray(x), axis=-2), softmax(x, -2))
    (step,) = planning.steps
    plan = step.launches[0]
    assert plan.team_shift == 0 and plan.teams >= min(shape[-1], 8)
    assert (plan.splits > 1) == (shape[-2] > 1024)


@pytest.mark.parametrize(
    ("shape", "kept_in", "is_split"),
    [
        ((1, 8), "registers", False),
        ((1, 7), "registers", False),
        ((700, 12), "registers", False),
        ((3, 70, 33), "registers", False),
        ((150, 768), "registers", False),
        ((150, 767), "registers", False),
        ((3, 257), "registers", False),
        ((18, 4096), "registers", False),
        ((19, 4099), "registers", False),
        ((18, 4100), "global", False),
        ((19, 4101), "global", False),
        ((18, 5120), "global", True),
        ((11, 40001), "global", True),
    ],
)
def test_a_norm_sums_its_weights_gradients_in_two_stages(cupy, planning, shape, kept_in, is_split):
    planning.hardware = SMALL_GPU
    x, weight, grad = normal(*shape), normal(shape[-1]), normal(*shape, seed=1)
    got = ok.layer_norm_backward(*put(cupy, x, weight, weight, grad))
    for one, expected in zip(got, layer_norm_backward(x, weight, grad), strict=True):
        assert_close(one, expected)
    step = planning.steps[0]
    plan = step.launches[0]
    assert (where_rows_are(step), plan.splits > 1) == (kept_in, is_split)
    assert plan.axes[1] <= max(plan.rows / 16 + 1, 4)


@pytest.mark.parametrize(
    ("width", "dtype", "kept_in"),
    [(4096, np.float16, "registers"), (4100, np.float32, "global"), (768, np.float32, "registers")],
)
def test_a_block_that_fills_shared_memory_has_enough_threads(cupy, planning, width, dtype, kept_in):
    planning.hardware = {"processors": 2, "shared_bytes": 63 << 10}  # as much as sm_75 has
    x, weight, grad = (
        normal(18, width, dtype=dtype),
        normal(width, dtype=dtype),
        normal(18, width, dtype=dtype, seed=1),
    )
    got = ok.layer_norm_backward(*put(cupy, x, weight, weight, grad))
    for one, expected in zip(got, layer_norm_backward(x, weight, grad), strict=True):
        assert_close(one, expected)
    step = planning.steps[0]
    assert where_rows_are(step) == kept_in
    assert (63 << 10) // step.shared_bytes * step.threads >= 512


@pytest.mark.parametrize(
    ("shape", "dtype", "weight_offset"),
    [
        pytest.param((21, 1027), np.float16, 0, id="rows start between packs"),
        pytest.param((5, 4101), np.float32, 0, id="long rows start between packs"),
        pytest.param((9, 512), np.float32, 3, id="the weight starts between packs"),
        pytest.param((2, 9, 258), np.float16, 1, id="both start between packs"),
    ],
)
def test_a_norm_loads_16_bytes_at_a_time_when_rows_and_weight_are_aligned_differently(
    cupy, planning, shape, dtype, weight_offset
):
    """Packs follow the row's 16-byte boundaries, so the weight's loads for the same columns are unaligned."""
    x, grad = normal(*shape, dtype=dtype), normal(*shape, dtype=dtype, seed=1)
    padded = normal(weight_offset + shape[-1], dtype=dtype)
    weight = padded[weight_offset:]
    gpu_x, gpu_grad = put(cupy, x, grad)
    gpu_weight = gpu_bias = cupy.asarray(padded)[weight_offset:]  # sliced there, since a copy is aligned

    wide = x.astype(np.float64)
    normed = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-5)
    ulps = 0.6 if dtype is np.float16 else 4
    assert_close(ok.layer_norm(gpu_x, gpu_weight, gpu_bias), normed * weight + weight, ulps)
    got = ok.layer_norm_backward(gpu_x, gpu_weight, gpu_bias, gpu_grad)
    for one, expected in zip(got, layer_norm_backward(x, weight, grad), strict=True):
        assert_close(one, expected, ulps)

    forward, backward, *_ = planning.steps
    assert forward.variant.pack == backward.variant.pack == 16 // x.itemsize


def test_a_row_too_long_for_registers_keeps_its_sums_in_shared_memory(cupy, planning):
    x, weight, grad = normal(19, 4101), normal(4101), normal(19, 4101, seed=1)
    got = ok.layer_norm_backward(*put(cupy, x, weight, weight, grad))
    for one, expected in zip(got, layer_norm_backward(x, weight, grad), strict=True):
        assert_close(one, expected)
    assert where_rows_are(planning.steps[0]) == (
        "shared" if cupy.cuda.Device().compute_capability != "75" else "global"
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_weight_gradients_are_summed_in_other_widths_of_pack(cupy, dtype):
    x, weight, grad = (
        normal(50, 264, dtype=dtype),
        normal(264, dtype=dtype),
        normal(50, 264, dtype=dtype, seed=1),
    )
    got = ok.layer_norm_backward(*put(cupy, x, weight, weight, grad))
    for one, expected in zip(got, layer_norm_backward(x, weight, grad), strict=True):
        assert_close(one, expected, ulps=0.6 if dtype is np.float16 else 8)


@pytest.mark.parametrize("width", [1031, 50257])
def test_a_class_is_picked_in_the_head_the_body_and_the_tail_of_a_row(cupy, width):
    logits = normal(8, width)
    target = np.array([0, 0, 1, width // 2, width - 1, width - 1, width, -100])
    expected = -np.log(softmax(logits))[range(6), target[:6]]
    got = ok.cross_entropy(*put(cupy, logits, target), reduction="none")
    assert_close(got, [*expected, np.nan, 0])
    target[6] = 7
    slope = softmax(logits) - np.equal.outer(target, np.arange(width))
    slope[7] = 0
    assert_close(ok.cross_entropy_backward(*put(cupy, logits, target), 1.0), slope / 7)


def test_empty_rows_give_identities_and_no_rows_give_zero_gradients(cupy):
    assert ok.sum(cupy.empty((3, 0), np.float32), axis=1).get().tolist() == [0, 0, 0]
    x, weight = cupy.empty((0, 8), np.float32), cupy.asarray(normal(8))
    dx, dweight, _ = ok.layer_norm_backward(x, weight, weight, x)
    assert dx.shape == (0, 8) and dweight.get().tolist() == [0] * 8


def test_addresses_reach_past_32_bits(cupy):
    x, step = normal(3, 8), 2**31 + 16
    memory = cupy.cuda.alloc(2 * step + 32)
    far = cupy.ndarray((3, 8), np.float32, memory, (step, 4))
    ok.relu(cupy.asarray(x), out=far)
    x = np.maximum(x, 0)
    assert_close(ok.softmax(far), softmax(x))
    assert_close(ok.softmax(far, axis=0), softmax(x, 0))


def test_division_by_multiplying_is_exact():
    random = np.random.default_rng(0)
    for size in [1, 2, 3, 7, 641, 2**16, 2**31 - 1, *random.integers(1, 2**31, 200).tolist()]:
        _, magic, shift, _ = np.frombuffer(structs.divisor(size), np.uint32).tolist()
        last = (2**31 - 1) // size * size
        for number in (0, size - 1, size, last - 1, last, 2**31 - 1):
            assert ((number * magic >> 32) + number) % 2**32 >> shift == number // size


@pytest.mark.parametrize(
    "seed", [*range(30), *(pytest.param(n, marks=pytest.mark.slow) for n in range(30, 400))]
)
def test_random_shapes_and_layouts_agree_with_float64(cupy, planning, seed):
    random = np.random.default_rng(seed)
    planning.hardware = {
        "processors": int(random.choice([1, 8])),
        "shared_bytes": int(random.choice([20, 60])) << 10,
    }
    shape = [int(size) for size in np.exp(random.uniform(0, [2, 4.5, 8])).astype(int)]
    shape[1] = min(shape[1], 1 + 60_000 // (shape[0] * shape[2]))

    def laid_out(seed):
        order, step, start = random.permutation(3), int(random.choice([1, 1, -1, 2])), int(random.integers(2))
        base = normal(*(shape[axis] * 2 + 1 for axis in order), seed=seed)
        index = tuple(slice(start, start + size * abs(step)) for size in shape)
        views = (array.transpose(np.argsort(order).tolist())[index] for array in (base, cupy.asarray(base)))
        return [view[::step, ::step, ::step] for view in views]

    (x, device_x), (grad, device_grad) = laid_out(0), laid_out(1)
    axis = int(random.integers(3))
    assert_close(ok.softmax(device_x, axis=axis), softmax(x, axis))
    if shape[2] > 8:  # in shorter rows the gradient is all cancellation
        weight = normal(shape[2])
        got = ok.layer_norm_backward(device_x, *put(cupy, weight, weight), device_grad)
        for one, expected in zip(got, layer_norm_backward(x, weight, grad), strict=True):
            assert_close(one, expected, ulps=8)
