"""The launch that an optimiser's params share. It serves from the second step on, once each has a plan."""

import numpy as np
import pytest
from cuda_checks import assert_close, normal

import opkiln as ok

pytestmark = pytest.mark.launch_strategy

# Under a pack, around a block, and many blocks. There are more of them than one launch takes.
SIZES = [1, 3, 4, 1023, 1024, 4097, 20011, *range(5, 205)]


def test_a_clipped_step_reaches_every_element_of_every_param(cupy):
    expected = [normal(size).astype(np.float64) for size in SIZES]
    params = [cupy.asarray(param.astype(np.float32)) for param in expected]
    optimizer = ok.optim.AdamW(params, lr=0.1, weight_decay=0.5, max_grad_norm=1.0)
    means, squares = ([np.zeros(size) for size in SIZES] for _ in range(2))
    for step in (1, 2, 3):
        grads = [normal(size, seed=step) * np.float32(step) for size in SIZES]
        optimizer.step([cupy.asarray(grad) for grad in grads])
        norm = np.linalg.norm(np.concatenate(grads).astype(np.float64))
        for param, mean, square, grad in zip(expected, means, squares, grads, strict=True):
            mean += 0.1 * (grad / norm - mean)
            square += 0.001 * ((grad / norm) ** 2 - square)
            direction = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
            param -= 0.1 * (0.5 * param + direction)
    assert_close(cupy.asarray(np.concatenate([param.get() for param in params])), np.concatenate(expected))
