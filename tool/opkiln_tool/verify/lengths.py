"""The lengths and bounds of a graph, as the numbers that they are in one call."""

import operator
from collections.abc import Callable, Mapping

from opkiln_runtime.core.spec.parts import Rows

from ..graph.movement import Window
from ..graph.nodes import Node, walk
from ..graph.opcodes import Opcode

_STEPS: dict[Opcode, Callable[..., int]] = {
    Opcode.ADD: operator.add,
    Opcode.SUB: operator.sub,
    Opcode.MUL: operator.mul,
    Opcode.NEG: operator.neg,
    Opcode.FLOOR_DIVIDE: operator.floordiv,
    Opcode.MOD: operator.mod,
}


class Lengths:
    """`given` has the width, the length of each input and the value of each size param, by name."""

    def __init__(self, given: Mapping[str, float], rows: Rows | None = None) -> None:
        self._given, self._rows = given, rows or Rows("verify")
        self._known: dict[Node, int] = {}

    def __getitem__(self, length: Node | None) -> int:
        """A value that does not vary along the row has length 1."""
        if length is None:
            return 1
        for node in walk([length], self._known):
            if node not in self._known:
                self._known[node] = self._step(node, [self._known[arg] for arg in node.args])
        return self._known[length]

    def _step(self, node: Node, args: list[int]) -> int:
        if not args:
            return int(node.value if node.op == Opcode.CONST else self._given[node.value])
        return (_STEPS.get(node.op) or getattr(self._rows, node.op))(*args)

    def positions(self, window: Window) -> slice:
        start = self[window.start]
        return slice(start, start + window.step * self[window.size], window.step)
