"""The regression example against its peers, and the manual's recipe for JAX."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def regression():
    pytest.importorskip("scipy")
    example = runpy.run_path(str(ROOT / "examples/negative_binomial.py"))
    data = example["simulate"]()
    return *data, *example["fit"](*data)


def test_the_regressions_standard_errors_are_pytorchs(regression):
    torch = pytest.importorskip("torch")
    design, counts, estimates = (torch.tensor(array, dtype=torch.float64) for array in regression[:3])

    def loss(p):
        law = torch.distributions.NegativeBinomial(torch.exp(-p[-1]), logits=design @ p[:-1] + p[-1])
        return -law.log_prob(counts).sum()

    covariance = torch.autograd.functional.hessian(loss, estimates).inverse()
    newton_step = covariance @ torch.autograd.functional.jacobian(loss, estimates)
    assert newton_step.abs().max() < 1e-6
    np.testing.assert_allclose(regression[3], covariance.diag().sqrt(), rtol=1e-6)


@pytest.mark.slow
def test_the_regressions_standard_errors_are_statsmodels(regression):
    design, counts, estimates, errors = regression
    peer = (
        pytest.importorskip("statsmodels.api").NegativeBinomial(counts, design).fit(method="newton", disp=0)
    )
    alpha = peer.params[-1]
    np.testing.assert_allclose(estimates, [*peer.params[:-1], np.log(alpha)], rtol=1e-5)
    np.testing.assert_allclose(errors, [*peer.bse[:-1], peer.bse[-1] / alpha], rtol=1e-5)


@pytest.mark.slow
def test_the_recipe_for_jax_gives_jaxs_own_values():
    jax = pytest.importorskip("jax")
    names = {}
    exec(re.search(r"```python\n(import jax\n.*?)```", (ROOT / "docs/numpy.md").read_text(), re.S)[1], names)
    np.testing.assert_allclose(names["mish"](names["x"]), jax.nn.mish(names["x"]), atol=1e-6)
