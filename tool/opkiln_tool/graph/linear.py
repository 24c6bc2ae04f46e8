"""Cuts an op at `linear(h, w)`. BLAS does the products, and what is left is a row op over their results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..schema.model import Axis, Input, InputKind, Op
from .choices import refuse
from .expressions import Builder
from .forward import Forward
from .nodes import walk
from .opcodes import Opcode


@dataclass(frozen=True)
class Linear:
    op: Op  # as the schema has it
    products: tuple[tuple[int, int], ...]  # the slots of the factors of each of the row op's first inputs


def cut(builder: Builder, op: Op) -> tuple[Op, Linear]:
    """The row op, whose inputs are the products and then the inputs that are no factor."""
    if op.axis in (Axis.ANY, Axis.GROUPS) or any(item.kind is InputKind.CHANNEL for item in op.inputs):
        refuse(
            builder, op, 'the rows of linear are its last axis, so no "groups", axis: any or kind: channel'
        )
    if op.dtype_argument:
        refuse(builder, op, 'an op over linear takes no "dtype_argument"; give it a "dtype"')
    lefts, rights = ({pair[side] for pair in builder.products} for side in (0, 1))
    for name in sorted(lefts & rights):
        refuse(builder, op, f'"{name}" cannot be on both sides of linear; pass it as two inputs')
    for name in (name for name in builder.factors if name in op.backward):
        refuse(builder, op, f'"{name}" is an input of linear, so its gradient cannot be written')
    logits = [Input(name, InputKind.PLAIN, None, op.location) for name in builder.products.values()]
    others = [item for item in op.inputs if item.name not in builder.factors]
    slots = {item.name: slot for slot, item in enumerate(op.inputs)}
    products = tuple((slots[left], slots[right]) for left, right in builder.products)
    return replace(op, inputs=(*logits, *others), axis=Axis.LAST), Linear(op, products)


def check(builder: Builder, op: Op, forwards: Sequence[Forward]) -> None:
    """`forwards` has the row op's graph for each case."""
    indices = [item.name for item in op.inputs if item.kind is InputKind.INDICES]
    for forward in forwards:
        nodes = walk([*forward.results, *forward.written.values()])
        for name in (
            node.value for node in nodes if node.op == Opcode.INPUT and node.value in builder.factors
        ):
            refuse(builder, op, f'"{name}" is an input of linear, and cannot be used outside it')
        for length in filter(None, (grad.length for grad in forward.grads)):
            measured = {node.value for node in walk([length]) if node.op == Opcode.LENGTH}
            if measured.isdisjoint(indices) or not measured.isdisjoint(builder.products.values()):
                wanted = "one value for each row, such as a sum, or as long as an input of kind: indices"
                refuse(builder, op, f"each result of an op over linear must be {wanted}")
        if any(node.op == Opcode.RANDOM for node in nodes):
            refuse(builder, op, "an op over linear cannot use rand()")
        if any(
            n.op == Opcode.INPUT and n.value in builder.products.values() for n in walk([forward.ignored])
        ):
            refuse(builder, op, "loss.ignore cannot read linear(...), since ignored rows are not multiplied")
