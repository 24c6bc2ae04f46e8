"""Gradients.

A formula is cut wherever one value serves a whole row, and wherever an inlined op has a written backward.
Inside each piece slopes are taken in forward mode, and the incoming gradient is multiplied in last: it adds
one rounding, and a slope reaches its limit before it meets anything infinite. From piece to piece gradients
flow backwards. An elementwise formula is a single piece. Forward mode visits a piece once for each value that
enters it, so a very large formula with many such values is cut at every step, which is plain reverse mode.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from .nodes import (
    FALSE,
    ONE,
    REDUCTIONS,
    TRUE,
    WIDTH,
    ZERO,
    Level,
    Node,
    intern,
    leaf,
    make,
    remake,
    walk,
    where,
)
from .primitives import PRIMITIVES

_MOST_VISITS = 100_000  # of nodes, in forward mode


class Flow(NamedTuple):
    """A derivative that is `value` where `live` holds and exactly 0 elsewhere, whatever `value` is there.

    Keeping the two apart is what stops a branch that is not taken from leaking its NaN.
    """

    live: Node
    value: Node

    def masked(self) -> Node:
        return where(self.live, self.value, 0)

    def only(self, condition: Node) -> "Flow":
        return Flow(condition & self.live, self.value)


NOTHING = Flow(FALSE, ZERO)
LIVE = leaf("argument", "_live", Level.ELEMENT)  # 1 where a gradient reaches an inlined op, else 0


class Written(NamedTuple):
    """The `value` of a `written` node, whose args are an inlined op's result and then its arguments.

    Gradients flow by the formulas alone, and not into the result. These know the caller's values only as
    `argument` leaves, so they stay small and need no rewriting.
    """

    grad: Node
    arguments: tuple[Node, ...]
    formulas: tuple[Node | None, ...]  # the gradient of each argument, if it has one
    level: Level  # at which those gradients have one value

    @property
    def mixes(self) -> bool:
        return _mixes(filter(None, self.formulas), [self.grad])


def written_step(
    formula: Node, result: Node, grad: Node, values: dict[Node, Node], written: dict[Node, Node], level: Level
) -> Node:
    """`result`, which is `formula` at the `values` of its leaves. Gradients not `written` are derived."""
    varying = [node for node in values if node.level]
    derived = gradients([formula], [Flow(TRUE, grad)], [node for node in varying if node not in written])
    formulas = {node: written.get(node) or derived.pop(0) for node in varying}
    read = set(walk(formulas.values()))
    leaves = tuple(node for node in values if node in formulas or node in read)
    step = Written(grad, leaves, tuple(map(formulas.get, leaves)), level)
    return (
        intern("written", (result, *map(values.__getitem__, leaves)), step, grad.level) if varying else result
    )


def gradients(results: Sequence[Node], flows: Sequence[Flow], inputs: Sequence[Node]) -> list[Node]:
    """The gradient of each input, element by element, given the gradient that flows into each result."""
    order = walk(results)
    cuts = _cuts(order)
    if (len(cuts) + len(results)) * (len(cuts) + len(inputs)) * len(order) > _MOST_VISITS:
        cuts = {node for node in order if node.args and node.level and not node.is_condition}
    sources = cuts | set(inputs)
    arriving: dict[Node, list[Flow]] = defaultdict(list)

    def spread(root: Node, flow: Flow, level: Level) -> None:
        """Hands the gradient of `root`, which has one value at `level`, to the sources under it."""
        piece = walk([root], sources)
        for source in (node for node in piece if node in sources):
            part = _product(_tangent(piece, source, sources), flow)
            arriving[source].append(_row_total(part) if source.level < level else part)

    for result, flow in zip(results, flows, strict=True):
        spread(result, flow, result.level)
    for cut in (node for node in reversed(order) if node in cuts):
        sources.remove(cut)  # nothing that is left to do lies above it
        flow = _add(arriving[cut])
        if flow.live is FALSE:
            continue
        if cut.op == "written":
            for place in range(1, len(cut.args)):
                spread(cut.args[place], written_flow(cut, place, flow), cut.value.level)
        elif cut.op in REDUCTIONS:
            spread(cut.args[0], flow if cut.op == "sum" else _shared_by_ties(cut, flow), Level.ELEMENT)
        else:
            spread(cut, flow, cut.level)
    return [_add(arriving[item]).masked() for item in inputs]


def written_flow(node: Node, place: int, flow: Flow) -> Flow:
    """The gradient of a `written` node's argument at a place, given the node's own."""
    written = node.value
    formula = written.formulas[place - 1] if place else None
    values = dict(zip(written.arguments, node.args[1:], strict=True))
    return apply_written(formula, {written.grad: flow}, values) if formula else NOTHING


def apply_written(formula: Node, incoming: Mapping[Node, Flow], values: Mapping[Node, Node]) -> Flow:
    """A written gradient, given what flows into its `grad` leaves and the values of its other leaves.

    Liveness is carried through the steps that are linear in `grad`, and a factor that is 0 in one branch
    counts as that branch. So the result is live where a derived gradient would be, and leaks no NaN.
    """
    flows = dict(incoming)
    plain = {node: flow.masked() for node, flow in incoming.items()}
    reads_grad = set(incoming)
    for node in walk([formula]):
        if node in incoming:
            continue
        if not reads_grad.isdisjoint(node.args):
            reads_grad.add(node)
        value = values.get(node) or remake(node, [plain[arg] for arg in node.args])
        parts = [flows[arg] for arg in node.args]
        if node.op in ("mul", "neg"):
            live = parts[0].live & parts[-1].live
            flow = Flow(live, remake(node, [part.value for part in parts]))
        elif node.op == "div":
            flow = Flow(parts[0].live, parts[0].value / plain[node.args[1]])
        elif node.op == "where" and node.args[0] not in reads_grad:
            flow = _choose(plain[node.args[0]], parts[1], parts[2])
        elif node.op in ("add", "sub") and node in reads_grad:
            live, term = parts[1]
            flow = _add([parts[0], Flow(live, term if node.op == "add" else -term)])
        elif node.op == "sum" and node in reads_grad:
            flow = Flow(anywhere(parts[0].live), value)
        else:
            flow = NOTHING if node is ZERO else Flow(TRUE, value)
        flows[node], plain[node] = flow, flow.masked() if node in reads_grad else value
    reached = reduce(Node.__or__, (flow.live for flow in incoming.values()))
    return flows[formula].only(anywhere(reached) if _mixes([formula], incoming) else reached)


def _cuts(order: Sequence[Node]) -> set[Node]:
    cuts = {node for node in order if node.op in (*REDUCTIONS, "written")}
    for node in order:
        if node.level is Level.ELEMENT:
            cuts.update(arg for arg in node.args if arg.level is Level.ROW and arg.args)
    return {node for node in cuts if not node.is_condition}


def _mixes(formulas: Iterable[Node], grads: Iterable[Node]) -> bool:
    """Whether one element's value can depend on another's incoming gradient."""
    return not set(grads).isdisjoint(walk(node for node in walk(formulas) if node.op in REDUCTIONS))


def _tangent(piece: Sequence[Node], source: Node, stop: Container[Node]) -> Flow:
    """The slope of the piece's last node in `source`."""
    slopes: dict[Node, Flow] = defaultdict(lambda: NOTHING, {source: Flow(TRUE, ONE)})
    for node in piece:
        if node in stop or node.is_condition or all(slopes[arg].live is FALSE for arg in node.args):
            continue
        if node.op == "where":
            slopes[node] = _choose(node.args[0], slopes[node.args[1]], slopes[node.args[2]])
        else:
            slopes[node] = _add(_chain(node, place, slopes[arg]) for place, arg in enumerate(node.args))
    return slopes[piece[-1]]


def _chain(node: Node, place: int, slope: Flow) -> Flow:
    primitive = PRIMITIVES[node.op]
    rule = primitive.rules[place]
    if rule is None or slope.live is FALSE:
        return NOTHING
    flow = Flow(slope.live, rule(slope.value, node, *node.args))
    return flow.only(primitive.reaches[place](*node.args)) if primitive.reaches else flow


def _choose(condition: Node, taken: Flow, otherwise: Flow) -> Flow:
    if FALSE in (taken.live, otherwise.live):
        return taken.only(condition) if otherwise.live is FALSE else otherwise.only(~condition)
    live = (
        taken.live if taken.live is otherwise.live else condition & taken.live | ~condition & otherwise.live
    )
    return Flow(live, where(condition, taken.value, otherwise.value))


def _add(flows: Iterable[Flow]) -> Flow:
    by_condition: dict[Node, Node] = {}
    for live, value in flows:
        if live is not FALSE:
            by_condition[live] = by_condition.get(live, ZERO) + value
    live = reduce(Node.__or__, by_condition, FALSE)
    terms = (value if when is live else where(when, value, 0) for when, value in by_condition.items())
    return Flow(live, sum(terms, ZERO))


def _product(slope: Flow, flow: Flow) -> Flow:
    factor, sign = (-slope.value, -1) if slope.value.op == "neg" else (slope.value, 1)
    if factor.op == "div" and factor.args[0] is ONE and factor.level >= flow.value.level:
        value = flow.value / factor.args[1]  # one rounding, and no overflow when the divisor is tiny
    else:
        value = factor * flow.value
    return Flow(slope.live & flow.live, sign * value)


def _shared_by_ties(extreme: Node, flow: Flow) -> Flow:
    tied = make("eq", extreme.args[0], extreme)
    return Flow(flow.live & tied, flow.value / make("sum", where(tied, 1, 0)))


def anywhere(condition: Node) -> Node:
    """Whether the condition holds for any element of the row."""
    return make("max", where(condition, 1, 0)) > 0 if condition.level is Level.ELEMENT else condition


def _row_total(flow: Flow) -> Flow:
    if flow.live.level < Level.ELEMENT:
        return Flow(flow.live, _sum(flow.value))
    return Flow(anywhere(flow.live), make("sum", flow.masked()))


def _sum(term: Node) -> Node:
    """sum(term), with per-row factors moved outside, so that it need not wait a pass for them."""
    inside, outside = _factor(term)
    return outside * (WIDTH if inside is ONE else make("sum", inside))


def _factor(term: Node, depth: int = 8) -> tuple[Node, Node]:
    """A product as its part that changes along the row, and its part that does not."""
    if term.level < Level.ELEMENT:
        return ONE, term
    if depth and term.op == "neg":
        inside, outside = _factor(term.args[0], depth - 1)
        return inside, -outside
    if depth and term.op in ("mul", "div"):
        (a, a_row), (b, b_row) = (_factor(arg, depth - 1) for arg in term.args)
        return make(term.op, a, b), make(term.op, a_row, b_row)
    return term, ONE
