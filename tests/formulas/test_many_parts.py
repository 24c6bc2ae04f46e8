"""Formulas with many slices, whose backward has a piece for each end of each."""

import numpy as np
import pytest
from interpreter import Interpreted
from numpy.testing import assert_allclose

from devices import host
from opkiln_tool import op


def fir(taps, spacing=1, step=1):
    reach = spacing * (taps - 1)
    terms = (f"w[{k}:{k + 1}] * x[{k * spacing}:width - {reach - k * spacing}:{step}]" for k in range(taps))
    return " + ".join(terms)


def mix(size):
    def row(i):
        return " + ".join(
            f"w[{i * size + j}:{i * size + j + 1}] * split(x, {size})[{j}]" for j in range(size)
        )

    return f"concat({', '.join(map(row, range(size)))})"


def compiled_accesses(formula, weights):
    """The size of the backward's code: it has a copy of a pass's accesses for each piece."""
    f = Interpreted(
        {"schema_version": 1, "package": "mine", "ops": {"f": {"inputs": ["x", "w"], "formula": formula}}}
    )
    x, w = np.ones((2, 2000)), np.ones((2, weights))
    f.backward(x, w, f(x, w))
    return sum(len(piece.streams) for sweep in f.last_plan.sweeps for piece in sweep.pieces)


@pytest.mark.parametrize("layout", [{}, {"spacing": 40}, {"step": 2}], ids=["dense", "dilated", "strided"])
def test_the_code_of_a_filter_grows_in_step_with_its_taps(layout):
    short, long = (compiled_accesses(fir(taps, **layout), taps) for taps in (8, 32))
    assert long < 4.5 * short


def test_the_code_of_a_mix_grows_in_step_with_its_weights():
    """It has 4 times the weights. A copy for each weight would make it 16 times the size."""
    assert compiled_accesses(mix(4), 16) < 6 * compiled_accesses(mix(2), 4)


@pytest.mark.parametrize(
    ("width", "spacing", "step"),
    [
        (70, 1, 1),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(9, 1, 1), (200, 20, 1), (70, 1, 3)]),
    ],
)
def test_merged_pieces_give_a_filters_gradients(device, width, spacing, step):
    taps, rng = 7, np.random.default_rng(0)
    x, w = rng.standard_normal((3, width)), rng.standard_normal(taps)
    windows = [slice(k * spacing, width - (taps - 1 - k) * spacing, step) for k in range(taps)]
    grad, expected = rng.standard_normal(x[:, windows[0]].shape), np.zeros_like(x)
    for weight, window in zip(w, windows, strict=True):
        expected[:, window] += weight * grad
    dx, dw = op(fir(taps, spacing, step), inputs=["x", "w"]).backward(*map(device.put, (x, w, grad)))
    assert_allclose(host(dx), expected, 1e-12, 1e-13)
    assert_allclose(host(dw), [(x[:, window] * grad).sum() for window in windows], 1e-12)
