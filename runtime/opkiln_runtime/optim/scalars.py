"""The functions of the formula language on float64 numbers, for the scalar part of an optimiser's step."""

import math

import numpy as np

abs, sign, floor, round, sqrt, pow = np.abs, np.sign, np.floor, np.rint, np.sqrt, np.power
exp, expm1, log, log1p, sin, cos, tanh = np.exp, np.expm1, np.log, np.log1p, np.sin, np.cos, np.tanh
where, minimum, maximum, clip, stop_gradient = np.where, np.minimum, np.maximum, np.clip, np.float64


def erf(x: float) -> float:
    return np.float64(math.erf(x))


def erfc(x: float) -> float:
    return np.float64(math.erfc(x))


def ndtr(x: float) -> float:
    return erfc(-x / math.sqrt(2)) / 2


def rsqrt(x: float) -> float:
    return np.float64(1 / sqrt(x))


def softplus(x: float) -> float:
    return np.float64(np.logaddexp(0, x))


def sigmoid(x: float) -> float:
    return np.float64(exp(minimum(x, 0)) / (1 + exp(-abs(x))))
