"""Turns a graph into the steps that a kernel takes.

This follows differentiation, because a lowered form can have the right value and the wrong derivative: that
of sigmoid goes through abs. A value and its gradients are lowered together, so that they share their steps
and round alike.
"""

import math
from collections.abc import Sequence

from .nodes import ONE, Node, count_uses, make, remake, rewrite, where
from .opcodes import Opcode
from .primitives import PRIMITIVES

_LARGEST_PRODUCT = 8  # a constant power up to this is multiplied out
_FOR_NEGATIVES = {Opcode.EXP: Opcode.EXP_NEGATIVE, Opcode.EXPM1: Opcode.EXPM1_NEGATIVE}


def lower(roots: Sequence[Node]) -> dict[Node, Node]:
    lowered = rewrite(roots, _lower)
    special = rewrite([lowered[root] for root in roots], _specialise)
    fused = _fuse([special[lowered[root]] for root in roots])
    images = ((node, special.get(image)) for node, image in lowered.items())
    return {node: fused[image] for node, image in images if image in fused}


def _lower(node: Node, args: list[Node]) -> Node:
    primitive = PRIMITIVES.get(node.op)
    if primitive and primitive.lowering:
        return primitive.lowering(*args)
    if node.op in (Opcode.CUSTOM_VJP, Opcode.WHOLE):
        return args[0]
    if node.op == Opcode.ZERO_WHERE_ZERO and _passes_nan(node.args[0], node.args[1]):
        return where(make(Opcode.EQ, args[1], 0), 0, args[0])
    if node.op == Opcode.POW and args[1].op == Opcode.CONST:
        return _constant_power(*args)
    if node.op == Opcode.DIV and args[1].op == Opcode.CONST and _has_exact_inverse(args[1].value):
        return make(Opcode.MUL, args[0], 1 / args[1].value)
    return remake(node, args)


def _specialise(node: Node, args: list[Node]) -> Node:
    if node.op in _FOR_NEGATIVES and _is_never_positive(args[0]):
        return make(_FOR_NEGATIVES[node.op], *args)
    return remake(node, args)


def _is_never_positive(node: Node) -> bool:
    if node.op == Opcode.NEG:
        inner = node.args[0]
        return inner.op == Opcode.ABS or (inner.op == Opcode.MUL and inner.args[0] is inner.args[1])
    return node.op == Opcode.SUB and node.args[1].op == Opcode.MAX and node.args[1].args[0] is node.args[0]


def _passes_nan(source: Node, node: Node, depth: int = 12) -> bool:
    """Whether a NaN in `source` surely makes `node` NaN."""
    if node is source or depth <= 0:
        return node is source
    if node.op == Opcode.WHERE:
        return all(_passes_nan(source, branch, depth // 2) for branch in node.args[1:])
    strict = node.op in PRIMITIVES and node.op != Opcode.POW
    return strict and any(_passes_nan(source, arg, depth - len(node.args)) for arg in node.args)


def _has_exact_inverse(number: float) -> bool:
    mantissa, exponent = math.frexp(number)
    return abs(mantissa) == 0.5 and abs(exponent) < 100


def _constant_power(base: Node, exponent: Node) -> Node:
    power: float = exponent.value
    if abs(power) == 0.5:
        return make(Opcode.SQRT if power > 0 else Opcode.RSQRT, base)
    if not (power.is_integer() and abs(power) <= _LARGEST_PRODUCT):
        return make(Opcode.POW, base, exponent)
    # The inverse comes first: a product that overflowed would give 0 where the result is only small.
    product, square, rest = ONE, base if power > 0 else 1 / base, int(abs(power))
    while rest:
        product = product * square if rest & 1 else product
        square, rest = square * square, rest >> 1
    return product


def _fuse(roots: Sequence[Node]) -> dict[Node, Node]:
    """Makes a * b + c one step. Done here and not by the compiler, so that every target rounds alike.

    A product that anything else reads stays rounded: x * s - max(x * s) must be exactly 0 at the top.
    """
    uses = count_uses(roots)

    def rule(node: Node, args: list[Node]) -> Node:
        for index in (1, 0) if node.op in (Opcode.ADD, Opcode.SUB) else ():
            product = args[index]
            if (
                product.op == Opcode.MUL
                and uses[node.args[index]] == 1
                and product.axes.rank == node.axes.rank
            ):
                (a, b), rest = product.args, args[1 - index]
                if node.op == Opcode.SUB and index and b.axes.rank < a.axes.rank:
                    b = -b  # outside the loop
                elif node.op == Opcode.SUB:
                    a, rest = (-a, rest) if index else (a, -rest)
                return make(Opcode.FMA, a, b, rest)
        return remake(node, args)

    return rewrite(roots, rule)
