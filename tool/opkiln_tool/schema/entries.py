"""Builds one op or optimiser from validated data, with the checks that need no expression graph."""

import ast
import itertools
from collections.abc import Iterable, Sequence
from typing import cast

from .axes import check_axes, read_axes, read_states
from .document import DataNode, quoted
from .formulas import parse_formula
from .model import Axis, Formula, Input, InputKind, Loss, Op, Optimizer, Param, ResultDType
from .names import BUILTIN_PACKAGE, OPTIMIZER_NAMES, name_fault, reserved_arguments
from .params import read_limit, read_param
from .problems import Location, Report, suggestion

Named = tuple[str, Location]


def read_doc(node: DataNode) -> str:
    # A YAML block ends in a line break that the same text in JSON lacks.
    return str(node.scalar_of("doc") or "").replace("\r\n", "\n").strip()


def read_op(name: str, node: DataNode, package: str, report: Report, *, whole: bool) -> Op:
    """`whole` is false if validation took parts out; rules that relate fields would then mislead."""
    inputs = tuple(_read_input(item, report) for item in node.items_of("inputs")) or (
        Input("x", InputKind.PLAIN, None, node.key_location),
    )
    outputs = _read_names(node, "outputs")
    backward = {
        key: parse_formula(formula, report) or () for key, formula in node.fields_of("backward").items()
    }
    op = Op(
        name=name,
        doc=read_doc(node),
        inputs=inputs,
        params=_read_params(node, report, whole),
        outputs=tuple(output for output, _ in outputs),
        formula=_read_formula(node, "formula", report),
        backward={item.name: backward[item.name] for item in inputs if item.name in backward},
        loss=_read_loss(node, report),
        axis=Axis.GROUPS if node.has("groups") else Axis(str(node.scalar_of("axis") or Axis.ONE)),
        dtype_argument=node.scalar_of("dtype_argument") is True,
        operator=cast(str | None, node.scalar_of("operator")),
        location=node.key_location,
        dtypes=_read_dtypes(node),
        groups=cast(str | None, node.scalar_of("groups")),
        axes=read_axes(node),
        row=cast(str | None, node.scalar_of("row")),
        state=read_states(node),
    )
    input_names = [(item.name, item.location) for item in inputs]
    param_names = [(param.name, param.location) for param in op.params]
    _check_reserved([*input_names, *param_names], reserved_arguments(op, package), report)
    states = [(state.name, state.location) for state in op.state]
    roles = {"an input": input_names, "a param": param_names, "a state": states, "an output": outputs}
    _check_names(roles, report)
    if whole:
        _check_inputs(op, report)
        _check_results(op, outputs, report)
        _check_backward(op, node.fields_of("backward"), report)
        _check_dtypes(op, node, report)
        check_axes(op, node, report)
        if op.formula:
            _check_assigned(states, op.formula, "formula", report)
        if op.groups:
            _check_groups(op, node, report)
        if op.operator:
            _check_operator(op, package, node.fields["operator"].location, report)
    return op


def read_optimizer(name: str, node: DataNode, report: Report, *, whole: bool) -> Optimizer:
    params = _read_params(node, report, whole)
    state = _read_names(node, "state")
    update = _read_formula(node, "update", report)
    param_names = [(param.name, param.location) for param in params]
    _check_reserved([*param_names, *state], OPTIMIZER_NAMES, report)
    _check_names({"a param": param_names, "a state array": state}, report)
    _check_required_first(params, report)
    if whole and update:
        _check_assigns(update, "every line of an update must assign", report)
        if all(line.target for line in update):
            _check_assigned([("p", update[-1].location), *state], update, "update", report)
    arrays = tuple(name for name, _ in state)
    added = _read_added_params(node, params, report) if whole else ()
    renamed = _read_pytorch_state(node, arrays, report) if whole else ()
    return Optimizer(name, read_doc(node), params, arrays, update, node.key_location, added, renamed)


def _read_added_params(node: DataNode, params: Sequence[Param], report: Report) -> tuple[str, ...]:
    defaults, added = {param.name: param.default for param in params}, _read_names(node, "added_params")
    for name, location in added:
        if name not in defaults:
            report(location, f"{quoted(name)} is not one of the params{suggestion(name, [*defaults])}")
        elif defaults[name] is None:
            report(location, f"the added param {quoted(name)} needs a default, for checkpoints that lack it")
    return tuple(dict(added))


def _read_pytorch_state(node: DataNode, state: Sequence[str], report: Report) -> tuple[tuple[str, str], ...]:
    names: dict[str, str] = {}
    for name, item in node.fields_of("pytorch_state").items():
        theirs = str(item.value)
        if name not in state:
            report(
                item.key_location, f"{quoted(name)} is not one of the state arrays{suggestion(name, state)}"
            )
        elif theirs in {"step", *state, *names.values()} - {name}:
            report(item.location, f"{quoted(theirs)} already names another part of the state")
        names[name] = theirs
    return tuple(sorted(names.items()))


def _read_input(node: DataNode, report: Report) -> Input:
    name = node.fields.get("name", node)
    kind = InputKind(str(node.scalar_of("kind") or InputKind.PLAIN))
    # Without a name, `validate` has reported the input, and a placeholder lets the checks go on.
    text = name.value if isinstance(name.value, str) else f"input_at_{node.start}"
    given = node.scalar_of("default")  # JSON has no infinity, so that comes as text
    default = None if given is None else float(given)
    domain = None
    if node.has("domain"):
        domain = read_limit(text, node.fields["domain"], report, "a domain compares its input")
    return Input(text, kind, default, name.location, node.scalar_of("broadcast") is not False, domain)


def _read_dtypes(node: DataNode) -> tuple[ResultDType | None, ...]:
    """An op's own `dtype` is that of its one result."""
    names = [owner.scalar_of("dtype") for owner in node.items_of("outputs") or [node]]
    return tuple(ResultDType(str(name)) if name else None for name in names) if any(names) else ()


def _check_dtypes(op: Op, node: DataNode, report: Report) -> None:
    if op.outputs and node.has("dtype"):
        message = 'with "outputs", give a dtype on each entry, as in {name: q, dtype: int8}'
        report(node.fields["dtype"].key_location, message)
    elif op.dtypes and op.dtype_argument:
        report(
            node.fields["dtype_argument"].key_location, 'an op has a "dtype" or a "dtype_argument", not both'
        )
    elif op.loss and not all(dtype is None or dtype.has_gradient for dtype in op.dtypes):
        report(node.fields["loss"].key_location, "a loss must be float16, bfloat16, float32 or float64")


def _check_groups(op: Op, node: DataNode, report: Report) -> None:
    numbers = [param.name for param in op.params if not param.choices]
    if op.groups not in numbers:
        hint = suggestion(str(op.groups), numbers) or '; add it to "params"'
        report(node.fields["groups"].location, f'"groups" must name the param that counts the groups{hint}')
    if node.has("axis"):
        report(node.fields["axis"].key_location, 'an op with "groups" has its own rows, and takes no "axis"')


def _read_names(node: DataNode, key: str) -> list[Named]:
    names = (item.fields.get("name", item) for item in node.items_of(key))
    return [(str(name.value), name.location) for name in names]


def _read_params(node: DataNode, report: Report, whole: bool) -> tuple[Param, ...]:
    return tuple(
        read_param(name, param, report, whole=whole) for name, param in node.fields_of("params").items()
    )


def _read_formula(node: DataNode, key: str, report: Report) -> Formula:
    return (parse_formula(node.fields[key], report) or ()) if node.has(key) else ()


def _read_loss(node: DataNode, report: Report) -> Loss | None:
    if "loss" not in node.fields or node.scalar_of("loss") is False:
        return None
    lines = _read_formula(node.fields["loss"], "ignore", report)
    if len(lines) > 1 or (lines and lines[0].target):
        report(lines[0].location, '"ignore" is one condition, such as "target == ignore_index"')
    return Loss(lines[0] if lines else None)


def _check_reserved(names: Iterable[Named], reserved: frozenset[str], report: Report) -> None:
    for name, location in names:
        if name in reserved:
            report(location, f'the name "{name}" is reserved: the generated code has its own; choose another')


def _check_names(groups: dict[str, list[Named]], report: Report) -> None:
    roles: dict[str, str] = {}
    for role, names in groups.items():
        for name, location in names:
            if fault := name_fault(name):
                report(location, fault)
            elif name in roles:
                report(location, f'"{name}" is already the name of {roles[name]}')
            roles.setdefault(name, role)


def _check_inputs(op: Op, report: Report) -> None:
    if not any(item.kind is InputKind.PLAIN and item.default is None for item in op.inputs):
        report(
            op.inputs[0].location, "an op needs a plain input with no default, to give the result its shape"
        )
    for item in op.inputs:
        if item.kind.is_integer and item.default is not None:
            report(item.location, f"the index {quoted(item.name)} cannot have a default")
        if not item.broadcast and (item.kind is not InputKind.PLAIN or item.default is not None):
            report(item.location, "broadcast: false is for a plain input with no default")
    for before, item in itertools.pairwise(op.inputs):
        if before.default is not None and item.default is None:
            report(
                item.location,
                f"input {quoted(item.name)} must come before the optional {quoted(before.name)}",
            )
    if len(op.inputs) == 1:
        _check_required_first(op.params, report)


def _check_required_first(params: Sequence[Param], report: Report) -> None:
    """For params that callers may pass by position."""
    for before, param in itertools.pairwise(params):
        if before.default is not None and param.default is None:
            message = (
                f"param {quoted(param.name)} has no default, so it must come before {quoted(before.name)}"
            )
            report(param.location, message)


def _check_results(op: Op, outputs: list[Named], report: Report) -> None:
    if not outputs:
        _check_assigns(op.formula[:-1], "every line but the last must assign", report)
        if op.formula and (len(op.formula[-1].targets) > 1 or isinstance(op.formula[-1].tree, ast.Tuple)):
            report(
                op.formula[-1].location,
                'the last line is one result; name several in "outputs" and assign each',
            )
        return
    if op.loss:
        report(outputs[0][1], 'a loss has one result, so it takes no "outputs"')
    _check_assigns(op.formula, 'with "outputs", every line must assign', report)
    if op.formula:
        _check_assigned(outputs, op.formula, "formula", report)


def _check_assigns(lines: Formula, rule: str, report: Report) -> None:
    for line in lines:
        if not line.target:
            report(line.location, f'{rule}: write "name = ..."')


def _check_assigned(names: list[Named], lines: Formula, field: str, report: Report) -> None:
    targets = {target for line in lines for target in line.targets}
    spare = targets - {name for name, _ in names}
    for name, location in names:
        if name not in targets:
            report(location, f"the {field} never assigns {quoted(name)}{suggestion(name, spare)}")


def _check_backward(op: Op, written: dict[str, DataNode], report: Report) -> None:
    kinds = {item.name: item.kind for item in op.inputs}
    for name, node in written.items():
        if name not in kinds:
            hint = suggestion(name, kinds) or f"; the inputs are {', '.join(map(quoted, kinds))}"
            report(node.key_location, f'"backward" names {quoted(name)}, which is not an input{hint}')
        elif kinds[name].is_integer:
            report(node.key_location, f"the index {quoted(name)} has no gradient")
        else:
            _check_assigns(op.backward[name][:-1], "every line but the last must assign", report)


def _check_operator(op: Op, package: str, location: Location, report: Report) -> None:
    operands = 1 if op.operator in ("neg", "abs") else 2
    if package != BUILTIN_PACKAGE:
        report(location, f'only the package "{BUILTIN_PACKAGE}" gives Tensor its operators')
    elif len(op.inputs) != operands:
        report(location, f'the operator "{op.operator}" takes {operands} inputs, got {len(op.inputs)}')
