"""Flattens a kernel and the functions that it calls into one list of steps."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from . import ptx
from .errors import UnknownPTX
from .instructions import FIXED_PARAMETER, step_body
from .operands import SINK, Operand
from .registers import Register

# As in c/warp.h.
WINDOW_BITS = 20
SPACE_CODES = {"shared": 2, "local": 4, "param": 8}
MAX_SLOTS = 8

SPECIAL_REGISTERS = {
    **{f"%tid.{axis}": f"w->tid[{i}][l]" for i, axis in enumerate("xyz")},
    **{
        f"%{name}.{axis}": f"gpu.{name}[{i}]"
        for name in ("ntid", "ctaid", "nctaid")
        for i, axis in enumerate("xyz")
    },
    "%laneid": "l",
    "%warpid": "w->index",
    "%dynamic_smem_size": "gpu.dynamic_bytes",
    "%lanemask_eq": "(1u << l)",
    "%lanemask_lt": "((1u << l) - 1)",
    "%lanemask_le": "((2u << l) - 1)",
    "%lanemask_gt": "(-2u << l)",
    "%lanemask_ge": "(~0u << l)",
    "WARP_SZ": "32",
}

_INSTRUCTION = re.compile(r"(?:@(!?) ?(\S+) )?([\w.:]+) ?(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s][^,]*")
_NAME = re.compile(r"[^\s,|{}()]+")
_ACCESS = re.compile(r"(?:ldu?|st|atom|red)\.")
_NOT_SHARED = re.compile(r"\.(?:global|const|local|param)")
_WRITES_NOTHING = ("st.", "red.", "bar", "prefetch", "$branch", "$jump_table")


@dataclass(eq=False)
class Target:
    """A label: a place among the steps, or a list of other labels for `brx.idx`."""

    index: int = -1
    choices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Placed:
    """A shared, local or parameter variable, with its offset in that space."""

    space: str
    offset: int
    size: int | None
    address: int


@dataclass(slots=True)
class Step:
    body: str
    text: str
    registers: list[Register]
    written: int  # how many of the registers, from the first, are results
    immediate: int | Target


Symbol: TypeAlias = Register | Target | Placed


class Scope:
    def __init__(self, parent: "Scope | None" = None) -> None:
        self.parent = parent
        self.symbols: dict[str, Symbol] = {}
        self.families: dict[str, tuple[int, int]] = {}  # `%r<9>` is "%r": (9, bytes per lane)

    def find(self, name: str) -> Symbol | None:
        if symbol := self.symbols.get(name):
            return symbol
        prefix = name.rstrip("0123456789")
        if prefix != name and prefix in self.families:
            count, width = self.families[prefix]
            if int(name[len(prefix) :]) < count:
                self.symbols[name] = Register(width)
                return self.symbols[name]
        return self.parent.find(name) if self.parent else None

    def target(self, name: str) -> Target:
        symbol = self.find(name)
        if not isinstance(symbol, Target):
            raise UnknownPTX(f"label `{name}`")
        return symbol


class Program:
    """`addresses` says where the module's global and constant variables are."""

    def __init__(self, source: ptx.Source, kernel: ptx.Function, addresses: Mapping[str, int]) -> None:
        self.steps: list[Step] = []
        self.block_starts: set[int] = set()
        self.variables: list[Placed] = []
        self.space_bytes = dict.fromkeys(SPACE_CODES, 0)
        self.has_barrier = False
        self.narrowest_shared_access = 16
        self._source, self._addresses = source, addresses
        self._constants: dict[tuple[int, int], Register] = {}
        self._shared: dict[tuple[str, ptx.Variable], Placed] = {}
        self._call_stack: list[str] = []

        self.params = [self._place(param, "param") for param in kernel.params]
        self._inline(kernel, dict(zip((param.name for param in kernel.params), self.params, strict=True)))
        self._emit("exit", "ret")

    def _place(self, variable: ptx.Variable, space: str, owner: str = "") -> Placed:
        # A function's shared variable is one variable, however often the function is inlined.
        if (owner, variable) in self._shared:
            return self._shared[owner, variable]
        address = len(self.variables) + 1 << WINDOW_BITS
        if address >> 32:
            raise UnknownPTX("too many variables")
        # Shared variables start on a whole cell of the race detector, whatever its grain.
        alignment = max(variable.alignment, 16) if space == "shared" else variable.alignment
        offset = -(-self.space_bytes[space] // alignment) * alignment
        if variable.size is not None:
            self.space_bytes[space] = offset + variable.size
        placed = Placed(space, offset, variable.size, address)
        self.variables.append(placed)
        if space == "shared":
            self._shared[owner, variable] = placed
        return placed

    def _inline(self, function: ptx.Function, params: Mapping[str, Symbol]) -> None:
        if function.name in self._call_stack:
            raise UnknownPTX("recursion")
        scope, end = Scope(), Target()
        scope.symbols = {**params, "$return": end}
        self._call_stack.append(function.name)
        self._block(function.body, scope)
        self._call_stack.pop()
        self._mark(end)

    def _mark(self, target: Target) -> None:
        target.index = len(self.steps)
        self.block_starts.add(target.index)

    def _block(self, block: ptx.Block, outer: Scope) -> None:
        scope, label = Scope(outer), Target()
        scope.symbols = {item.name: Target() for item in block if isinstance(item, ptx.Label)}
        for item in block:
            if isinstance(item, list):
                self._block(item, scope)
            elif isinstance(item, ptx.Label):
                self._mark(label := scope.target(item.name))
            elif item.startswith(".branchtargets"):
                label.choices = _NAME.findall(item)[1:]
            else:
                try:
                    (self._declare if item[0] == "." else self._statement)(item, scope)
                except UnknownPTX:
                    self._emit("$unknown", item)

    def _declare(self, text: str, scope: Scope) -> None:
        if found := re.fullmatch(r"\.reg ?\.(pred|[a-z]+(?:8|16|32|64)|b?f16x2) ([^.]*)", text):
            width = 8 if found[1].endswith("64") else 4
            for name, count in re.findall(r"([\w$%]+)(?:<(\d+)>)?", found[2]):
                if count:
                    scope.families[name] = (int(count), width)
                else:
                    scope.symbols[name] = Register(width)
        elif not text.startswith((".pragma", ".callprototype")):
            variable = ptx.parse_variable(text)
            if variable.space in ("global", "const"):
                raise UnknownPTX("variable inside a function")
            space = "shared" if variable.space == "shared" else "local"
            scope.symbols[variable.name] = self._place(variable, space, self._call_stack[-1])

    def _statement(self, text: str, scope: Scope) -> None:
        found = _INSTRUCTION.fullmatch(text)
        if found is None:
            raise UnknownPTX("syntax")
        negated, guard, opcode, rest = found.groups()
        operands = _OPERAND.findall(rest)
        if opcode in ("bra", "bra.uni", "ret", "ret.uni"):
            target = scope.target(operands[0].strip() if operands else "$return")
            self._instruction("$branch", [negated + guard] if guard else [], text, scope, target)
        elif guard:
            after = Target()
            self._instruction("$branch", [guard if negated else f"!{guard}"], text, scope, after)
            try:
                self._unguarded(opcode, operands, text, scope)
            except UnknownPTX:
                self._emit("$unknown", text)
            self._mark(after)
        else:
            self._unguarded(opcode, operands, text, scope)

    def _unguarded(self, opcode: str, operands: list[str], text: str, scope: Scope) -> None:
        if opcode in ("call", "call.uni"):
            self._call(operands, text, scope)
        elif opcode in ("brx.idx", "brx.idx.uni"):
            choices = [scope.target(name) for name in scope.target(operands[1].strip()).choices]
            self._instruction("$jump_table", operands[:1], text, scope, len(choices))
            for choice in choices:
                self._instruction("$branch", [], text, scope, choice)
        else:
            self._instruction(opcode, operands, text, scope)
            if opcode.startswith("bar") and ".warp" not in opcode:
                self.has_barrier = True
                if reduction := re.search(r"\.red\.(\w+)", opcode):
                    self._instruction(f"$barrier_result.{reduction[1]}", operands[:1], text, scope)
            elif _ACCESS.match(opcode) and not _NOT_SHARED.search(opcode):
                self.narrowest_shared_access = min(self.narrowest_shared_access, _access_bytes(opcode))

    def _call(self, operands: list[str], text: str, scope: Scope) -> None:
        name = next(operand.strip() for operand in operands if operand[0] != "(")
        if name == "__assertfail":
            self._emit("$failed_assertion", text)
            return
        if name not in self._source.functions:
            raise UnknownPTX("indirect or external call")
        callee = self._source.functions[name]
        given = [scope.find(part) for group in operands if group[0] == "(" for part in _NAME.findall(group)]
        formal = [variable.name for variable in (*callee.results, *callee.params)]
        places = [symbol for symbol in given if isinstance(symbol, Placed)]
        if len(places) != len(formal):
            raise UnknownPTX("arguments")
        self._inline(callee, dict(zip(formal, places, strict=True)))

    def _instruction(
        self, opcode: str, texts: list[str], text: str, scope: Scope, immediate: int | Target = 0
    ) -> None:
        registers: list[Register] = []
        operands: list[Operand] = []
        written = 0
        for operand in texts:
            if operand[0] == "[":
                base, immediate = self._address(operand, opcode, scope, registers)
                operands.append(base)
            elif operand[0] == "{" or "|" in operand:
                names = _NAME.findall(operand)
                operands.append(tuple(self._value(name, opcode, scope, registers) for name in names))
            else:
                operands.append(self._value(operand.strip(), opcode, scope, registers))
            if len(operands) == 1 and not opcode.startswith(_WRITES_NOTHING):
                written = len(registers)
        if len(registers) > MAX_SLOTS:
            raise UnknownPTX("operand count")
        self.steps.append(Step(step_body(opcode, tuple(operands)), text, registers, written, immediate))
        if opcode in ("$branch", "$jump_table"):
            self.block_starts.add(len(self.steps))

    def _emit(self, opcode: str, text: str) -> None:
        self.steps.append(Step(step_body(opcode, ()), text, [], 0, 0))

    def _address(self, text: str, opcode: str, scope: Scope, registers: list[Register]) -> tuple[str, int]:
        base, _, rest = text[1:-1].replace(" ", "").partition("+")
        offset = (ptx.literal(rest or "0", "s64") + 2**63) % 2**64 - 2**63
        symbol = scope.find(base)
        if isinstance(symbol, Placed) and symbol.space == "param" and opcode.startswith("ld.param"):
            size = _access_bytes(opcode)
            if offset % size == 0 and 0 <= offset <= (symbol.size or 0) - size:
                return FIXED_PARAMETER, symbol.offset + offset
        return self._value(base, "u64", scope, registers), offset

    def _value(self, text: str, opcode: str, scope: Scope, registers: list[Register]) -> str:
        if text[0] == "!":
            return f"~{self._value(text[1:], opcode, scope, registers)}"
        symbol = scope.find(text)
        if not isinstance(symbol, Register):
            if text == SINK:
                return SINK
            if text in SPECIAL_REGISTERS:
                return SPECIAL_REGISTERS[text]
            width = 8 if "64" in opcode or ".wide" in opcode else 4
            key = (self._constant(text, opcode, scope) % 256**width, width)
            symbol = self._constants.setdefault(key, Register(width, constant=key[0]))
        registers.append(symbol)
        return f"R{8 * symbol.width}({len(registers) - 1})"

    def _constant(self, text: str, opcode: str, scope: Scope) -> int:
        if text[0] in "-0123456789":
            return ptx.literal(text, opcode.rpartition(".")[2])
        name, _, offset = text.replace(" ", "").partition("+")
        symbol = scope.find(name)
        if isinstance(symbol, Placed):
            address = symbol.address
        elif name in self._addresses:
            address = self._addresses[name]
        elif name in self._source.variables:
            address = self._place(self._source.variables[name], "shared").address
        else:
            raise UnknownPTX(f"operand `{text}`")
        return address + ptx.literal(offset or "0", "s64")


def _access_bytes(opcode: str) -> int:
    vector = re.search(r"\.v(\d)\b", opcode)
    width = re.search(r"(\d+)(x2)?$", opcode)
    if width is None:
        raise UnknownPTX("type")
    return int(width[1]) // 8 * (2 if width[2] else 1) * (int(vector[1]) if vector else 1)
