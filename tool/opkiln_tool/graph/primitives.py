"""One row for each primitive: its derivative, its reference, its limits and how a kernel takes it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import expansions, references
from .nodes import ONE, Node, make, where

Rule = Callable[..., Node]
Reference = Callable[..., tuple[Any, ...]]

_LOG_OF_E = {2: 1.4426950408889634, 10: 0.4342944819032518}  # by base


@dataclass(frozen=True)
class Primitive:
    # For each argument, `rule(d, y, *arguments)`: d times the slope in that argument, where y is the result.
    # No rule subtracts from y, because 1 - y cancels as y nears 1. None: flat.
    rules: tuple[Rule | None, ...]
    # What `verify` holds kernels to, so it shares nothing with the rules: `reference(m, *arguments)` is the
    # textbook value and then each slope (None: flat), on arrays of the arithmetic `m`.
    reference: Reference | None = None
    # For each argument, the condition under which it reaches the result at all. None: always.
    reaches: tuple[Rule, ...] | None = None
    # The same value from the functions in maths.h. None: it is one of them.
    lowering: Rule | None = None
    # A primitive that only derivatives use, in the words of the formula language.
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
    """d / divisor. A slope that was scaled by a param is not scaled and unscaled: that could underflow."""
    if divisor.op.endswith("param") and d.op == "mul" and divisor in d.args:
        return d.args[d.args[0] is divisor]
    return d / divisor


def _times(d: Node, factor: Node) -> Node:
    if d.op == "div" and d.args[1] is factor and factor.op == "nonzero_param":
        return d.args[0]
    if d.op == "div" and d.args[0] is ONE and d.args[1].op == "nonzero_param":
        return factor / d.args[1]
    return d * factor


def _slope(slope: Rule) -> tuple[Rule]:
    return (lambda d, y, x: _times(d, slope(x, y)),)


def _shared_at_ties(d: Node, _: Node, a: Node, b: Node) -> Node:
    return where(make("eq", a, b), 0.5 * d, d)


def _power_slope(d: Node, _: Node, a: Node, b: Node) -> Node:
    """b * a ** (b - 1). Under 1/2, b - 1 would round and its power could overflow, so this divides by a."""
    if b.op == "const" and (2 * b.value).is_integer():
        return d * (b * make("pow", a, b - 1))
    ordinary = (a > 0) & (a < math.inf)
    if b.op == "const" and b.value > 0.5:
        # In float32 the number b - 1 would round apart from b itself. Half of b rounds alike.
        power = make("pow", a, where(ordinary, b / 2, b - 1))
        return d * (b * where(ordinary, power / a * power, power))
    divides = (b < 0.5) & ordinary
    return d * (b * make("pow", a, where(divides, b, b - 1)) / where(divides, a, 1))


def _exponent_slope(d: Node, _: Node, a: Node, b: Node) -> Node:
    """a ** b * log(a), by way of the power's root: the power may overflow where this does not."""
    factor = make("pow", a, where(a > 0, 0.5 * b, b))
    return d * (factor * make("log", a) * where(a > 0, factor, 1))


def _atan2_slope(along: Node, across: Node) -> Node:
    """along / (along ** 2 + across ** 2). Any constant scale gives the same, and this one cannot overflow."""
    scale = make("stop_gradient", expansions.larger_size(along, across))
    u, v = along / scale, across / scale
    return u / (u * u + v * v) / scale


def _atan2_reaches(y: Node, x: Node) -> Node:
    size = expansions.larger_size(y, x)
    return make("ne", size, 0) & make("ne", size, math.inf)


def _log_primitive(base: int) -> Primitive:
    return Primitive(
        (lambda d, y, x: d * _LOG_OF_E[base] / x,),
        lambda m, x: (m.div(m.log(x), m.log(m.cast(base))), m.div(m.div(1, m.log(m.cast(base))), x)),
        keeps_growth=True,
        costly=True,
    )


PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive((_same, _same), lambda m, a, b: (a + b, 1, 1), public=False),
    "sub": Primitive((_same, lambda d, *_: -d), lambda m, a, b: (a - b, 1, -1), public=False),
    "neg": Primitive(
        (lambda d, *_: -d,), lambda m, x: (-x, -1), public=False, keeps_zero=True, keeps_growth=True
    ),
    "mul": Primitive(
        (lambda d, y, a, b: _times(d, b), lambda d, y, a, b: _times(d, a)),
        lambda m, a, b: (a * b, b, a),
        public=False,
    ),
    "div": Primitive(
        (lambda d, y, a, b: _over(d, b), lambda d, y, a, b: -(d * y * y if a is ONE else d * y / b)),
        lambda m, a, b: (m.div(a, b), m.div(1, b), -m.div(m.div(a, b), b)),
        public=False,
        keeps_zero=True,
        keeps_growth=True,
    ),
    "pow": Primitive(
        (_power_slope, _exponent_slope),
        references.power,
        reaches=(lambda a, b: make("ne", b, 0), lambda a, b: make("ne", a, 0) | (b < 0)),
        public=False,
        costly=True,
    ),
    "mod": Primitive(
        (_same, lambda d, y, a, b: -(d * make("floor_divide", a, b))),
        lambda m, a, b: (m.mod(a, b), 1, -m.floor_divide(a, b)),
        keeps_zero=True,
        costly=True,
    ),
    "floor_divide": Primitive(
        (None, None), lambda m, a, b: (m.floor_divide(a, b), None, None), keeps_growth=True, costly=True
    ),
    "abs": Primitive(
        _slope(lambda x, y: make("sign", x)),
        lambda m, x: (abs(x), m.sign(x)),
        keeps_zero=True,
        keeps_growth=True,
    ),
    "sign": Primitive((None,), lambda m, x: (m.sign(x), None), keeps_zero=True),
    "floor": Primitive((None,), lambda m, x: (m.floor(x), None), keeps_growth=True),
    "round": Primitive((None,), lambda m, x: (m.rint(x), None), keeps_growth=True),
    "stop_gradient": Primitive(
        (None,), lambda m, x: (x, None), lowering=lambda x: x, keeps_zero=True, keeps_growth=True
    ),
    "minimum": Primitive(
        (_shared_at_ties,) * 2,
        lambda m, a, b: references.winner(m, a, b, a < b),
        reaches=(lambda a, b: ~(a > b), lambda a, b: ~(a < b)),
    ),
    "maximum": Primitive(
        (_shared_at_ties,) * 2,
        lambda m, a, b: references.winner(m, a, b, a > b),
        reaches=(lambda a, b: ~(a < b), lambda a, b: ~(a > b)),
    ),
    "clip": Primitive(
        (_same,) * 3,
        references.clipped,
        reaches=(
            lambda x, low, high: make("ge", x, low) & make("le", x, high),
            lambda x, low, high: (x < low) & (low < high),
            lambda x, low, high: (x > high) | (high < low),
        ),
        lowering=lambda x, low, high: make("minimum", make("maximum", x, low), high),
    ),
    "sqrt": Primitive(
        (lambda d, y, x: 0.5 * d / y,),
        lambda m, x: (m.sqrt(x), m.div(0.5, m.sqrt(x))),
        keeps_zero=True,
        keeps_growth=True,
    ),
    "rsqrt": Primitive(
        _slope(lambda x, y: -0.5 * y * y * y),
        lambda m, x: (m.div(1, m.sqrt(x)), m.div(-0.5, m.pow(m.sqrt(x), 3))),
    ),
    "exp": Primitive(_slope(lambda x, y: y), lambda m, x: (m.exp(x),) * 2, tail=True, costly=True),
    "expm1": Primitive(
        _slope(lambda x, y: make("exp", x)), lambda m, x: (m.expm1(x), m.exp(x)), keeps_zero=True, costly=True
    ),
    "log": Primitive(
        (lambda d, y, x: d / x,), lambda m, x: (m.log(x), m.div(1, x)), keeps_growth=True, costly=True
    ),
    "log1p": Primitive(
        (lambda d, y, x: d / (1 + x),),
        lambda m, x: (m.log1p(x), m.div(1, 1 + x)),
        keeps_zero=True,
        keeps_growth=True,
        costly=True,
    ),
    "exp2": Primitive(
        # From half the power, which stays finite as long as the derivative does.
        _slope(lambda x, y: 2 * expansions.LN2 * make("exp2", x - 1)),
        lambda m, x: (m.pow(2, x), m.log(m.cast(4)) * m.pow(2, x - 1)),
        tail=True,
        costly=True,
    ),
    "log2": _log_primitive(2),
    "log10": _log_primitive(10),
    "xlogy": Primitive(
        (lambda d, _, x, y: d * make("log", y), lambda d, _, x, y: d * (x / y)),
        references.xlogy,
        reaches=(lambda x, y: ~expansions.is_masked_log(x, y),) * 2,
        lowering=lambda x, y: where(make("eq", x, 0) & make("eq", y, y), 0, x * make("log", y)),
        keeps_zero=True,
        keeps_growth=True,
    ),
    "sin": Primitive(
        _slope(lambda x, y: make("cos", x)), lambda m, x: (m.sin(x), m.cos(x)), keeps_zero=True, costly=True
    ),
    "cos": Primitive(_slope(lambda x, y: -make("sin", x)), lambda m, x: (m.cos(x), -m.sin(x)), costly=True),
    "atan2": Primitive(
        (lambda d, _, y, x: d * _atan2_slope(x, y), lambda d, _, y, x: -(d * _atan2_slope(y, x))),
        references.atan2,
        reaches=(_atan2_reaches,) * 2,
        costly=True,
    ),
    "asin": Primitive(
        _slope(lambda x, y: make("rsqrt", expansions.one_minus_square(x))),
        lambda m, x: (m.asin(x), m.div(1, m.sqrt((1 - x) * (1 + x)))),
        lowering=lambda x: make("atan2", x, make("sqrt", expansions.one_minus_square(x))),
        keeps_zero=True,
    ),
    "acos": Primitive(
        _slope(lambda x, y: -make("rsqrt", expansions.one_minus_square(x))),
        lambda m, x: (m.acos(x), m.div(-1, m.sqrt((1 - x) * (1 + x)))),
        lowering=lambda x: make("atan2", make("sqrt", expansions.one_minus_square(x)), x),
    ),
    "sinh": Primitive(
        _slope(lambda x, y: make("cosh", x)),
        lambda m, x: (m.sinh(x), m.cosh(x)),
        lowering=lambda x: expansions.sinh_and_cosh(x)[0],
        keeps_zero=True,
    ),
    "cosh": Primitive(
        _slope(lambda x, y: make("sinh", x)),
        lambda m, x: (m.cosh(x), m.sinh(x)),
        lowering=lambda x: expansions.sinh_and_cosh(x)[1],
    ),
    "asinh": Primitive(
        _slope(lambda x, y: expansions.asinh_slope(x)),
        lambda m, x: (m.asinh(x), m.div(1, m.sqrt(1 + x * x))),
        lowering=expansions.asinh,
        keeps_zero=True,
        keeps_growth=True,
    ),
    "acosh": Primitive(
        _slope(lambda x, y: make("rsqrt", x - 1) * make("rsqrt", x + 1)),
        lambda m, x: (m.acosh(x), m.div(1, m.sqrt(x - 1) * m.sqrt(x + 1))),
        lowering=expansions.acosh,
        keeps_growth=True,
    ),
    "atanh": Primitive(
        (lambda d, y, x: d / expansions.one_minus_square(x),),
        lambda m, x: (m.atanh(x), m.div(1, (1 - x) * (1 + x))),
        lowering=expansions.atanh,
        keeps_zero=True,
    ),
    "lgamma": Primitive(
        _slope(lambda x, y: make("digamma", x)),
        lambda m, x: (m.lgamma(x), m.digamma(x)),
        keeps_growth=True,
        costly=True,
        cancels=True,
    ),
    "digamma": Primitive(
        _slope(lambda x, y: expansions.trigamma(x)),
        lambda m, x: (m.digamma(x), m.trigamma(x)),
        keeps_growth=True,
        costly=True,
        cancels=True,
    ),
    "sin_pi_over_pi": Primitive(  # for |x| <= 1/2, so it needs none of sin's argument reduction
        _slope(lambda x, y: make("cos", math.pi * x)),
        spelling=lambda x: make("sin", math.pi * x) / math.pi,
        public=False,
        costly=True,
    ),
    "erf": Primitive(
        _slope(lambda x, y: expansions.gaussian(x)),
        lambda m, x: (m.erf(x), references.erf_slope(m, x)),
        keeps_zero=True,
        costly=True,
    ),
    "erfc": Primitive(
        _slope(lambda x, y: -expansions.gaussian(x)),
        lambda m, x: (m.erfc(x), -references.erf_slope(m, x)),
        tail=True,
        costly=True,
    ),
    "tanh": Primitive(
        _slope(lambda x, y: 4 * make("sigmoid_slope", 2 * x)),
        lambda m, x: (m.tanh(x), m.div(1, m.cosh(x) * m.cosh(x))),
        lowering=expansions.tanh,
        keeps_zero=True,
    ),
    "sigmoid": Primitive(
        _slope(lambda x, y: make("sigmoid_slope", x)),
        lambda m, x: (references.logistic(m, x), m.div(0.5, 1 + m.cosh(x))),
        lowering=lambda x: where(x < 0, expansions.tail(x) * expansions.peak(x), expansions.peak(x)),
        tail=True,
    ),
    "sigmoid_slope": Primitive(
        _slope(lambda x, y: -(y * make("tanh", 0.5 * x))),
        lowering=lambda x: expansions.tail(x) * expansions.peak(x) * expansions.peak(x),
        spelling=lambda x: make("sigmoid", x) * make("sigmoid", -x),
        public=False,
        tail=True,
    ),
    "softplus": Primitive(
        _slope(lambda x, y: make("sigmoid", x)),
        lambda m, x: (m.where(x > 0, x, 0) + m.log1p(m.exp(-abs(x))), references.logistic(m, x)),
        lowering=lambda x: where(x < 0, 0, x) + make("log1p_unit", expansions.tail(x)),
        tail=True,
        keeps_growth=True,
    ),
    "ndtr": Primitive(
        _slope(lambda x, y: make("npdf", x)),
        lambda m, x: (m.ndtr(x), references.normal(m, x)),
        lowering=expansions.ndtr,
        tail=True,
    ),
    "npdf": Primitive(
        _slope(lambda x, y: -(x * y)),
        lowering=lambda x: make("normal_density", make("abs", x)),
        spelling=expansions.npdf,
        public=False,
        tail=True,
    ),
    "log_ndtr": Primitive(
        _slope(lambda x, y: make("log_ndtr_slope", x)),
        references.log_ndtr,
        tail=True,
        keeps_growth=True,
        costly=True,
    ),
    "log_ndtr_slope": Primitive(
        _slope(lambda x, y: -(y * (x + y))),
        spelling=expansions.log_ndtr_slope,
        public=False,
        tail=True,
        keeps_growth=True,
        costly=True,
    ),
    "round_to_bits": Primitive(
        (None, None, None),
        lambda m, x, step, smallest: (references.round_to_bits(m, x, step, smallest), None, None, None),
        spelling=expansions.round_to_bits,
        public=False,
    ),
    # Functions of maths.h that appear only after lowering, when nothing is differentiated any more.
    **dict.fromkeys(
        ["exp_negative", "expm1_negative", "normal_tail", "normal_density"],
        Primitive((None,), public=False, costly=True),
    ),
}


def is_costly(node: Node) -> bool:
    return node.op == "draw" or (node.op in PRIMITIVES and PRIMITIVES[node.op].costly)
