"""What is checked: an op or an optimiser, with one value for each of its params that has choices."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..generate import BUILTIN_PACKAGE, Analysed
from ..graph.build import allows, scope_of
from ..graph.choices import combinations, param_values
from ..graph.expressions import Builder
from ..graph.forward import Forward
from ..graph.nodes import FALSE, FULL, UNIFORM, Node, const, leaf, remake, rewrite, walk, where
from ..graph.opcodes import Opcode
from ..schema import load
from ..schema.model import Choice, Input, InputKind, Op, Optimizer, Param
from .arithmetic import Arithmetic, Array, Machine
from .measure import DType, arithmetic_of
from .reference import Evaluation


@dataclass(frozen=True)
class Subject:
    entry: Op | Optimizer
    builtin: bool
    choices: Mapping[str, Choice]
    settings: tuple[Mapping[str, float], ...]  # values for the other params; the defaults come first
    inputs: tuple[Input, ...]
    results: Mapping[str, Node]
    per_row: tuple[bool, ...]
    axis: str | None = None
    leaves: Mapping[str, Node] = field(default_factory=dict)  # of an op's inputs
    grads: tuple[Node, ...] = ()  # a leaf for each result's gradient; an optimiser has none
    ignored: Node = FALSE
    written: Mapping[str, Node] = field(default_factory=dict)  # the written backward, by input
    surrogates: tuple[str, ...] = ()  # inputs whose written backward stands in for a flat formula's

    @property
    def label(self) -> str:
        return self.entry.name + "".join(f"[{choice}]" for choice in self.choices.values())

    @property
    def floats(self) -> list[Input]:
        return [item for item in self.inputs if item.kind != "index"]

    @property
    def quantities(self) -> list[str]:
        """The names of the results, and then of the gradients."""
        return [*self.results, *(f"d/d{item.name}" for item in self.floats if self.grads)]

    @property
    def is_loss(self) -> bool:
        return isinstance(self.entry, Op) and self.entry.loss is not None

    @property
    def is_elementwise(self) -> bool:
        return self.axis is None and not self.is_loss

    @property
    def nodes(self) -> list[Node]:
        return walk([*self.results.values(), *self.written.values()])

    def in_precision(self, dtype: DType) -> "Subject":
        """A number that is an exponent arrives as a param does: x ** 0.3 has float32's 0.3, as in NumPy."""

        def rule(node: Node, args: list[Node]) -> Node:
            if node.op == "pow" and args[1].op == "const":
                args[1] = const(arithmetic_of(dtype).type(args[1].value))
            return remake(node, args)

        image = rewrite([*self.results.values(), *self.written.values()], rule)
        results, written = ({k: image[v] for k, v in each.items()} for each in (self.results, self.written))
        return replace(self, results=results, written=written)

    def evaluate(
        self, m: Arithmetic, leaves: Mapping[str, Array], shape: tuple[int, ...]
    ) -> tuple[list[Array], Evaluation]:
        """Each quantity, before any sum over a broadcast input or a loss."""
        run = Evaluation(m, leaves, shape)
        found = [run.value(node) for node in self.results.values()]
        if self.grads:
            seeds = zip(self.results.values(), map(run.value, self.grads), strict=True)
            slopes = run.gradients(list(seeds), [self.leaves[item.name] for item in self.floats])
            for item, slope in zip(self.floats, slopes, strict=True):
                found.append(run.value(self.written[item.name]) if item.name in self.surrogates else slope)
        flags = [*self.per_row, *[False] * (len(found) - len(self.per_row))]
        shapes = [(*shape[:-1], 1) if flag else shape for flag in flags]
        return list(map(np.broadcast_to, found, shapes)), run


def subjects(analysed: Analysed, name: str) -> Iterator[Subject]:
    schema = analysed.schema
    builtin = schema.package == BUILTIN_PACKAGE
    entry = schema.ops[name] if name in schema.ops else schema.optimizers[name]
    builder = Builder(schema, schema if builtin else load.builtin(), entry.subject)
    settings = _settings(builder, entry)
    if isinstance(entry, Op):
        analysis = analysed.ops[name]
        for variant in analysis.variants:
            bare = Subject(entry, builtin, variant.choices, settings, entry.inputs, {}, analysis.per_row)
            yield _op(entry, variant.forward, replace(bare, axis=analysis.axis))
    else:
        for choices, _ in combinations(entry, builder):
            yield _optimizer(builder, entry, Subject(entry, builtin, choices, settings, (), {}, ()))


def _op(op: Op, forward: Forward, bare: Subject) -> Subject:
    subject = replace(
        bare,
        leaves=forward.inputs,
        results=dict(zip(op.outputs or ["value"], forward.results, strict=True)),
        grads=forward.grads,
        ignored=forward.ignored,
        written={name: where(forward.ignored, 0, node) for name, node in forward.written.items()},
    )
    return replace(subject, surrogates=_flat_inputs(subject)) if forward.written else subject


def _optimizer(builder: Builder, rule: Optimizer, bare: Subject) -> Subject:
    inputs = tuple(Input(name, InputKind.PLAIN, None, rule.location) for name in ("p", "grad", *rule.state))
    _, arguments = param_values(builder, rule.params, bare.choices)
    arguments |= {item.name: leaf(Opcode.INPUT, item.name, FULL) for item in inputs}
    scope = scope_of(builder, None, arguments | {"step": leaf(Opcode.PARAM, "step", UNIFORM)})
    names = ("p", *rule.state)
    results = dict(zip(names, scope.run(rule.update, names), strict=True))
    steps = zip((bare.settings[0], *bare.settings), (1, 2, 1000, 7), strict=True)
    settings = tuple({**each, "step": step} for each, step in steps)
    return replace(bare, inputs=inputs, results=results, per_row=(False,) * len(results), settings=settings)


def _flat_inputs(subject: Subject) -> tuple[str, ...]:
    """The inputs with a written backward in which the formula has no slope anywhere, as round has none."""
    random, shape = np.random.default_rng(0), (256, 16)
    leaves: dict[str, Any] = dict(subject.settings[0])
    for item in subject.inputs:
        spread = random.normal(size=shape) * np.geomspace(1e-6, 1e4, shape[0])[:, None]
        leaves[item.name] = random.integers(0, 16, (shape[0], 1)) if item.kind == "index" else spread
    for grad in subject.grads:
        leaves[grad.value] = random.normal(size=shape if grad.length else (shape[0], 1))
    with np.errstate(all="ignore"):
        slopes = subject.evaluate(Machine(np.float64), leaves, shape)[0][len(subject.results) :]
    pairs = zip(subject.floats, slopes, strict=True)
    return tuple(i.name for i, slope in pairs if i.name in subject.written and not (abs(slope) > 0).any())


def _settings(builder: Builder, entry: Op | Optimizer) -> tuple[dict[str, float], ...]:
    """The defaults, a set of smaller values and a set of larger ones."""
    options = {param.name: _values(builder, param) for param in entry.params if not param.choices}
    found = [{name: values[place % len(values)] for name, values in options.items()} for place in range(3)]
    if isinstance(entry, Optimizer):
        return tuple(found)
    return tuple(each for place, each in enumerate(found) if each not in found[:place])


def _values(builder: Builder, param: Param) -> list[float]:
    default = [] if param.default is None else [float(param.default)]
    scaled = [number * factor for number in default if number for factor in (0.75, 3.0)]
    candidates = [*default, *scaled, 0.125, 0.7, 2.0, -0.5]
    if param.limit:  # for a narrow range, such as 10 < t < 11
        bounds = sorted(abs(node.value) for node in walk([_limit(builder, param)]) if node.op == "const")
        near = [(bounds[0] + bounds[-1]) / 2, *bounds, bounds[-1] * 2 + 1] if bounds else []
        candidates += [*near, *(-number for number in near)]
    finite = [number for number in dict.fromkeys(candidates) if np.isfinite(number)]
    return [number for number in finite if allows(builder, param, const(number))] or [0.0]


def _limit(builder: Builder, param: Param) -> Node:
    assert param.limit
    return scope_of(builder, None, {param.name: leaf(Opcode.PARAM, param.name, UNIFORM)}).run((param.limit,))[
        0
    ]
