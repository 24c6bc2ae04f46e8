"""The condition under which each node reaches a result. Index checks follow from it."""

from collections import defaultdict
from collections.abc import Sequence

from .movement import any_onto, anywhere, transposed_condition
from .nodes import FALSE, MOVEMENTS, TRUE, Node, make, remake, walk, where
from .opcodes import Opcode
from .primitives import PRIMITIVES


def _liveness(roots: Sequence[Node]) -> dict[Node, Node]:
    uses: dict[Node, dict[Node, None]] = defaultdict(dict, {root: {TRUE: None} for root in roots})
    live: dict[Node, Node] = {}
    for node in reversed(walk(roots)):
        live[node] = any_onto(uses[node], node.length)
        for index, arg in enumerate(node.args):
            uses[arg][_edge(node, index, live[node])] = None
    return live


def _edge(node: Node, index: int, live: Node) -> Node:
    """The condition under which a node uses an argument, given that under which it is used itself."""
    if node.op == Opcode.CUSTOM_VJP and index:
        return FALSE
    if node.op in MOVEMENTS:
        return transposed_condition(node, index, live)
    if node.op != Opcode.WHERE or index == 0:
        return live
    return live & (node.args[0] if index == 1 else ~node.args[0])


def always_used(roots: Sequence[Node]) -> set[Node]:
    return {node for node, live in _liveness(roots).items() if live is TRUE}


def index_checks(roots: Sequence[Node], inputs: Sequence[Node]) -> dict[Node, Node]:
    """What must hold of each index input: it is in range, or is not used.

    The checks of computed indices are put down to the first float input.
    """
    checks: dict[Node, Node] = {}
    first = next(item for item in inputs if item.op != Opcode.INDEX)
    if any(node.op == Opcode.IN_ROW for node in walk(roots)):
        for node, live in _liveness(roots).items():
            if node.op == Opcode.IN_ROW:
                owner = node.args[0] if node.args[0].op == Opcode.INDEX else first
                checks[owner] = checks.get(owner, TRUE) & (
                    ~anywhere(~node & live) if node.length else node | ~live
                )
    return checks


def spell_out(node: Node, args: list[Node]) -> Node:
    """A rule for `rewrite` that leaves only functions of the formula language."""
    if node.op == Opcode.ZERO_WHERE_ZERO:
        # Only an infinite factor is dropped: beside a finite one, the zero still has a derivative.
        return where(
            make(Opcode.EQ, make(Opcode.ABS, args[0]), float("inf")) & make(Opcode.EQ, args[1], 0), 0, args[0]
        )
    primitive = PRIMITIVES.get(node.op)
    return primitive.spelling(*args) if primitive and primitive.spelling else remake(node, args)
