"""The functions of the formula language on float64 numbers, for the scalar part of an optimiser's step."""

import math

import numpy as np
from numpy import (
    abs,
    clip,
    cos,
    exp,
    expm1,
    floor,
    log,
    log1p,
    maximum,
    minimum,
    sign,
    sin,
    sqrt,
    tanh,
    where,
)
from numpy import power as pow
from numpy import rint as round

__all__ = [
    *(
        "abs",
        "clip",
        "cos",
        "erf",
        "erfc",
        "exp",
        "expm1",
        "floor",
        "log",
        "log1p",
        "maximum",
        "minimum",
        "ndtr",
    ),
    *(
        "pow",
        "round",
        "rsqrt",
        "sigmoid",
        "sign",
        "sin",
        "softplus",
        "sqrt",
        "stop_gradient",
        "tanh",
        "where",
    ),
]

stop_gradient = np.float64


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
