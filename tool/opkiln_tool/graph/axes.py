"""Which of an op's named axes each value varies over. A node's `length` says whether the row's is one."""

from collections.abc import Iterable, Mapping

from ..schema.model import TIME, Op
from ..schema.problems import Problem, SchemaError
from .choices import refuse
from .expressions import Builder
from .nodes import Node, walk
from .opcodes import Opcode

Names = frozenset[str]

_ARRAYS = (Opcode.INPUT, Opcode.INDEX, Opcode.STATE)


def outer_axes(op: Op, array: str) -> Names:
    """An array's axes apart from the row's. A state varies over time, and so does all without `axes`."""
    has_time = not op.axes or any(state.name == array for state in op.state)
    return frozenset([*op.axes_of(array), *[TIME] * has_time]) - {op.row or ""}


def variation(op: Op, roots: Iterable[Node]) -> dict[Node, Names]:
    every = frozenset().union(*(outer_axes(op, item.name) for item in op.inputs))
    found: dict[Node, Names] = {}
    for node in walk(roots):
        own = outer_axes(op, node.value) if node.op in _ARRAYS else every if node.op == Opcode.RANDOM else ()
        found[node] = frozenset(own).union(*(found[arg] for arg in node.args))
    return found


def check_fit(builder: Builder, op: Op, values: Mapping[str, Node]) -> None:
    """Refuses a result or a new state that varies over an axis which it lacks."""
    if builder.along_rows and not op.row:
        needs = 'name its axis in "row"' if op.axes else 'a recurrence then needs "axes" and a "row"'
        refuse(builder, op, f"the formula runs along a row; {needs}")
    if builder.products:
        refuse(builder, op, 'an op with "axes" or "state" cannot call linear; pass the product in')
    varies, problems = variation(op, values.values()), []
    for name, value in values.items():
        if op.row and value.length and op.row not in op.axes_of(name):
            lacked, remedy = op.row, 'add it in "axes", or reduce it, as with sum(...)'
        elif others := varies[value] - outer_axes(op, name):
            lacked = min(others)
            owners = ", ".join(f'"{item.name}"' for item in op.inputs if lacked in op.axes_of(item.name))
            remedy = f'add it in "axes", or correct the axes of {owners}: only the row\'s axis can be reduced'
        else:
            continue
        line = next((line for line in reversed(op.formula) if name in line.targets), op.formula[-1])
        message = f'"{name}" varies over the axis "{lacked}", which it lacks; {remedy}'
        problems.append(Problem(line.location, op.subject, message))
    if problems:
        raise SchemaError(problems)
