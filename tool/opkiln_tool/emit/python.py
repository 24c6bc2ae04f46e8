"""A graph as Python: over Tensors, for higher derivatives, and over numbers, for an optimiser's scalars."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..graph.analysis import Case
from ..graph.derive import Written
from ..graph.infinities import guard_products
from ..graph.liveness import differentiable
from ..graph.nodes import REDUCTIONS, Node, is_query, walk
from ..graph.opcodes import Opcode
from ..graph.programs import Role
from .printer import ARITHMETIC, BITWISE, Assignment, Binding, Printer, Syntax, Text
from .sizes import Sizes
from .text import literal

# Without **, which for two numbers may raise or give a complex result.
_OPERATORS = ARITHMETIC | BITWISE | {Opcode.DIV: ("/", Binding.PRODUCT)}
AMBIGUOUS = frozenset("lIO")  # linters refuse these as names


def _constant(value: float | bool) -> Text:
    text = literal(value)
    return Text(text, Binding.UNARY if text.startswith("-") else Binding.ATOM)


def _syntax(call: Callable[[Node, list[str]], str]) -> Syntax:
    return Syntax(_OPERATORS, {Opcode.NEG: "-", Opcode.NOT: "~"}, _constant, call, temporary="_{}")


def scalars(roots: Sequence[Node], names: Mapping[Node, str], arguments: Sequence[str]) -> list[str]:
    """The body of a function of `arguments`, as float64 numbers, that returns the roots."""

    def call(node: Node, args: list[str]) -> str:
        return f"_rt.scalars.{node.op}({', '.join(args)})"

    leaves = {node: node.value for node in walk(roots) if isinstance(node.value, str)}
    printer = Printer(_syntax(call), names, {*arguments, *AMBIGUOUS}, dict(leaves))
    lines, texts = printer.block(roots, leaves, named=roots)
    return _body(lines, f"[{', '.join(texts)}]")


def _body(lines: Sequence[Assignment], result: str) -> list[str]:
    return [*(f"{line.name} = {line.text}" for line in lines), f"return {result}"]


class Function(NamedTuple):
    name: str
    arguments: list[str]
    body: list[str]
    result: str = "_rt.Dynamic"


class GradientWriter:
    """Writes a case's gradients as functions of a `Recomputation`, from ops that have gradients."""

    def __init__(self, case: Case, sizes: Sizes | None) -> None:
        self.case, self._sizes = case, sizes
        self.functions: list[Function] = []
        self._written: dict[Written, str] = {}

    def gradient(self, name: str, root: Node) -> None:
        lines, texts = self._block([differentiable(root)], self._printer(), ())
        self._define(name, [], _body(lines, texts[0]))

    def _define(self, name: str, arguments: Sequence[str], body: list[str]) -> None:
        if any("_ops." in line for line in body):
            body = ["_ops = _call.ops(_opkiln)", *body]
        typed = ["_call: _rt.Recomputation", *(f"{argument}: _rt.Dynamic" for argument in arguments)]
        self.functions.append(Function(name, typed, body))

    def _printer(self) -> Printer:
        return Printer(_syntax(self._call), self.case.names, set(AMBIGUOUS))

    def _block(
        self, roots: Sequence[Node], printer: Printer, known: Sequence[Node]
    ) -> tuple[list[Assignment], list[str]]:
        return printer.block(roots, known, {node: text for node in walk(roots) if (text := self._load(node))})

    def _method(self, name: str, *args: object, length: Node | None = None) -> str:
        """A call on the `Recomputation`. It needs a length only if the op has several."""
        more = [f"length={self._sizes.index(length)}"] if self._sizes and length else []
        return f"_call.{name}({', '.join([*map(str, args), *more])})"

    def _spread(self, text: str, length: Node | None) -> str:
        return self._method("whole" if length else "per_row", text, length=length)

    def _call(self, node: Node, args: list[str]) -> str:
        sizes = self._sizes
        if node.op == Opcode.CUSTOM_VJP:
            function = self._written_function(node.value)
            return self._method("written", function, self._spread(args[0], node.length), *args[1:])
        if node.op == Opcode.STOP_GRADIENT:  # detach, since the op's gradient of 0 times inf would give NaN
            return self._method("detached", *args)
        if node.op in (Opcode.EXACT, Opcode.WHOLE):
            return self._method("exact", *args) if node.op == Opcode.EXACT else f"({args[0]})"
        if sizes and node.op in (Opcode.TAKE, Opcode.PUT):
            return self._method(str(node.op), *args, sizes.window(node.value))
        if sizes and node.op == Opcode.JOIN:
            pairs = zip(args, node.value, strict=True)
            return f"({' + '.join(self._method('put', arg, sizes.window(window)) for arg, window in pairs)})"
        if sizes and node.op == Opcode.FOLD:
            return self._method("fold", *args, *map(sizes.index, node.value))
        numbers = [index for index, arg in enumerate(node.args) if not arg.is_condition]
        # With no array among its arguments, an op would compute in float64.
        if all(node.args[index].op == Opcode.CONST for index in numbers):
            args[numbers[0]] = f"_call.number({args[numbers[0]]})"
        if node.op in REDUCTIONS:
            return self._method(str(node.op), *args, length=node.value)
        return f"_ops.{node.op}({', '.join(args)})"

    def _load(self, node: Node, *options: str) -> str | None:
        backward = self.case.programs[Role.BACKWARD]
        if node.op == Opcode.EXACT:
            return self._load(node.args[0], "exact=True") if is_query(node) else None
        if is_query(node):
            return self._method(str(node.op), backward.reads.index(node.args[0]), length=node.value)
        if node.args or node.op in (Opcode.CONST, Opcode.TRUTH, Opcode.ARGUMENT):
            return None
        if node in backward.reads:
            return self._method("operand", backward.reads.index(node), *options)
        if node in backward.params:
            return self._method("param", backward.params.index(node), *options)
        if node.op == Opcode.RANDOM:
            return self._method("random", node.value, length=node.length)
        if node.op == Opcode.POSITION:
            return self._method("position", *options, length=node.length)
        return self._method("width", *options, length=node.value if node.op == Opcode.SIZE else None)

    def _written_function(self, written: Written) -> str:
        """The name of the function that gives the gradients of an inlined op with a written backward."""
        if written not in self._written:
            name = self._written[written] = f"_written{self.case.suffix}_{len(self._written) + 1}"
            printer, leaves = self._printer(), [written.grad, *written.arguments]
            arguments = [printer.name(node) for node in leaves]
            formulas = {index: formula for index, formula in enumerate(written.formulas) if formula}
            guarded = guard_products([*formulas.values()])
            lines, texts = self._block(
                [differentiable(guarded[f]) for f in formulas.values()], printer, leaves
            )
            parts = {
                index: self._spread(text, written.length(index))
                for index, text in zip(formulas, texts, strict=True)
            }
            items = [parts.get(index, "None") for index in range(len(written.formulas))]
            self._define(name, arguments, _body(lines, f"[{', '.join(items)}]"))
        return self._written[written]
