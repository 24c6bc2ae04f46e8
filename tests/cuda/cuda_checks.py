"""References in float64, and the kernels that a process has made. They need NumPy alone."""

import gc

import numpy as np
import pytest

from opkiln_runtime.core.dispatch.launcher import Launcher

# Thresholds that scale with the GPU are reached sooner on a small one.
SMALL_GPU = {"processors": 2, "shared_bytes": 40 << 10}


def generate(**ops):
    pytest.importorskip("jinja2")
    pytest.importorskip("yaml")
    import opkiln_tool

    return opkiln_tool.load({"schema_version": 1, "package": "mine", "ops": ops})


def where_rows_are(step):
    return "registers" if step.variant.held else "shared" if step.launches[0].caches else "global"


def strategy(step):
    return (
        "cluster" if step.variant.cluster > 1 else "split" if len(step.launches) > 1 else where_rows_are(step)
    )


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def assert_close(got, expected, ulps=4):
    """Within so many units in the last place of the largest value expected."""
    got, expected = got.get(), np.asarray(expected, np.float64)
    assert got.shape == expected.shape
    unit = 2.0**-7 if got.dtype.name == "bfloat16" else float(np.finfo(got.dtype).eps)
    limit = ulps * unit * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(got.astype(np.float64), expected, rtol=0, atol=limit)


def softmax(x, axis=-1):
    x = x.astype(np.float64)
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def layer_norm_backward(x, weight, grad, eps=1e-5):
    x, weight, grad = (array.astype(np.float64) for array in (x, weight, grad))
    scale = 1 / np.sqrt(x.var(-1, keepdims=True) + eps)
    normed, scaled = (x - x.mean(-1, keepdims=True)) * scale, grad * weight
    dx = scale * (
        scaled - scaled.mean(-1, keepdims=True) - normed * (scaled * normed).mean(-1, keepdims=True)
    )
    rows = tuple(range(x.ndim - 1))
    return dx, (grad * normed).sum(rows), grad.sum(rows)


def all_kernels():
    return [value for value in gc.get_objects() if issubclass(type(value), Launcher)]
