"""What a Tensor does through CuPy's own kernels: on another device than the current one, with no waiting."""

from contextlib import nullcontext

import numpy as np
import pytest

import cuda_on_host
import opkiln as ok
from devices import float_type

# Of a Tensor, an array and an index.
USES = {
    "array @ tensor": lambda t, a, i: a @ t.T,
    "array + tensor": lambda t, a, i: a + t,
    "array < tensor": lambda t, a, i: t * (a.T < t),  # noqa: SIM300
    "batches": lambda t, a, i: t.reshape(2, 2, 4) @ t.reshape(2, 4, 2),
    "reshape that copies": lambda t, a, i: t.T.reshape(-1),
    "slice": lambda t, a, i: t[1:, ::2],
    "element": lambda t, a, i: t[1, 2],
    "rows": lambda t, a, i: t[i],
    "concatenate": lambda t, a, i: ok.concatenate([t, a, t], 1),
    "stack": lambda t, a, i: ok.stack([t[0, 0], 1.0]),
    "astype": lambda t, a, i: t.astype("float32"),
}
DTYPES = [
    "bfloat16",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("float16", "float32", "float64")),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_structural_op_and_its_gradient_match_the_cpus(request, cupy, use, dtype):
    # Small integers, which every dtype holds and adds exactly.
    x = (np.arange(16).reshape(4, 4) % 5 - 2).astype(float_type(dtype))
    index = np.array([0, 2, 2])

    def value_and_gradient(x, index):
        with ok.GradientTape() as tape:
            y = use(source := ok.Tensor(x, requires_grad=True), x, index)
        return y, tape.gradient(y, source, grad=y.data)

    last = cupy.cuda.runtime.getDeviceCount() - 1
    with cupy.cuda.Device(last):
        arrays = cupy.asarray(x), cupy.asarray(index)
    watch = nullcontext if cuda_on_host.has_real_gpu() else request.getfixturevalue("stand_in").record
    with watch() as record:
        results = value_and_gradient(*arrays)
    assert record is None or record.syncs == []
    for got, expected in zip(results, value_and_gradient(x, index), strict=True):
        assert (got.device, got.dtype) == (f"cuda:{last}", expected.dtype)
        np.testing.assert_array_equal(got.numpy(), expected.data)
