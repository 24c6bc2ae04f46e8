"""The functions of the formula language on float64 numbers, for the scalar part of an optimiser's step.

A function that is not defined here is NumPy's of that name.
"""

import math
from collections.abc import Callable

import numpy as np

stop_gradient = np.float64


def __getattr__(name: str) -> Callable[..., float]:
    if name.startswith("_"):  # NumPy's __path__ would make this module a package
        raise AttributeError(name)
    function: Callable[..., float] = globals().setdefault(name, getattr(np, name))
    return function


def erf(x: float) -> float:
    return np.float64(math.erf(x))


def erfc(x: float) -> float:
    return np.float64(math.erfc(x))


def ndtr(x: float) -> float:
    return erfc(-x / math.sqrt(2)) / 2


def log_ndtr(x: float) -> float:
    if x < -30:  # ndtr soon underflows, and Laplace's continued fraction converges quickly
        hazard = -x
        for k in range(8, 0, -1):
            hazard = k / hazard - x
        return np.float64(-0.5 * x * x - np.log(math.sqrt(2 * math.pi) * hazard))
    return np.float64(np.log(ndtr(x)) if x < 0 else np.log1p(-ndtr(-x)))


def rsqrt(x: float) -> float:
    return np.float64(1 / np.sqrt(x))


def softplus(x: float) -> float:
    return np.float64(np.logaddexp(0, x))


def sigmoid(x: float) -> float:
    return np.float64(np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))))


def xlogy(x: float, y: float) -> float:
    return np.float64(0 if x == 0 and y == y else x * np.log(y))


def lgamma(x: float) -> float:
    try:
        value = math.lgamma(x)
    except (ValueError, OverflowError):  # a pole, or past the largest float
        value = math.inf
    if 0 < abs(value) < 0.05:  # Python's loses its digits near a zero
        import mpmath

        value = float(mpmath.loggamma(x).real)
    return np.float64(value)


def digamma(x: float) -> float:
    if x < 0:
        offset = x - np.rint(x)
        return digamma(1 - x) - math.pi / math.tan(math.pi * offset) if offset else np.float64(math.nan)
    if x == 0:
        return np.float64(math.copysign(math.inf, -x))
    # Twenty steps of the recurrence, then the asymptotic series.
    far = float(x) + 20
    u = 1 / (far * far)
    series = u * (1 / 12 - u * (1 / 120 - u * (1 / 252 - u * (1 / 240 - u / 132))))
    return np.float64(math.fsum([math.log(far), -0.5 / far, -series, *(-1 / (x + k) for k in range(20))]))
