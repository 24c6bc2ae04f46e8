"""What is checked: an op or an optimiser, with one value for each of its params that has choices."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle

import numpy as np

from opkiln_runtime.core.spec import dtypes
from opkiln_runtime.core.spec.dtypes import DType
from opkiln_runtime.core.spec.parts import Rows

from ..generate import Analysed
from ..graph.analysis import Analysis, Case
from ..graph.build import scope_of
from ..graph.choices import combinations, param_values
from ..graph.expressions import Builder
from ..graph.movement import lengths_in
from ..graph.nodes import (
    FALSE,
    FULL,
    PARAMS,
    REDUCTIONS,
    UNIFORM,
    WIDTH,
    Axes,
    Node,
    const,
    leaf,
    remake,
    rewrite,
    walk,
    where,
)
from ..graph.opcodes import Opcode
from ..graph.recurrence import ROW
from ..row_lengths import accepted_lengths
from ..schema import load
from ..schema.model import Axis, Choice, Input, InputKind, Op, Optimizer
from ..schema.names import BUILTIN_PACKAGE
from .arithmetic import Arithmetic, Array, Machine
from .lengths import Lengths
from .measure import named_dtype
from .reference import JUMPS, Evaluation, sum_to
from .settings import settings_of


@dataclass(frozen=True)
class Subject:
    entry: Op | Optimizer
    builtin: bool
    choices: Mapping[str, Choice]
    settings: tuple[Mapping[str, float], ...]  # values for the other params; the defaults come first
    inputs: tuple[Input, ...]
    leaves: Mapping[str, Node]  # of the inputs
    results: Mapping[str, Node]
    axis: Axis | None = None
    has_parts: bool = False
    is_random: bool = False
    is_linear: bool = False  # then `entry` is the row op, whose first inputs are the products
    grads: tuple[Node, ...] = ()  # a leaf for each result's gradient, with its length; an optimiser has none
    ignored: Node = FALSE
    written: Mapping[str, Node] = field(default_factory=dict)  # the written backward, by input
    surrogates: tuple[str, ...] = ()  # inputs whose written backward stands in for a flat formula's
    states: tuple[
        str, ...
    ] = ()  # a recurrence's. They end both `inputs` and `results`, which are one step's.

    @property
    def label(self) -> str:
        return self.entry.name + "".join(f"[{choice}]" for choice in self.choices.values())

    @property
    def floats(self) -> list[Input]:
        return [item for item in self.inputs if not item.kind.is_integer]

    @property
    def first(self) -> Input:
        """The input whose row is the op's."""
        return min(self.inputs, key=lambda i: (not self.leaves[i.name].length, i.kind is not InputKind.PLAIN))

    @property
    def differentiable(self) -> list[bool]:
        """Whether each result has a gradient."""
        if isinstance(self.entry, Optimizer):
            return [False] * len(self.results)
        flags = [dtype is None or dtype.has_gradient for dtype in self.entry.result_dtypes]
        return [*flags, *[True] * len(self.states)]

    @property
    def differentiated(self) -> list[Input]:
        return self.floats if any(self.differentiable) else []

    @property
    def quantities(self) -> list[str]:
        """The names of the results, and then of the gradients."""
        return [*self.results, *(f"d/d{item.name}" for item in self.differentiated)]

    @property
    def is_loss(self) -> bool:
        return isinstance(self.entry, Op) and self.entry.loss is not None

    @property
    def is_elementwise(self) -> bool:
        return self.axis is None and not (self.is_loss or self.has_axes)

    @property
    def has_axes(self) -> bool:
        """Named ones, or time."""
        return isinstance(self.entry, Op) and bool(self.entry.axes or self.entry.state)

    @cached_property
    def nodes(self) -> list[Node]:
        return walk([*self.results.values(), *self.written.values()])

    def dtypes(self, dtype: DType) -> list[DType]:
        """The dtype of each quantity, for inputs of this one. A state is never 16-bit."""
        if isinstance(self.entry, Optimizer):
            return [dtype, *[dtypes.arithmetic(dtype)] * len(self.entry.state)]
        results = [named_dtype(own) if own else dtype for own in self.entry.result_dtypes]
        states = [dtypes.arithmetic(dtype, *results)] * len(self.states)
        return [*results, *states, *[dtype] * (len(self.differentiated) - len(states)), *states]

    def arithmetic(self, dtype: DType) -> DType:
        return dtypes.arithmetic(dtype, *self.dtypes(dtype))

    def in_precision(self, dtype: DType) -> "Subject":
        """A number that is an exponent arrives as a param does: x ** 0.3 has float32's 0.3, as in NumPy."""
        real = self.arithmetic(dtype).type

        def rule(node: Node, args: list[Node]) -> Node:
            if node.op == Opcode.POW and args[1].op == Opcode.CONST:
                args[1] = const(real(args[1].value))
            return remake(node, args)

        image = rewrite([*self.results.values(), *self.written.values()], rule)
        results, written = ({k: image[v] for k, v in each.items()} for each in (self.results, self.written))
        return replace(self, results=results, written=written)

    def lengths(
        self,
        width: int,
        settings: Mapping[str, float],
        is_partial: bool = False,
        absent: Collection[str] = (),
    ) -> dict[str, int] | None:
        """The length of each input that has rows. With parts they are near `width`, if any are accepted."""
        others = [item for item in self.inputs if self.leaves[item.name].length and item is not self.first]
        names = [item.name for item in (self.first, *others)]
        if not self.has_parts:
            return dict.fromkeys(names, width)
        needed = lengths_in(self.nodes)
        filled = [*(grad.length for grad in self.grads), *(n.value for n in self.nodes if n.op in REDUCTIONS)]

        def measure(rows: Rows, given: Sequence[int]) -> list[int]:
            named = {ROW.value: given[0], **dict(zip(names, cycle(given)))}
            rows.meet(given[0], *(named[item.name] for item in others if item.kind is InputKind.CHANNEL))
            lengths = Lengths({**settings, **named}, rows)
            if isinstance(self.entry, Op) and self.entry.runs_in_stages:
                rows.meet(given[0], *(lengths[result.length] for result in self.results.values()))
            return [lengths[length] for length in (*needed, *filled)][len(needed) :]

        count = 1 if self.has_axes else len(names)  # a named axis has one length
        found = accepted_lengths(measure, count, width, is_partial, [*map(names.index, absent)])
        return dict(zip(names, cycle(found))) if found else None

    def evaluation(
        self, m: Arithmetic, leaves: Mapping[str, Array], shape: tuple[int, ...], indices: Array = None
    ) -> Evaluation:
        lengths = {name: np.shape(v)[-1] if np.ndim(v) else v for name, v in leaves.items()}
        return Evaluation(m, leaves, shape, lengths if self.has_parts else None, indices)

    def evaluate(
        self, m: Arithmetic, leaves: Mapping[str, Array], shape: tuple[int, ...], indices: Array = None
    ) -> tuple[list[Array], Evaluation]:
        """Each quantity, before any sum over a broadcast input or a loss."""
        run = self.evaluation(m, leaves, shape, indices)
        found = [run.value(node) for node in self.results.values()]
        if not self.grads:
            return [np.broadcast_to(values, shape) for values in found], run
        found = [run.widened(values, grad.length) for values, grad in zip(found, self.grads, strict=True)]
        triples = zip(self.results.values(), self.grads, self.differentiable, strict=True)
        seeds = [(result, run.value(grad)) for result, grad, has_gradient in triples if has_gradient]
        inputs = [self.leaves[item.name] for item in self.differentiated]
        for node, gradient in zip(inputs, run.gradients(seeds, inputs), strict=True):
            if node.value in self.surrogates:
                written, _ = np.broadcast_arrays(run.value(self.written[node.value]), gradient)
                found.append(sum_to(written, gradient.shape))
            else:
                found.append(gradient)
        return found, run


def subjects(analysed: Analysed, name: str) -> Iterator[Subject]:
    schema = analysed.schema
    builtin = schema.package == BUILTIN_PACKAGE
    entry = schema.ops[name] if name in schema.ops else schema.optimizers[name]
    builder = Builder(schema, schema if builtin else load.builtin(), entry.subject)
    if isinstance(entry, Op):
        analysis = analysed.ops[name]
        ranges = [node for case in analysis.cases for node in walk(case.results) if node.op == Opcode.IN_ROW]
        reductions = {node for node in walk(ranges) if node.op in REDUCTIONS}
        offsets = [node.value for node in walk(ranges, reductions) if node.op in PARAMS]
        settings = settings_of(builder, analysis.op, [*analysis.size_params, *offsets])
        yield from (_op(analysis, case, builtin, settings) for case in analysis.cases)
    else:
        yield from (
            _optimizer(builder, entry, builtin, choices) for choices, _ in combinations(entry, builder)
        )


def _op(analysis: Analysis, case: Case, builtin: bool, settings: tuple[Mapping[str, float], ...]) -> Subject:
    op, forward = analysis.op, case.forward
    states = tuple(state.name for state in op.state)
    firsts = (Input(state.name, InputKind.PLAIN, state.default, state.location) for state in op.state)
    names = [*(op.outputs or ["value"]), *(f"last {name}" for name in states)]
    grads = forward.grads
    if op.runs_in_stages:  # a result has the row's axis if its `axes` say so, whatever its formula
        lengths = {name: ROW if op.row in op.axes_of(name) else None for name in (*op.result_names, *states)}
        grads = tuple(leaf(Opcode.GRAD, f"_d{name}", Axes(True, length)) for name, length in lengths.items())
    subject = Subject(
        op,
        builtin,
        case.choices,
        settings,
        (*op.inputs, *firsts),
        forward.inputs,
        results=dict(zip(names, forward.results, strict=True)),
        states=states,
        axis=analysis.axis,
        has_parts=analysis.has_parts,
        is_random=analysis.is_random,
        is_linear=analysis.linear is not None,
        grads=grads,
        ignored=forward.ignored,
        written={name: where(forward.ignored, 0, node) for name, node in forward.written.items()},
    )
    return replace(subject, surrogates=_straight_through(subject)) if forward.written else subject


def _optimizer(builder: Builder, rule: Optimizer, builtin: bool, choices: Mapping[str, Choice]) -> Subject:
    inputs = tuple(Input(name, InputKind.PLAIN, None, rule.location) for name in ("p", "grad", *rule.state))
    leaves = {item.name: leaf(Opcode.INPUT, item.name, FULL) for item in inputs}
    _, arguments = param_values(builder, rule.params, choices)
    scope = scope_of(builder, None, {**arguments, **leaves, "step": leaf(Opcode.PARAM, "step", UNIFORM)})
    names = ("p", *rule.state)
    results = dict(zip(names, scope.run(rule.update, names), strict=True))
    values = settings_of(builder, rule)
    steps = zip((values[0], *values), (1, 2, 1000, 7), strict=True)
    settings = tuple({**each, "step": step} for each, step in steps)
    return Subject(rule, builtin, choices, settings, inputs, leaves, results)


def _straight_through(subject: Subject) -> tuple[str, ...]:
    """The inputs whose written backward is not meant to be the derivative.

    The formula is flat in one of them everywhere, as round is. The others reach a step that rounds, as the
    scale of a quantiser does.
    """
    flat = _flat_inputs(subject)
    rounded = walk(node for node in walk(subject.results.values()) if node.op in JUMPS)
    return tuple(n for n in subject.written if n in flat or (flat and subject.leaves[n] in rounded))


def _flat_inputs(subject: Subject) -> list[str]:
    random, rows, settings = np.random.default_rng(0), 256, subject.settings[0]
    lengths = subject.lengths(16, settings)
    if lengths is None:
        return []
    leaves: dict[str, Array] = dict(settings)
    for item in subject.inputs:
        sizes = random.permutation(np.geomspace(1e-6, 1e4, rows))[:, None]
        spread = random.normal(size=(rows, lengths.get(item.name, 1))) * sizes
        leaves[item.name] = random.integers(0, 2, spread.shape) if item.kind.is_integer else spread
    width = lengths[subject.first.name]
    known = Lengths({WIDTH.value: width, **settings, **lengths})
    leaves |= {grad.value: random.normal(size=(rows, known[grad.length])) for grad in subject.grads}
    with np.errstate(all="ignore"):
        gradients = subject.evaluate(Machine(np.float64), leaves, (rows, width))[0][len(subject.results) :]
    pairs = zip(subject.differentiated, gradients, strict=True)
    return [
        item.name
        for item, gradient in pairs
        if item.name in subject.written and not (abs(gradient) > 0).any()
    ]
