"""One row for each primitive: its derivative, its reference, its limits and how a kernel takes it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .nodes import ONE, Node, make, where

Rule = Callable[..., Node]
Reference = Callable[..., tuple[Any, ...]]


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


def _tail(x: Node) -> Node:
    """exp(-|x|), on which sigmoid, softplus and their slopes all meet."""
    return make("exp", -make("abs", x))


def _peak(x: Node) -> Node:
    """sigmoid(|x|)."""
    return make("div_normal", 1, 1 + _tail(x))


def _tanh(x: Node) -> Node:
    m = make("expm1", -make("abs", 2 * x))
    return make("copysign", make("div_normal", m, 2 + m), x)


def _ndtr(x: Node) -> Node:
    tail = make("normal_tail", make("abs", x))
    return where(x < 0, tail, 1 - tail)


def _gaussian(x: Node) -> Node:
    """The slope of erf."""
    return 2 / math.sqrt(math.pi) * make("exp", -(x * x))


def _logistic(m: Any, x: Any) -> Any:
    return m.div(1, 1 + m.exp(-x))


def _normal(m: Any, x: Any) -> Any:
    return m.div(m.exp(-x * x * 0.5), m.sqrt(2 * m.pi))


def _erf_slope(m: Any, x: Any) -> Any:
    return m.div(2 * m.exp(-x * x), m.sqrt(m.pi))


def _power(m: Any, a: Any, b: Any) -> tuple[Any, ...]:
    y = m.pow(a, b)
    return y, m.where(b == 0, 0, b * m.pow(a, b - 1)), m.where((a == 0) & (b >= 0), 0, y * m.log(a))


def _winner(m: Any, a: Any, b: Any, a_wins: Any) -> tuple[Any, ...]:
    share = m.where(a == b, 0.5, m.where(a_wins, 1, 0))
    return m.where(a_wins | m.isnan(a), a, b), share, 1 - share


def _clipped(m: Any, x: Any, low: Any, high: Any) -> tuple[Any, ...]:
    raised = _winner(m, x, low, x > low)[0]
    chosen = ((x >= low) & (x <= high), (x < low) & (low < high), (x > high) | (high < low))
    return _winner(m, raised, high, raised < high)[0], *(m.where(mask, 1, 0) for mask in chosen)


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
        _power,
        reaches=(lambda a, b: make("ne", b, 0), lambda a, b: make("ne", a, 0) | (b < 0)),
        public=False,
        costly=True,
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
        lambda m, a, b: _winner(m, a, b, a < b),
        reaches=(lambda a, b: ~(a > b), lambda a, b: ~(a < b)),
    ),
    "maximum": Primitive(
        (_shared_at_ties,) * 2,
        lambda m, a, b: _winner(m, a, b, a > b),
        reaches=(lambda a, b: ~(a < b), lambda a, b: ~(a > b)),
    ),
    "clip": Primitive(
        (_same,) * 3,
        _clipped,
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
    "sin": Primitive(
        _slope(lambda x, y: make("cos", x)), lambda m, x: (m.sin(x), m.cos(x)), keeps_zero=True, costly=True
    ),
    "cos": Primitive(_slope(lambda x, y: -make("sin", x)), lambda m, x: (m.cos(x), -m.sin(x)), costly=True),
    "erf": Primitive(
        _slope(lambda x, y: _gaussian(x)),
        lambda m, x: (m.erf(x), _erf_slope(m, x)),
        keeps_zero=True,
        costly=True,
    ),
    "erfc": Primitive(
        _slope(lambda x, y: -_gaussian(x)),
        lambda m, x: (m.erfc(x), -_erf_slope(m, x)),
        tail=True,
        costly=True,
    ),
    "tanh": Primitive(
        _slope(lambda x, y: 4 * make("sigmoid_slope", 2 * x)),
        lambda m, x: (m.tanh(x), m.div(1, m.cosh(x) * m.cosh(x))),
        lowering=_tanh,
        keeps_zero=True,
    ),
    "sigmoid": Primitive(
        _slope(lambda x, y: make("sigmoid_slope", x)),
        lambda m, x: (_logistic(m, x), m.div(0.5, 1 + m.cosh(x))),
        lowering=lambda x: where(x < 0, _tail(x) * _peak(x), _peak(x)),
        tail=True,
    ),
    "sigmoid_slope": Primitive(
        _slope(lambda x, y: -(y * make("tanh", 0.5 * x))),
        lowering=lambda x: _tail(x) * _peak(x) * _peak(x),
        spelling=lambda x: make("sigmoid", x) * make("sigmoid", -x),
        public=False,
        tail=True,
    ),
    "softplus": Primitive(
        _slope(lambda x, y: make("sigmoid", x)),
        lambda m, x: (m.where(x > 0, x, 0) + m.log1p(m.exp(-abs(x))), _logistic(m, x)),
        lowering=lambda x: where(x < 0, 0, x) + make("log1p_unit", _tail(x)),
        tail=True,
        keeps_growth=True,
    ),
    "ndtr": Primitive(
        _slope(lambda x, y: make("npdf", x)),
        lambda m, x: (m.ndtr(x), _normal(m, x)),
        lowering=_ndtr,
        tail=True,
    ),
    "npdf": Primitive(
        _slope(lambda x, y: -(x * y)),
        lowering=lambda x: make("normal_density", make("abs", x)),
        # The density is 0 beyond 40, and an infinite x would make its slope NaN.
        spelling=lambda x: (
            make("exp", -0.5 * make("pow", make("clip", x, -40, 40), 2)) / math.sqrt(2 * math.pi)
        ),
        public=False,
        tail=True,
    ),
    # Functions of maths.h that appear only after lowering, when nothing is differentiated any more.
    **dict.fromkeys(
        ["exp_negative", "expm1_negative", "normal_tail", "normal_density"],
        Primitive((None,), public=False, costly=True),
    ),
}


def is_costly(node: Node) -> bool:
    return node.op in PRIMITIVES and PRIMITIVES[node.op].costly
