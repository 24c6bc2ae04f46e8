"""Gradients.

A formula is cut into segments at each reduction, broadcast of a per-row value, slice, join and inlined op
with a written backward. An elementwise formula is one segment. Between segments this is reverse mode.

Inside a segment, the local derivative is computed first, in forward mode, and multiplied by the incoming
gradient last. That adds only one rounding, and a derivative that tends to 0 is already 0 when it meets an
infinite gradient. Forward mode visits a segment once for each value that enters it, so a very large formula
with many such values is cut at every node, which is plain reverse mode.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

from .movement import (
    any_of,
    any_onto,
    anywhere,
    fold,
    masked,
    moved_condition,
    row_sum,
    source_length,
    transposed,
    transposed_condition,
)
from .nodes import (
    BY_INDEX,
    FALSE,
    MOVEMENTS,
    ONE,
    PER_ROW,
    REDUCTIONS,
    TRUE,
    ZERO,
    Axes,
    Node,
    intern,
    leaf,
    make,
    meet,
    members,
    reduction,
    remake,
    size,
    walk,
    where,
)
from .opcodes import Opcode
from .primitives import PRIMITIVES

_MOST_VISITS = 100_000  # of nodes, in forward mode


class Flow(NamedTuple):
    """A derivative that is `value` where `live` holds and exactly 0 elsewhere, whatever `value` is there.

    Keeping the two apart is what stops a branch that is not taken from leaking its NaN.
    """

    live: Node
    value: Node

    def masked(self) -> Node:
        return masked(self.value, self.live)

    def only(self, condition: Node) -> "Flow":
        return Flow(condition & self.live, self.value)


NOTHING = Flow(FALSE, ZERO)


def live_leaf(axes: Axes) -> Node:
    """An argument that is 1 where a gradient reaches an inlined op, and else 0."""
    return leaf(Opcode.ARGUMENT, "_live", axes)


class Written(NamedTuple):
    """The `value` of a `written` node, whose args are an inlined op's result and then its arguments.

    Gradients flow by the formulas alone, and not into the result. The formulas read the caller's values
    through `argument` leaves, so they stay small and need no rewriting.
    """

    grad: Node
    arguments: tuple[Node, ...]
    formulas: tuple[Node | None, ...]  # the gradient of each argument, if it has one

    def length(self, index: int) -> Node | None:
        """The length of the gradient of the argument at that index, before it is summed to the argument's."""
        formula = self.formulas[index]
        return meet(self.arguments[index].length, formula and formula.length)

    @property
    def mixes(self) -> bool:
        return _mixes(filter(None, self.formulas), [self.grad])


def written_step(
    formula: Node, result: Node, grad: Node, values: dict[Node, Node], written: dict[Node, Node]
) -> Node:
    """`result`, which is `formula` at the `values` of its leaves. Gradients not `written` are derived."""
    varying = [node for node in values if not node.is_uniform]
    derived = gradients(
        [formula], [Flow(TRUE, grad)], [grad.length], [node for node in varying if node not in written]
    )
    formulas = {node: written.get(node) or derived.pop(0) for node in varying}
    read = set(walk(formulas.values()))
    leaves = tuple(node for node in values if node in formulas or node in read)
    step = Written(grad, leaves, tuple(map(formulas.get, leaves)))
    return (
        intern(Opcode.CUSTOM_VJP, (result, *map(values.__getitem__, leaves)), step, grad.axes)
        if varying
        else result
    )


def gradients(
    results: Sequence[Node],
    flows: Sequence[Flow],
    lengths: Sequence[Node | None],
    inputs: Sequence[Node],
    more_cuts: Iterable[Node] = (),
) -> list[Node]:
    """The gradient of each input, element by element, given each result's gradient and the length of that."""
    order = walk(results)
    cuts = _cuts(order).union(more_cuts)
    if _is_too_large(results, cuts, cuts | set(inputs)):
        cuts = {node for node in order if node.args and not node.is_uniform and not node.is_condition}
    sources = cuts | set(inputs)
    arriving: dict[Node, list[tuple[Flow, Node | None]]] = defaultdict(list)

    def spread(root: Node, flow: Flow, length: Node | None) -> None:
        """Hands the gradient of `root`, which is broadcast to `length`, to the sources under it."""
        segment = walk([root], sources)
        for source in (node for node in segment if node in sources):
            arriving[source].append((_product(_tangent(segment, source, sources), flow), length))

    for result, flow, length in zip(results, flows, lengths, strict=True):
        spread(result, flow, length)
    for cut in (node for node in reversed(order) if node in cuts):
        sources.remove(cut)  # all its consumers are done
        flow = summed(arriving[cut], cut.length)
        if flow.live is FALSE:
            continue
        if cut.op == Opcode.CUSTOM_VJP:
            for index in range(1, len(cut.args)):
                spread(cut.args[index], custom_vjp_gradient(cut, index, flow), cut.value.length(index - 1))
        elif cut.op in REDUCTIONS:
            spread(cut.args[0], flow if cut.op == Opcode.SUM else _shared_by_ties(cut, flow), cut.value)
        elif cut.op in MOVEMENTS:
            for index, arg in enumerate(cut.args[:1] if cut.op in BY_INDEX else cut.args):
                spread(arg, _transposed(cut, index, flow), source_length(cut, index))
        else:
            spread(cut, flow, cut.length)
    return [summed(arriving[item], item.length).masked() for item in inputs]


def summed(parts: Iterable[tuple[Flow, Node | None]], target: Node | None) -> Flow:
    """The sum of gradients of various lengths, for a value of length `target` that was broadcast to them."""
    if target is None:
        return _add(_row_total(flow, length) if length else flow for flow, length in parts)
    by_length: dict[frozenset[Node], tuple[Node, list[Flow]]] = {}
    for flow, length in parts:
        whole = meet(length, target) or target
        by_length.setdefault(members(whole), (whole, []))[1].append(flow)
    return _add(_folded(_add(flows), length, target) for length, flows in by_length.values())


def _folded(flow: Flow, length: Node, target: Node) -> Flow:
    if members(length) == members(target) or flow.live is FALSE:
        return flow
    return Flow(any_onto([flow.live], target), fold(flow.masked(), length, target))


def _transposed(node: Node, index: int, flow: Flow) -> Flow:
    return Flow(transposed_condition(node, index, flow.live), transposed(node, index, flow.value, flow.live))


def custom_vjp_gradient(node: Node, index: int, flow: Flow) -> Flow:
    """The gradient of a `written` node's argument at an index, given the node's own."""
    written = node.value
    formula = written.formulas[index - 1] if index else None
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
        if node.op in (Opcode.MUL, Opcode.NEG):
            live = parts[0].live & parts[-1].live
            flow = Flow(live, remake(node, [part.value for part in parts]))
        elif node.op == Opcode.DIV:
            flow = Flow(parts[0].live, parts[0].value / plain[node.args[1]])
        elif node.op == Opcode.WHERE and node.args[0] not in reads_grad:
            flow = _choose(plain[node.args[0]], parts[1], parts[2])
        elif node.op in (Opcode.ADD, Opcode.SUB) and node in reads_grad:
            live, term = parts[1]
            flow = _add([parts[0], Flow(live, term if node.op == Opcode.ADD else -term)])
        elif node.op == Opcode.SUM and node in reads_grad:
            flow = Flow(anywhere(parts[0].live), value)
        elif node.op in MOVEMENTS and node in reads_grad:
            flow = Flow(moved_condition(value, [part.live for part in parts]), value)
        else:
            flow = NOTHING if node is ZERO else Flow(TRUE, value)
        flows[node], plain[node] = flow, flow.masked() if node in reads_grad else value
    reached = reduce(Node.__or__, (flow.live for flow in incoming.values()))
    return flows[formula].only(anywhere(reached) if _mixes([formula], incoming) else reached)


def _cuts(order: Sequence[Node]) -> set[Node]:
    cuts = {node for node in order if node.op in (*REDUCTIONS, *MOVEMENTS, Opcode.CUSTOM_VJP)}
    for node in order:
        if node.length:
            cuts.update(arg for arg in node.args if arg.axes == PER_ROW and arg.args)
    return {node for node in cuts if not node.is_condition}


def _is_too_large(results: Sequence[Node], cuts: set[Node], sources: set[Node]) -> bool:
    segments = (walk([root], sources) for root in (*results, *(arg for cut in cuts for arg in cut.args)))
    visits = accumulate(len(segment) * len(sources.intersection(segment)) for segment in segments)
    return any(count > _MOST_VISITS for count in visits)


def _mixes(formulas: Iterable[Node], grads: Iterable[Node]) -> bool:
    """Whether one element's value can depend on another's incoming gradient."""
    return not set(grads).isdisjoint(
        walk(node for node in walk(formulas) if node.op in (*REDUCTIONS, *MOVEMENTS))
    )


def _tangent(segment: Sequence[Node], source: Node, stop: Container[Node]) -> Flow:
    """The derivative of the segment's last node in `source`."""
    derivatives: dict[Node, Flow] = defaultdict(lambda: NOTHING, {source: Flow(TRUE, ONE)})
    for node in segment:
        if node in stop or node.is_condition or all(derivatives[arg].live is FALSE for arg in node.args):
            continue
        if node.op == Opcode.WHERE:
            derivatives[node] = _choose(node.args[0], derivatives[node.args[1]], derivatives[node.args[2]])
        else:
            derivatives[node] = _add(
                _chain(node, index, derivatives[arg]) for index, arg in enumerate(node.args)
            )
    return derivatives[segment[-1]]


def _chain(node: Node, index: int, derivative: Flow) -> Flow:
    primitive = PRIMITIVES.get(node.op)
    rule = primitive.rules[index] if primitive else None
    if primitive is None or rule is None or derivative.live is FALSE:
        return NOTHING
    flow = Flow(derivative.live, rule(derivative.value, node, *node.args))
    return flow.only(primitive.reaches[index](*node.args)) if primitive.reaches else flow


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
    live = any_of(by_condition)
    terms = (value if when is live else masked(value, when) for when, value in by_condition.items())
    return Flow(live, sum(terms, ZERO))


def _product(derivative: Flow, flow: Flow) -> Flow:
    factor, sign = (-derivative.value, -1) if derivative.value.op == Opcode.NEG else (derivative.value, 1)
    if factor.op == Opcode.DIV and factor.args[0] is ONE and factor.axes.rank >= flow.value.axes.rank:
        value = flow.value / factor.args[1]  # one rounding, and no overflow when the divisor is tiny
    else:
        value = factor * flow.value
    return Flow(derivative.live & flow.live, sign * value)


def _shared_by_ties(extreme: Node, flow: Flow) -> Flow:
    tied = make(Opcode.EQ, extreme.args[0], extreme)
    return Flow(flow.live & tied, flow.value / reduction(Opcode.SUM, where(tied, 1, 0), extreme.value))


def _row_total(flow: Flow, length: Node) -> Flow:
    if flow.live.length:
        return Flow(anywhere(flow.live), row_sum(flow.masked(), length))
    # Per-row factors move outside the sum, so that it can run in the pass that computes them.
    inside, outside = _factor(flow.value)
    total = outside * (size(length) if inside is ONE else reduction(Opcode.SUM, inside, length))
    # A part of a row may be empty. It then adds nothing to a gradient, though its mean is NaN.
    is_part = any(member.args for member in members(length))
    return Flow(flow.live & (size(length) > 0) if is_part else flow.live, total)


def _factor(term: Node, depth: int = 8) -> tuple[Node, Node]:
    """A product as its part that changes along the row, and its part that does not."""
    if not term.length:
        return ONE, term
    if depth and term.op == Opcode.NEG:
        inside, outside = _factor(term.args[0], depth - 1)
        return inside, -outside
    if depth and term.op in (Opcode.MUL, Opcode.DIV):
        (a, a_row), (b, b_row) = (_factor(arg, depth - 1) for arg in term.args)
        return make(term.op, a, b), make(term.op, a_row, b_row)
    return term, ONE
