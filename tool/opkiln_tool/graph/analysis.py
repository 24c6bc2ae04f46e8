"""Everything that the emitters need to know about an op or an optimiser. They decide nothing themselves."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..schema import limits
from ..schema.model import Choice, Input, Op, Optimizer, Param, Schema
from ..schema.problems import Problem, SchemaError
from .build import Builder, Value, allows, choice_value, runs_along_rows
from .derive import Flow, apply_written, gradients
from .limits import take_limits
from .liveness import index_checks
from .lower import lower
from .nodes import FALSE, ZERO, Level, Node, leaf, make, remake, rewrite, walk, where
from .passes import Schedule, depths, schedule, statistics
from .tables import Table, find_table


@dataclass(frozen=True)
class Write:
    name: str
    node: Node
    per_row: bool


@dataclass(frozen=True)
class Program:
    """One kernel. Its operands are numbered through `reads` and on through `writes`."""

    name: str
    reads: tuple[Node, ...]
    params: tuple[Node, ...]
    writes: tuple[Write, ...]
    checks: Mapping[Node, Node]  # what must hold of each index
    schedule: Schedule
    table: Table | None
    names: Mapping[Node, str]

    @property
    def unread(self) -> tuple[int, ...]:
        """The places of the operands on which no write and no check depends."""
        reached = set(walk([*(write.node for write in self.writes), *self.checks.values()], set(self.reads)))
        return tuple(place for place, node in enumerate(self.reads) if node not in reached)


@dataclass(frozen=True)
class Variant:
    """An op with one value for each of its params that has choices."""

    choices: Mapping[str, Choice]
    suffix: str  # what tells its kernels' names from the other variants'
    results: tuple[Node, ...]  # as the formula has them, before lowering
    gradients: tuple[Node, ...]  # of each float input, element by element, before lowering
    names: Mapping[Node, str]
    programs: Mapping[str, Program]  # forward and backward; backward_saved and count where they are needed
    statistics: tuple[Node, ...]  # per-row values that the forward saves for backward_saved
    reads: tuple[frozenset[str], ...]  # the inputs that each gradient reads


@dataclass(frozen=True)
class Analysis:
    op: Op
    inlined: tuple[Op, ...]
    axis: str | None  # the op's `axis` field, or None if it is elementwise
    per_row: tuple[bool, ...]  # for each result
    variants: tuple[Variant, ...]

    @property
    def float_inputs(self) -> tuple[Input, ...]:
        return tuple(item for item in self.op.inputs if item.kind != "index")


@dataclass(frozen=True)
class UpdateVariant:
    choices: Mapping[str, Choice]
    suffix: str
    scalars: tuple[Node, ...]  # the kernel's params, which the host computes once a step in float64
    names: Mapping[Node, str]
    programs: Mapping[str, Program]  # update


@dataclass(frozen=True)
class UpdateAnalysis:
    optimizer: Optimizer
    inlined: tuple[Op, ...]
    variants: tuple[UpdateVariant, ...]


def analyse(op: Op, schema: Schema, library: Schema) -> Analysis:
    builder = Builder(schema, library, op.subject)
    inputs = {item.name: _input_leaf(item) for item in op.inputs}
    builder.along_rows = runs_along_rows(op)
    if len(inputs) > limits.INPUTS:
        _refuse(builder, op, f"an op has at most {limits.INPUTS} inputs, got {len(inputs)}")
    variants = [
        _variant(builder, op, inputs, choices, suffix) for choices, suffix in _combinations(op, builder)
    ]
    shapes = {
        tuple(write.per_row for write in v.programs["forward"].writes[: len(v.results)]) for v in variants
    }
    if len(shapes) > 1:
        _refuse(builder, op, "every choice must give results of the same shape")
    if op.axis == "any" and (len(op.inputs) > 1 or shapes != {(True,)} or op.loss):
        _refuse(builder, op, "axis: any is for an op with one input and one value per row as its result")
    inlined = _inlined(builder)
    pinned = op.axis == "one" and any(other.axis == "last" for other in inlined)
    axis = ("last" if pinned else op.axis) if builder.along_rows else None
    return Analysis(op, inlined, axis, shapes.pop(), tuple(variants))


def _variant(
    builder: Builder, op: Op, inputs: Mapping[str, Node], choices: Mapping[str, Choice], suffix: str
) -> Variant:
    params, arguments = _params(builder, op.params, choices)
    arguments |= inputs
    scope = builder.scope(op, arguments)
    last = scope.run(op.formula)
    values = [scope.result(name) for name in op.outputs] or [last]
    ignored = scope.ignored(op)
    per_row = [builder.along_rows and value.level < Level.ELEMENT for value in values]
    results = [where(ignored, 0, value) for value in values]

    levels = [Level.ROW if flag else Level.ELEMENT for flag in per_row]
    result_names = op.outputs or ("result",)
    grad_names = [f"{op.grad_name}_{name}" for name in op.outputs] or [op.grad_name]
    grads = [leaf("grad", name, level) for name, level in zip(grad_names, levels, strict=True)]
    counts = [leaf("count", "count", levels[0])] if op.loss else []
    flows = [Flow(make("given", grad) if op.outputs else ~ignored, grad) for grad in grads]
    if op.loss:
        flows = [Flow(~ignored, where(make("given", *counts), grads[0] / counts[0], grads[0]))]

    written = scope.written_backward(op, tuple(grads) if op.outputs else grads[0])
    if builder.problems:
        raise SchemaError(builder.problems)
    if per_row[0] and ignored.level is Level.ELEMENT:
        _refuse(builder, op, "the result is one value per row, so loss.ignore must be one too")
    incoming = dict(zip(grads, flows, strict=True))
    written = {name: apply_written(node, incoming, {}).masked() for name, node in written.items()}
    floats = [item.name for item in op.inputs if item.kind != "index"]
    derived = gradients(values, flows, [inputs[name] for name in floats])
    slopes = [written.get(name, gradient) for name, gradient in zip(floats, derived, strict=True)]

    checks = index_checks(results)
    counted = [where(ignored, 0, 1)] * (ignored is not FALSE)
    roots = [*results, *slopes, *counted, *checks.values()]
    if max(depths(walk(roots)).values()) >= limits.PASSES:
        _refuse(
            builder, op, f"it or its gradient takes more than {limits.PASSES} passes over a row; split it"
        )
    limited = take_limits(roots)
    lowered = lower([limited[root] for root in roots])
    final = {node: lowered[image] for node, image in limited.items() if image in lowered}
    names = {final[node]: name for node, name in reversed(builder.names.items()) if node in final}
    checks = {index: final[check] for index, check in checks.items()}
    saved = statistics([final[node] for node in results], [final[node] for node in slopes])

    forward = [
        Write(n, final[node], flag) for n, node, flag in zip(result_names, results, per_row, strict=True)
    ]
    forward += [Write(names.get(node, "statistic"), node, True) for node in saved]
    backward = [Write(f"d{name}", final[node], False) for name, node in zip(floats, slopes, strict=True)]
    operands = [*inputs.values(), *grads, *counts]
    plans = {
        "forward": ([*inputs.values(), *counts], forward, checks),
        "backward": (operands, backward, checks),
    }
    if saved:
        plans["backward_saved"] = ([*operands, *saved], backward, {})
    if counted:
        plans["count"] = ([*inputs.values()], [Write("count", final[counted[0]], per_row[0])], {})
    return Variant(
        choices=choices,
        suffix=suffix,
        results=tuple(limited[node] for node in results),
        gradients=tuple(limited[node] for node in slopes),
        names={limited[node]: name for node, name in reversed(builder.names.items()) if node in limited},
        programs={kind: _program(kind + suffix, params, names, *plan) for kind, plan in plans.items()},
        statistics=saved,
        reads=tuple(_inputs_read(slope, inputs) for slope in slopes),
    )


def analyse_update(optimizer: Optimizer, schema: Schema, library: Schema) -> UpdateAnalysis:
    builder = Builder(schema, library, optimizer.subject)
    variants = [_update_variant(builder, optimizer, *pair) for pair in _combinations(optimizer, builder)]
    return UpdateAnalysis(optimizer, _inlined(builder), tuple(variants))


def _update_variant(
    builder: Builder, optimizer: Optimizer, choices: Mapping[str, Choice], suffix: str
) -> UpdateVariant:
    updated = {name: leaf("input", name, Level.ELEMENT) for name in ("p", *optimizer.state)}
    grad, step = leaf("grad", "grad", Level.ELEMENT), leaf("nonzero_param", "step", Level.UNIFORM)
    _, arguments = _params(builder, optimizer.params, choices)
    scope = builder.scope(None, {**arguments, **updated, "grad": grad, "step": step})
    scope.run(optimizer.update)
    results = [scope.result(name) for name in updated]
    plain = rewrite(results, _value_only)
    results = [plain[node] for node in results]
    builder.names = {plain[node]: name for node, name in builder.names.items() if node in plain}
    if builder.along_rows:
        _refuse(builder, optimizer, "an update works element by element, so it cannot reduce along a row")
    if builder.problems:
        raise SchemaError(builder.problems)

    scalars: dict[Node, Node] = {}

    def on_host(node: Node) -> Node:
        if node.level or node.op in ("const", "truth"):
            return node
        name = node.value if not node.args else f"scalar {len(scalars)}"
        param = scalars.setdefault(node, leaf("param", name, Level.UNIFORM))
        return make("ne", param, 0) if node.is_condition else param

    split = rewrite(results, lambda node, args: remake(node, [*map(on_host, args)]) if node.level else node)
    roots = [on_host(result) if not result.level else split[result] for result in results]
    limited = take_limits(roots)
    lowered = lower([limited[root] for root in roots])
    writes = [Write(name, lowered[limited[root]], False) for name, root in zip(updated, roots, strict=True)]
    images = ((limited.get(split.get(node, ZERO)), name) for node, name in reversed(builder.names.items()))
    names = {lowered[image]: name for image, name in images if image in lowered}
    names |= {param: builder.names.get(node, "scalar") for node, param in scalars.items() if node.args}
    p, *state = updated.values()
    program = _program(f"update{suffix}", [*scalars.values()], names, [p, grad, *state], writes, {})
    return UpdateVariant(choices, suffix, tuple(scalars), dict(builder.names), {"update": program})


def _value_only(node: Node, args: list[Node]) -> Node:
    """An update has no gradient and no shape to keep: this drops written backwards and narrows levels."""
    if node.op == "written":
        return args[0]
    return make(node.op, *args) if args else node


def _input_leaf(item: Input) -> Node:
    if item.kind == "index":
        return leaf("index", item.name, Level.ROW)
    return leaf("slope" if item.kind == "channel" else "input", item.name, Level.ELEMENT)


def _params(
    builder: Builder, params: Sequence[Param], choices: Mapping[str, Choice]
) -> tuple[list[Node], dict[str, Value]]:
    """The leaves of the params that kernels take, and what every param's name means in the formula."""
    leaves = {
        param.name: leaf(
            "param" if allows(builder, param, ZERO) else "nonzero_param", param.name, Level.UNIFORM
        )
        for param in params
        if not param.choices
    }
    switches = {param.name: choice_value(param, choices[param.name]) for param in params if param.choices}
    return [*leaves.values()], {**leaves, **switches}


def _combinations(entry: Op | Optimizer, builder: Builder) -> Iterator[tuple[dict[str, Choice], str]]:
    switches = {param.name: param.choices for param in entry.params if param.choices}
    if math.prod(map(len, switches.values())) > limits.COMBINATIONS:
        _refuse(builder, entry, f"its params' choices make more than {limits.COMBINATIONS} combinations")
    words = [str(choice) for choices in switches.values() for choice in choices]
    readable = all(word.isascii() and word.isalnum() and len(word) < 20 for word in words)
    readable &= "saved" not in words  # backward_saved is taken
    for number, combination in enumerate(itertools.product(*switches.values())):
        suffix = "".join(f"_{choice}" for choice in combination) if readable else f"_{number}"
        builder.steps = 0
        builder.names = {}
        yield dict(zip(switches, combination, strict=True)), suffix


def _program(
    name: str,
    params: Sequence[Node],
    names: Mapping[Node, str],
    reads: Sequence[Node],
    writes: Sequence[Write],
    checks: Mapping[Node, Node],
) -> Program:
    full = [write.node for write in writes if not write.per_row]
    per_row = [write.node for write in writes if write.per_row]
    plan = schedule(full, [*per_row, *checks.values()], known=set(reads))
    table = None if plan.terms else find_table(full, reads, params)
    return Program(name, tuple(reads), tuple(params), tuple(writes), checks, plan, table, names)


def _inputs_read(gradient: Node, inputs: Mapping[str, Node]) -> frozenset[str]:
    nodes = set(walk([gradient]))
    return frozenset(name for name, node in inputs.items() if node in nodes)


def _inlined(builder: Builder) -> tuple[Op, ...]:
    return tuple(op for _, op in sorted(builder.inlined.items()))


def _refuse(builder: Builder, entry: Op | Optimizer, message: str) -> None:
    raise SchemaError([*builder.problems, Problem(entry.location, entry.subject, message)])
