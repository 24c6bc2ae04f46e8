"""Writes a graph as assignments, in any language whose syntax is described to it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from ..graph.nodes import Node, count_uses, walk
from ..graph.opcodes import Opcode

_LONGEST_INLINE = 44  # a longer expression gets a line of its own
_LONGEST_LINE = 80


class Binding(IntEnum):
    """The precedence of an expression's outermost operator."""

    LOGIC = 0
    COMPARISON = 1
    SUM = 2
    PRODUCT = 3
    UNARY = 4
    ATOM = 5


class Text(NamedTuple):
    text: str
    binding: Binding = Binding.ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


class Assignment(NamedTuple):
    node: Node
    name: str
    text: str


ARITHMETIC = {
    Opcode.ADD: ("+", Binding.SUM),
    Opcode.SUB: ("-", Binding.SUM),
    Opcode.MUL: ("*", Binding.PRODUCT),
}
ARITHMETIC |= {
    Opcode(name): (symbol, Binding.COMPARISON)
    for name, symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items()
}
BITWISE = {Opcode.AND: ("&", Binding.LOGIC), Opcode.OR: ("|", Binding.LOGIC)}


@dataclass(frozen=True)
class Syntax:
    infix: Mapping[Opcode, tuple[str, Binding]]
    prefix: Mapping[Opcode, str]
    constant: Callable[[float | bool], Text]
    call: Callable[[Node, list[str]], str]
    variable: str = "{}"  # how the author's names are spelled
    temporary: str = "t{}"


@dataclass
class Printer:
    """Prints one function. A node has the same name wherever in it it is computed."""

    syntax: Syntax
    hints: Mapping[Node, str]  # the author's names
    reserved: set[str] = field(default_factory=set)
    names: dict[Node, str] = field(default_factory=dict)
    tried: Counter[str | None] = field(default_factory=Counter)  # spellings of each hint

    def name(self, node: Node) -> str:
        if node not in self.names:
            hint = self.hints.get(node) or (node.value if isinstance(node.value, str) else None)
            self.names[node] = self.fresh(hint)
        return self.names[node]

    def hint(self, names: Mapping[Node, str]) -> None:
        """Names for the nodes that the author did not name."""
        self.hints = {**names, **self.hints}

    def fresh(self, hint: str | None) -> str:
        while True:
            self.tried[hint] += 1
            number = self.tried[hint]
            if hint:
                name = self.syntax.variable.format(f"{hint}{number}" if number > 1 else hint)
            else:
                name = self.syntax.temporary.format(number)
            if name not in self.reserved:
                self.reserved.add(name)
                return name

    def block(
        self,
        roots: Sequence[Node],
        known: Iterable[Node] = (),
        loads: Mapping[Node, str] | None = None,
        named: Iterable[Node] = (),
        wrappers: Mapping[Node, str] | None = None,
    ) -> tuple[list[Assignment], list[str]]:
        """The assignments that the roots need, and an expression for each root.

        `known` nodes are variables already, `loads` are read by the given text, `named` ones get a variable
        whatever their size, and `wrappers` are format strings to put around a node's expression, or around
        each use of a known one.
        """
        loads, wrappers = loads or {}, wrappers or {}
        texts = {node: Text(wrappers.get(node, "{}").format(self.name(node))) for node in known}
        stop, forced = {*texts, *loads}, {*named, *wrappers, *loads, *self.hints}
        uses, results = count_uses(roots, stop), set(roots)
        lines: list[Assignment] = []

        def assign(node: Node, text: str) -> None:
            lines.append(Assignment(node, self.name(node), text))
            texts[node] = Text(self.name(node))

        order = [node for node in walk(roots, stop) if node not in texts]
        for node in sorted(order, key=lambda node: node not in loads):
            if node.op in (Opcode.CONST, Opcode.TRUTH):
                texts[node] = self.syntax.constant(node.value)
                continue
            text = Text(loads[node]) if node in loads else self.expression(node, texts)
            if node not in loads and len(text.text) > _LONGEST_LINE:
                for arg in dict.fromkeys(node.args):
                    if arg.args and arg not in stop and texts[arg].text != self.names.get(arg):
                        assign(arg, texts[arg].text)
                text = self.expression(node, texts)
            if node in forced or uses[node] > 1 or (len(text.text) > _LONGEST_INLINE and node not in results):
                assign(node, wrappers.get(node, "{}").format(text.text))
            else:
                texts[node] = text
        return lines, [texts[root].text for root in roots]

    def expression(self, node: Node, texts: Mapping[Node, Text]) -> Text:
        args = [texts[arg] for arg in node.args]
        if node.op in self.syntax.prefix:
            return Text(self.syntax.prefix[node.op] + args[0].within(Binding.ATOM), Binding.UNARY)
        if node.op not in self.syntax.infix:
            return Text(self.syntax.call(node, [arg.text for arg in args]))
        symbol, binding = self.syntax.infix[node.op]
        # Floating-point operations do not associate, and languages disagree on how logic binds.
        left, right = max(binding, Binding.SUM), max(binding + 1, Binding.SUM)
        return Text(f"{args[0].within(left)} {symbol} {args[1].within(right)}", binding)
