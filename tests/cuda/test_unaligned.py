"""Arrays whose addresses or strides are no multiple of their item size."""

import numpy as np
import pytest
from cuda_checks import normal

import opkiln as ok

pytestmark = pytest.mark.launch_strategy

# The offset and the strides, in bytes, of a float32 array of shape (3, 4).
LAYOUTS = {
    "address": (1, (16, 4)),
    "rows": (0, (18, 4)),
    "elements": (0, (24, 5)),
    "reversed": (67, (-24, -5)),
}


def views(cupy, layout, values):
    """The same bytes on the host and on the GPU, and a view of each that holds the values."""
    offset, strides = LAYOUTS[layout]
    host = np.full(96, 7, np.uint8)
    view = np.ndarray(values.shape, values.dtype, host, offset, strides)
    view[...] = values
    memory = cupy.asarray(host)
    return host, view, memory, cupy.ndarray(values.shape, values.dtype, memory.data + offset, strides)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_unaligned_operand_is_read_before_and_after_an_aligned_one(cupy, layout):
    x = normal(3, 4)
    *_, array = views(cupy, layout, x)
    for operand in (array, cupy.asarray(x), array):
        np.testing.assert_array_equal(ok.relu(operand).get(), np.maximum(x, 0))


@pytest.mark.parametrize("source", ["another array", "itself", "itself reversed"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_unaligned_out_is_filled_and_its_gaps_are_left(cupy, layout, source):
    def operand(xp, out):
        return {"another array": xp.asarray(normal(3, 4, seed=1)), "itself": out}.get(source, out[::-1])

    host, view, memory, out = views(cupy, layout, normal(3, 4))
    for _ in range(2):
        assert ok.neg(operand(cupy, out), out=out) is out
        view[...] = -operand(np, view).copy()
        np.testing.assert_array_equal(memory.get(), host)


def test_an_unaligned_gradient_is_scattered(cupy):
    grad = normal(3, 4)
    with ok.GradientTape() as tape:
        x = ok.Tensor(cupy.asarray(normal(3, 4)), requires_grad=True)
        y = x[cupy.asarray(np.array([2, 0, 1]))]
    got = tape.gradient(y, x, grad=views(cupy, "address", grad)[-1])
    np.testing.assert_array_equal(got.numpy(), grad[[1, 2, 0]])


def test_an_unaligned_out_is_watched_for_anomalies(cupy):
    *_, out = views(cupy, "rows", np.full((3, 4), np.nan, np.float32))
    with ok.detect_anomaly(), pytest.raises(FloatingPointError, match="neg"):
        ok.neg(out, out=out)
