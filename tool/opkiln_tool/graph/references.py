"""The longer references of primitives: a textbook value and each derivative, in an arithmetic `m`."""

import math
from typing import Any


def logistic(m: Any, x: Any) -> Any:
    return m.div(1, 1 + m.exp(-x))


def normal(m: Any, x: Any) -> Any:
    return m.div(m.exp(-x * x * 0.5), m.sqrt(2 * m.pi))


def erf_derivative(m: Any, x: Any) -> Any:
    return m.div(2 * m.exp(-x * x), m.sqrt(m.pi))


def power(m: Any, a: Any, b: Any) -> tuple[Any, ...]:
    y = m.pow(a, b)
    return y, m.where(b == 0, 0, b * m.pow(a, b - 1)), m.where((a == 0) & (b >= 0), 0, y * m.log(a))


def winner(m: Any, a: Any, b: Any, a_wins: Any) -> tuple[Any, ...]:
    share = m.where(a == b, 0.5, m.where(a_wins, 1, 0))
    return m.where(a_wins | m.isnan(a), a, b), share, 1 - share


def clipped(m: Any, x: Any, low: Any, high: Any) -> tuple[Any, ...]:
    raised = winner(m, x, low, x > low)[0]
    chosen = ((x >= low) & (x <= high), (x < low) & (low < high), (x > high) | (high < low))
    return winner(m, raised, high, raised < high)[0], *(m.where(mask, 1, 0) for mask in chosen)


def atan2(m: Any, y: Any, x: Any) -> tuple[Any, ...]:
    """The derivatives are 0 at the origin, as in PyTorch, and at infinity, which is their limit."""
    square = x * x + y * y
    flat = (square == 0) | (square == math.inf)
    return m.atan2(y, x), m.where(flat, 0, m.div(x, square)), m.where(flat, 0, m.div(-y, square))


def xlogy(m: Any, x: Any, y: Any) -> tuple[Any, ...]:
    masked = (x == 0) & ((y <= 0) | (y == math.inf))
    return tuple(m.where(masked, 0, part) for part in (x * m.log(y), m.log(y), m.div(x, y)))


def log_ndtr(m: Any, x: Any) -> tuple[Any, ...]:
    """Below -30, where ndtr may underflow, Laplace's continued fraction gives over 130 bits."""
    hazard = -x
    for k in range(20, 0, -1):
        hazard = m.div(k, hazard) - x
    far, lower = x < -30, m.ndtr(x)
    near_value = m.where(x < 0, m.log(lower), m.log1p(-m.ndtr(-x)))
    far_value = -0.5 * x * x - m.log(m.sqrt(2 * m.pi) * abs(hazard))
    return m.where(far, far_value, near_value), m.where(far, hazard, m.div(normal(m, x), lower))


def round_to_bits(m: Any, x: Any, step: Any, smallest: Any) -> Any:
    power = m.pow(m.cast(2), m.floor(m.div(m.log(abs(x)), m.log(m.cast(2)))))
    unit = m.where(abs(x) > smallest, power, smallest) * step
    return m.rint(m.div(x, unit)) * unit
