"""Under which condition each node reaches a result, and what follows from knowing that."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from .nodes import TRUE, Node, make, remake, rewrite, walk, where
from .primitives import PRIMITIVES


def liveness(roots: Sequence[Node]) -> dict[Node, Node]:
    uses: dict[Node, dict[Node, None]] = defaultdict(dict, {root: {TRUE: None} for root in roots})
    live: dict[Node, Node] = {}
    for node in reversed(walk(roots)):
        condition = reduce(Node.__or__, uses[node])
        # A per-row value under a per-element condition counts as always used.
        live[node] = condition if condition.level <= node.level else TRUE
        for place, arg in enumerate(node.args):
            uses[arg][live[node] & _branch(node, place)] = None
    return live


def _branch(node: Node, place: int) -> Node:
    if node.op != "where" or place == 0:
        return TRUE
    return node.args[0] if place == 1 else ~node.args[0]


def index_checks(roots: Sequence[Node]) -> dict[Node, Node]:
    """For each index that `pick` reads, what must hold of it: it is in range, or the pick is not used."""
    return {node.args[0]: node | ~live for node, live in liveness(roots).items() if node.op == "in_row"}


def differentiable(root: Node) -> Node:
    """The same value, in public functions only, and safe for a tape to differentiate op by op.

    A tape hands a branch that was not taken a gradient of 0, which an infinite slope there would turn into
    NaN. So wherever a gradient leaves a branch, it passes a `where` that drops it.
    """
    root = rewrite([root], _spell_out)[root]
    live = liveness([root])

    def rule(node: Node, args: list[Node]) -> Node:
        if node.is_condition:
            return node
        condition = live[node]
        return remake(
            node,
            [
                new if _is_sealed(old, live[old], condition & _branch(node, place)) else _gate(condition, new)
                for place, (old, new) in enumerate(zip(node.args, args, strict=True))
            ],
        )

    return rewrite([root], rule)[root]


def _is_sealed(node: Node, live: Node, use: Node) -> bool:
    """Whether nothing flows into the node, or it lies in the same branch as this use of it."""
    return node.is_condition or not node.level or (bool(node.args) and live is use)


def _gate(condition: Node, node: Node) -> Node:
    return where(condition, node, make("stop_gradient", node))


def _spell_out(node: Node, args: list[Node]) -> Node:
    if node.op == "tame":
        # Only an infinite factor is dropped: beside a finite one, the zero still has a slope.
        return where(make("eq", make("abs", args[0]), float("inf")) & make("eq", args[1], 0), 0, args[0])
    primitive = PRIMITIVES.get(node.op)
    return primitive.spelling(*args) if primitive and primitive.spelling else remake(node, args)
