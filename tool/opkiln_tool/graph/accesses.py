"""Turns movements into loads, so that a slice or a join copies nothing.

A movement commutes with every elementwise step. So it is pushed down to the operands, each of which is then
read along a path of windows. For each call, the runtime works a path out as an offset and a step along the
row.

Below a gather a position depends on data, so the kernel computes it and loads the element. A scatter is the
one movement that does not commute: the kernel adds it up ahead, and then reads it as it does an operand.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ..schema import limits
from .movement import Window, length_of, put, windows_of
from .nodes import (
    FULL,
    MOVEMENTS,
    ONE,
    PER_ROW,
    ZERO,
    DType,
    Node,
    const,
    intern,
    leaf,
    make,
    reduction,
    remake,
    size,
    walk,
    where,
)
from .opcodes import Opcode
from .whole_numbers import exact, is_within


class Move(NamedTuple):
    window: Window
    inward: bool  # from the row to the window, as a put reads; otherwise the reverse, as a take does


Path = tuple[Move, ...]
Place = Path | Node  # where a value is read: along a path, or at a position that the kernel has computed
TERM_NUMBER = leaf(Opcode.EXACT_POSITION, "k", FULL, DType.EXACT)  # counts the terms that a scatter adds


class TooManyAccessesError(Exception):
    pass


def is_access(node: Node) -> bool:
    """Whether it follows a path: to load its argument, give the position, or test that it is in range."""
    return node.op in (Opcode.ACCESS, Opcode.EXACT_POSITION, Opcode.COVERS)


class Accesses:
    def __init__(self) -> None:
        self._done: dict[Place, dict[Node, Node]] = {}

    def push_down(self, root: Node, place: Place = ()) -> Node:
        """The root, read at a place, with no movements left in it."""
        if not root.length:
            place = ()
        done = self._done.setdefault(place, {})
        if len(self._done) > limits.PATHS:
            raise TooManyAccessesError
        for node in walk([root], _Stops(place, done)):
            if node not in done:
                done[node] = self._step(node, place, done)
        return done[root]

    def image(self, node: Node) -> Node:
        """What a node has become at the first place that reached it."""
        return next((done[node] for done in self._done.values() if node in done), node)

    def _step(self, node: Node, place: Place, done: dict[Node, Node]) -> Node:
        if place and not node.length:
            return self.push_down(node)
        if node.op == Opcode.GIVEN:  # it asks about an operand, and reads none of it
            return node
        if node.op in MOVEMENTS:
            return self._moved(node, place)
        if source := _whole_leaf(node):
            value = _position(place, length_of(node))
            if source.op == Opcode.INDEX:
                value = _element(Opcode.EXACT_ELEMENT, _elements(source), value, length_of(node))
            return value if node.op == Opcode.EXACT else intern(Opcode.REAL, (value,), None, FULL, DType.REAL)
        if node.length and not node.args:
            if isinstance(place, Node):
                return _element(Opcode.ELEMENT, _elements(node), place, node.length)
            return intern(Opcode.ACCESS, (node,), place, FULL)
        return remake(node, [done[arg] for arg in node.args])

    def _moved(self, node: Node, place: Place) -> Node:
        value = node.args[0]
        if node.op == Opcode.TAKE:
            return self.push_down(value, _outward(place, node.value))
        if node.op == Opcode.GATHER:
            return self.push_down(value, self.push_down(node.args[1], place))
        if node.op == Opcode.SCATTER:
            terms = [self.push_down(arg, TERM_NUMBER) for arg in node.args]
            lengths = length_of(node.args[1]), node.value
            sums = intern(Opcode.SCATTERED, (*terms, *map(_number, lengths)), lengths, PER_ROW, DType.BITS)
            return _element(Opcode.ELEMENT, sums, _position(place, node.value), node.value)
        if node.op == Opcode.FOLD:
            # Each call runs one of the two terms. The other has a length of 0.
            length, target = node.value
            same = make(Opcode.EQ, length, target)
            kept = put(value, Window(ZERO, 1, where(same, target, 0), target))
            return self.push_down(kept + reduction(Opcode.SUM, value, where(same, 0, length)), place)
        inner = [_inward(place, window) for window in windows_of(node)]
        parts = [self.push_down(arg, there) for arg, (there, _) in zip(node.args, inner, strict=True)]
        result = parts.pop() if node.op == Opcode.JOIN else ZERO
        for part, (_, covers) in reversed(list(zip(parts, inner, strict=False))):
            result = where(covers, part, result)
        return result


def _number(length: Node) -> Node:
    return exact(size(length))


def _position(place: Place, length: Node) -> Node:
    """A place as a position in a row of that length. A row of length 1 broadcasts."""
    if isinstance(place, Node):
        return make(Opcode.MINIMUM, place, _number(length) - exact(ONE))
    return intern(
        Opcode.EXACT_POSITION, (), _outward(place, Window(ZERO, 1, length, length)), FULL, DType.EXACT
    )


def _outward(place: Place, window: Window) -> Place:
    """A place in a window, as one in the whole row."""
    if isinstance(place, Node):
        return _number(window.start) + exact(const(window.step)) * _position(place, window.size)
    return (*place, Move(window, inward=False))


def _inward(place: Place, window: Window) -> tuple[Place, Node]:
    """A place in the whole row as one in a window, and whether the window covers it."""
    if isinstance(place, Node):
        at = (_position(place, window.whole) - _number(window.start)) / exact(const(window.step))
        return at, is_within(at, window.size) & make(Opcode.EQ, make(Opcode.FLOOR, at), at)
    path = (*place, Move(window, inward=True))
    return path, intern(Opcode.COVERS, (), path, FULL)


def _elements(operand: Node) -> Node:
    return intern(Opcode.ELEMENTS, (operand,), "row", PER_ROW, DType.BITS)


def _element(op: Opcode, row: Node, position: Node, length: Node) -> Node:
    dtype = DType.REAL if op == Opcode.ELEMENT else DType.EXACT
    return intern(op, (row, position, _number(length)), None, FULL, dtype)


def _whole_leaf(node: Node) -> Node | None:
    """The row of positions or of indices that a node is. Those are read exactly."""
    source = node.args[0] if node.op == Opcode.EXACT else node
    return source if source.length and source.op in (Opcode.POSITION, Opcode.INDEX) else None


@dataclass(frozen=True)
class _Stops:
    """The nodes whose arguments are read at another place, or have been done."""

    place: Place
    done: dict[Node, Node]

    def __contains__(self, node: object) -> bool:
        assert isinstance(node, Node)
        is_elsewhere = bool(self.place) and not node.length
        return (
            is_elsewhere
            or node in self.done
            or node.op in (*MOVEMENTS, Opcode.GIVEN)
            or bool(_whole_leaf(node))
        )
