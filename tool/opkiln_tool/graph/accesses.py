"""Turns movements into loads, so that a slice or a join copies nothing.

A movement commutes with every elementwise step. So it is pushed down to the operands, each of which is then
read along a path of windows. For each call, the runtime works a path out as an offset and a step along the
row.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ..schema import limits
from .movement import Window, put, windows_of
from .nodes import FULL, MOVEMENTS, ONE, ZERO, DType, Node, intern, make, reduction, remake, walk, where
from .opcodes import Opcode


class Move(NamedTuple):
    window: Window
    inward: bool  # from the row to the window, as a put reads; otherwise the reverse, as a take does


Path = tuple[Move, ...]


class TooManyAccessesError(Exception):
    pass


def is_access(node: Node) -> bool:
    """Whether it follows a path: to load its argument, give the position, or test that it is in range."""
    return node.op in (Opcode.ACCESS, Opcode.EXACT_POSITION, Opcode.COVERS)


class Accesses:
    def __init__(self) -> None:
        self._done: dict[Path, dict[Node, Node]] = {}

    def push_down(self, root: Node, path: Path = ()) -> Node:
        """The root, read along a path, with no movements left in it."""
        if not root.length:
            path = ()
        done = self._done.setdefault(path, {})
        if len(self._done) > limits.PATHS:
            raise TooManyAccessesError
        for node in walk([root], _Stops(path, done)):
            if node not in done:
                done[node] = self._step(node, path, done)
        return done[root]

    def image(self, node: Node) -> Node:
        """What a node has become along the first path that reached it."""
        return next((done[node] for done in self._done.values() if node in done), node)

    def _step(self, node: Node, path: Path, done: dict[Node, Node]) -> Node:
        if path and not node.length:
            return self.push_down(node)
        if node.op == Opcode.GIVEN:  # it asks about an operand, and reads none of it
            return node
        if node.op in MOVEMENTS:
            return self._moved(node, path)
        if _is_position(node):
            length = node.length or ONE  # an axis of length 1 broadcasts
            at = intern(
                Opcode.EXACT_POSITION,
                (),
                (*path, Move(Window(ZERO, 1, length, length), False)),
                FULL,
                DType.EXACT,
            )
            return at if node.op == Opcode.EXACT else intern(Opcode.REAL, (at,), None, FULL, DType.REAL)
        if node.length and not node.args:
            return intern(Opcode.ACCESS, (node,), path, FULL)
        return remake(node, [done[arg] for arg in node.args])

    def _moved(self, node: Node, path: Path) -> Node:
        if node.op == Opcode.TAKE:
            return self.push_down(node.args[0], (*path, Move(node.value, inward=False)))
        if node.op == Opcode.FOLD:
            # Each call runs one of the two terms. The other has a length of 0.
            length, target = node.value
            same = make(Opcode.EQ, length, target)
            kept = put(node.args[0], Window(ZERO, 1, where(same, target, 0), target))
            return self.push_down(kept + reduction(Opcode.SUM, node.args[0], where(same, 0, length)), path)
        paths = [(*path, Move(window, inward=True)) for window in windows_of(node)]
        parts = [self.push_down(*pair) for pair in zip(node.args, paths, strict=True)]
        result = parts.pop() if node.op == Opcode.JOIN else ZERO
        for part, inner in reversed(list(zip(parts, paths, strict=False))):
            result = where(intern(Opcode.COVERS, (), inner, FULL), part, result)
        return result


def _is_position(node: Node) -> bool:
    return node.op == Opcode.POSITION or (node.op == Opcode.EXACT and node.args[0].op == Opcode.POSITION)


@dataclass(frozen=True)
class _Stops:
    """The nodes whose arguments are read along another path, or have been done."""

    path: Path
    done: dict[Node, Node]

    def __contains__(self, node: object) -> bool:
        assert isinstance(node, Node)
        is_elsewhere = bool(self.path) and not node.length
        return (
            is_elsewhere or node in self.done or node.op in (*MOVEMENTS, Opcode.GIVEN) or _is_position(node)
        )
