"""Finds the assignments that nothing reads: most are a line that was meant to be part of the result."""

import ast
from collections.abc import Iterable, Iterator

from .model import Formula, Line, Op, Schema
from .problems import Problem


def unused_locals(schema: Schema) -> list[Problem]:
    found = {op.subject: list(_unused_in(op)) for op in schema.ops.values()}
    for rule in schema.optimizers.values():
        found[rule.subject] = _trace(rule.update, ["p", *rule.state])[0]
    return sorted(
        Problem(line.location, subject, f'warning: this value of "{line.targets[0]}" is never used')
        for subject, lines in found.items()
        for line in lines
    )


def _unused_in(op: Op) -> Iterator[Line]:
    conditions = [(op.loss.ignore,)] if op.loss and op.loss.ignore else []
    needed = {state.name for state in op.state}
    for formula in (*op.backward.values(), *conditions):
        unused, reads = _trace(formula[:-1], _names(formula[-1]))
        needed |= reads
        yield from unused
    needed -= {*(item.name for item in op.inputs), *(param.name for param in op.params)}  # read as they came
    if op.outputs:
        yield from _trace(op.formula, [*needed, *op.outputs])[0]
    else:
        result = op.formula[-1]
        yield from _trace(op.formula[:-1], needed - {*result.targets} | _names(result))[0]


def _trace(lines: Formula, needed: Iterable[str]) -> tuple[list[Line], set[str]]:
    """The lines whose value is never read, and the names read from before the first line."""
    unused, live = [], set(needed)
    for line in reversed(lines):
        if live.isdisjoint(line.targets):
            unused.append(line)
        live = live - {*line.targets} | _names(line)
    return unused, live


def _names(line: Line) -> set[str]:
    return {node.id for node in ast.walk(line.tree) if isinstance(node, ast.Name)}
