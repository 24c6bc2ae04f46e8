"""bfloat16 on a GPU, with older versions of CuPy and NumPy."""

import numpy as np
import pytest

import opkiln as ok
from devices import host


@pytest.mark.parametrize(
    "shapes", [((2, 2, 3), (2, 3, 2)), ((2, 3), (2, 3, 2)), ((3,), (2, 3, 2)), ((2, 2, 3), (3,))]
)
def test_a_batched_product_and_its_gradient_work_on_an_older_cupy(cuda, monkeypatch, shapes):
    bfloat16, matmul = pytest.importorskip("ml_dtypes").bfloat16, cuda.xp.matmul

    def older(a, b):
        if a.dtype == bfloat16 and max(a.ndim, b.ndim) > 2:
            raise TypeError("data type 'E' not understood")
        return matmul(a, b)

    monkeypatch.setattr(cuda.xp, "__version__", "14.2.0")
    monkeypatch.setattr(cuda.xp, "matmul", older)
    a, b = (np.arange(np.prod(shape), dtype=float).reshape(shape) % 5 for shape in shapes)
    left, right = cuda.tensor(a, bfloat16), cuda.tensor(b, bfloat16)
    with ok.GradientTape() as tape:
        product = left @ right
        total = product.sum()
    da, db = tape.gradient(total, [left, right])
    assert product.dtype == da.dtype == db.dtype == bfloat16
    assert host(product).astype(float).tolist() == (a @ b).tolist()
    # The total is linear in each operand.
    assert (host(da).astype(float) * a).sum() == (host(db).astype(float) * b).sum() == (a @ b).sum()


def test_a_numpy_that_is_too_old_for_bfloat16_on_a_gpu_is_named(cuda, monkeypatch):
    tensor = ok.Tensor(np.ones(2)).astype("bfloat16")
    monkeypatch.setattr(np, "__version__", "2.1.1")
    with pytest.raises(RuntimeError, match=r"CuPy needs NumPy 2\.1\.2"):
        tensor.to("cuda")
