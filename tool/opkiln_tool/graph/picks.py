"""Turns `pick`, which is a sum over the row of one chosen term, into loads of the chosen elements."""

from collections.abc import Sequence

from .nodes import PER_ROW, WIDTH, ZERO, Node, intern, is_query, remake, rewrite, walk, where
from .opcodes import Opcode


def load_picks(roots: Sequence[Node], reads: Sequence[Node]) -> dict[Node, Node]:
    """What each node becomes. Nothing may overwrite a row while the kernel runs."""

    def rule(node: Node, args: list[Node]) -> Node:
        if node.op == Opcode.SUM and args[0].op == Opcode.WHERE:
            condition, value, otherwise = args[0].args
            if condition.op == Opcode.PICKED and otherwise is ZERO:
                return _at(value, condition.args[0], reads) or remake(node, args)
        return remake(node, args)

    return rewrite(roots, rule)


def _at(value: Node, index: Node, reads: Sequence[Node]) -> Node | None:
    """The value at that position, or None if it needs more than its operands' elements there."""
    done = {node: node for node in walk([value]) if not node.length}
    for node in walk([value], {*done}):
        if node in done:
            continue
        if node in reads:
            done[node] = intern(Opcode.LOAD_PICKED, (node, index), None, PER_ROW)
        elif not node.args or is_query(node):
            return None
        else:
            done[node] = remake(node, [done[arg] for arg in node.args])
    return where(intern(Opcode.IN_ROW, (index,), WIDTH, PER_ROW), done[value], 0)
