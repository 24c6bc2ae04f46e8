"""A graph as Python: over Tensors, for higher derivatives, and over numbers, for an optimiser's scalars."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..graph.analysis import Variant
from ..graph.derive import Written
from ..graph.limits import take_limits
from ..graph.liveness import differentiable
from ..graph.nodes import FACTS, REDUCTIONS, Level, Node, walk
from .printer import ARITHMETIC, BITWISE, Assignment, Binding, Printer, Syntax, Text
from .text import listing, literal

# Without **, which for two numbers may raise or give a complex result.
_OPERATORS = ARITHMETIC | BITWISE | {"div": ("/", Binding.PRODUCT)}
_SHAPES = {Level.ROW: "per_row", Level.ELEMENT: "whole"}
AMBIGUOUS = frozenset("lIO")  # linters refuse these as names


def _constant(value: float | bool) -> Text:
    text = literal(value)
    return Text(text, Binding.UNARY if text.startswith("-") else Binding.ATOM)


def _syntax(call: Callable[[Node, list[str]], str]) -> Syntax:
    return Syntax(_OPERATORS, {"neg": "-", "not": "~"}, _constant, call, temporary="_{}")


def scalars(roots: Sequence[Node], names: Mapping[Node, str], arguments: Sequence[str]) -> list[str]:
    """The body of a function of `arguments`, as float64 numbers, that returns the roots."""

    def call(node: Node, args: list[str]) -> str:
        return f"_rt.scalars.{node.op}({', '.join(args)})"

    leaves = {node: node.value for node in walk(roots) if isinstance(node.value, str)}
    printer = Printer(_syntax(call), names, {*arguments, *AMBIGUOUS}, dict(leaves))
    lines, texts = printer.block(roots, leaves, named=roots)
    return _body(lines, "return [", texts, "]")


def _body(lines: Sequence[Assignment], head: str, items: Sequence[str], tail: str) -> list[str]:
    ending = [line[4:] for line in listing(4, head, items, tail).split("\n")] if tail else [head + items[0]]
    return [*(f"{line.name} = {line.text}" for line in lines), *ending]


class Function(NamedTuple):
    name: str
    arguments: list[str]
    body: list[str]


class GradientWriter:
    """Writes a variant's gradients as functions of `_call`, from ops that a tape can differentiate."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.functions: list[Function] = []
        self._written: dict[Written, str] = {}

    def gradient(self, name: str, root: Node) -> None:
        lines, texts = self._block([differentiable(root)], self._printer(), ())
        self._define(name, [], _body(lines, "return ", texts, ""))

    def _define(self, name: str, arguments: list[str], body: list[str]) -> None:
        if any("_ops." in line for line in body):
            body = ["_ops = _call.ops(_opkiln)", *body]
        self.functions.append(Function(name, arguments, body))

    def _printer(self) -> Printer:
        return Printer(_syntax(self._call), self.variant.names, set(AMBIGUOUS))

    def _block(
        self, roots: Sequence[Node], printer: Printer, known: Sequence[Node]
    ) -> tuple[list[Assignment], list[str]]:
        return printer.block(roots, known, {node: text for node in walk(roots) if (text := self._load(node))})

    def _call(self, node: Node, args: list[str]) -> str:
        numbers = [place for place, arg in enumerate(node.args) if not arg.is_condition]
        if node.op == "written":
            value = f"_call.{_SHAPES[node.level]}({args[0]})"
            return f"_call.written({', '.join([self._written_function(node.value), value, *args[1:]])})"
        if node.op == "stop_gradient":  # the op would hand zeros on, for an infinite slope to spoil
            return f"_call.detached({args[0]})"
        if all(node.args[place].op == "const" for place in numbers):  # alone, they would be taken as float64
            args[numbers[0]] = f"_call.number({args[numbers[0]]})"
        return f"{'_call' if node.op in REDUCTIONS else '_ops'}.{node.op}({', '.join(args)})"

    def _load(self, node: Node) -> str | None:
        backward = self.variant.programs["backward"]
        if node.op in FACTS:
            return f"_call.{node.op}({backward.reads.index(node.args[0])})"
        if node.args or node.op in ("const", "truth", "argument"):
            return None
        if node in backward.reads:
            return f"_call.operand({backward.reads.index(node)})"
        return (
            f"_call.param({backward.params.index(node)})" if node in backward.params else f"_call.{node.op}()"
        )

    def _written_function(self, written: Written) -> str:
        """The name of the function that gives the gradients of an inlined op with a written backward."""
        if written not in self._written:
            name = self._written[written] = f"_written{self.variant.suffix}_{len(self._written) + 1}"
            printer, leaves = self._printer(), [written.grad, *written.arguments]
            arguments = [printer.name(node) for node in leaves]
            formulas = [formula for formula in written.formulas if formula]
            limited = take_limits(formulas)
            lines, texts = self._block([differentiable(limited[node]) for node in formulas], printer, leaves)
            parts = (f"_call.{_SHAPES[written.level]}({text})" for text in texts)
            items = [next(parts) if formula else "None" for formula in written.formulas]
            self._define(name, arguments, _body(lines, "return [", items, "]"))
        return self._written[written]
