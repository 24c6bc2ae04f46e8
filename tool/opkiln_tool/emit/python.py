"""A graph as Python over numbers, for an optimiser's scalars."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..graph.nodes import Node, walk
from ..graph.opcodes import Opcode
from .printer import ARITHMETIC, BITWISE, Binding, Printer, Syntax, Text
from .text import literal

# Without **, which for two numbers may raise or give a complex result.
_OPERATORS = ARITHMETIC | BITWISE | {Opcode.DIV: ("/", Binding.PRODUCT)}
AMBIGUOUS = frozenset("lIO")  # linters refuse these as names


def _constant(value: float | bool) -> Text:
    text = literal(value)
    return Text(text, Binding.UNARY if text.startswith("-") else Binding.ATOM)


def _call(node: Node, args: list[str]) -> str:
    return f"_rt.scalars.{node.op}({', '.join(args)})"


_SYNTAX = Syntax(_OPERATORS, {Opcode.NEG: "-", Opcode.NOT: "~"}, _constant, _call, temporary="_{}")


def scalars(roots: Sequence[Node], names: Mapping[Node, str], arguments: Sequence[str]) -> list[str]:
    """The body of a function of `arguments`, as float64 numbers, that returns the roots."""
    leaves = {node: node.value for node in walk(roots) if isinstance(node.value, str)}
    printer = Printer(_SYNTAX, names, {*arguments, *AMBIGUOUS}, dict(leaves))
    lines, texts = printer.block(roots, leaves, named=roots)
    return [*(f"{line.name} = {line.text}" for line in lines), f"return [{', '.join(texts)}]"]


class Function(NamedTuple):
    name: str
    arguments: list[str]
    body: list[str]
    result: str = "_rt.Dynamic"
