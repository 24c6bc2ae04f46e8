"""The expression graph. Equal expressions are one object, and are simplified as they are built."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any
from weakref import WeakValueDictionary

REDUCTIONS = ("sum", "max", "min")
COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")
}
FACTS = ("given", "picked", "in_row")  # about an operand: the target knows them without loading it
CONDITIONS = {*COMPARISONS, "and", "or", "not", "truth", *FACTS}


class Level(IntEnum):
    """How often a value changes."""

    UNIFORM = 0
    ROW = 1
    ELEMENT = 2


@dataclass(frozen=True, eq=False)
class Node:
    """An operation on `args`, or a leaf, whose `value` is its number or its name.

    The leaves: `const`, `truth`, `param`, `nonzero_param`, `input`, `slope` (a channel weight), `index`,
    `grad`, `count` (what a loss divides by), `width`, `position`, and `argument` (of a written backward).
    """

    op: str
    args: tuple[Node, ...] = field(repr=False)
    value: Any
    level: Level

    @property
    def is_condition(self) -> bool:
        return self.op in CONDITIONS

    def __add__(self, other: Node | float) -> Node:
        return make("add", self, other)

    def __radd__(self, other: float) -> Node:
        return make("add", other, self)

    def __sub__(self, other: Node | float) -> Node:
        return make("sub", self, other)

    def __rsub__(self, other: float) -> Node:
        return make("sub", other, self)

    def __mul__(self, other: Node | float) -> Node:
        return make("mul", self, other)

    def __rmul__(self, other: float) -> Node:
        return make("mul", other, self)

    def __truediv__(self, other: Node | float) -> Node:
        return make("div", self, other)

    def __rtruediv__(self, other: float) -> Node:
        return make("div", other, self)

    def __neg__(self) -> Node:
        return make("neg", self)

    def __lt__(self, other: Node | float) -> Node:
        return make("lt", self, other)

    def __gt__(self, other: Node | float) -> Node:
        return make("gt", self, other)

    def __and__(self, other: Node) -> Node:
        return make("and", self, other)

    def __or__(self, other: Node) -> Node:
        return make("or", self, other)

    def __invert__(self) -> Node:
        return make("not", self)


_nodes: WeakValueDictionary[tuple[object, ...], Node] = WeakValueDictionary()


def intern(op: str, args: tuple[Node, ...], value: Any, level: Level) -> Node:
    # The hex form tells -0.0 from 0.0, and makes NaN equal to itself.
    key = (op, args, value.hex() if isinstance(value, float) else value, level)
    node = _nodes.get(key)
    if node is None:
        node = _nodes[key] = Node(op, args, value, level)
    return node


def leaf(op: str, value: Any, level: Level) -> Node:
    return intern(op, (), value, level)


def const(number: float) -> Node:
    return leaf("const", float(number), Level.UNIFORM)


def truth(value: bool) -> Node:
    return leaf("truth", value, Level.UNIFORM)


ZERO, ONE, TRUE, FALSE = const(0), const(1), truth(True), truth(False)
WIDTH = leaf("width", "width", Level.UNIFORM)
POSITION = leaf("position", "position", Level.ELEMENT)


def make(op: str, *operands: Node | float) -> Node:
    args = tuple(item if isinstance(item, Node) else const(item) for item in operands)
    simpler = _fold(op, args) or _simplify_logic(op, args) or _simplify_arithmetic(op, args)
    if simpler:
        return simpler
    fixed = Level.ROW if op in REDUCTIONS else {"picked": Level.ELEMENT, "given": Level.UNIFORM}.get(op)
    return intern(op, args, None, max(arg.level for arg in args) if fixed is None else fixed)


def where(condition: Node, taken: Node | float, otherwise: Node | float) -> Node:
    return make("where", condition, taken, otherwise)


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


# Only steps that IEEE 754 fixes to the bit, so that the output is the same on every platform.
_FOLDS: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "neg": operator.neg,
    "abs": abs,
    "sqrt": lambda a: math.nan if a < 0 else math.sqrt(a),
    "stop_gradient": float,
}


def _fold(op: str, args: tuple[Node, ...]) -> Node | None:
    if any(arg.op != "const" for arg in args):
        return None
    numbers = [arg.value for arg in args]
    if op in COMPARISONS:
        return truth(COMPARISONS[op](*numbers))
    return const(_FOLDS[op](*numbers)) if op in _FOLDS else None


def _simplify_logic(op: str, args: tuple[Node, ...]) -> Node | None:
    a, b = args[0], args[-1]
    if op == "not" and a.op in ("truth", "not"):
        return a.args[0] if a.args else truth(not a.value)
    if op in ("and", "or"):
        neutral, decisive = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
        if decisive in args or a is ~b:
            return decisive
        if neutral in args or a is b:
            return b if a is neutral else a
        for one, other in ((a, b), (b, a)):
            if other.op in ("and", "or") and one in other.args:
                return other if other.op == op else one
    if op == "ne" and b is ZERO and a.op == "where" and a.args[1:] == (ONE, ZERO):
        return a.args[0]
    if op == "where":
        if a.op == "truth" or args[1] is b:
            return b if a is FALSE else args[1]
        if a.op == "not":
            return where(a.args[0], b, args[1])
    if op in ("eq", "ne") and POSITION in args and "index" in (a.op, b.op):
        picked = make("picked", b if a is POSITION else a)  # compared as integers, so exact at any width
        return picked if op == "eq" else ~picked
    return None


def _simplify_arithmetic(op: str, args: tuple[Node, ...]) -> Node | None:
    """Only rewrites that round the same: the author's order of operations is the author's stable form."""
    a, b = args[0], args[-1]
    if (op in ("add", "sub") and b is ZERO) or (op in ("mul", "div", "pow") and b is ONE):
        return a
    if (op == "add" and a is ZERO) or (op == "mul" and a is ONE):
        return b
    if op == "pow" and b is ZERO:
        return ONE
    if op in ("neg", "abs") and a.op == "neg":
        return a.args[0] if op == "neg" else make("abs", a.args[0])
    if op in ("mul", "div") and "neg" in (a.op, b.op):
        return -(make(op, -a, b) if a.op == "neg" else make(op, a, -b))
    if op == "mul" and const(-1) in args:
        return -(b if a is const(-1) else a)
    if op in ("add", "sub") and b.op == "neg":
        return make("sub" if op == "add" else "add", a, -b)
    if op == "add" and a.op == "neg":
        return b - a.args[0]
    return None


def remake(node: Node, args: Sequence[Node]) -> Node:
    """The node's operation on other arguments."""
    if all(map(operator.is_, args, node.args)):
        return node
    if node.value is None:
        return make(node.op, *args)
    return intern(node.op, tuple(args), node.value, node.level)


def walk(roots: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """Every node under the roots, arguments first, without looking inside those in `stop`."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if node not in stop:
                stack.extend((arg, False) for arg in reversed(node.args))
    return order


def rewrite(roots: Iterable[Node], rule: Callable[[Node, list[Node]], Node]) -> dict[Node, Node]:
    """What each node becomes under `rule(node, its rewritten arguments)`."""
    done: dict[Node, Node] = {}
    for node in walk(roots):
        done[node] = rule(node, [done[arg] for arg in node.args])
    return done


def count_uses(roots: Sequence[Node], stop: Container[Node] = ()) -> Counter[Node]:
    uses = Counter(roots)
    uses.update(arg for node in walk(roots, stop) if node not in stop for arg in node.args)
    return uses
