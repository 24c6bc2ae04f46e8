"""Functions as graphs of simpler ones: the longer lowerings, derivatives and spellings of primitives.

A lowering needs only the right value. The others are differentiated again, so each branch of theirs is
smooth.
"""

import math

from .nodes import Node, const, make, where
from .opcodes import Opcode

LN2 = 0.6931471805599453
_HUGE = 2.0**30  # from here on 1 + x * x rounds to x * x, in float64 too
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4 and so on


def exp_neg_abs(x: Node) -> Node:
    """exp(-|x|), which sigmoid, softplus and their derivatives share."""
    return make(Opcode.EXP, -make(Opcode.ABS, x))


def sigmoid_abs(x: Node) -> Node:
    """sigmoid(|x|)."""
    return make(Opcode.DIV_NORMAL, 1, 1 + exp_neg_abs(x))


def tanh(x: Node) -> Node:
    m = make(Opcode.EXPM1, -make(Opcode.ABS, 2 * x))
    return make(Opcode.COPYSIGN, make(Opcode.DIV_NORMAL, m, 2 + m), x)


def ndtr(x: Node) -> Node:
    upper = make(Opcode.NORMAL_TAIL, make(Opcode.ABS, x))
    return where(x < 0, upper, 1 - upper)


def gaussian(x: Node) -> Node:
    """The derivative of erf."""
    return 2 / math.sqrt(math.pi) * make(Opcode.EXP, -(x * x))


def npdf(x: Node) -> Node:
    """The density is 0 beyond 40, and an infinite x would make its derivative NaN."""
    return make(Opcode.EXP, -0.5 * make(Opcode.POW, make(Opcode.CLIP, x, -40, 40), 2)) / math.sqrt(
        2 * math.pi
    )


def _mills_terms(x: Node) -> tuple[Node, Node]:
    """For x < -6, npdf(x) / ndtr(x) is first - x, where first is 1 / (second - x), a continued fraction."""
    second = const(0)
    for k in range(22, 1, -1):
        second = k / (second - x)
    return 1 / (second - x), second


def log_ndtr_derivative(x: Node) -> Node:
    """npdf(x) / ndtr(x). Its derivatives cancel as x falls, and those of the continued fraction do not."""
    return where(x < -6, _mills_terms(x)[0] - x, npdf(x) / make(Opcode.NDTR, x))


def log_ndtr_second_derivative(x: Node, slope: Node) -> Node:
    """x + slope cancels as x falls."""
    first, second = _mills_terms(x)
    return where(x < -6, first * (second - first) - 1, -(slope * (x + slope)))


def larger_size(a: Node, b: Node) -> Node:
    return make(Opcode.MAXIMUM, make(Opcode.ABS, a), make(Opcode.ABS, b))


def is_masked_log(x: Node, y: Node) -> Node:
    """Whether xlogy is 0 although log(y) is infinite or undefined."""
    return make(Opcode.EQ, x, 0) & (make(Opcode.LE, y, 0) | make(Opcode.EQ, y, math.inf))


def one_minus_square(x: Node) -> Node:
    """The product keeps the digits near 1, but its derivative would cancel near 0."""
    return where(make(Opcode.ABS, x) < 0.5, 1 - x * x, (1 - x) * (1 + x))


def sinh_and_cosh(x: Node) -> tuple[Node, Node]:
    """For large x both are exp(|x| / 2) ** 2 / 2, since exp(|x|) overflows before they do."""
    size = make(Opcode.ABS, x)
    large = size > 80
    excess = make(Opcode.EXPM1, where(large, 0.5 * size, size))
    power = excess + 1
    far = 0.5 * power * power
    sinh = where(large, far, 0.5 * (excess + excess / power))
    return make(Opcode.COPYSIGN, sinh, x), where(large, far, 0.5 * (power + 1 / power))


def _log1p_or_log_of_twice(excess: Node, x: Node) -> Node:
    """log1p(excess), or log(2 * x) for a huge x, whose square may have overflowed in `excess`."""
    return make(Opcode.LOG1P, where(x > _HUGE, x - 1, excess)) + where(x > _HUGE, LN2, 0)


def asinh(x: Node) -> Node:
    size = make(Opcode.ABS, x)
    excess = size + x * x / (1 + make(Opcode.SQRT, 1 + x * x))
    return make(Opcode.COPYSIGN, _log1p_or_log_of_twice(excess, size), x)


def asinh_derivative(x: Node) -> Node:
    size = make(Opcode.ABS, x)
    return where(size > _HUGE, 1 / size, make(Opcode.RSQRT, 1 + x * x))


def acosh(x: Node) -> Node:
    return where(x < 1, math.nan, _log1p_or_log_of_twice(x - 1 + make(Opcode.SQRT, (x - 1) * (x + 1)), x))


def atanh(x: Node) -> Node:
    size = make(Opcode.ABS, x)
    return make(Opcode.COPYSIGN, 0.5 * make(Opcode.LOG1P, 2 * size / (1 - size)), x)


def trigamma(x: Node) -> Node:
    """Ten steps of the recurrence, then the asymptotic series; for x < 0, the reflection formula.

    Its own derivatives are the higher polygamma functions. The ten exact terms weigh more with each order,
    so the series stays good enough for all of them.
    """
    start = where(x < 0, 1 - x, x)
    inverse, series = 1 / (start + 10), const(_BERNOULLI[-1])
    for number in reversed(_BERNOULLI[:-1]):
        series = series * (inverse * inverse) + number
    terms = (1 / (start + k) for k in reversed(range(10)))
    total = sum(term * term for term in terms) + inverse * inverse * (0.5 + inverse * series) + inverse
    pole = 1 / make(Opcode.SIN_PI_OVER_PI, x - make(Opcode.ROUND, x))
    return where(x < 0, pole * pole - total, total)


def round_to_bits(x: Node, step: Node, smallest: Node) -> Node:
    unit = (
        make(
            Opcode.EXP2,
            make(Opcode.FLOOR, make(Opcode.LOG2, make(Opcode.MAXIMUM, make(Opcode.ABS, x), smallest))),
        )
        * step
    )
    return make(Opcode.ROUND, x / unit) * unit
