"""Guards the products that can be inf * 0, so that they give 0. Every other product stays IEEE.

This runs after all differentiation, and marks the growing factor `u` of such a product as `zero_where_zero(u,
z)`, which is 0 where `z` is 0, unless `u` is NaN.

Products along a row that depend on a recurrence's state are left alone. They are its inner loop, where a
guard costs more than the product.
"""

import math
from collections.abc import Sequence

from .nodes import BY_INDEX, MOVEMENTS, REDUCTIONS, ZERO, Node, make, remake, rewrite
from .opcodes import Opcode
from .primitives import PRIMITIVES

_CHOICES = {
    **dict.fromkeys(BY_INDEX, slice(1)),
    Opcode.WHERE: slice(1, None),
    Opcode.MINIMUM: slice(None),
    Opcode.MAXIMUM: slice(None),
    Opcode.CLIP: slice(None),
}


def guard_products(roots: Sequence[Node]) -> dict[Node, Node]:
    vanishing: set[Node] = set()
    growing: set[Node] = set()
    carried: set[Node] = set()

    def rule(node: Node, args: list[Node]) -> Node:
        if _vanishes(node, vanishing):
            vanishing.add(node)
        if _grows(node, growing):
            growing.add(node)
        if node.op == Opcode.STATE or not carried.isdisjoint(node.args):
            carried.add(node)
        if (
            node.op == Opcode.MUL
            and node.args[0] is not node.args[1]
            and not (node.length and node in carried)
        ):
            (a, b), (u, v) = node.args, args
            args = [
                make(Opcode.ZERO_WHERE_ZERO, u, v) if a in growing and b in vanishing else u,
                make(Opcode.ZERO_WHERE_ZERO, v, u) if b in growing and a in vanishing else v,
            ]
        return remake(node, args)

    return rewrite(roots, rule)


def _vanishes(node: Node, vanishing: set[Node]) -> bool:
    """Whether a zero here is an exponential tail, or is exact: a param, derivative or branch that is 0."""
    if not node.args:
        return node is ZERO or node.op in (Opcode.PARAM, Opcode.CHANNEL)
    marks = [arg in vanishing for arg in node.args]
    if node.op in (Opcode.ADD, Opcode.SUB):
        # A sum of params, such as 1 - smoothing, can be exactly 0 too.
        return all(marks) or (node.is_uniform and any(marks))
    if node.op in (Opcode.PUT, Opcode.SCATTER):
        return True
    if node.op in (Opcode.MUL, *MOVEMENTS, *_CHOICES):
        return any(marks[_CHOICES.get(node.op, slice(None))])
    if node.op == Opcode.POW and not node.is_uniform and node.args[0].is_uniform:
        return True  # 2 ** x is an exponential too
    if node.op in (Opcode.POW, Opcode.CUSTOM_VJP):
        return marks[0] and not _is_inverse_power(node)
    primitive = PRIMITIVES.get(node.op)
    return primitive is not None and (primitive.tail or (primitive.keeps_zero and marks[0]))


def _grows(node: Node, growing: set[Node]) -> bool:
    """Whether the node can grow as a power of an input. Not `grad`: a loss scaler must see it overflow."""
    marks = [arg in growing for arg in node.args]
    if node.op == Opcode.CLIP:
        is_open = any(bound.op == Opcode.CONST and math.isinf(bound.value) for bound in node.args[1:])
        return any(marks if is_open else marks[1:])
    if node.op in (Opcode.ADD, Opcode.SUB, Opcode.MUL, *REDUCTIONS, *MOVEMENTS, *_CHOICES):
        return any(marks)
    if node.op in (Opcode.POW, Opcode.CUSTOM_VJP):
        return marks[0] and not _is_inverse_power(node)
    primitive = PRIMITIVES.get(node.op)
    return node.op in (Opcode.INPUT, Opcode.ARGUMENT) or (
        primitive is not None and primitive.keeps_growth and marks[0]
    )


def _is_inverse_power(node: Node) -> bool:
    return node.op == Opcode.POW and node.args[1].op == Opcode.CONST and node.args[1].value < 0
