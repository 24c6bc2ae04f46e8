"""Finds the PTX in a module image and splits it into functions, variables and statements."""

import re
import struct
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import TypeAlias

from .errors import Fault, UnknownPTX

ELF_MAGIC = b"\x7fELF"

_NOISE = re.compile(r"//.*|/\*(?s:.*?)\*/|^\s*\.(?:loc|file)\s.*", re.MULTILINE)
_FUNCTION = re.compile(
    r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?((?:\.pragma[^;]*;|[^{;])*)([{;])"
)
_MODULE_VARIABLE = re.compile(r"\.(?:global|const|shared)\s[^;]*")
_VARIABLE = re.compile(
    r"\.(?P<space>global|const|shared|local|param)\s+(?:\.align\s+(?P<align>\d+)\s+)?"
    r"\.(?P<type>[a-z]+(?P<bits>\d+))\s+(?:\.ptr[\s.\w]*?\.align\s+\d+\s+)?(?P<name>[\w$%]+)\s*"
    r"(?P<extents>(?:\[\d*\])*)\s*(?:=\s*(?P<values>.*))?",
    re.DOTALL,
)
_TOKEN = re.compile(r"\s*(?:([{}])|([\w$]+)\s*:(?!:)|([^;]*);)")
_BRACE = re.compile(r"[{}]")


@dataclass(frozen=True)
class Variable:
    space: str
    name: str
    type: str
    alignment: int
    size: int | None  # None for dynamic shared memory
    values: tuple[str, ...]


@dataclass(frozen=True)
class Label:
    name: str


# Statements in braces, which scope the registers, variables and labels declared among them.
Block: TypeAlias = "list[str | Label | Block]"


@dataclass(frozen=True)
class Function:
    name: str
    is_kernel: bool
    results: tuple[Variable, ...]
    params: tuple[Variable, ...]
    directives: str
    text: str

    def directive(self, name: str) -> tuple[int, ...]:
        """The numbers after a directive such as `.maxntid`, if it is there."""
        found = re.search(rf"\.{name}\s+([\d,\s]+)", self.directives)
        return tuple(map(int, found[1].split(","))) if found else ()

    @cached_property
    def body(self) -> Block:
        open_blocks: list[Block] = [[]]
        for brace, label, statement in _TOKEN.findall(self.text):
            if brace == "{":
                open_blocks.append([])
            elif brace:
                inner = open_blocks.pop()
                open_blocks[-1].append(inner)
            elif label:
                open_blocks[-1].append(Label(label))
            elif statement:
                open_blocks[-1].append(" ".join(statement.split()))
        return open_blocks[0]


@dataclass(frozen=True)
class Source:
    target: int  # 90 for sm_90
    functions: dict[str, Function]
    variables: dict[str, Variable]


def ptx_of(image: bytes) -> str:
    """The PTX of a cubin that was compiled with `-lineinfo`, or the image itself if it is text."""
    if not image.startswith(ELF_MAGIC):
        if b".version" not in image:
            raise Fault("the module is neither a cubin nor PTX")
        return image.rstrip(b"\0").decode()
    try:
        (headers_at,) = struct.unpack_from("<Q", image, 0x28)
        stride, count, names_index = struct.unpack_from("<3H", image, 0x3A)
        headers = [struct.unpack_from("<2I4Q", image, headers_at + i * stride) for i in range(count)]
        names = image[headers[names_index][4] :]
    except (struct.error, IndexError):
        raise Fault("the cubin is truncated or damaged") from None
    for name_at, _, _, _, start, size in headers:
        if names.startswith(b".nv_debug_ptx_txt", name_at):
            return image[start : start + size].decode(errors="replace").replace("\0", "\n")
    raise Fault("the cubin carries no PTX to run; compile it with -lineinfo")


def parse_variable(text: str) -> Variable:
    found = _VARIABLE.fullmatch(text.strip())
    if found is None:
        raise UnknownPTX(f"declaration `{text.strip()}`")
    width = int(found["bits"]) // 8
    values = tuple(re.findall(r"[^\s{},]+", found["values"] or ""))
    if "[]" in found["extents"]:
        size = len(values) * width or None
    else:
        size = width * prod(map(int, re.findall(r"\d+", found["extents"])))
    return Variable(found["space"], found["name"], found["type"], int(found["align"] or width), size, values)


def literal(text: str, kind: str) -> int:
    """The bits of a constant operand in an instruction or variable of type `kind`."""
    prefix = text[:2].lower()
    if (prefix, kind) in (("0f", "f64"), ("0d", "f32")):
        (number,) = struct.unpack(">f" if prefix == "0f" else ">d", bytes.fromhex(text[2:]))
    elif prefix in ("0f", "0d"):
        return int(text[2:], 16)
    elif re.fullmatch(r"-?(0[xX][\da-fA-F]+|0|[1-9]\d*)U?", text):
        return int(text.removesuffix("U"), 0) % 2**64
    elif kind in ("f32", "f64") and re.fullmatch(r"-?\d+\.\d*([eE][-+]?\d+)?", text):
        number = float(text)
    else:
        raise UnknownPTX(f"operand `{text}`")
    return int.from_bytes(struct.pack(">f" if kind == "f32" else ">d", number))


def _variables(text: str | None) -> tuple[Variable, ...]:
    return tuple(parse_variable(part) for part in (text or "").split(",") if part.strip())


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise UnknownPTX("function with no closing brace")


def parse(ptx: str) -> Source:
    text = _NOISE.sub("", ptx)
    target = re.search(r"\.target\s+sm_(\d+)", text)
    if target is None:
        raise UnknownPTX("target")
    functions, outside, position = {}, [], 0
    while found := _FUNCTION.search(text, position):
        kind, results, name, params, directives, opener = found.groups()
        outside.append(text[position : found.start()])
        position = found.end()
        if opener == "{":
            end = _closing_brace(text, position)
            functions[name] = Function(
                name, kind == "entry", _variables(results), _variables(params), directives, text[position:end]
            )
            position = end + 1
    declarations = _MODULE_VARIABLE.findall(";".join([*outside, text[position:]]))
    variables = {variable.name: variable for variable in map(parse_variable, declarations)}
    return Source(int(target[1]), functions, variables)
