"""Reads an op's named axes and states, and checks how they relate to its other fields."""

from collections.abc import Sequence

from .document import DataNode, quoted
from .model import TIME, Input, InputKind, NamedAxes, Op, State
from .names import name_fault
from .problems import Report, suggestion

# The fields that an op with "axes" cannot have, and those that a recurrence cannot have either.
_CHOOSE_ROWS = ("axis", "groups")
_NOT_IN_A_STEP = {
    "loss": "sum its results outside",
    "backward": "write the backward in a plain op, and call that op here",
}


def read_states(node: DataNode) -> tuple[State, ...]:
    states = []
    for item in node.items_of("state"):
        name = item.fields.get("name", item)
        states.append(State(str(name.value), float(item.scalar_of("default") or 0), name.location))
    return tuple(states)


def read_axes(node: DataNode) -> NamedAxes:
    return tuple(sorted((name, _words(item)) for name, item in node.fields_of("axes").items()))


def check_axes(op: Op, node: DataNode, report: Report) -> None:
    for field in _CHOOSE_ROWS if op.axes or op.state else ():
        if node.has(field):
            report(
                node.fields[field].key_location, f'an op with "axes" or "state" takes no "{field}"; use "row"'
            )
    for field, remedy in _NOT_IN_A_STEP.items():
        if op.runs_in_stages and getattr(op, field):
            kind = "a recurrence" if op.state else "an op whose results lack some of its axes"
            report(node.fields[field].key_location, f'{kind} takes no "{field}"; {remedy}')
    for item in op.inputs:
        if fault := _kind_fault(op, item):
            report(item.location, fault)
    if op.axes:
        _check_entries(op, node.fields["axes"], report)
    if op.row is not None:
        _check_row(op, node.fields["row"], report)


def _words(node: DataNode) -> tuple[str, ...]:
    return tuple(str(node.value or "").split())


def _kind_fault(op: Op, item: Input) -> str:
    name = quoted(item.name)
    if item.kind is InputKind.CHANNEL and (op.axes or op.state):
        return f'{name} cannot be of kind: channel here; make it a weight, and name its axis in "axes"'
    if item.kind is InputKind.INDICES and (op.axes or op.state):
        return f'{name} cannot be of kind: indices in an op with "axes" or "state"'
    if item.kind.is_per_row and (op.axes or op.state) and not op.row:
        return f'{name} has one value for each row, so the op needs "axes" and a "row"'
    if item.kind.is_per_row and op.row in op.axes_of(item.name):
        return f"{name} has one value for each row, so it cannot have the row's axis {quoted(op.row or '')}"
    return ""


def _check_entries(op: Op, node: DataNode, report: Report) -> None:
    arrays = op.array_names
    if arrays.count("result") > 1 and not op.outputs:
        report(node.key_location, 'in "axes", "result" is the op\'s result; rename the input or the state')
        return
    unknown = [name for name in node.fields if name not in arrays]
    missing = [name for name in arrays if name not in node.fields]
    for name in unknown:
        hint = suggestion(name, missing) or f"; they are {', '.join(map(quoted, arrays))}"
        report(node.fields[name].key_location, f"{quoted(name)} is no input, state or result{hint}")
    if missing and not unknown:
        message = f'"axes" lacks {", ".join(map(quoted, missing))}; write "" for an array with no named axes'
        report(node.key_location, message)
    if missing or unknown:
        return
    for name, item in node.fields.items():
        if fault := _entry_fault(op, name, _words(item)):
            report(item.location if item.value else item.key_location, fault)


def _entry_fault(op: Op, name: str, axes: Sequence[str]) -> str:
    measured = _input_axes(op)
    for axis in axes:
        if "," in axis:
            return f"write the axes of {quoted(name)} with spaces between them, and no commas"
        if fault := name_fault(axis):
            return fault
        if axes.count(axis) > 1:
            return f"{quoted(name)} has the axis {quoted(axis)} twice"
        if axis not in measured:
            return f"no input has the axis {quoted(axis)}, so it has no length{suggestion(axis, measured)}"
    if op.state and name in op.result_names and TIME not in axes:
        return f'a recurrence has a result at each step, so {quoted(name)} needs the axis "{TIME}"'
    if TIME in axes and any(state.name == name for state in op.state):
        return f'the state {quoted(name)} is that of one step, so it cannot have the axis "{TIME}"'
    return ""


def _check_row(op: Op, node: DataNode, report: Report) -> None:
    row, measured = str(op.row), _input_axes(op)
    if not op.axes:
        report(node.key_location, '"row" names one of the "axes", and the op has none')
    elif row == TIME:
        report(node.location, f'"row" cannot be "{TIME}"; to sum along time, keep the sum in a "state"')
    elif row not in measured:
        report(node.location, f"no input has the axis {quoted(row)}{suggestion(row, measured)}")


def _input_axes(op: Op) -> set[str]:
    return {axis for item in op.inputs for axis in op.axes_of(item.name)}
