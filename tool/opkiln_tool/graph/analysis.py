"""Everything that the emitters need to know about an op. They decide nothing themselves."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..schema import limits
from ..schema.model import Axis, Choice, Input, InputKind, Op, Schema
from . import linear
from .accesses import TooManyAccessesError
from .build import runs_along_rows
from .choices import combinations, refuse
from .derive import Flow, apply_written, gradients, summed
from .expressions import Builder
from .forward import Forward, build_forward
from .implied import completed, spreading_slots
from .linear import Linear
from .liveness import index_checks
from .movement import lengths_in
from .nodes import PARAMS, Node, leaf, make, meet, walk, where
from .opcodes import Opcode
from .passes import depths, statistics
from .programs import OutputSpec, Program, Role, lower_for_kernels, make_program, seed_operands
from .recurrence import Stage, build_step, stages_of
from .whole_numbers import exact, longest_float32_row


@dataclass(frozen=True)
class Case:
    """An op with one value for each of its params that has choices."""

    choices: Mapping[str, Choice]
    suffix: str  # ends the names of its kernels
    forward: Forward
    results: tuple[Node, ...]  # as the formula has them, before lowering
    gradients: tuple[Node, ...]  # of each float input, element by element, before lowering
    names: Mapping[Node, str]
    programs: Mapping[Role, Program]  # a forward and a backward, unless it has stages
    statistics: tuple[Node, ...]  # per-row values that the forward saves for backward_saved
    needs: tuple[tuple[int, ...], ...]  # the slots of the inputs that each gradient reads, at any order
    stages: tuple[Stage, ...] = ()  # then `forward` is one step, with the states among its inputs and values


@dataclass(frozen=True)
class Analysis:
    op: Op
    inlined: tuple[Op, ...]
    axis: Axis | None  # None if it is elementwise
    per_row: tuple[bool, ...]  # for each result
    cases: tuple[Case, ...]
    has_parts: bool  # it takes or joins parts of rows
    is_random: bool
    linear: Linear | None = None  # then `op` is the row op that is left after the cut

    @property
    def declared(self) -> Op:
        """The op as the schema has it, and as it is called."""
        return self.linear.op if self.linear else self.op

    @property
    def float_inputs(self) -> tuple[Input, ...]:
        return tuple(item for item in self.op.inputs if not item.kind.is_integer)

    @property
    def size_params(self) -> tuple[str, ...]:
        """The params on which shapes depend."""
        forwards = [case.forward for case in self.cases] if self.has_parts else []
        roots = (root for forward in forwards for root in (*forward.results, *forward.written.values()))
        used = {node.value for node in walk(lengths_in(roots)) if node.op in PARAMS}
        return tuple(
            param.name for param in self.op.params if param.name in used or param.name == self.op.groups
        )

    @property
    def counts(self) -> bool:
        """Whether a step counts the results that a loss does not ignore."""
        return Role.COUNT in self.cases[0].programs

    @property
    def is_detached(self) -> bool:
        """Whether no result has a gradient."""
        if not self.op.state and all(dtype and not dtype.has_gradient for dtype in self.op.result_dtypes):
            return True
        results = (result for case in self.cases for result in case.results)
        return not (self.op.backward or self.op.loss) and all(y.op == Opcode.STOP_GRADIENT for y in results)

    @property
    def forwarded(self) -> tuple[int, ...]:
        """The slots of the inputs whose gradient is the incoming gradient itself."""
        op = self.op
        slots = range(0 if op.outputs or op.loss or op.axes or self.axis else len(op.inputs))
        return tuple(slot for slot in slots if all(c.gradients[slot].op == Opcode.GRAD for c in self.cases))

    @property
    def spreading(self) -> tuple[int, ...]:
        return spreading_slots(self.op, [case.forward for case in self.cases])

    @property
    def has_argmax(self) -> bool:
        return any(node.op == Opcode.WHOLE for case in self.cases for node in walk(case.results))

    @property
    def computes_indices(self) -> bool:
        """Whether a kernel checks an index that is no input."""
        programs = (
            p for case in self.cases for p in (*case.programs.values(), *(s.forward for s in case.stages))
        )
        checked = (owner for program in programs for owner in program.checks)
        return any(owner.op != Opcode.INDEX for owner in checked)

    @property
    def longest_float32_row(self) -> int | None:
        """None if float32 serves rows of any length."""
        cases = (case for case in self.cases if not case.stages)
        found = [longest_float32_row(case.results, self.op.result_dtypes) for case in cases]
        return min((length for length in found if length is not None and self.axis), default=None)


class _Built(NamedTuple):
    """A case before it is differentiated."""

    choices: Mapping[str, Choice]
    suffix: str
    forward: Forward
    names: dict[Node, str]  # of the formula's locals
    is_random: bool


def analyse(op: Op, schema: Schema, library: Schema) -> Analysis:
    builder = Builder(schema, library, op.subject, along_rows=runs_along_rows(op))
    if len(op.state) > limits.STATES:
        refuse(builder, op, f"a recurrence has at most {limits.STATES} states, got {len(op.state)}")
    if len(op.inputs) > limits.INPUTS:
        refuse(builder, op, f"an op has at most {limits.INPUTS} inputs, got {len(op.inputs)}")

    # Building shows the op's parts, products, dtypes and limits. They change its graph, which is built again.
    built = [*_build_cases(builder, op, has_parts=False)]
    has_parts, products = builder.moves > 0 or any(item.kind is InputKind.INDICES for item in op.inputs), None
    written, op = op, completed(builder, op, [case.forward for case in built])
    if builder.products:
        op, products = linear.cut(builder, op)
    if has_parts or products or op != written:
        built = [*_build_cases(builder, op, has_parts)]
    if products:
        linear.check(builder, op, [case.forward for case in built])
    is_random = any(case.is_random for case in built)
    shapes = {tuple(not grad.length for grad in case.forward.grads) for case in built}
    if op.runs_in_stages:
        shapes = {tuple(op.row not in op.axes_of(name) for name in op.result_names)}
    _check(builder, op, shapes, has_parts, is_random)
    try:
        cases = [
            _staged_case(builder, op, case)
            if op.runs_in_stages
            else _case(builder, op, case, has_parts, is_random)
            for case in built
        ]
    except TooManyAccessesError:
        refuse(builder, op, f"its slices and joins combine in more than {limits.PATHS} ways; split it")
    is_pinned = op.axis is Axis.ONE and any(other.axis is Axis.LAST for other in builder.inlined_ops)
    axis = (Axis.LAST if is_pinned else op.axis) if builder.along_rows else None
    axis = Axis.NAMED if op.row else Axis.TIME if op.state and not op.axes else axis
    return Analysis(op, builder.inlined_ops, axis, shapes.pop(), tuple(cases), has_parts, is_random, products)


def _build_cases(builder: Builder, op: Op, has_parts: bool) -> Iterator[_Built]:
    for choices, suffix in combinations(op, builder):
        forward = (
            build_step(builder, op, choices)
            if op.runs_in_stages
            else build_forward(builder, op, choices, has_parts)
        )
        yield _Built(choices, suffix, forward, builder.names, builder.streams > 0)


def _check(builder: Builder, op: Op, shapes: set[tuple[bool, ...]], has_parts: bool, is_random: bool) -> None:
    if len(shapes) > 1:
        refuse(builder, op, "every choice must give results of the same shape")
    if op.axis is Axis.ANY and (len(op.inputs) > 1 or shapes != {(True,)} or op.loss):
        refuse(builder, op, "axis: any is for an op with one input and one value per row as its result")
    if has_parts and op.axis in (Axis.ANY, Axis.GROUPS):
        refuse(
            builder,
            op,
            'an op that takes or joins parts of rows has one axis, so no "groups" and no axis: any',
        )
    if is_random and "seed" in (*(item.name for item in op.inputs), *(param.name for param in op.params)):
        refuse(builder, op, 'the name "seed" is reserved in an op that draws random numbers; choose another')


def _derive(op: Op, forward: Forward, counts: Sequence[Node]) -> list[Node]:
    """The gradient of each float input."""
    grads, kept = forward.grads, ~forward.ignored
    flows = [Flow(make(Opcode.GIVEN, grad) if op.outputs else kept, grad) for grad in grads]
    if op.loss:
        flows = [Flow(kept, where(make(Opcode.GIVEN, *counts), grads[0] / counts[0], grads[0]))]
    floats = {item.name: forward.inputs[item.name] for item in op.inputs if not item.kind.is_integer}
    found = gradients(forward.values, flows, [grad.length for grad in grads], [*floats.values()])
    by_name = dict(zip(floats, found, strict=True))
    for name, formula in forward.written.items():
        flow = apply_written(formula, dict(zip(grads, flows, strict=True)), {})
        by_name[name] = summed(
            [(flow, meet(formula.length, floats[name].length))], floats[name].length
        ).masked()
    return [*by_name.values()]


def _check_passes(builder: Builder, op: Op, count: int) -> None:
    if count > limits.PASSES:
        refuse(builder, op, f"it or its gradient takes more than {limits.PASSES} passes over a row; split it")


def _staged_case(builder: Builder, op: Op, built: _Built) -> Case:
    choices, suffix, step, names, _ = built
    _check_passes(builder, op, 2 * max(depths(walk(step.values)).values()))
    return Case(choices, suffix, step, step.values, (), names, {}, (), (), stages_of(op, step, names, suffix))


def _case(builder: Builder, op: Op, built: _Built, has_parts: bool, is_random: bool) -> Case:
    choices, suffix, forward, locals_, _ = built
    inputs, grads, results = [*forward.inputs.values()], forward.grads, forward.results
    counts = [leaf(Opcode.COUNT, "count", grads[0].axes)] if op.loss else []
    derived = _derive(op, forward, counts)
    pairs = zip(results, op.result_dtypes, strict=True)
    stored = [exact(result) if dtype and dtype.is_wide_integer else result for result, dtype in pairs]
    checks = index_checks(results, inputs)
    counted = [where(forward.ignored, 0, 1)] if op.loss and op.loss.ignore else []
    roots = [*stored, *results, *derived, *counted, *checks.values()]
    _check_passes(builder, op, max(depths(walk(roots)).values()) + 1)

    guarded, final = lower_for_kernels(list(dict.fromkeys(roots)), has_parts)
    names = {final[node]: name for node, name in reversed(locals_.items()) if node in final}
    conditions, checks = checks.values(), {index: final[check] for index, check in checks.items()}
    saved = statistics([final[node] for node in stored], [final[node] for node in derived])
    outputs = zip(op.outputs or ("result",), stored, grads, strict=True)
    forward_writes = [OutputSpec(name, final[node], grad.length) for name, node, grad in outputs]
    forward_writes += [OutputSpec(names.get(node, "statistic"), node, None) for node in saved]
    floats = [item for item in inputs if item.op != Opcode.INDEX]
    backward_writes = [
        OutputSpec(f"d{x.value}", final[g], x.length) for x, g in zip(floats, derived, strict=True)
    ]

    ranges = (node for node in walk(results) if node.op == Opcode.IN_ROW and node.args[0].op == Opcode.INDEX)
    classes = {inputs.index(node.args[0]): node.value for node in ranges}
    operands = [*inputs, *(seed_operands(has_parts) if is_random else []), *([] if counted else counts)]
    found = counts if counted else []  # by the step before
    kernels = {
        Role.FORWARD: ([*operands, *found], forward_writes, checks),
        Role.BACKWARD: ([*operands, *grads, *found], backward_writes, checks),
    }
    if saved:
        kernels[Role.BACKWARD_SAVED] = ([*operands, *grads, *saved, *found], backward_writes, {})
    if counted:
        kernels[Role.COUNT] = (operands, [OutputSpec("count", final[counted[0]], grads[0].length)], {})
    read = [set(walk([gradient, *counted, *conditions])) for gradient in derived]
    return Case(
        choices=choices,
        suffix=suffix,
        forward=forward,
        results=tuple(guarded[node] for node in results),
        gradients=tuple(guarded[node] for node in derived),
        names={guarded[node]: name for node, name in reversed(locals_.items()) if node in guarded},
        programs={
            role: make_program(role + suffix, forward.params, names, *table, classes)
            for role, table in kernels.items()
        },
        statistics=saved,
        needs=tuple(tuple(slot for slot, x in enumerate(inputs) if x in nodes) for nodes in read),
    )
