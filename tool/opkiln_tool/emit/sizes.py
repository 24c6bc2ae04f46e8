"""The function with which an op that takes parts of rows measures a call, and the tables that refer to it."""

from collections.abc import Sequence

from ..graph.accesses import Path
from ..graph.analysis import Case
from ..graph.movement import Window, lengths_in
from ..graph.nodes import Node, walk
from ..graph.opcodes import Opcode
from ..graph.passes import Pass
from ..graph.programs import Program
from .printer import ARITHMETIC, Binding, Printer, Syntax, Text
from .python import Function
from .text import pack


def _call(node: Node, args: list[str]) -> str:
    if node.op == Opcode.WHERE:
        return f"({args[1]} if {args[0]} else {args[2]})"
    return f"_rows.{node.op}({', '.join(args)})"


_SYNTAX = Syntax(
    infix=ARITHMETIC | {Opcode.FLOOR_DIVIDE: ("//", Binding.PRODUCT), Opcode.MOD: ("%", Binding.PRODUCT)},
    prefix={Opcode.NEG: "-"},
    constant=lambda value: Text(str(int(value)), Binding.UNARY if value < 0 else Binding.ATOM),
    call=_call,
    temporary="_{}",
)


class Sizes:
    """Numbers a case's lengths and windows as they are asked for. The results' lengths come first."""

    def __init__(self, case: Case) -> None:
        forward = case.forward
        self._sizes: list[Node | None] = [grad.length for grad in forward.grads]
        self._windows: list[Window] = []
        for length in lengths_in([*forward.results, *forward.written.values()]):
            if length.op in (
                Opcode.MEET,
                Opcode.SPLIT,
                Opcode.NONEMPTY,
            ):  # computing these is what checks a call
                self.index(length)

    def index(self, length: Node) -> int:
        if length not in self._sizes:
            self._sizes.append(length)
        return self._sizes.index(length)

    def window(self, window: Window) -> int:
        """Windows count from 1, so that a sign can tell a put from a take."""
        if window not in self._windows:
            self._windows.append(window)
        return self._windows.index(window) + 1

    def table(self, program: Program, function: str) -> str:
        """A kernel's `Parts`."""
        passes = ", ".join(self._pass(program, pass_) for pass_ in program.schedule.passes)
        numbers = pack(str(self.index(node.value)) for node in program.sizes)
        classes = (f"{slot}: {self.index(length)}" for slot, length in program.classes.items())
        fields = f"passes=[{passes}], sizes={numbers}, classes={{{', '.join(classes)}}}"
        if scatters := [node.value for node in program.nodes if node.op == Opcode.SCATTERED]:
            fields += f", scatters={[(self.index(count), self.index(whole)) for count, whole in scatters]}"
        return f"_rt.Parts({function}, {fields})"

    def _pass(self, program: Program, pass_: Pass) -> str:
        def access(slot: object, path: Path) -> str:
            moves = (-self.window(move.window) if move.inward else self.window(move.window) for move in path)
            return pack(map(str, [slot, *moves]))

        special = {Opcode.COVERS: "_rt.COVERS", Opcode.EXACT_POSITION: "_rt.POSITION"}
        loads = [
            access(special.get(n.op) or program.reads.index(n.args[0]), n.value)
            for n in program.accesses(pass_)
        ]
        stores = [access(slot, ()) for slot in program.stored_slots(pass_)]
        read = walk(program.roots(pass_), {node for node in program.nodes if not node.length})
        gathers = [program.reads.index(node.args[0]) for node in read if node.op == Opcode.ELEMENTS]
        more = f", gathers={gathers}" if gathers else ""
        return f"_rt.Pass({self.index(pass_.length)}, [{', '.join(loads + stores)}]{more})"

    def function(self, name: str, arguments: Sequence[str]) -> Function:
        """The function from the inputs' lengths and the size params to the sizes and windows."""
        bounds = [bound for w in self._windows for bound in (w.start, w.size, w.whole)]
        roots: Sequence[Node] = [*filter(None, self._sizes), *bounds]
        leaves = {node: node.value for node in walk(roots) if isinstance(node.value, str)}
        lines, texts = Printer(_SYNTAX, {}, set(arguments), dict(leaves)).block(roots, leaves)
        text = dict(zip(roots, texts, strict=True))
        sizes = [text[length] if length else "1" for length in self._sizes]
        windows = [f"({text[w.start]}, {w.step}, {text[w.size]}, {text[w.whole]})" for w in self._windows]
        body = [
            *(f"{line.name} = {line.text}" for line in lines),
            f"_lengths = [{', '.join(sizes)}]",
            f"return _lengths, [{', '.join(windows)}]",
        ]
        typed = ["_rows: _rt.Rows", *(f"{argument}: _rt.Size" for argument in arguments)]
        return Function(name, typed, body, "_rt.Measures")
