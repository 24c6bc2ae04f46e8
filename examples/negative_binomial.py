"""Fits a negative binomial regression to simulated counts, with standard errors from the Hessian.

The likelihood is plain NumPy and SciPy. opkiln supplies its derivatives.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import gammaln

import opkiln as ok

NAMES = ("intercept", "dose", "age", "log(alpha)")
TRUTH = np.array([1.0, 0.5, -0.3, -0.7])


def simulate(rows: int = 2000) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(rows), rng.standard_normal((rows, 2))])
    mean, size = np.exp(design @ TRUTH[:-1]), np.exp(-TRUTH[-1])
    return design, rng.negative_binomial(size, size / (size + mean))


def negative_log_likelihood(params: np.ndarray, design: np.ndarray, counts: np.ndarray) -> float:
    """A count has mean `exp(design @ beta)` and variance `mean + alpha * mean**2`."""
    log_mean, log_size = np.dot(design, params[:-1]), -params[-1]
    size, log_total = np.exp(log_size), np.logaddexp(log_size, log_mean)
    log_coefficient = gammaln(counts + size) - gammaln(size) - gammaln(counts + 1)
    return -np.sum(log_coefficient + size * (log_size - log_total) + counts * (log_mean - log_total))


def fit(design: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The maximum-likelihood estimates and their standard errors."""
    objective, hessian = ok.value_and_grad(negative_log_likelihood), ok.hessian(negative_log_likelihood)
    start = np.zeros(design.shape[1] + 1)
    found = minimize(objective, start, (design, counts), method="trust-exact", jac=True, hess=hessian)
    if not found.success:
        raise RuntimeError(f"the fit did not converge: {found.message}")
    covariance = np.linalg.inv(hessian(found.x, design, counts))
    return found.x, np.sqrt(np.diag(covariance))


def main() -> None:
    print(f"{'':12}{'truth':>10}{'estimate':>10}{'std. error':>12}")
    for name, truth, estimate, error in zip(NAMES, TRUTH, *fit(*simulate()), strict=True):
        print(f"{name:12}{truth:10.4f}{estimate:10.4f}{error:12.4f}")


if __name__ == "__main__":
    main()
