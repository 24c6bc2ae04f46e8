"""The kernels of a recurrence, and of any other op that runs in stages.

One step is a row op from the inputs and the old states to the results and the new states, and is
differentiated as one. The headers' loops run it forward through time, and its gradient backward.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..schema.model import Choice, InputKind, Op
from ..schema.problems import SchemaError
from .accesses import is_access
from .axes import Names, check_fit
from .build import scope_of
from .choices import param_values
from .derive import Flow, gradients
from .expressions import Builder
from .forward import Forward
from .liveness import index_checks
from .movement import input_length
from .nodes import (
    FALSE,
    REDUCTIONS,
    TRUE,
    Axes,
    DType,
    Node,
    count_uses,
    intern,
    leaf,
    make,
    position,
    remake,
    rewrite,
    size,
    substitute,
    walk,
    where,
)
from .opcodes import Opcode
from .passes import COSTLY_STEPS, schedule
from .primitives import is_costly
from .programs import OutputSpec, Program, lower_for_kernels, seed_operands
from .stages import Cut, cut
from .whole_numbers import exact, rounded

ROW = input_length("_row")  # every array that has the row's axis is broadcast to this length

_DIVISIONS = (Opcode.DIV, Opcode.DIV_NORMAL, Opcode.SQRT, Opcode.RSQRT)
_MOST_RECALLED, _MOST_RECALLED_ROWS = 8, 2  # each takes cache for a whole chunk of steps


@dataclass(frozen=True)
class Stage:
    """A forward and a backward step. Their reads and writes follow the order of the names here.

    forward:   inputs, states                                 ->  results, states, kept
    backward:  inputs, states, grads of both, kept            ->  grads of the inputs and the states
    """

    axes: Names
    spans_row: bool
    inputs: tuple[str, ...]  # the seed's operands follow them, if it draws
    draws: bool
    states: tuple[str, ...]
    results: tuple[str, ...]
    kept: int  # the reductions that the backward takes from the replay
    recalled: tuple[Node, ...]  # costly values that it may take from there too
    forward: Program
    backward: Program

    @property
    def cost(self) -> int:
        """Of the forward, roughly, in additions for each element, with those of moving it."""
        return sum(COSTLY_STEPS if is_costly(node) else 1 for node in self.forward.nodes)


def build_step(builder: Builder, op: Op, choices: Mapping[str, Choice]) -> Forward:
    """The step as a row op. The states follow its inputs, and the new states its results."""
    arrays = {
        item.name: _array(op, Opcode.INDEX if item.kind is InputKind.INDEX else Opcode.INPUT, item.name)
        for item in op.inputs
    }
    arrays |= {state.name: _array(op, Opcode.STATE, state.name) for state in op.state}
    params, arguments = param_values(builder, op.params, choices)
    scope = scope_of(builder, op, arguments | arrays, ROW)
    scope.draws_rows = bool(op.row)
    results = map(rounded, scope.run(op.formula, op.outputs), op.result_dtypes)
    values = dict(zip(op.result_names, results, strict=True))
    values |= {s.name: scope.as_number(scope.values[s.name], op.formula[-1].tree) for s in op.state}
    if builder.problems:
        raise SchemaError(builder.problems)
    check_fit(builder, op, values)
    grads = [leaf(Opcode.GRAD, name, Axes(True, value.length)) for name, value in values.items()]
    return Forward(arrays, tuple(params), tuple(values.values()), FALSE, tuple(grads), {})


def stages_of(op: Op, step: Forward, names: Mapping[Node, str], suffix: str) -> tuple[Stage, ...]:
    values = dict(zip((grad.value for grad in step.grads), step.values, strict=True))
    updates = {state.name: values.pop(state.name) for state in op.state}
    cuts = cut(op, values, updates, ROW)
    return tuple(
        _stage(op, step, part, names, f"stage{number}{suffix}") for number, part in enumerate(cuts, 1)
    )


def _array(op: Op, opcode: Opcode, name: str) -> Node:
    axes = Axes(True, ROW if op.row in op.axes_of(name) else None)
    return leaf(opcode, name, axes, DType.WHOLE if opcode == Opcode.INDEX else None)


def _stage(op: Op, step: Forward, part: Cut, locals_: Mapping[Node, str], entry: str) -> Stage:
    values = [*part.results.values(), *part.updates.values()]
    states = [step.inputs[name] for name in part.updates]
    floats = [node for node in walk(values) if node.op == Opcode.INPUT]
    grads, flows = _incoming(op, part)
    derived = gradients(values, flows, [grad.length for grad in grads], [*floats, *states], forks(values))
    checks = index_checks(values, [*step.inputs.values()])
    final = _lowered([*values, *derived, *checks.values()])

    found = walk(final[node] for node in (*values, *derived))
    order = {node: place for place, node in enumerate(step.inputs.values())}
    inputs = [*{node: None for node in (*floats, *found) if node.op in (Opcode.INPUT, Opcode.INDEX)}]
    inputs.sort(key=lambda node: order.get(node, len(order)))
    seed = seed_operands(has_parts=True) if any(node.op == Opcode.DRAW for node in found) else []
    kept, recalled = _from_replay([final[node] for node in values], [final[node] for node in derived])

    names = {node: "shared" for node in floats if node not in order}
    names |= {grad: grad.value.removeprefix("_") for grad in grads}
    images = ((part.images.get(node), name) for node, name in locals_.items())
    names |= {final[image]: name for image, name in images if image in final and image not in order}

    def program(reads: Sequence[Node], writes: Sequence[OutputSpec], checks: Mapping[Node, Node]) -> Program:
        full = [(write.node, write.length) for write in writes if write.length]
        per_row = [*(write.node for write in writes if not write.length), *checks.values()]
        passes = schedule(full, per_row, set(reads), mixes=True)
        return Program(entry, tuple(reads), step.params, tuple(writes), checks, passes, None, names, {})

    stores = [OutputSpec("", final[value], grad.length) for value, grad in zip(values, grads, strict=True)]
    pairs = zip([*floats, *states], derived, strict=True)
    gradient = {node: OutputSpec(node.value, final[value], node.length) for node, value in pairs}
    return Stage(
        *part.extent,
        tuple(node.value for node in inputs),
        bool(seed),
        tuple(part.updates),
        tuple(part.results),
        len(kept),
        recalled,
        program(
            [*inputs, *seed, *states],
            [*stores, *(OutputSpec("", node, None) for node in kept)],
            {owner: final[check] for owner, check in checks.items()},
        ),
        program(
            [*inputs, *seed, *states, *grads, *kept],
            [gradient[n] for n in (*inputs, *states) if n in gradient],
            {},
        ),
    )


def _incoming(op: Op, part: Cut) -> tuple[list[Node], list[Flow]]:
    """The gradient of each result and new state."""
    grads, flows = [], []
    for name, value in (part.results | part.updates).items():
        is_temporary = name not in (*op.result_names, *part.updates)
        has_row = value.length if is_temporary else op.row in op.axes_of(name)
        opcode = Opcode.STATE if name in part.updates else Opcode.GRAD
        grad = leaf(opcode, f"_d{name}", Axes(True, ROW if has_row else None), DType.REAL)
        # A temporary's gradient is 0 where a later stage did not take its branch, and must then stay 0.
        live = make(Opcode.NE, grad, 0) if is_temporary else make(Opcode.GIVEN, grad)
        grads.append(grad)
        is_sure = name in part.updates or (len(part.results) == 1 and not is_temporary)
        flows.append(Flow(TRUE if is_sure else live, grad))
    return grads, flows


def _from_replay(values: Sequence[Node], derived: Sequence[Node]) -> tuple[list[Node], tuple[Node, ...]]:
    """The forward's reductions and its costly values, as far as the gradients read them."""
    forward = walk(values)
    reductions = {node for node in forward if node.op in REDUCTIONS}
    costly = {
        n for n in forward if (is_costly(n) or n.op in _DIVISIONS) and n.axes.rows and n.dtype is DType.REAL
    }
    read = walk(derived, reductions | costly)
    moves = any(is_access(node) and node.value for node in walk([*values, *derived]))
    rows = [node for node in read if node in costly and node.length and not moves]
    per_row = [node for node in read if node in costly and not node.length]
    return (
        [node for node in walk(derived, reductions) if node in reductions],
        (*per_row[:_MOST_RECALLED], *rows[:_MOST_RECALLED_ROWS]),
    )


def forks(values: Sequence[Node]) -> list[Node]:
    """The values with several uses that depend on a state. To add their gradients first saves most work."""
    uses = count_uses(values)
    return [node for node in _carried(values) if uses[node] > 1 and node.args and not node.is_condition]


def _carried(roots: Iterable[Node]) -> set[Node]:
    """The nodes that depend on a state, or on its gradient."""
    found: set[Node] = set()
    for node in walk(roots):
        if node.op == Opcode.STATE or not found.isdisjoint(node.args):
            found.add(node)
    return found


def _lowered(roots: Sequence[Node]) -> dict[Node, Node]:
    """What each node is in a kernel. Rows are numbered in C order, and a row's elements within it."""
    *seed, row = seed_operands(has_parts=True)

    def draw(node: Node) -> Node:
        index = row * size(node.length) + position(node.length) if node.length else row
        return intern(Opcode.DRAW, (make(Opcode.KEY, *seed), exact(index)), node.value, node.axes)

    drawn = substitute(roots, {node: draw(node) for node in walk(roots) if node.op == Opcode.RANDOM})
    _, final = lower_for_kernels(list(dict.fromkeys(drawn[root] for root in roots)), has_parts=True)
    carried = _carried(final.values())

    def with_short_guard(node: Node, args: list[Node]) -> Node:
        """Each step waits for what depends on the state, and a clamp takes half as long as a test for NaN."""
        if node.op != Opcode.ZERO_WHERE_ZERO or node.args[0] not in carried:
            return remake(node, args)
        limit = where(make(Opcode.EQ, args[1], 0), 1, math.inf)
        return make(Opcode.MAXIMUM, make(Opcode.MINIMUM, args[0], limit), -limit)

    guarded = rewrite(final.values(), with_short_guard)
    return {node: guarded[final[image]] for node, image in drawn.items() if image in final}
