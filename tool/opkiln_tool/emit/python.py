"""A graph as Python: over Tensors, for higher derivatives, and over numbers, for an optimiser's scalars."""

from collections.abc import Callable, Mapping, Sequence

from ..graph.analysis import Program
from ..graph.liveness import differentiable
from ..graph.nodes import REDUCTIONS, Node, walk
from .printer import ARITHMETIC, BITWISE, Binding, Printer, Syntax, Text
from .text import literal

# Without **, which for two numbers may raise or give a complex result.
_OPERATORS = ARITHMETIC | BITWISE | {"div": ("/", Binding.PRODUCT)}


def _constant(value: float | bool) -> Text:
    text = literal(value)
    return Text(text, Binding.UNARY if text.startswith("-") else Binding.ATOM)


def _syntax(call: Callable[[Node, list[str]], str]) -> Syntax:
    return Syntax(_OPERATORS, {"neg": "-", "not": "~"}, _constant, call, temporary="_{}")


def scalars(roots: Sequence[Node], names: Mapping[Node, str], arguments: Sequence[str]) -> list[str]:
    """The body of a function of `arguments`, as float64 numbers, that returns the roots."""

    def call(node: Node, args: list[str]) -> str:
        return args[0] if node.op == "written" else f"_rt.scalars.{node.op}({', '.join(args)})"

    leaves = {node: node.value for node in walk(roots) if isinstance(node.value, str)}
    lines, texts = Printer(_syntax(call), names, set(arguments), dict(leaves)).block(
        roots, leaves, named=roots
    )
    return [*(f"{line.name} = {line.text}" for line in lines), f"return [{', '.join(texts)}]"]


def gradient(root: Node, names: Mapping[Node, str], backward: Program) -> list[str]:
    """The body of a function of `_call` that computes one gradient from ops that a tape can differentiate."""
    return _TensorWriter(names, backward).body([differentiable(root)], {})


class _TensorWriter:
    def __init__(self, names: Mapping[Node, str], backward: Program) -> None:
        self.backward = backward
        self.functions: dict[Node, str] = {}
        self.printer = Printer(_syntax(self.call), names)

    def call(self, node: Node, args: list[str]) -> str:
        if all(arg.op == "const" for arg in node.args):
            args[0] = f"_call.number({args[0]})"
        if node.op == "written":
            return f"_call.written({self.functions[node]}, {', '.join(args)})"
        return f"{'_call' if node.op in REDUCTIONS else '_ok'}.{node.op}({', '.join(args)})"

    def load(self, node: Node) -> str | None:
        reads = self.backward.reads
        if node in reads:
            return f"_call.operand({reads.index(node)})"
        if node in self.backward.params:
            return f"_call.param({self.backward.params.index(node)})"
        if node.op in ("given", "picked", "in_row"):
            return f"_call.{node.op}({reads.index(node.args[0])})"
        return f"_call.{node.op}()" if node.op in ("width", "position") else None

    def body(self, roots: Sequence[Node], arguments: Mapping[Node, str]) -> list[str]:
        order = walk(roots)
        definitions = []
        for node in (node for node in order if node.op == "written"):
            self.functions[node] = f"_written{len(self.functions) + 1}"
            formulas = [differentiable(formula) for formula in node.value.formulas]
            inner = self.body(formulas, {node.value.grad: "_grad"})
            inner[-1] = f"return [{inner[-1].removeprefix('return ')}]"
            head = f"def {self.functions[node]}(_grad: _rt.Dynamic) -> _rt.Dynamic:"
            definitions += [head, *(line and f"    {line}" for line in inner), ""]
        loads = {node: text for node in order if (text := self.load(node))} | dict(arguments)
        lines, texts = self.printer.block(roots, loads=loads)
        return [*definitions, *(f"{line.name} = {line.text}" for line in lines), f"return {', '.join(texts)}"]
