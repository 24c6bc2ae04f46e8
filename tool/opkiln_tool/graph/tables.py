"""Finds what a kernel can look up when an input has only 16 bits."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from .nodes import DType, Node, walk
from .opcodes import Opcode
from .primitives import is_costly

_MOST_VALUES = 2  # fetching more takes longer than computing them


class Table(NamedTuple):
    key: Node  # the input
    values: tuple[Node, ...]  # each is costly, and depends on that input and the params alone


def find_table(roots: Sequence[Node], inputs: Sequence[Node], params: Collection[Node]) -> Table | None:
    """The table that replaces the most costly functions of an elementwise kernel, if any does."""
    order = [node for node in walk(roots, set(inputs)) if node not in inputs]
    tables = [Table(key, _values(roots, order, {key, *params}, inputs)) for key in inputs if key.length]
    useful = (table for table in tables if 0 < len(table.values) <= _MOST_VALUES)
    return max(useful, key=lambda table: sum(map(is_costly, walk(table.values))), default=None)


def _values(
    roots: Sequence[Node], order: Sequence[Node], leaves: Collection[Node], inputs: Sequence[Node]
) -> tuple[Node, ...]:
    """The costly values nearest to the roots that read only these leaves."""
    closed = set(leaves)
    costly: set[Node] = set()
    for node in order:
        if node.op in (Opcode.CONST, Opcode.TRUTH) or (node.args and closed.issuperset(node.args)):
            closed.add(node)
            if node.length and (is_costly(node) or not costly.isdisjoint(node.args)):
                costly.add(node)
    values = {node for node in costly if node.dtype is DType.REAL}
    return tuple(node for node in walk(roots, {*values, *inputs}) if node in values)
