"""The backward of a loop over a Tensor's rows takes work in proportion to the Tensor's size."""

import numpy as np
import pytest

import opkiln as ok
from autograd_peer import assert_close, normal
from devices import host
from opkiln_runtime.tape.array_ops import gpu_scatter, indexing

LOOPS = {
    "for": lambda x: list(x),
    "rows": lambda x: [x[t] for t in range(len(x))],
    "windows": lambda x: [x[t : t + 2] for t in range(len(x))],
    "repeating lists": lambda x: [x[[t, 0, t]] for t in range(len(x))],
    "mixed": lambda x: [x[[t, t]] if t % 3 else x[t, ::-1] for t in range(len(x))],
}


@pytest.fixture
def filled(monkeypatch, device):
    """The size of each array of zeros that a backward makes."""
    sizes = []

    def counting(function):
        def counted(neighbour, shape, *rest):
            sizes.append(np.prod(shape))
            return function(neighbour, shape, *rest)

        return counted

    monkeypatch.setattr(indexing, "_zeros", counting(indexing._zeros))
    monkeypatch.setattr(gpu_scatter, "scatter_add", counting(gpu_scatter.scatter_add))
    return sizes


@pytest.mark.parametrize("name", LOOPS)
def test_the_first_and_second_derivatives_are_right_and_linear(device, filled, name):
    def f(x):
        return sum((part * part).sum() for part in LOOPS[name](x))

    x = normal(24, 2)
    positions = np.concatenate([part.ravel() for part in LOOPS[name](np.arange(x.size).reshape(x.shape))])
    uses = np.bincount(positions, minlength=x.size).reshape(x.shape)
    assert_close(ok.grad(f)(device.put(x)), 2 * uses * x)
    assert 0 < sum(filled) <= positions.size + x.size
    filled.clear()
    assert_close(ok.grad(lambda x: ok.grad(f)(x).sum())(device.put(x)), 2.0 * uses)
    assert 0 < sum(filled) <= 2 * (positions.size + x.size)


def test_rows_of_a_source_that_is_computed_and_also_used_whole(device):
    x = device.tensor([1.0, 2.0, 3.0])
    with ok.GradientTape() as tape:
        h = x * 2
        total = h[0] + h.sum() + h[2] * 5
    assert [g.tolist() for g in tape.gradient(total, [h, x])] == [[2, 1, 6], [4, 2, 12]]


def test_half_rows_are_summed_before_they_are_rounded(device):
    x = device.put(np.ones(8), np.float16)
    assert host(ok.grad(lambda x: x[0] + x[0] + x[0] * 2048)(x))[0] == 2050


def test_the_pieces_that_wait_are_never_much_larger_than_the_gradient(cpu, monkeypatch):
    counts, scatter = [], indexing.scatter
    monkeypatch.setattr(indexing, "scatter", lambda *call: counts.append(len(call[1])) or scatter(*call))
    ok.grad(lambda x: sum(x[1:].sum() for _ in range(10)))(np.ones(100))
    assert counts == [2] * 5
