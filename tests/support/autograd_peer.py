"""Checks a function's value and its first two derivatives against PyTorch's, in float64."""

import numpy as np
import pytest

import opkiln as ok
from devices import host

# For tests whose second derivatives compile many kernels.
both_orders = pytest.mark.parametrize(
    ("device", "order"),
    [("cpu", 2), ("cuda", 1), pytest.param("cuda", 2, marks=pytest.mark.slow)],
    indirect=["device"],
)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def assert_close(got, expected, tolerance=1e-10):
    expected = expected.detach().numpy() if hasattr(expected, "detach") else np.asarray(expected)
    assert got.shape == expected.shape
    np.testing.assert_allclose(host(got).astype(np.float64), expected, rtol=tolerance, atol=tolerance)


def assert_like_torch(device, ours, *arrays, theirs=None, order=2):
    """`ours` takes Tensors, and `theirs`, by default the same function, PyTorch's tensors.

    The gradient that comes in is the result times noise. It thus depends on the inputs, and the second
    derivative runs the backward of the backward even where the function is linear.
    """
    torch = pytest.importorskip("torch")
    peers = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = (theirs or ours)(*peers)
    noise = normal(*expected.shape, seed=1)
    directions = [normal(*array.shape, seed=2) for array in arrays]
    expected_firsts = torch.autograd.grad(expected, peers, expected * torch.tensor(noise), create_graph=True)

    inputs = [device.tensor(array) for array in arrays]
    with ok.GradientTape() as tape:
        result = ours(*inputs)
    assert_close(result, expected)
    firsts = tape.gradient(result, inputs, grad=result * device.put(noise))
    for got, first in zip(firsts, expected_firsts, strict=True):
        assert_close(got, first)
    if order == 1:
        return

    with ok.GradientTape() as outer:
        with ok.GradientTape() as tape:
            result = ours(*inputs)
        firsts = tape.gradient(result, inputs, grad=result * device.put(noise))
        total = sum((first * device.put(d)).sum() for first, d in zip(firsts, directions, strict=True))
    expected_seconds = torch.autograd.grad(expected_firsts, peers, list(map(torch.tensor, directions)))
    for got, second in zip(outer.gradient(total, inputs), expected_seconds, strict=True):
        assert_close(got, second)
