"""Under which condition each node reaches a result, and what follows from knowing that."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce

from .derive import anywhere
from .nodes import FALSE, REDUCTIONS, TRUE, Level, Node, make, remake, rewrite, walk, where
from .primitives import PRIMITIVES

_FIXED = ("index", "position", "count")  # leaves that have no gradient

Edge = Callable[[Node, int], Node]  # the condition under which a node uses its argument at a place


def _liveness(roots: Sequence[Node], edge: Edge) -> dict[Node, Node]:
    uses: dict[Node, dict[Node, None]] = defaultdict(dict, {root: {TRUE: None} for root in roots})
    live: dict[Node, Node] = {}
    for node in reversed(walk(roots)):
        condition = reduce(Node.__or__, uses[node])
        live[node] = condition if node.level is Level.ELEMENT else anywhere(condition)
        for place, arg in enumerate(node.args):
            uses[arg][live[node] & edge(node, place)] = None
    return live


def _branch(node: Node, place: int) -> Node:
    if node.op != "where" or place == 0:
        return TRUE
    return node.args[0] if place == 1 else ~node.args[0]


def _gradient_edge(node: Node, place: int) -> Node:
    """The condition under which a gradient passes from the node to that argument."""
    primitive, arg = PRIMITIVES.get(node.op), node.args[place]
    if node.is_condition or arg.is_condition or not arg.level or (primitive and not primitive.rules[place]):
        return FALSE
    if node.op == "written" and place == 0:
        return FALSE
    is_choice = node.op in ("minimum", "maximum", "clip")
    return (
        primitive.reaches[place](*node.args)
        if is_choice and primitive and primitive.reaches
        else _branch(node, place)
    )


def index_checks(roots: Sequence[Node]) -> dict[Node, Node]:
    """For each index that `pick` reads, what must hold of it: it is in range, or the pick is not used."""
    lives = _liveness(roots, _branch).items()
    return {node.args[0]: node | ~live for node, live in lives if node.op == "in_row"}


def differentiable(root: Node) -> Node:
    """The same value, in public functions only, and safe for a tape to differentiate op by op.

    A tape hands a branch that was not taken a gradient of 0, which an infinite slope there would turn into
    NaN. So wherever a gradient leaves a branch, it passes a `where` that drops it. Likewise where it enters
    a part that a branch has made constant, such as sqrt(relu(x)): the next derivative leaves by that way.
    """
    root = rewrite([root], spell_out)[root]
    live, varies = _liveness([root], _gradient_edge), _variation(root)

    def gated(node: Node, place: int, new: Node) -> Node:
        old, edge = node.args[place], _gradient_edge(node, place)
        use = live[node] & edge
        if use is FALSE or varies[old] is FALSE:
            return _cut_off(old)
        is_sealed = bool(old.args) and live[old] is use  # it lies in the same branch as this use
        condition = TRUE if is_sealed else live[node]
        if old.op != "where" and varies[old] is not (edge if node.op == "where" else varies[node]):
            condition &= varies[old]
        return _gate(condition, new)

    def rule(node: Node, args: list[Node]) -> Node:
        if live[node] is FALSE or node.is_condition:
            return node
        return remake(node, [gated(node, place, new) for place, new in enumerate(args)])

    if varies[root] is FALSE:
        return _cut_off(root)
    result = rewrite([root], rule)[root]
    return result if root.op == "where" else _gate(varies[root], result)


def _variation(root: Node) -> dict[Node, Node]:
    """The condition under which each node changes with an operand."""
    varies: dict[Node, Node] = {}
    for node in walk([root]):
        parts = [_gradient_edge(node, place) & varies[arg] for place, arg in enumerate(node.args)]
        condition = reduce(Node.__or__, parts) if parts else TRUE
        if node.op in _FIXED or not node.level:
            condition = FALSE
        elif node.op == "written":
            condition = TRUE
        varies[node] = anywhere(condition) if node.op in REDUCTIONS else condition
    return varies


def _cut_off(node: Node) -> Node:
    """Below a flat step such as floor a tape would still hand down zeros, for an infinite slope to spoil."""
    is_plain = node.is_condition or not node.level or node.op in ("stop_gradient", *_FIXED)
    return node if is_plain else make("stop_gradient", node)


def _gate(condition: Node, node: Node) -> Node:
    return where(condition, node, make("stop_gradient", node))


def spell_out(node: Node, args: list[Node]) -> Node:
    """A rule for `rewrite` that leaves only functions of the formula language."""
    if node.op == "tame":
        # Only an infinite factor is dropped: beside a finite one, the zero still has a slope.
        return where(make("eq", make("abs", args[0]), float("inf")) & make("eq", args[1], 0), 0, args[0])
    primitive = PRIMITIVES.get(node.op)
    return primitive.spelling(*args) if primitive and primitive.spelling else remake(node, args)
