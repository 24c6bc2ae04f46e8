"""Everything that the emitters need to know about an optimiser."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..schema.model import Choice, Op, Optimizer, Schema
from ..schema.problems import SchemaError
from .build import scope_of
from .choices import combinations, param_values, refuse
from .expressions import Builder
from .nodes import (
    FALSE,
    FULL,
    TRUE,
    UNIFORM,
    WIDTH,
    ZERO,
    Node,
    leaf,
    make,
    remake,
    rewrite,
    substitute,
    walk,
)
from .opcodes import Opcode
from .programs import OutputSpec, Program, lower_for_kernels, make_program


@dataclass(frozen=True)
class UpdateCase:
    choices: Mapping[str, Choice]
    suffix: str
    state: tuple[str, ...]  # the arrays that it reads or changes
    scalars: tuple[Node, ...]  # the kernel's params, which the host computes once a step in float64
    idle: Mapping[str, tuple[int, bool]]  # state that is not used while the scalar there has that value
    reads_step: bool
    names: Mapping[Node, str]
    program: Program


@dataclass(frozen=True)
class UpdateAnalysis:
    optimizer: Optimizer
    inlined: tuple[Op, ...]
    cases: tuple[UpdateCase, ...]


def analyse_update(optimizer: Optimizer, schema: Schema, library: Schema) -> UpdateAnalysis:
    builder = Builder(schema, library, optimizer.subject)
    cases = [_case(builder, optimizer, *pair) for pair in combinations(optimizer, builder)]
    return UpdateAnalysis(optimizer, builder.inlined_ops, tuple(cases))


def _case(builder: Builder, optimizer: Optimizer, choices: Mapping[str, Choice], suffix: str) -> UpdateCase:
    updated = {name: leaf(Opcode.INPUT, name, FULL) for name in ("p", *optimizer.state)}
    grad, step = leaf(Opcode.GRAD, "grad", FULL), leaf(Opcode.NONZERO_PARAM, "step", UNIFORM)
    _, arguments = param_values(builder, optimizer.params, choices)
    scope = scope_of(builder, None, {**arguments, **updated, "grad": grad, "step": step})
    results = scope.run(optimizer.update, [*updated])
    if builder.along_rows:
        refuse(
            builder,
            optimizer,
            "an update works element by element, so it cannot reduce along a row or take parts of one",
        )
    if builder.streams:
        refuse(builder, optimizer, "an update cannot draw random numbers")
    if builder.problems:
        raise SchemaError(builder.problems)
    plain = rewrite(results, _value_only)
    new = {name: plain[node] for name, node in zip(updated, results, strict=True)}
    changed = {name: node for name, node in new.items() if name == "p" or node is not updated[name]}
    read = set(walk(changed.values()))
    updated = {name: array for name, array in updated.items() if name in changed or array in read}
    results = [new[name] for name in updated]
    names = {plain[node]: name for node, name in builder.names.items() if node in plain}

    scalars: dict[Node, Node] = {}

    def on_host(node: Node) -> Node:
        if not node.is_uniform or node.op in (Opcode.CONST, Opcode.TRUTH):
            return node
        name = node.value if not node.args else f"scalar {len(scalars)}"
        param = scalars.setdefault(node, leaf(Opcode.PARAM, name, UNIFORM))
        return make(Opcode.NE, param, 0) if node.is_condition else param

    split = rewrite(
        results, lambda node, args: node if node.is_uniform else remake(node, [*map(on_host, args)])
    )
    roots = [on_host(result) if result.is_uniform else split[result] for result in results]
    _, final = lower_for_kernels(roots, has_parts=False)
    writes = [OutputSpec(name, final[root], WIDTH) for name, root in zip(updated, roots, strict=True)]
    images = ((split.get(node, ZERO), name) for node, name in reversed(names.items()))
    in_kernel = {final[image]: name for image, name in images if image in final}
    in_kernel |= {param: names.get(node, "scalar") for node, param in scalars.items() if node.args}
    p, *state = updated.values()
    program = make_program(f"update{suffix}", [*scalars.values()], in_kernel, [p, grad, *state], writes, {})
    idle, reads_step = _idle_state(updated, results, [*scalars], step), step in walk(scalars)
    return UpdateCase(choices, suffix, tuple(updated)[1:], tuple(scalars), idle, reads_step, names, program)


def _idle_state(
    arrays: Mapping[str, Node], results: Sequence[Node], scalars: Sequence[Node], step: Node
) -> dict[str, tuple[int, bool]]:
    """The arrays that are neither read nor changed on one side of a condition on the params."""
    idle: dict[str, tuple[int, bool]] = {}
    for index, scalar in enumerate(scalars):
        for truth in (FALSE, TRUE) if scalar.is_condition and step not in walk([scalar]) else ():
            folded = substitute(results, {scalar: truth})
            pairs = zip(arrays.values(), results, strict=True)
            changed = {old: folded[new] for old, new in pairs if folded[new] is not old}
            used = {arrays["p"], *changed, *walk(changed.values())}
            idle |= {name: (index, truth is TRUE) for name, old in arrays.items() if old not in used}
    return idle


def _value_only(node: Node, args: list[Node]) -> Node:
    """An update has no gradient and no shape to keep: this drops written backwards and narrows axes.

    Its whole numbers are params, which the host computes with in float64 anyway.
    """
    if node.op in (Opcode.CUSTOM_VJP, Opcode.EXACT):
        return args[0]
    return make(node.op, *args) if args else node
