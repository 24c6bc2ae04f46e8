"""An op's formula as a graph over its inputs and params, before any derivative."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..schema.model import Choice, Input, InputKind, Op
from ..schema.problems import SchemaError
from .axes import check_fit
from .build import scope_of
from .choices import param_values, refuse
from .expressions import Builder
from .movement import Window, input_length, take
from .nodes import PER_ROW, WIDTH, ZERO, Axes, DType, Node, leaf, meet, where
from .opcodes import Opcode
from .whole_numbers import rounded


@dataclass(frozen=True)
class Forward:
    inputs: Mapping[str, Node]
    params: tuple[Node, ...]
    values: tuple[Node, ...]  # each result, rounded to its dtype, and not yet 0 where it is ignored
    ignored: Node
    grads: tuple[Node, ...]  # a leaf for each result's gradient, which has that result's length
    written: Mapping[str, Node]  # the written backward, by input

    @property
    def results(self) -> tuple[Node, ...]:
        return tuple(where(self.ignored, 0, value) for value in self.values)


def build_forward(builder: Builder, op: Op, choices: Mapping[str, Choice], has_parts: bool) -> Forward:
    """In an op that takes or joins parts of rows, each input has a length of its own."""
    inputs = {
        item.name: _leaf(op, item, input_length(item.name) if has_parts else WIDTH) for item in op.inputs
    }
    first = next(
        inputs[item.name]
        for item in op.inputs
        if (op.row in op.axes_of(item.name) if op.row else item.kind is InputKind.PLAIN)
    )
    params, arguments = param_values(builder, op.params, choices)
    factors = {name: leaf(Opcode.INPUT, name, first.axes) for name in builder.factors}
    arrays = _along_one_row(inputs) if op.row and has_parts else inputs
    first = arrays[first.value]
    scope = scope_of(builder, op, arguments | factors | arrays, first.length or WIDTH)
    values = list(map(rounded, raw := scope.run(op.formula, op.outputs), op.result_dtypes))
    ignored = scope.ignored(op)
    lengths = [
        value.length and meet(value.length, ignored.length) if builder.along_rows else WIDTH for value in raw
    ]
    if op.row:  # a result that has the row's axis is broadcast along it
        has_row = (op.row in op.axes_of(name) for name in op.result_names)
        lengths = [
            length or (first.length if flag else None) for length, flag in zip(lengths, has_row, strict=True)
        ]
    pairs = zip(op.grad_names, lengths, strict=True)
    grads = [leaf(Opcode.GRAD, name, Axes(True, length)) for name, length in pairs]
    written = scope.written_backward(op, grads)
    if builder.problems:
        raise SchemaError(builder.problems)
    if op.axes:
        check_fit(
            builder, op, {name: where(ignored, 0, y) for name, y in zip(op.result_names, values, strict=True)}
        )
    if ignored.length and not lengths[0]:
        refuse(builder, op, "the result is one value per row, so loss.ignore must be one too")
    return Forward(inputs, tuple(params), tuple(values), ignored, tuple(grads), written)


def _along_one_row(inputs: Mapping[str, Node]) -> dict[str, Node]:
    """A named axis has one length, so a row of length 1 is broadcast before it is sliced or reduced."""
    row = meet(*(node.length for node in inputs.values()))
    return {
        name: take(node, Window(ZERO, 1, row, row)) if row and node.length not in (None, row) else node
        for name, node in inputs.items()
    }


def _leaf(op: Op, item: Input, length: Node) -> Node:
    axes = PER_ROW if op.is_per_row(item) else Axes(True, length)
    if item.kind.is_integer:
        return leaf(Opcode.INDEX, item.name, axes, DType.WHOLE)
    return leaf(Opcode.CHANNEL if item.kind is InputKind.CHANNEL else Opcode.INPUT, item.name, axes)
