"""A written backward that is true changes no derivative: each formula is compared with its derived twin."""

import numpy as np
import pytest
from formula_reference import package

import opkiln as ok

WRITTEN = {
    "centre": {"formula": "x - mean(x)", "backward": {"x": "grad - mean(grad)"}},
    "ramp": {"formula": "where(x > 0, x, 0)", "backward": {"x": "grad * (x > 0)"}},
    "lift": {"formula": "sqrt(x) + mean(x)", "backward": {"x": "0.5 * grad / sqrt(x) + mean(grad)"}},
    "wave": {"inputs": ["a", "b"], "formula": "a * sin(b)", "backward": {"b": "grad * a * cos(b)"}},
    "gate": {"inputs": ["a", "b"], "formula": "a if b > 0 else 1", "backward": {"b": "0"}},
}
DERIVED = {name: op | {"backward": {}} for name, op in WRITTEN.items()}
FORMULAS = {
    "a row op under a branch": "relu(centre(x * x)) ** 3 + where(x > 0, lift(x) ** 3, x)",
    "a branch inside the op": "ramp(log(x)) ** 3 + x * sqrt(ramp(x)) + x * gate(sqrt(x), x)",
    "per-row arguments": "x * wave(position, mean(x)) + x * wave(max(x), position) ** 2",
    "a per-row result": "sin(lift(mean(x * x)))",
    "a row that is not taken": "where(min(x) > 0 and x > 1, lift(log(x) + 3) ** 2, x)",
    "a row op inside another": "relu(centre(ramp(centre(x)) ** 2)) ** 2",
    "a constant part before a row op": "x * sqrt(relu(centre(relu(x - 1))))",
    "a branch on each side": "where(x > 0, sin(centre(where(x < 1, x * x, 0))), 0)",
    "a per-row value under a branch": "where(x > 0, wave(mean(x), max(x)) ** 2 * x, 0)",
}
X = np.array([[-1.3, 0.4, 1.7, 2.2], [-0.6, -0.2, -1.1, -0.9], [0.3, 1.2, 0.7, 1.9]])
WEIGHTS = np.cos(np.arange(12.0)).reshape(X.shape)


def on_tape(ops, order):
    def total(x, depth):
        y = ok.grad(total)(x, depth - 1) if depth else ops.twin(x)
        return (y * (WEIGHTS + depth if y.ndim == 2 else WEIGHTS[:, 0])).sum()

    return ok.grad(total)(X, order - 1)


def through_torch(ops, order):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, requires_grad=True)
    y = ops.torch.twin(x)
    for depth in range(order):
        weights = torch.tensor(WEIGHTS + depth if y.ndim == 2 else WEIGHTS[:, 0])
        (y,) = torch.autograd.grad(y, x, weights, create_graph=True)
    return y.detach().numpy()


@pytest.mark.parametrize(
    "formula",
    [
        pytest.param(" + ".join([*FORMULAS.values()][:3]), id="the first three together"),
        *(pytest.param(formula, id=name, marks=pytest.mark.slow) for name, formula in FORMULAS.items()),
    ],
)
@pytest.mark.parametrize("derivative", [on_tape, through_torch])
def test_three_derivatives_are_those_of_the_derived_backward(formula, derivative):
    written, derived = (package({**helpers, "twin": formula}) for helpers in (WRITTEN, DERIVED))
    np.testing.assert_allclose(written.twin(X), derived.twin(X), rtol=1e-13, strict=True)
    for order in (1, 2, 3):
        expected = on_tape(derived, order)
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(derivative(written, order), expected, rtol=1e-10, atol=1e-10)


def test_an_index_is_not_checked_where_an_inlined_op_drops_its_pick():
    inputs = ["x", {"name": "k", "kind": "index"}]
    f = package({**WRITTEN, "f": {"inputs": inputs, "formula": "gate(pick(x, k), k + 1)"}}).f
    assert f(X, np.array([1, -1, 0])).tolist() == [0.4, 1, 0.3]
