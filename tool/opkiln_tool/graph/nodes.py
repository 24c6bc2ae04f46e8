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

from .opcodes import Opcode

REDUCTIONS = (Opcode.SUM, Opcode.MAX, Opcode.MIN)
COMPARISONS: dict[Opcode, Callable[[float, float], bool]] = {
    Opcode(name): getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")
}
_QUERIES = (
    Opcode.GIVEN,
    Opcode.PICKED,
    Opcode.LOAD_PICKED,
    Opcode.IN_ROW,
    Opcode.KEY,
    Opcode.COUNTER,
    Opcode.ACCESS,
    Opcode.ELEMENTS,
)
PARAMS = frozenset({Opcode.PARAM, Opcode.NONZERO_PARAM})
BY_INDEX = (Opcode.GATHER, Opcode.SCATTER)  # their arguments are a row and its indices
MOVEMENTS = (Opcode.TAKE, Opcode.PUT, Opcode.JOIN, Opcode.FOLD, *BY_INDEX)
_CONDITIONS = {
    *COMPARISONS,
    Opcode.AND,
    Opcode.OR,
    Opcode.NOT,
    Opcode.TRUTH,
    Opcode.GIVEN,
    Opcode.PICKED,
    Opcode.IN_ROW,
    Opcode.COVERS,
}
# Whole numbers in, a whole number out.
KEEP_WHOLE = {
    Opcode.ADD,
    Opcode.SUB,
    Opcode.MUL,
    Opcode.NEG,
    Opcode.ABS,
    Opcode.MINIMUM,
    Opcode.MAXIMUM,
    Opcode.CLIP,
    Opcode.MOD,
    Opcode.FLOOR_DIVIDE,
    Opcode.FLOOR,
    Opcode.ROUND,
    Opcode.STOP_GRADIENT,
    Opcode.WHERE,
    Opcode.TAKE,
    Opcode.JOIN,
    Opcode.GATHER,
}


class DType(Enum):
    BOOL = auto()
    REAL = auto()  # in the call's precision
    WHOLE = auto()  # a whole number, held as a REAL
    EXACT = auto()  # a whole number, held in float64 whatever the call's precision
    BITS = auto()  # the random generator's key or counter, or where a row is in memory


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
    For a gather or a scatter it is the length of the row that is indexed.
    """

    op: Opcode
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
        """The length of its row, or None if it does not vary along the row."""
        return self.axes.length

    def __add__(self, other: Node | float) -> Node:
        return make(Opcode.ADD, self, other)

    def __radd__(self, other: float) -> Node:
        return make(Opcode.ADD, other, self)

    def __sub__(self, other: Node | float) -> Node:
        return make(Opcode.SUB, self, other)

    def __rsub__(self, other: float) -> Node:
        return make(Opcode.SUB, other, self)

    def __mul__(self, other: Node | float) -> Node:
        return make(Opcode.MUL, self, other)

    def __rmul__(self, other: float) -> Node:
        return make(Opcode.MUL, other, self)

    def __truediv__(self, other: Node | float) -> Node:
        return make(Opcode.DIV, self, other)

    def __rtruediv__(self, other: float) -> Node:
        return make(Opcode.DIV, other, self)

    def __neg__(self) -> Node:
        return make(Opcode.NEG, self)

    def __lt__(self, other: Node | float) -> Node:
        return make(Opcode.LT, self, other)

    def __gt__(self, other: Node | float) -> Node:
        return make(Opcode.GT, self, other)

    def __and__(self, other: Node) -> Node:
        return make(Opcode.AND, self, other)

    def __or__(self, other: Node) -> Node:
        return make(Opcode.OR, self, other)

    def __invert__(self) -> Node:
        return make(Opcode.NOT, self)


_nodes: WeakValueDictionary[tuple[object, ...], Node] = WeakValueDictionary()


def intern(op: Opcode, args: tuple[Node, ...], value: Any, axes: Axes, dtype: DType | None = None) -> Node:
    dtype = dtype or _dtype(op, args)
    # The hex form tells -0.0 from 0.0, and makes NaN equal to itself.
    key = (op, args, value.hex() if isinstance(value, float) else value, axes, dtype)
    node = _nodes.get(key)
    if node is None:
        node = _nodes[key] = Node(op, args, value, axes, dtype)
    return node


def _dtype(op: Opcode, args: tuple[Node, ...]) -> DType:
    if op in _CONDITIONS:
        return DType.BOOL
    if op in (Opcode.KEY, Opcode.COUNTER):
        return DType.BITS
    given = {arg.dtype for arg in (args[:1] if op in BY_INDEX else args)} - {DType.BOOL}
    if op == Opcode.EXACT or (DType.EXACT in given and op not in (Opcode.DRAW, Opcode.REAL)):
        return DType.EXACT
    return DType.WHOLE if op == Opcode.WHOLE or (op in KEEP_WHOLE and given == {DType.WHOLE}) else DType.REAL


def leaf(op: Opcode, value: Any, axes: Axes, dtype: DType | None = None) -> Node:
    return intern(op, (), value, axes, dtype)


def const(number: float) -> Node:
    return leaf(
        Opcode.CONST, float(number), UNIFORM, DType.WHOLE if float(number).is_integer() else DType.REAL
    )


def truth(value: bool) -> Node:
    return leaf(Opcode.TRUTH, value, UNIFORM)


UNIFORM, PER_ROW = Axes(rows=False, length=None), Axes(rows=True, length=None)
ZERO, ONE, TRUE, FALSE = const(0), const(1), truth(True), truth(False)
# The length of every row in an op that takes no parts of rows.
WIDTH = leaf(Opcode.WIDTH, "width", UNIFORM, DType.WHOLE)
FULL = Axes(rows=True, length=WIDTH)


def position(length: Node) -> Node:
    return leaf(Opcode.POSITION, "position", Axes(rows=False, length=length), DType.WHOLE)


def size(length: Node) -> Node:
    """A length as a number in a formula. A kernel gets it as an argument."""
    return (
        length
        if length is WIDTH or length.op == Opcode.CONST
        else leaf(Opcode.SIZE, length, UNIFORM, DType.WHOLE)
    )


def members(length: Node | None) -> frozenset[Node]:
    """The lengths that meet in this one. Two lengths with the same members are equal in every call."""
    return frozenset(() if length is None else length.args if length.op == Opcode.MEET else [length])


def meet(*lengths: Node | None) -> Node | None:
    """The length of a step on values of these lengths. In a call they must be equal, or 1."""
    given = [length for length in lengths if length]
    parts = dict.fromkeys(
        part for length in given for part in (length.args if length.op == Opcode.MEET else [length])
    )
    if len(parts) > 1:
        parts.pop(ONE, None)
    if len(parts) < 2:
        return next(iter(parts), None)
    widest = max(given, key=lambda length: len(members(length)))
    return widest if members(widest) == parts.keys() else intern(Opcode.MEET, tuple(parts), None, UNIFORM)


def broadcast(*nodes: Node) -> Axes:
    return Axes(any(node.axes.rows for node in nodes), meet(*(node.length for node in nodes)))


def make(op: Opcode, *operands: Node | float) -> Node:
    """An elementwise step."""
    args = tuple(item if isinstance(item, Node) else const(item) for item in operands)
    simpler = _fold(op, args) or _simplify_logic(op, args) or _simplify_arithmetic(op, args)
    return simpler or intern(
        op, args, None, {Opcode.GIVEN: UNIFORM, Opcode.PICKED: FULL}.get(op) or broadcast(*args)
    )


def reduction(op: Opcode, term: Node, length: Node) -> Node:
    """The sum, max or min of `term`, broadcast to a row of that length."""
    return intern(op, (term,), length, PER_ROW)


def is_query(node: Node) -> bool:
    """Whether it is a method of the kernel's `Row` or `At`, which needs no values of its arguments."""
    if node.op == Opcode.EXACT:  # of a leaf, unless that has a value for each element
        [value] = node.args
        return not (value.args or (value.axes.rows and value.length))
    return node.op in _QUERIES


def where(condition: Node, taken: Node | float, otherwise: Node | float) -> Node:
    return make(Opcode.WHERE, condition, taken, otherwise)


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


# Only steps that IEEE 754 fixes to the bit, so that the output is the same on every platform.
_FOLDS: dict[Opcode, Callable[..., float]] = {
    Opcode.ADD: operator.add,
    Opcode.SUB: operator.sub,
    Opcode.MUL: operator.mul,
    Opcode.DIV: _divide,
    Opcode.NEG: operator.neg,
    Opcode.ABS: abs,
    Opcode.SQRT: lambda a: math.nan if a < 0 else math.sqrt(a),
    Opcode.STOP_GRADIENT: float,
}


def _fold(op: Opcode, args: tuple[Node, ...]) -> Node | None:
    if any(arg.op != Opcode.CONST for arg in args):
        return None
    numbers = [arg.value for arg in args]
    if op in COMPARISONS:
        return truth(COMPARISONS[op](*numbers))
    return const(_FOLDS[op](*numbers)) if op in _FOLDS else None


def _simplify_logic(op: Opcode, args: tuple[Node, ...]) -> Node | None:
    a, b = args[0], args[-1]
    if op == Opcode.NOT and a.op in (Opcode.TRUTH, Opcode.NOT):
        return a.args[0] if a.args else truth(not a.value)
    if op in (Opcode.AND, Opcode.OR):
        neutral, decisive = (TRUE, FALSE) if op == Opcode.AND else (FALSE, TRUE)
        if decisive in args or a is ~b:
            return decisive
        if neutral in args or a is b:
            return b if a is neutral else a
        for one, other in ((a, b), (b, a)):
            if other.op in (Opcode.AND, Opcode.OR) and one in other.args:
                return other if other.op == op else one
    if (
        op == Opcode.NE
        and b is ZERO
        and a.op == Opcode.WHERE
        and a.args[2] is ZERO
        and a.args[1].dtype is DType.WHOLE
    ):
        return a.args[0] & make(Opcode.NE, a.args[1], 0)
    if op == Opcode.WHERE:
        if a.op == Opcode.TRUTH or args[1] is b:
            return b if a is FALSE else args[1]
        if a.op == Opcode.NOT:
            return where(a.args[0], b, args[1])
    return None


def _simplify_arithmetic(op: Opcode, args: tuple[Node, ...]) -> Node | None:
    """Only rewrites that round the same: the order of operations may be what keeps a formula stable."""
    a, b = args[0], args[-1]
    if (op in (Opcode.ADD, Opcode.SUB) and b is ZERO) or (
        op in (Opcode.MUL, Opcode.DIV, Opcode.POW) and b is ONE
    ):
        return a
    if (op == Opcode.ADD and a is ZERO) or (op == Opcode.MUL and a is ONE):
        return b
    if op == Opcode.POW and b is ZERO:
        return ONE
    if op in (Opcode.NEG, Opcode.ABS) and a.op == Opcode.NEG:
        return a.args[0] if op == Opcode.NEG else make(Opcode.ABS, a.args[0])
    if op in (Opcode.MUL, Opcode.DIV) and Opcode.NEG in (a.op, b.op):
        return -(make(op, -a, b) if a.op == Opcode.NEG else make(op, a, -b))
    if op == Opcode.MUL and const(-1) in args:
        return -(b if a is const(-1) else a)
    if op in (Opcode.ADD, Opcode.SUB) and b.op == Opcode.NEG:
        return make(Opcode.SUB if op == Opcode.ADD else Opcode.ADD, a, -b)
    if op == Opcode.ADD and a.op == Opcode.NEG:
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
