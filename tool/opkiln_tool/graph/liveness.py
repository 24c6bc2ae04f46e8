"""The condition under which each node reaches a result. Index checks and gradient masks follow from it."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from .derive import Flow, apply_written, custom_vjp_gradient, live_leaf
from .movement import any_onto, moved_condition, transposed_condition
from .nodes import FALSE, MOVEMENTS, TRUE, Node, intern, make, remake, rewrite, walk, where
from .opcodes import Opcode
from .primitives import PRIMITIVES
from .whole_numbers import is_within

_FIXED = (Opcode.INDEX, Opcode.POSITION, Opcode.COUNT, Opcode.RANDOM)  # leaves that have no gradient
_COPYING = (Opcode.ADD, Opcode.SUB, Opcode.NEG, Opcode.WHERE, *MOVEMENTS)  # they only copy a gradient

# The condition under which a node uses its argument at an index, given that under which it is used itself.
Edge = Callable[[Node, int, Node], Node]


def _liveness(roots: Sequence[Node], edge: Edge) -> dict[Node, Node]:
    uses: dict[Node, dict[Node, None]] = defaultdict(dict, {root: {TRUE: None} for root in roots})
    live: dict[Node, Node] = {}
    for node in reversed(walk(roots)):
        live[node] = any_onto(uses[node], node.length)
        for index, arg in enumerate(node.args):
            uses[arg][edge(node, index, live[node])] = None
    return live


def _value_edge(node: Node, index: int, live: Node) -> Node:
    if node.op == Opcode.CUSTOM_VJP and index:
        return FALSE
    if node.op in MOVEMENTS:
        return transposed_condition(node, index, live)
    if node.op != Opcode.WHERE or index == 0:
        return live
    return live & (node.args[0] if index == 1 else ~node.args[0])


def _gradient_edge(node: Node, index: int, live: Node) -> Node:
    """The condition under which a gradient passes from the node to that argument."""
    primitive, arg = PRIMITIVES.get(node.op), node.args[index]
    if node.is_condition or arg.is_condition or arg.is_uniform or (primitive and not primitive.rules[index]):
        return FALSE
    if node.op == Opcode.CUSTOM_VJP:
        return custom_vjp_gradient(node, index, Flow(live, node.value.grad)).live
    if node.op in (Opcode.MINIMUM, Opcode.MAXIMUM, Opcode.CLIP) and primitive and primitive.reaches:
        return live & primitive.reaches[index](*node.args)
    return _value_edge(node, index, live)


def always_used(roots: Sequence[Node]) -> set[Node]:
    return {node for node, live in _liveness(roots, _value_edge).items() if live is TRUE}


def index_checks(roots: Sequence[Node], inputs: Sequence[Node]) -> dict[Node, Node]:
    """What must hold of each index input: it is in range, or is not used.

    The checks of computed indices are put down to the first float input.
    """
    checks: dict[Node, Node] = {}
    first = next(item for item in inputs if item.op != Opcode.INDEX)
    if any(node.op == Opcode.IN_ROW for node in walk(roots)):
        for node, live in _liveness(roots, _value_edge).items():
            if node.op == Opcode.IN_ROW:
                owner = node.args[0] if node.args[0].op == Opcode.INDEX else first
                checks[owner] = checks.get(owner, TRUE) & (node | ~live)
    return checks


def differentiable(root: Node) -> Node:
    """The same value, in public functions only, and safe for a tape to differentiate op by op.

    A tape gives a branch that was not taken a gradient of 0, and 0 * inf there would be NaN. So each edge
    that leaves a branch gets a gate: a `where` that detaches it while the branch is not taken. So does each
    edge into a subgraph that a branch has made constant, as in sqrt(relu(x)), since the next derivative
    runs that edge the other way.
    """
    root = rewrite([root], spell_out)[root]
    live, varies = _liveness([root], _gradient_edge), _variation(root)
    passes_zeros, holds_zeros = _exact_zeros(root, live, varies)

    def gated(node: Node, index: int, new: Node) -> Node:
        old, use = node.args[index], _gradient_edge(node, index, live[node])
        if use is FALSE or varies[old] is FALSE:
            return _detached(old)
        is_in_branch = bool(old.args) and live[old] is use  # so its own arguments have the gates
        condition = use if node.op in (Opcode.CUSTOM_VJP, *MOVEMENTS) else live[node]
        condition = TRUE if is_in_branch or node in passes_zeros else condition
        outside = _gradient_edge(node, index, TRUE) if node.op == Opcode.WHERE else varies[node]
        if old not in holds_zeros and (varies[old] is not outside or node.op in MOVEMENTS):
            condition &= varies[old]
        return _gate(condition, new)

    def rule(node: Node, args: list[Node]) -> Node:
        if live[node] is FALSE or node.is_condition:
            return node
        args = [gated(node, index, new) for index, new in enumerate(args)]
        return _masked_written(node, args, live[node]) if node.op == Opcode.CUSTOM_VJP else remake(node, args)

    if varies[root] is FALSE:
        return _detached(root)
    result = rewrite([root], rule)[root]
    return result if root in holds_zeros else _gate(varies[root], result)


def _exact_zeros(root: Node, live: dict[Node, Node], varies: dict[Node, Node]) -> tuple[set[Node], set[Node]]:
    """Two sets of nodes that need no gate, because their zeros cannot have become NaN.

    Those in the first pass on a gradient of exactly 0 where they are not live. Those in the second have a
    derivative of exactly 0 where they do not vary.
    """
    order = walk([root])
    passing, holding, may_get_nan = set[Node](), set[Node](), set[Node]()
    for node in reversed(order):
        if node.op in _COPYING and (node not in may_get_nan or live[node] is TRUE):
            passing.add(node)
        elif live[node] not in (TRUE, FALSE):
            may_get_nan.update(node.args)
    for node in order:
        is_exact = all(arg in holding or varies[arg] in (TRUE, FALSE) for arg in node.args)
        if node.op in (Opcode.WHERE, *MOVEMENTS) or (node.op in _COPYING and is_exact):
            holding.add(node)
    return passing, holding


def _masked_written(node: Node, args: list[Node], live: Node) -> Node:
    """A `written` node whose formulas drop the branches not taken, as they do in the first derivative."""
    written, flow = node.value, Flow(TRUE, node.value.grad)
    if written.mixes and live.length:  # a gate outside would come after the row's sum
        mask = live_leaf(node.axes)
        written = written._replace(arguments=(*written.arguments, mask), formulas=(*written.formulas, None))
        args, flow = [*args, where(live, 1, 0)], flow.only(mask > 0)
    formulas = [f and apply_written(f, {written.grad: flow}, {}).masked() for f in written.formulas]
    return intern(Opcode.CUSTOM_VJP, tuple(args), written._replace(formulas=tuple(formulas)), node.axes)


def _variation(root: Node) -> dict[Node, Node]:
    """The condition under which each node changes with an operand."""
    varies: dict[Node, Node] = {}
    for node in walk([root]):
        if node.op in _FIXED or node.is_uniform:
            varies[node] = FALSE
        elif node.op in MOVEMENTS:
            varies[node] = moved_condition(node, [varies[arg] for arg in node.args])
        else:
            parts = [_gradient_edge(node, index, TRUE) & varies[arg] for index, arg in enumerate(node.args)]
            mixes = node.op == Opcode.CUSTOM_VJP and node.value.mixes
            varies[node] = any_onto(parts, None if mixes else node.length) if parts else TRUE
    return varies


def _detached(node: Node) -> Node:
    """A tape would still send zeros through a flat function such as floor, and 0 * inf is NaN."""
    is_plain = node.is_condition or node.is_uniform or node.op in (Opcode.STOP_GRADIENT, *_FIXED)
    return node if is_plain else make(Opcode.STOP_GRADIENT, node)


def _gate(condition: Node, node: Node) -> Node:
    return where(condition, node, make(Opcode.STOP_GRADIENT, node))


def spell_out(node: Node, args: list[Node]) -> Node:
    """A rule for `rewrite` that leaves only functions of the formula language."""
    if node.op == Opcode.ZERO_WHERE_ZERO:
        # Only an infinite factor is dropped: beside a finite one, the zero still has a derivative.
        return where(
            make(Opcode.EQ, make(Opcode.ABS, args[0]), float("inf")) & make(Opcode.EQ, args[1], 0), 0, args[0]
        )
    if node.op == Opcode.IN_ROW and args[0].op != Opcode.INDEX:
        return is_within(args[0], node.value)
    primitive = PRIMITIVES.get(node.op)
    return primitive.spelling(*args) if primitive and primitive.spelling else remake(node, args)
