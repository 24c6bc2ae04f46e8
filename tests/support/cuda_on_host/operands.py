"""Opcodes taken apart, and the C that reads and writes an operand as a PTX type.

An operand is a C expression for one lane's raw bits, such as `R32(1)`; see `c/steps.h`.
"""

import re
from collections.abc import Collection, Sequence
from typing import TypeAlias

from .errors import UnknownPTX

# A tuple stands for `{a, b}` or `a|b`.
Operand: TypeAlias = str | tuple[str, ...]

SINK = "_"
HALVES = ("f16", "bf16")
ROUNDING = {"rn": "NEAREST", "rz": "TO_ZERO", "rm": "DOWNWARD", "rp": "UPWARD"}

_TYPE = re.compile(r"[bsu](?:8|16|32|64)|f32|f64|b?f16(?:x2)?|pred")


class Opcode:
    """Each modifier must be taken by a translator, so none is ever ignored by accident."""

    def __init__(self, text: str) -> None:
        self.name, *parts = text.split(".")
        self.types = [part for part in parts if _TYPE.fullmatch(part)]
        self.modifiers = [part for part in parts if part not in self.types]

    @property
    def type(self) -> str:
        if len(self.types) != 1:
            raise UnknownPTX("type")
        return self.types[0]

    def take(self, *choices: str) -> str:
        """Remove and return the first of `choices` that is there, or ''."""
        for choice in choices:
            if choice in self.modifiers:
                self.modifiers.remove(choice)
                return choice
        return ""

    def need(self, choices: Collection[str]) -> str:
        if choice := self.take(*choices):
            return choice
        raise UnknownPTX("modifiers")

    def take_rest(self) -> str:
        """The name with all modifiers that are left, as a key into a table."""
        key = ".".join([self.name, *self.modifiers])
        self.modifiers.clear()
        return key


def bits(kind: str) -> int:
    if kind == "pred":
        return 1
    return 32 if kind.endswith("x2") else int(kind.lstrip("bsuf"))


def is_float(kind: str) -> bool:
    return "f" in kind


def storage(kind: str) -> str:
    """The C integer type that holds a value's bits, signed if the value is."""
    return "u32" if kind == "pred" else f"{'s' if kind[0] == 's' else 'u'}{bits(kind)}"


def scalar(operand: Operand) -> str:
    if not isinstance(operand, str):
        raise UnknownPTX("vector operand")
    return operand


def group(operand: Operand) -> tuple[str, ...]:
    return (operand,) if isinstance(operand, str) else operand


def read(operand: Operand, kind: str, ftz: bool = False) -> str:
    raw = scalar(operand)
    if kind == "pred":
        return f"({raw} & 1)"
    if kind in HALVES:
        return f"widen_{kind}(flush_half({raw}, {kind.upper()}))" if ftz else f"widen_{kind}({raw})"
    if kind == "f32":
        return f"flush(as_f32({raw}))" if ftz else f"as_f32({raw})"
    if kind.endswith("x2"):
        raise UnknownPTX("packed type")
    return f"as_f64({raw})" if kind == "f64" else f"({storage(kind)})({raw})"


def encode(value: str, kind: str, ftz: bool = False) -> str:
    """The bits of `value` as a `kind`. A signed result extends to fill a wider register."""
    if kind == "pred":
        return f"(({value}) & 1)"
    if kind in HALVES:
        rounded = f"gpu_narrow({value}, {kind.upper()}, NEAREST)"
        return f"flush_half({rounded}, {kind.upper()})" if ftz else rounded
    if kind == "f32":
        return f"f32_result(flush({value}))" if ftz else f"f32_result({value})"
    return f"f64_bits({value})" if kind == "f64" else f"({storage(kind)})({value})"


def put(target: Operand, value: str) -> str:
    return "" if target == SINK else f"PUT({scalar(target)}, {value})"


def bind(formula: str, values: Sequence[str]) -> str:
    """`formula`, with `a`, `b`, `c` and `d` standing for `values`. It must use every one."""
    names = "abcd"[: len(values)]
    if set(re.findall(r"\b[abcd]\b", formula)) != set(names) or len(values) > len(names):
        raise UnknownPTX("operand count")
    declarations = "".join(f"LET {name} = {value}; " for name, value in zip(names, values, strict=True))
    return f"({{ {declarations}{formula}; }})"


def loop(statements: str) -> str:
    """Over all lanes at once if that can vectorise, else over the active ones only."""
    is_slow = re.search(r"gpu_|CELL|[su]128|__builtin_clz|highest_bit|TO_INTEGER| % | / b :", statements)
    return f"{'ACTIVE' if is_slow else 'LANES'}({statements})"


def halves(operand: Operand) -> tuple[str, str]:
    """The low and high values in a packed operand."""
    return f"({scalar(operand)} & 0xffff)", f"({scalar(operand)} >> 16)"
