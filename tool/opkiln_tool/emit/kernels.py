"""C++ and CUDA sources. Both targets' kernels are written alike, and their headers hold the loops."""

import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..graph.accesses import TERM_NUMBER
from ..graph.nodes import DType, Node, is_query, walk
from ..graph.opcodes import Opcode
from ..graph.passes import Online, Pass, Rescale, Weight
from ..graph.primitives import is_costly
from ..graph.programs import Program
from .outlining import Chunk, split
from .printer import ARITHMETIC, BITWISE, Assignment, Printer, Syntax, Text
from .text import render

TARGETS = {"cpu": "cpp", "cuda": "cu"}


def _constant(value: float | bool) -> Text:
    if isinstance(value, bool):
        return Text(f"truth({str(value).lower()})")
    return Text(f"num({'NOT_A_NUMBER' if math.isnan(value) else repr(value).replace('inf', 'INF')})")


def _is_branch(node: Node) -> bool:
    """A choice by a param, between values of which one is costly. The compiler then computes only one."""
    condition, a, b = node.args
    if not (condition.is_uniform and node.length and node.dtype is DType.REAL):
        return False
    return any(step.length and is_costly(step) for step in {*walk([a])} ^ {*walk([b])})


def _call(node: Node, args: list[str]) -> str:
    if node.op == Opcode.EXACT and node.args[0].op == Opcode.CONST:
        return f"exact_{args[0]}"
    if node.op == Opcode.WHERE and _is_branch(node):
        return f"(any({args[0]}) ? {args[1]} : {args[2]})"
    if node.op == Opcode.DRAW:
        args = [*args, str(node.value)]
    return f"{node.op}({', '.join(args)})"


# Names end in an underscore, since a formula's `float` or `linux` would be a keyword or a macro.
_SYNTAX = Syntax(ARITHMETIC | BITWISE, {Opcode.NEG: "-", Opcode.NOT: "!"}, _constant, _call, variable="{}_")
_TYPES = {DType.BOOL: "B", DType.REAL: "F", DType.WHOLE: "F", DType.EXACT: "Exact", DType.BITS: "auto"}

Code = list[Assignment | Chunk]


@dataclass(frozen=True)
class Loop:
    before: Code
    opening: str  # up to the lambda
    code: Code
    endings: list[str]  # the lambda's last statements
    closing: str
    arguments: str = ""  # the lambda's, after the first


@dataclass(frozen=True)
class Function:
    signature: str
    cursor: str  # the type of a loop's argument
    loops: list[Loop]
    after: Code
    endings: list[str]


@dataclass(frozen=True)
class Entry:
    name: str
    operands: str  # for a comment
    functions: list[Function]


def emit(
    name: str, header: list[str], formula: Iterable[object], programs: Sequence[Program]
) -> dict[str, str]:
    entries = {
        "cpu": [_RowWriter(program, spreads=not program.has_parts).entry() for program in programs],
        "cuda": [_RowWriter(program.for_cuda).entry() for program in programs],
    }
    return sources(name, header, formula, "kernel.h", entries)


def sources(
    name: str, header: list[str], formula: Iterable[object], loops: str, entries: Mapping[str, list[Entry]]
) -> dict[str, str]:
    """Each target's file. `loops` is the header that runs its entries."""
    values = {"header": header, "formula": list(formula), "types": _TYPES}
    return {
        f"_{target}/{name}.{suffix}": render(
            "kernels.cpp", loops=f"{target}/{loops}", entries=entries[target], **values
        )
        for target, suffix in TARGETS.items()
    }


class Writer:
    """Prints one program, and remembers which of its per-row values are variables by now."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.printer = Printer(_SYNTAX, program.names)
        self.known: dict[Node, None] = {}
        self.row_loads: dict[Node, str] = {}
        self.wrappers: dict[Node, str] = {}  # format strings around the expressions of some values
        self.chunk_names = map("chunk{}".format, itertools.count(1))

    def per_row(self, nodes: Sequence[Node]) -> Code:
        loads = {node: text for node, text in self.row_loads.items() if node not in self.known}
        lines, _ = self.printer.block(nodes, self.known, loads, nodes, self.wrappers)
        code = split(lines, (line.name for line in lines if line.node in nodes), self.chunk_names)
        self.known |= dict.fromkeys(line.node for line in code if isinstance(line, Assignment))
        return code

    def chunked(self, lines: Sequence[Assignment], loads: Container[Node], uses: Iterable[str]) -> Code:
        """A loop's body. Its loads come first, and are in no chunk."""
        count = sum(line.node in loads for line in lines)
        return [*lines[:count], *split(lines[count:], uses, self.chunk_names)]


class _RowWriter(Writer):
    def __init__(self, program: Program, spreads: bool = False) -> None:
        """It `spreads` per-row values in each pass if their lanes may hold several rows."""
        super().__init__(program)
        self.spreads = spreads
        for node in program.reads:
            self.printer.name(node)
        loads = {node: text for node in (*program.reads, *program.nodes) if (text := self.load(node))}
        self.row_loads = {node: f"row.{text}" for node, text in loads.items() if not node.length}
        self.element_loads = {node: f"at.{text}" for node, text in loads.items() if node.length}

    def load(self, node: Node) -> str | None:
        """The method that gives a node, if the target has one."""
        program = self.program
        if node in program.reads:
            return f"load<{program.reads.index(node)}>()"
        if node in program.params:
            return f"param<{program.params.index(node)}>()"
        if node.op == Opcode.SIZE:
            return f"size<{program.sizes.index(node)}>()"
        if node.op in (Opcode.WIDTH, Opcode.POSITION):
            return f"{node.op}()"
        if node.op == Opcode.EXACT and is_query(node):
            inner = self.load(node.args[0])
            return inner and f"exact_{inner}"
        if node.op == Opcode.LOAD_PICKED:
            return "load_picked<{}, {}>()".format(*map(program.reads.index, node.args))
        if is_query(node) and node.op != Opcode.ACCESS:
            return f"{node.op}<{program.reads.index(node.args[0])}>()"
        return None

    def entry(self) -> Entry:
        program = self.program
        loops = []
        for number, pass_ in enumerate(program.schedule.passes):
            loops += [*self.scatters(pass_), self.loop(number, pass_)]
            if pass_.online:
                loops.append(self.online_sums(number, pass_, pass_.online))
        after = self.per_row(program.schedule.after)
        slots = {slot: w.node for slot, w in enumerate(program.writes, len(program.reads)) if not w.length}
        _, texts = self.printer.block([*program.checks.values(), *slots.values()], self.known)
        calls = [f"require<{program.reads.index(index)}>" for index in program.checks]
        calls += [f"store<{slot}>" for slot in slots]
        endings = [f"row.{call}({text});" for call, text in zip(calls, texts, strict=True)]
        storing = [number for number, pass_ in enumerate(program.schedule.passes) if pass_.stores]
        if program.has_parts and storing:
            endings.insert(0, f"row.map_parts<{storing[0]}>({', '.join(f'pass{n + 1}' for n in storing)});")
        names = [self.printer.name(node).removesuffix("_") for node in program.reads]
        names += [write.name for write in program.writes]
        operands = ", ".join(f"{slot} {name}" for slot, name in enumerate(names))
        cursor = "Part&" if program.has_parts else "At&"
        run = Function("OK_KERNEL run(Row& row)", cursor, loops, after, endings)
        return Entry(program.name, f"Operands: {operands}.", [run])

    def scatters(self, pass_: Pass) -> Iterator[Loop]:
        """Those among the per-row values before a pass. Each is a loop over its terms."""
        for place, node in enumerate(pass_.before):
            if node.op == Opcode.SCATTERED:
                before = self.per_row([*pass_.before[:place], *node.args[2:]])
                loads = {TERM_NUMBER: "at.exact_position<0>()"}
                lines, (value, position, count, length) = self.printer.block(node.args, self.known, loads)
                self.known[node] = None
                opening = f"const auto {self.printer.name(node)} = row.scatter({count}, {length}, "
                yield Loop(before, opening, [*lines], [f"return Term{{{value}, {position}}};"], ");")

    def loop(self, number: int, pass_: Pass) -> Loop:
        program, name = self.program, f"pass{number + 1}"
        before, slots, loads = self.per_row(pass_.before), program.stored_slots(pass_), self.element_loads
        if program.has_parts:  # the loop knows its loads and stores by their order
            accesses = program.accesses(pass_)
            loads = {
                n: f"at.{'load' if n.op == Opcode.ACCESS else n.op}<{k}>()" for k, n in enumerate(accesses)
            }
            slots = [*range(len(accesses), len(accesses) + len(slots))]
            self.printer.hint({node: node.args[0].value for node in accesses if node.args})
        kept = program.schedule.kept.index
        wrappers = {node: f"at.recall<{kept(node)}>({{}})" for node in pass_.recalls}
        if self.spreads:
            wrappers |= {node: "at.spread({})" for node in self.known if not node.is_uniform}
        if program.table:
            wrappers |= {node: f"at.look_up<{k}>({{}})" for k, node in enumerate(program.table.values)}
        lines, texts = self.printer.block(program.roots(pass_), self.known, loads, pass_.keeps, wrappers)
        self.row_loads |= {node: f"{name}[{index}]" for index, node in enumerate(pass_.reductions)}

        keeps = {kept(node): self.printer.name(node) for node in pass_.keeps}
        code = self.chunked(lines, loads, [*texts, *keeps.values()])
        endings = [f"at.keep<{index}>({variable});" for index, variable in keeps.items()]
        if pass_.reductions:
            reducers = ", ".join(str(node.op).title() for node in pass_.reductions)
            method = f"reduce_part<{number}, {reducers}>" if program.has_parts else f"reduce<{reducers}>"
            endings.append(f"return terms({', '.join(texts)});")
            if pass_.online:
                method = f"reduce_online<{pass_.online.wanted}, {reducers}>"
            return Loop(
                before, f"const auto {name} = row.{method}(", code, endings, "," if pass_.online else ");"
            )
        endings += [f"at.store<{slot}>({text});" for slot, text in zip(slots, texts, strict=True)]
        if program.has_parts:
            return Loop(before, f"const auto {name} = ", code, endings, ";")
        if program.table:
            key, values = program.table
            return Loop(
                before, f"row.map_with_table<{program.reads.index(key)}, {len(values)}>(", code, endings, ");"
            )
        return Loop(before, "row.map(", code, endings, ");")

    def online_sums(self, number: int, pass_: Pass, online: Online) -> Loop:
        """The second lambda of an online pass, and the third, which rescales the sums when a max rises."""
        loads = self.element_loads | {node: f"peaks[{index}]" for index, node in enumerate(pass_.reductions)}
        lines, texts = self.printer.block([node.args[0] for node in online.sums], self.known, loads)
        code = self.chunked(lines, loads, texts)
        wanted = enumerate(online.sums[: online.wanted], len(pass_.reductions))
        self.row_loads |= {node: f"pass{number + 1}[{index}]" for index, node in wanted}

        closing = [", [](const auto& from, const auto& to, const auto& old, RunningSum* sums) {"]
        for shift in dict.fromkeys(rescale.shift for rescale in online.rescales):
            ends = [f"{end}[{pass_.reductions.index(shift.peak)}]" for end in ("from", "to")]
            start, end = (f"finite_or_zero({text})" if shift.is_guarded else text for text in ends)
            closing += [f"  if ({start} != {end}) {{", f"    const Rise rise({start}, {end});"]
            closing += [f"    {_rescale(rescale)}" for rescale in online.rescales if rescale.shift == shift]
            closing.append("  }")
        ending = f"return terms({', '.join(texts)});"
        return Loop([], "", code, [ending], "\n  ".join([*closing, "});"]), ", const auto& peaks")


def _rescale(rescale: Rescale) -> str:
    target, parts = f"sums[{rescale.target}]", [*rescale.parts]
    own = next((part for part in parts if part[1] == rescale.target and not part[0].steps), None)
    if own:
        parts.remove(own)
    added = " + ".join(f"{_factors(weight)}old[{index}]" for weight, index in parts)
    if not own:
        return f"{target} = {{{added}}};"
    if own[0].powers:
        return f"rise.scale({target}{added and ', '}{added});"
    return f"{target}.absorb({added or 'num(0.0)'});"


def _factors(weight: Weight) -> str:
    return "rise.power * " * weight.powers + "rise.step * " * weight.steps
