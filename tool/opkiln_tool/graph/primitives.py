"""One row for each primitive: how it is differentiated, how it behaves at infinity, how a kernel takes it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from .nodes import ONE, Node, make, where

Rule = Callable[..., Node]


@dataclass(frozen=True)
class Primitive:
    # For each argument, `rule(d, y, *arguments)`: d times the slope in that argument, where y is the result.
    # No rule subtracts from y, because 1 - y cancels as y nears 1. None: flat.
    rules: tuple[Rule | None, ...]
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
    costly: bool = False  # worth keeping from one pass over a row to the next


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


PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive((_same, _same), public=False),
    "sub": Primitive((_same, lambda d, *_: -d), public=False),
    "neg": Primitive((lambda d, *_: -d,), public=False, keeps_zero=True, keeps_growth=True),
    "mul": Primitive((lambda d, y, a, b: _times(d, b), lambda d, y, a, b: _times(d, a)), public=False),
    "div": Primitive(
        (lambda d, y, a, b: _over(d, b), lambda d, y, a, b: -(d * y * y if a is ONE else d * y / b)),
        public=False,
        keeps_zero=True,
        keeps_growth=True,
    ),
    "pow": Primitive(
        (lambda d, y, a, b: d * (b * make("pow", a, b - 1)), lambda d, y, a, b: d * (y * make("log", a))),
        reaches=(lambda a, b: make("ne", b, 0), lambda a, b: make("ne", a, 0) | (b < 0)),
        public=False,
        costly=True,
    ),
    "abs": Primitive(_slope(lambda x, y: make("sign", x)), keeps_zero=True, keeps_growth=True),
    "sign": Primitive((None,), keeps_zero=True),
    "floor": Primitive((None,), keeps_growth=True),
    "round": Primitive((None,), keeps_growth=True),
    "stop_gradient": Primitive((None,), lowering=lambda x: x, keeps_zero=True, keeps_growth=True),
    "minimum": Primitive((_shared_at_ties,) * 2, reaches=(lambda a, b: ~(a > b), lambda a, b: ~(a < b))),
    "maximum": Primitive((_shared_at_ties,) * 2, reaches=(lambda a, b: ~(a < b), lambda a, b: ~(a > b))),
    "clip": Primitive(
        (_same,) * 3,
        reaches=(
            lambda x, low, high: make("ge", x, low) & make("le", x, high),
            lambda x, low, high: (x < low) & (low < high),
            lambda x, low, high: (x > high) | (high < low),
        ),
        lowering=lambda x, low, high: make("minimum", make("maximum", x, low), high),
    ),
    "sqrt": Primitive((lambda d, y, x: 0.5 * d / y,), keeps_zero=True, keeps_growth=True),
    "rsqrt": Primitive(_slope(lambda x, y: -0.5 * y * y * y)),
    "exp": Primitive(_slope(lambda x, y: y), tail=True, costly=True),
    "expm1": Primitive(_slope(lambda x, y: make("exp", x)), keeps_zero=True, costly=True),
    "log": Primitive((lambda d, y, x: d / x,), keeps_growth=True, costly=True),
    "log1p": Primitive((lambda d, y, x: d / (1 + x),), keeps_zero=True, keeps_growth=True, costly=True),
    "sin": Primitive(_slope(lambda x, y: make("cos", x)), keeps_zero=True, costly=True),
    "cos": Primitive(_slope(lambda x, y: -make("sin", x)), costly=True),
    "erf": Primitive(_slope(lambda x, y: _gaussian(x)), keeps_zero=True, costly=True),
    "erfc": Primitive(_slope(lambda x, y: -_gaussian(x)), tail=True, costly=True),
    "tanh": Primitive(_slope(lambda x, y: 4 * make("sigmoid_slope", 2 * x)), lowering=_tanh, keeps_zero=True),
    "sigmoid": Primitive(
        _slope(lambda x, y: make("sigmoid_slope", x)),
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
        lowering=lambda x: where(x < 0, 0, x) + make("log1p_unit", _tail(x)),
        tail=True,
        keeps_growth=True,
    ),
    "ndtr": Primitive(_slope(lambda x, y: make("npdf", x)), lowering=_ndtr, tail=True),
    "npdf": Primitive(
        _slope(lambda x, y: -(x * y)),
        lowering=lambda x: make("normal_density", make("abs", x)),
        spelling=lambda x: make("exp", -0.5 * x * x) / math.sqrt(2 * math.pi),
        public=False,
        tail=True,
    ),
    # Functions of maths.h that appear only after lowering, when nothing is differentiated any more.
    **dict.fromkeys(
        ["exp_negative", "expm1_negative", "normal_tail", "normal_density"],
        Primitive((None,), public=False, costly=True),
    ),
}
