"""One row for each primitive: its derivative, its reference and its lowering."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import expansions, references
from .nodes import ONE, PARAMS, Node, make, where
from .opcodes import Opcode

Rule = Callable[..., Node]
Reference = Callable[..., tuple[Any, ...]]

_LOG_OF_E = {2: 1.4426950408889634, 10: 0.4342944819032518}  # by base


@dataclass(frozen=True)
class Primitive:
    # For each argument, `rule(d, y, *arguments)`: d times the derivative in that argument, where y is the
    # result. No rule subtracts from y, because 1 - y cancels as y nears 1. None: flat.
    rules: tuple[Rule | None, ...]
    # `verify` compares kernels with this, so it shares nothing with the rules.
    # `reference(m, *arguments)` is the
    # textbook value and then each derivative (None: flat), on arrays of the arithmetic `m`.
    reference: Reference | None = None
    # For each argument, the condition under which it reaches the result at all. None: always.
    reaches: tuple[Rule, ...] | None = None
    # The same value from the functions in maths.h. None: it is one of them.
    lowering: Rule | None = None
    # A primitive that only derivatives use, written with the formula language's functions.
    spelling: Rule | None = None
    public: bool = True
    tail: bool = False  # falls to 0 exponentially
    keeps_zero: bool = False  # 0 in the first argument gives 0
    keeps_growth: bool = False  # unbounded, but no faster than a power of the first argument
    costly: bool = False  # worth keeping from one pass over a row to the next, or looking up
    cancels: bool = False  # near some of its zeros, only as exact as a small move of the argument allows


def _same(d: Node, *_: Node) -> Node:
    return d


def _over(d: Node, divisor: Node) -> Node:
    """d / divisor. If d was multiplied by the same param, both steps are left out: they could underflow."""
    if divisor.op in PARAMS and d.op == Opcode.MUL and divisor in d.args:
        return d.args[1] if d.args[0] is divisor else d.args[0]
    return d / divisor


def _times(d: Node, factor: Node) -> Node:
    if d.op == Opcode.DIV and d.args[1] is factor and factor.op == Opcode.NONZERO_PARAM:
        return d.args[0]
    if d.op == Opcode.DIV and d.args[0] is ONE and d.args[1].op == Opcode.NONZERO_PARAM:
        return factor / d.args[1]
    return d * factor


def _rule(derivative: Rule) -> tuple[Rule]:
    return (lambda d, y, x: _times(d, derivative(x, y)),)


def _shared_at_ties(d: Node, _: Node, a: Node, b: Node) -> Node:
    return where(make(Opcode.EQ, a, b), 0.5 * d, d)


def _power_derivative(d: Node, _: Node, a: Node, b: Node) -> Node:
    """b * a ** (b - 1). Under 1/2, b - 1 would round and its power could overflow, so this divides by a."""
    if b.op == Opcode.CONST and (2 * b.value).is_integer():
        return d * (b * make(Opcode.POW, a, b - 1))
    ordinary = (a > 0) & (a < math.inf)
    if b.op == Opcode.CONST and b.value > 0.5:
        # In float32 the number b - 1 would round apart from b itself. Half of b rounds alike.
        power = make(Opcode.POW, a, where(ordinary, b / 2, b - 1))
        return d * (b * where(ordinary, power / a * power, power))
    divides = (b < 0.5) & ordinary
    return d * (b * make(Opcode.POW, a, where(divides, b, b - 1)) / where(divides, a, 1))


def _exponent_derivative(d: Node, _: Node, a: Node, b: Node) -> Node:
    """a ** b * log(a), by way of the power's root: the power may overflow where this does not."""
    factor = make(Opcode.POW, a, where(a > 0, 0.5 * b, b))
    return d * (factor * make(Opcode.LOG, a) * where(a > 0, factor, 1))


def _atan2_derivative(along: Node, across: Node) -> Node:
    """along / (along ** 2 + across ** 2). Any constant scale gives the same, and this one cannot overflow."""
    scale = make(Opcode.STOP_GRADIENT, expansions.larger_size(along, across))
    u, v = along / scale, across / scale
    return u / (u * u + v * v) / scale


def _atan2_reaches(y: Node, x: Node) -> Node:
    size = expansions.larger_size(y, x)
    return make(Opcode.NE, size, 0) & make(Opcode.NE, size, math.inf)


def _log_primitive(base: int) -> Primitive:
    return Primitive(
        (lambda d, y, x: d * _LOG_OF_E[base] / x,),
        lambda m, x: (m.div(m.log(x), m.log(m.cast(base))), m.div(m.div(1, m.log(m.cast(base))), x)),
        keeps_growth=True,
        costly=True,
    )


PRIMITIVES: dict[Opcode, Primitive] = {
    Opcode.ADD: Primitive((_same, _same), lambda m, a, b: (a + b, 1, 1), public=False),
    Opcode.SUB: Primitive((_same, lambda d, *_: -d), lambda m, a, b: (a - b, 1, -1), public=False),
    Opcode.NEG: Primitive(
        (lambda d, *_: -d,), lambda m, x: (-x, -1), public=False, keeps_zero=True, keeps_growth=True
    ),
    Opcode.MUL: Primitive(
        (lambda d, y, a, b: _times(d, b), lambda d, y, a, b: _times(d, a)),
        lambda m, a, b: (a * b, b, a),
        public=False,
    ),
    Opcode.DIV: Primitive(
        (lambda d, y, a, b: _over(d, b), lambda d, y, a, b: -(d * y * y if a is ONE else d * y / b)),
        lambda m, a, b: (m.div(a, b), m.div(1, b), -m.div(m.div(a, b), b)),
        public=False,
        keeps_zero=True,
        keeps_growth=True,
    ),
    Opcode.POW: Primitive(
        (_power_derivative, _exponent_derivative),
        references.power,
        reaches=(lambda a, b: make(Opcode.NE, b, 0), lambda a, b: make(Opcode.NE, a, 0) | (b < 0)),
        public=False,
        costly=True,
    ),
    Opcode.MOD: Primitive(
        (_same, lambda d, y, a, b: -(d * make(Opcode.FLOOR_DIVIDE, a, b))),
        lambda m, a, b: (m.mod(a, b), 1, -m.floor_divide(a, b)),
        keeps_zero=True,
        costly=True,
    ),
    Opcode.FLOOR_DIVIDE: Primitive(
        (None, None), lambda m, a, b: (m.floor_divide(a, b), None, None), keeps_growth=True, costly=True
    ),
    Opcode.ABS: Primitive(
        _rule(lambda x, y: make(Opcode.SIGN, x)),
        lambda m, x: (abs(x), m.sign(x)),
        keeps_zero=True,
        keeps_growth=True,
    ),
    Opcode.SIGN: Primitive((None,), lambda m, x: (m.sign(x), None), keeps_zero=True),
    Opcode.FLOOR: Primitive((None,), lambda m, x: (m.floor(x), None), keeps_growth=True),
    Opcode.ROUND: Primitive((None,), lambda m, x: (m.rint(x), None), keeps_growth=True),
    Opcode.STOP_GRADIENT: Primitive(
        (None,), lambda m, x: (x, None), lowering=lambda x: x, keeps_zero=True, keeps_growth=True
    ),
    Opcode.MINIMUM: Primitive(
        (_shared_at_ties,) * 2,
        lambda m, a, b: references.winner(m, a, b, a < b),
        reaches=(lambda a, b: ~(a > b), lambda a, b: ~(a < b)),
    ),
    Opcode.MAXIMUM: Primitive(
        (_shared_at_ties,) * 2,
        lambda m, a, b: references.winner(m, a, b, a > b),
        reaches=(lambda a, b: ~(a < b), lambda a, b: ~(a > b)),
    ),
    Opcode.CLIP: Primitive(
        (_same,) * 3,
        references.clipped,
        reaches=(
            lambda x, low, high: make(Opcode.GE, x, low) & make(Opcode.LE, x, high),
            lambda x, low, high: (x < low) & (low < high),
            lambda x, low, high: (x > high) | (high < low),
        ),
        lowering=lambda x, low, high: make(Opcode.MINIMUM, make(Opcode.MAXIMUM, x, low), high),
    ),
    Opcode.SQRT: Primitive(
        (lambda d, y, x: 0.5 * d / y,),
        lambda m, x: (m.sqrt(x), m.div(0.5, m.sqrt(x))),
        keeps_zero=True,
        keeps_growth=True,
    ),
    Opcode.RSQRT: Primitive(
        _rule(lambda x, y: -0.5 * y * y * y),
        lambda m, x: (m.div(1, m.sqrt(x)), m.div(-0.5, m.pow(m.sqrt(x), 3))),
    ),
    Opcode.EXP: Primitive(_rule(lambda x, y: y), lambda m, x: (m.exp(x),) * 2, tail=True, costly=True),
    Opcode.EXPM1: Primitive(
        _rule(lambda x, y: make(Opcode.EXP, x)),
        lambda m, x: (m.expm1(x), m.exp(x)),
        keeps_zero=True,
        costly=True,
    ),
    Opcode.LOG: Primitive(
        (lambda d, y, x: d / x,), lambda m, x: (m.log(x), m.div(1, x)), keeps_growth=True, costly=True
    ),
    Opcode.LOG1P: Primitive(
        (lambda d, y, x: d / (1 + x),),
        lambda m, x: (m.log1p(x), m.div(1, 1 + x)),
        keeps_zero=True,
        keeps_growth=True,
        costly=True,
    ),
    Opcode.EXP2: Primitive(
        # From half the power, which stays finite as long as the derivative does.
        _rule(lambda x, y: 2 * expansions.LN2 * make(Opcode.EXP2, x - 1)),
        lambda m, x: (m.pow(2, x), m.log(m.cast(4)) * m.pow(2, x - 1)),
        tail=True,
        costly=True,
    ),
    Opcode.LOG2: _log_primitive(2),
    Opcode.LOG10: _log_primitive(10),
    Opcode.XLOGY: Primitive(
        (lambda d, _, x, y: d * make(Opcode.LOG, y), lambda d, _, x, y: d * (x / y)),
        references.xlogy,
        reaches=(lambda x, y: ~expansions.is_masked_log(x, y),) * 2,
        lowering=lambda x, y: where(
            make(Opcode.EQ, x, 0) & make(Opcode.EQ, y, y), 0, x * make(Opcode.LOG, y)
        ),
        keeps_zero=True,
        keeps_growth=True,
    ),
    Opcode.SIN: Primitive(
        _rule(lambda x, y: make(Opcode.COS, x)),
        lambda m, x: (m.sin(x), m.cos(x)),
        keeps_zero=True,
        costly=True,
    ),
    Opcode.COS: Primitive(
        _rule(lambda x, y: -make(Opcode.SIN, x)), lambda m, x: (m.cos(x), -m.sin(x)), costly=True
    ),
    Opcode.ATAN2: Primitive(
        (lambda d, _, y, x: d * _atan2_derivative(x, y), lambda d, _, y, x: -(d * _atan2_derivative(y, x))),
        references.atan2,
        reaches=(_atan2_reaches,) * 2,
        costly=True,
    ),
    Opcode.ASIN: Primitive(
        _rule(lambda x, y: make(Opcode.RSQRT, expansions.one_minus_square(x))),
        lambda m, x: (m.asin(x), m.div(1, m.sqrt((1 - x) * (1 + x)))),
        lowering=lambda x: make(Opcode.ATAN2, x, make(Opcode.SQRT, expansions.one_minus_square(x))),
        keeps_zero=True,
    ),
    Opcode.ACOS: Primitive(
        _rule(lambda x, y: -make(Opcode.RSQRT, expansions.one_minus_square(x))),
        lambda m, x: (m.acos(x), m.div(-1, m.sqrt((1 - x) * (1 + x)))),
        lowering=lambda x: make(Opcode.ATAN2, make(Opcode.SQRT, expansions.one_minus_square(x)), x),
    ),
    Opcode.SINH: Primitive(
        _rule(lambda x, y: make(Opcode.COSH, x)),
        lambda m, x: (m.sinh(x), m.cosh(x)),
        lowering=lambda x: expansions.sinh_and_cosh(x)[0],
        keeps_zero=True,
    ),
    Opcode.COSH: Primitive(
        _rule(lambda x, y: make(Opcode.SINH, x)),
        lambda m, x: (m.cosh(x), m.sinh(x)),
        lowering=lambda x: expansions.sinh_and_cosh(x)[1],
    ),
    Opcode.ASINH: Primitive(
        _rule(lambda x, y: expansions.asinh_derivative(x)),
        lambda m, x: (m.asinh(x), m.div(1, m.sqrt(1 + x * x))),
        lowering=expansions.asinh,
        keeps_zero=True,
        keeps_growth=True,
    ),
    Opcode.ACOSH: Primitive(
        _rule(lambda x, y: make(Opcode.RSQRT, x - 1) * make(Opcode.RSQRT, x + 1)),
        lambda m, x: (m.acosh(x), m.div(1, m.sqrt(x - 1) * m.sqrt(x + 1))),
        lowering=expansions.acosh,
        keeps_growth=True,
    ),
    Opcode.ATANH: Primitive(
        (lambda d, y, x: d / expansions.one_minus_square(x),),
        lambda m, x: (m.atanh(x), m.div(1, (1 - x) * (1 + x))),
        lowering=expansions.atanh,
        keeps_zero=True,
    ),
    Opcode.LGAMMA: Primitive(
        _rule(lambda x, y: make(Opcode.DIGAMMA, x)),
        lambda m, x: (m.lgamma(x), m.digamma(x)),
        keeps_growth=True,
        costly=True,
        cancels=True,
    ),
    Opcode.DIGAMMA: Primitive(
        _rule(lambda x, y: expansions.trigamma(x)),
        lambda m, x: (m.digamma(x), m.trigamma(x)),
        keeps_growth=True,
        costly=True,
        cancels=True,
    ),
    Opcode.SIN_PI_OVER_PI: Primitive(  # for |x| <= 1/2, so it needs none of sin's argument reduction
        _rule(lambda x, y: make(Opcode.COS, math.pi * x)),
        spelling=lambda x: make(Opcode.SIN, math.pi * x) / math.pi,
        public=False,
        costly=True,
    ),
    Opcode.ERF: Primitive(
        _rule(lambda x, y: expansions.gaussian(x)),
        lambda m, x: (m.erf(x), references.erf_derivative(m, x)),
        keeps_zero=True,
        costly=True,
    ),
    Opcode.ERFC: Primitive(
        _rule(lambda x, y: -expansions.gaussian(x)),
        lambda m, x: (m.erfc(x), -references.erf_derivative(m, x)),
        tail=True,
        costly=True,
    ),
    Opcode.TANH: Primitive(
        _rule(lambda x, y: 4 * make(Opcode.SIGMOID_DERIVATIVE, 2 * x)),
        lambda m, x: (m.tanh(x), m.div(1, m.cosh(x) * m.cosh(x))),
        lowering=expansions.tanh,
        keeps_zero=True,
    ),
    Opcode.SIGMOID: Primitive(
        _rule(lambda x, y: make(Opcode.SIGMOID_DERIVATIVE, x)),
        lambda m, x: (references.logistic(m, x), m.div(0.5, 1 + m.cosh(x))),
        lowering=lambda x: where(
            x < 0, expansions.exp_neg_abs(x) * expansions.sigmoid_abs(x), expansions.sigmoid_abs(x)
        ),
        tail=True,
    ),
    Opcode.SIGMOID_DERIVATIVE: Primitive(
        _rule(lambda x, y: -(y * make(Opcode.TANH, 0.5 * x))),
        lowering=lambda x: expansions.exp_neg_abs(x) * expansions.sigmoid_abs(x) * expansions.sigmoid_abs(x),
        spelling=lambda x: make(Opcode.SIGMOID, x) * make(Opcode.SIGMOID, -x),
        public=False,
        tail=True,
    ),
    Opcode.SOFTPLUS: Primitive(
        _rule(lambda x, y: make(Opcode.SIGMOID, x)),
        lambda m, x: (m.where(x > 0, x, 0) + m.log1p(m.exp(-abs(x))), references.logistic(m, x)),
        lowering=lambda x: where(x < 0, 0, x) + make(Opcode.LOG1P_UNIT, expansions.exp_neg_abs(x)),
        tail=True,
        keeps_growth=True,
    ),
    Opcode.NDTR: Primitive(
        _rule(lambda x, y: make(Opcode.NPDF, x)),
        lambda m, x: (m.ndtr(x), references.normal(m, x)),
        lowering=expansions.ndtr,
        tail=True,
    ),
    Opcode.NPDF: Primitive(
        _rule(lambda x, y: -(x * y)),
        lowering=lambda x: make(Opcode.NORMAL_DENSITY, make(Opcode.ABS, x)),
        spelling=expansions.npdf,
        public=False,
        tail=True,
    ),
    Opcode.LOG_NDTR: Primitive(
        _rule(lambda x, y: make(Opcode.LOG_NDTR_DERIVATIVE, x)),
        references.log_ndtr,
        tail=True,
        keeps_growth=True,
        costly=True,
    ),
    Opcode.LOG_NDTR_DERIVATIVE: Primitive(
        _rule(expansions.log_ndtr_second_derivative),
        spelling=expansions.log_ndtr_derivative,
        public=False,
        tail=True,
        keeps_growth=True,
        costly=True,
    ),
    Opcode.ROUND_TO_BITS: Primitive(
        (None, None, None),
        lambda m, x, step, smallest: (references.round_to_bits(m, x, step, smallest), None, None, None),
        spelling=expansions.round_to_bits,
        public=False,
    ),
    # Functions of maths.h that appear only after lowering, when nothing is differentiated any more.
    **dict.fromkeys(
        [Opcode.EXP_NEGATIVE, Opcode.EXPM1_NEGATIVE, Opcode.NORMAL_TAIL, Opcode.NORMAL_DENSITY],
        Primitive((None,), public=False, costly=True),
    ),
}


def is_costly(node: Node) -> bool:
    return node.op == Opcode.DRAW or (node.op in PRIMITIVES and PRIMITIVES[node.op].costly)
