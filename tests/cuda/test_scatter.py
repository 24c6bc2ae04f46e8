"""The gradient of integer-array indexing, against `np.add.at`."""

import numpy as np
import pytest
from cuda_checks import assert_close, normal

from opkiln_runtime.tape.array_ops.gpu_scatter import scatter_add

pytestmark = pytest.mark.launch_strategy

RANDOM = np.random.default_rng(0)


def some(size, *shape, dtype=np.int64):
    return RANDOM.integers(-size if np.dtype(dtype).kind == "i" else 0, size, shape).astype(dtype)


INDICES = {
    **{f"{count} rows": ((50, 7), (some(50, count),)) for count in (2, 63, 64, 65, 256, 257, 1500)},
    "rows wider than a block": ((9, 300), (some(9, 4, 5),)),
    "one row over and over": ((3, 5), (np.array([0, *[1] * 500, 2]),)),
    "elements": ((20, 30), (some(20, 400), some(30, 400))),
    "narrow types": ((200, 200), (some(200, 90, dtype=np.uint8), some(100, 90, dtype=np.int8))),
    "arrays that broadcast, after a slice": ((4, 5, 6), (np.s_[::-2], some(5, 3, 1), some(6, 2))),
    "arrays that are apart": ((4, 5, 6), (some(4, 9), np.s_[1:], some(6, 9))),
    "an integer that is apart": ((3, 4, 5, 6), (np.s_[:], -2, np.s_[1:], some(6, 9))),
    "after an ellipsis and a new axis": ((4, 5, 6), (..., None, some(6, 9))),
    "beside a mask": ((4, 5), (np.array([True, False, True, True]), some(5, 3))),
    "beside True": ((4, 5), (np.s_[:], True, some(5, 8))),
    "of empty rows": ((4, 0), (some(4, 6),)),
}


@pytest.mark.parametrize(("shape", "parts"), INDICES.values(), ids=INDICES)
def test_any_index_adds_as_numpy_does(cupy, shape, parts):
    expected = np.zeros(shape)
    data = normal(*expected[parts].shape)
    np.add.at(expected, parts, data)
    parts = tuple(cupy.asarray(part) if isinstance(part, np.ndarray) else part for part in parts)
    assert_close(scatter_add(cupy.asarray(data), shape, parts), expected, ulps=1)


def test_halves_add_up_in_float32(cupy):
    ones, index = cupy.asarray(np.ones((4099, 2), np.float16)), cupy.asarray(np.zeros(4099, np.int64))
    result = scatter_add(ones, (2, 2), (index,))
    assert result.dtype == np.float32
    assert result.get().tolist() == [[4099, 4099], [0, 0]]


def test_an_index_out_of_range_goes_where_cupy_read_it_from(cupy):
    index = cupy.asarray(np.array([7, -9, 1]))
    read = cupy.asarray(np.arange(5))[index].get()
    result = scatter_add(cupy.asarray(np.ones(3, np.float32)), (5,), (index,))
    np.testing.assert_array_equal(result.get(), np.bincount(read, minlength=5))


def test_an_embedding_takes_a_few_launches_with_no_wait(stand_in, cupy):
    index, data = some(50_000, 8192), normal(8192, 4)
    arguments = cupy.asarray(data), (50_000, 4), (cupy.asarray(index),)
    with stand_in.record() as record:
        result = scatter_add(*arguments)
    assert record.syncs == [] and len(record.launches) <= 8
    expected = np.zeros((50_000, 4))
    np.add.at(expected, index, data)
    assert_close(result, expected, ulps=1)
