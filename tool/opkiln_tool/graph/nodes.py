"""The expression graph. Equal expressions are one object, and are simplified as they are built."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

REDUCTIONS = ("sum", "max", "min")
COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")
}
_QUERIES = ("given", "picked", "in_row", "key", "counter", "access")
MOVEMENTS = ("take", "put", "join", "fold")
_CONDITIONS = {*COMPARISONS, "and", "or", "not", "truth", "given", "picked", "in_row", "covers"}
# Whole numbers in, a whole number out.
KEEP_WHOLE = {
    "add",
    "sub",
    "mul",
    "neg",
    "abs",
    "minimum",
    "maximum",
    "mod",
    "floor_divide",
    "where",
    "take",
    "join",
}


class DType(Enum):
    BOOL = auto()
    REAL = auto()  # in the call's precision
    WHOLE = auto()  # a whole number, held as a REAL
    EXACT = auto()  # a whole number, held in float64 whatever the call's precision
    BITS = auto()  # the random generator's key or counter


class Axes(NamedTuple):
    """What a value varies over: from row to row, and along a row of some length."""

    rows: bool
    length: Node | None

    @property
    def rank(self) -> int:
        """0 if it is uniform, 1 if it has one value for each row, and 2 if it varies along the row."""
        return 2 if self.length else int(self.rows)


@dataclass(frozen=True, eq=False)
class Node:
    """An operation on `args`, or a leaf.

    `value` is a leaf's name or number, a reduction's length, a movement's windows or a written backward.
    """

    op: str
    args: tuple[Node, ...] = field(repr=False)
    value: Any
    axes: Axes
    dtype: DType

    @property
    def is_condition(self) -> bool:
        return self.dtype is DType.BOOL

    @property
    def is_uniform(self) -> bool:
        return self.axes == UNIFORM

    @property
    def length(self) -> Node | None:
        """That of its row, or None if it does not vary along the row."""
        return self.axes.length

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


def intern(op: str, args: tuple[Node, ...], value: Any, axes: Axes, dtype: DType | None = None) -> Node:
    dtype = dtype or _dtype(op, args)
    # The hex form tells -0.0 from 0.0, and makes NaN equal to itself.
    key = (op, args, value.hex() if isinstance(value, float) else value, axes, dtype)
    node = _nodes.get(key)
    if node is None:
        node = _nodes[key] = Node(op, args, value, axes, dtype)
    return node


def _dtype(op: str, args: tuple[Node, ...]) -> DType:
    if op in _CONDITIONS:
        return DType.BOOL
    if op in ("key", "counter"):
        return DType.BITS
    given = {arg.dtype for arg in args} - {DType.BOOL}
    if op == "exact" or (DType.EXACT in given and op not in ("draw", "real")):
        return DType.EXACT
    return DType.WHOLE if op == "whole" or (op in KEEP_WHOLE and given == {DType.WHOLE}) else DType.REAL


def leaf(op: str, value: Any, axes: Axes, dtype: DType | None = None) -> Node:
    return intern(op, (), value, axes, dtype)


def const(number: float) -> Node:
    return leaf("const", float(number), UNIFORM, DType.WHOLE if float(number).is_integer() else DType.REAL)


def truth(value: bool) -> Node:
    return leaf("truth", value, UNIFORM)


UNIFORM, PER_ROW = Axes(rows=False, length=None), Axes(rows=True, length=None)
ZERO, ONE, TRUE, FALSE = const(0), const(1), truth(True), truth(False)
# The length of every row in an op that takes no parts of rows.
WIDTH = leaf("width", "width", UNIFORM, DType.WHOLE)
FULL = Axes(rows=True, length=WIDTH)


def position(length: Node) -> Node:
    return leaf("position", "position", Axes(rows=False, length=length), DType.WHOLE)


def size(length: Node) -> Node:
    """A length as a number in a formula. A kernel is told it, and does not compute it."""
    return length if length is WIDTH or length.op == "const" else leaf("size", length, UNIFORM, DType.WHOLE)


def members(length: Node | None) -> frozenset[Node]:
    """The lengths that meet in this one. Two lengths with the same members are equal in every call."""
    return frozenset(() if length is None else length.args if length.op == "meet" else [length])


def meet(*lengths: Node | None) -> Node | None:
    """The length of a step on values of these lengths. In a call they must be equal, or 1."""
    given = [length for length in lengths if length]
    parts = dict.fromkeys(
        part for length in given for part in (length.args if length.op == "meet" else [length])
    )
    if len(parts) > 1:
        parts.pop(ONE, None)
    if len(parts) < 2:
        return next(iter(parts), None)
    widest = max(given, key=lambda length: len(members(length)))
    return widest if members(widest) == parts.keys() else intern("meet", tuple(parts), None, UNIFORM)


def broadcast(*nodes: Node) -> Axes:
    return Axes(any(node.axes.rows for node in nodes), meet(*(node.length for node in nodes)))


def make(op: str, *operands: Node | float) -> Node:
    """An elementwise step."""
    args = tuple(item if isinstance(item, Node) else const(item) for item in operands)
    simpler = _fold(op, args) or _simplify_logic(op, args) or _simplify_arithmetic(op, args)
    return simpler or intern(op, args, None, {"given": UNIFORM, "picked": FULL}.get(op) or broadcast(*args))


def reduction(op: str, term: Node, length: Node) -> Node:
    """The sum, max or min of `term`, broadcast to a row of that length."""
    return intern(op, (term,), length, PER_ROW)


def is_query(node: Node) -> bool:
    """Whether a target answers it directly, without its arguments' values."""
    return node.op in _QUERIES or (node.op == "exact" and not node.args[0].args)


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
    if op == "ne" and b is ZERO and a.op == "where" and a.args[2] is ZERO and a.args[1].dtype is DType.WHOLE:
        return a.args[0] & make("ne", a.args[1], 0)
    if op == "where":
        if a.op == "truth" or args[1] is b:
            return b if a is FALSE else args[1]
        if a.op == "not":
            return where(a.args[0], b, args[1])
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
    return intern(node.op, tuple(args), node.value, node.axes)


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


def substitute(roots: Iterable[Node], values: Mapping[Node, Node]) -> dict[Node, Node]:
    return rewrite(roots, lambda node, args: values.get(node) or remake(node, args))


def count_uses(roots: Sequence[Node], stop: Container[Node] = ()) -> Counter[Node]:
    uses = Counter(roots)
    uses.update(arg for node in walk(roots, stop) if node not in stop for arg in node.args)
    return uses
