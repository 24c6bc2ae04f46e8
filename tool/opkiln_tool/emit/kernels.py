"""C++ and CUDA sources. A kernel's body is the same on both targets; their headers hold the loops."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..graph.analysis import Program
from ..graph.nodes import FACTS, Level, Node, walk
from ..graph.passes import Pass
from .parts import Part, split
from .printer import ARITHMETIC, BITWISE, Assignment, Printer, Syntax, Text
from .text import render

TARGETS = {"cpu": "cpp", "cuda": "cu"}


def _constant(value: float | bool) -> Text:
    if isinstance(value, bool):
        return Text(f"truth({str(value).lower()})")
    return Text(f"num({'NOT_A_NUMBER' if math.isnan(value) else repr(value).replace('inf', 'INF')})")


# The underscore keeps an author's `float` or `linux` from meaning something else to the compiler.
_SYNTAX = Syntax(
    infix=ARITHMETIC | BITWISE,
    prefix={"neg": "-", "not": "!"},
    constant=_constant,
    call=lambda node, args: f"{node.op}({', '.join(args)})",
    variable="{}_",
)


@dataclass(frozen=True)
class _Loop:
    before: list[Assignment | Part]
    lines: list[Assignment | Part]
    keeps: list[tuple[int, str]]
    reducers: list[str]  # empty in the pass that stores
    terms: list[str]
    stores: list[tuple[int, str]]
    table: tuple[int, int] | None  # the place of its key, and the number of its values


@dataclass(frozen=True)
class _Body:
    name: str
    operands: list[str]
    loops: list[_Loop]
    after: list[Assignment | Part]
    checks: list[tuple[int, str]]
    stores: list[tuple[int, str]]


def emit(
    name: str, header: list[str], formula: Iterable[object], programs: Sequence[Program]
) -> dict[str, str]:
    values = {"header": header, "formula": list(formula), "kernels": [_Writer(p).body() for p in programs]}
    return {
        f"_{target}/{name}.{suffix}": render("kernels.cpp", target=target, **values)
        for target, suffix in TARGETS.items()
    }


class _Writer:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.printer = Printer(_SYNTAX, program.names)
        self.known: dict[Node, None] = {}
        self.part_names = map("part{}".format, itertools.count(1))
        self.row_loads = {node: f"row.param<{place}>()" for place, node in enumerate(program.params)}
        self.element_loads: dict[Node, str] = {}
        for place, node in enumerate(program.reads):
            self.printer.name(node)
            self.load(node, f"load<{place}>()")
        roots = [*(write.node for write in program.writes), *program.checks.values()]
        for node in walk(roots, set(program.reads)):
            if node.op in ("width", "position"):
                self.load(node, f"{node.op}()")
            elif node.op in FACTS:
                self.load(node, f"{node.op}<{program.reads.index(node.args[0])}>()")

    def load(self, node: Node, call: str) -> None:
        if node.level is Level.ELEMENT:
            self.element_loads[node] = f"at.{call}"
        else:
            self.row_loads[node] = f"row.{call}"

    def body(self) -> _Body:
        program = self.program
        loops = [self.loop(number, step) for number, step in enumerate(program.schedule.passes, 1)]
        after = self.per_row(program.schedule.after)
        places, nodes = self.writes(per_row=True)
        _, texts = self.printer.block([*nodes, *program.checks.values()], self.known)
        checks = zip(map(program.reads.index, program.checks), texts[len(nodes) :], strict=True)
        operands = [self.printer.name(node).removesuffix("_") for node in program.reads]
        operands += [write.name for write in program.writes]
        return _Body(
            program.name, operands, loops, after, list(checks), list(zip(places, texts, strict=False))
        )

    def writes(self, per_row: bool) -> tuple[list[int], list[Node]]:
        numbered = enumerate(self.program.writes, len(self.program.reads))
        chosen = {place: write.node for place, write in numbered if write.per_row == per_row}
        return list(chosen), list(chosen.values())

    def per_row(self, nodes: Sequence[Node]) -> list[Assignment | Part]:
        loads = {node: text for node, text in self.row_loads.items() if node not in self.known}
        lines, _ = self.printer.block(nodes, self.known, loads, named=nodes)
        code = split(lines, (line.name for line in lines if line.node in nodes), self.part_names)
        self.known |= dict.fromkeys(line.node for line in code if isinstance(line, Assignment))
        return code

    def loop(self, number: int, step: Pass) -> _Loop:
        before = self.per_row(step.before)
        places, roots = (
            ([], [node.args[0] for node in step.reductions]) if step.reductions else self.writes(False)
        )
        slot = self.program.schedule.kept.index
        wrappers = {node: f"at.recall<{slot(node)}>({{}})" for node in step.recalls}
        table = None
        if self.program.table:
            key, values = self.program.table
            table = self.program.reads.index(key), len(values)
            wrappers |= {node: f"at.look_up<{place}>({{}})" for place, node in enumerate(values)}
        lines, texts = self.printer.block(roots, self.known, self.element_loads, step.keeps, wrappers)
        self.row_loads |= {node: f"pass{number}[{place}]" for place, node in enumerate(step.reductions)}
        keeps = [(slot(node), self.printer.name(node)) for node in step.keeps]
        reducers = [node.op.title() for node in step.reductions]
        loads = [line for line in lines if line.node in self.element_loads]
        code = [*loads, *split(lines[len(loads) :], [*texts, *(name for _, name in keeps)], self.part_names)]
        return _Loop(before, code, keeps, reducers, texts, list(zip(places, texts, strict=False)), table)
