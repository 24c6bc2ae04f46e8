"""Evaluates a formula's syntax to graph nodes: names, operators and slices. Calls are in build.py."""

from __future__ import annotations

import ast
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NoReturn

from ..schema import limits
from ..schema.model import Choice, Formula, Line, Op, Param, Schema
from ..schema.problems import Location, Problem, SchemaError, suggestion
from . import movement, whole_numbers
from .nodes import (
    PARAMS,
    UNIFORM,
    WIDTH,
    DType,
    Node,
    broadcast,
    const,
    intern,
    leaf,
    make,
    members,
    position,
    remake,
    rewrite,
    size,
    truth,
    walk,
    where,
)
from .opcodes import Opcode

CONSTANTS = ("pi", "inf", "width", "position")
# Replaces a value that has an error, so that later errors are found too.
UNKNOWN = leaf(Opcode.PARAM, "?", UNIFORM, DType.WHOLE)

_OPERATORS = {
    ast.Add: Opcode.ADD,
    ast.Sub: Opcode.SUB,
    ast.Mult: Opcode.MUL,
    ast.Div: Opcode.DIV,
    ast.Pow: Opcode.POW,
}
_OPERATORS |= {ast.Mod: Opcode.MOD, ast.FloorDiv: Opcode.FLOOR_DIVIDE}
_COMPARISONS = {
    ast.Lt: Opcode.LT,
    ast.LtE: Opcode.LE,
    ast.Gt: Opcode.GT,
    ast.GtE: Opcode.GE,
    ast.Eq: Opcode.EQ,
    ast.NotEq: Opcode.NE,
}
_IN_BOUNDS = {
    Opcode.ADD,
    Opcode.SUB,
    Opcode.MUL,
    Opcode.NEG,
    Opcode.FLOOR_DIVIDE,
    Opcode.MOD,
    *PARAMS,
    Opcode.SIZE,
    Opcode.WIDTH,
}


@dataclass(frozen=True)
class Word:
    """A string: a literal, or the value of a param that has `choices`."""

    text: str
    choices: tuple[Choice, ...] = ()


Value = Node | Word | tuple[Node, ...] | None


def choice_value(param: Param, choice: Choice) -> Value:
    return truth(choice) if isinstance(choice, bool) else Word(choice, param.choices)


@dataclass
class Builder:
    """What is shared by the formulas of one op or optimiser, and what is learnt about them on the way."""

    schema: Schema
    library: Schema  # the built-in ops
    subject: str
    problems: list[Problem] = field(default_factory=list)
    names: dict[Node, str] = field(default_factory=dict)  # what the author called each node
    inlined: dict[tuple[str, str], Op] = field(default_factory=dict)
    along_rows: bool = False
    moves: int = 0  # how many times the formulas take or join parts of rows
    streams: int = 0  # of random numbers
    steps: int = 0
    products: dict[tuple[str, str], str] = field(default_factory=dict)  # each `linear`'s name, by its inputs
    # What each param of an inlined op that has a limit was given, the param, and the op's first result.
    limited: list[tuple[Node, Param, Node]] = field(default_factory=list)

    @property
    def factors(self) -> list[str]:
        return [*dict.fromkeys(name for pair in self.products for name in pair)]

    @property
    def inlined_ops(self) -> tuple[Op, ...]:
        return tuple(op for _, op in sorted(self.inlined.items()))


@dataclass
class Expressions(ABC):
    """The names that one formula sees. Inputs, params and locals shadow ops, which shadow built-in names."""

    builder: Builder
    schema: Schema
    callers: tuple[Op, ...]  # ends with the op whose formula this is
    values: dict[str, Value]
    length: Node = WIDTH  # of the row that `width`, `position` and `rand()` mean
    draws_rows: bool = True  # if not, `rand()` is one number for each row
    line: Line | None = None
    assigned: frozenset[str] = frozenset()  # by any line of the formula
    arguments: dict[str, Value] = field(default_factory=dict)  # the values before its first line

    @abstractmethod
    def call(self, tree: ast.Call, name: str) -> Value: ...

    @abstractmethod
    def functions(self) -> set[str]: ...

    def run(self, formula: Formula, outputs: Sequence[str] = ()) -> list[Node]:
        """Assigns the formula's locals. Gives those named `outputs`, or else the value of its last line."""
        self.assigned = frozenset(target for line in formula for target in line.targets)
        self.arguments = dict(self.values)
        for line in formula:
            self.line = line
            value = self.value(line.tree)
            parts = self.unpack(value, line) if len(line.targets) > 1 else [value]
            for target, part in zip(line.targets, parts, strict=False):
                self.values[target] = part
                if isinstance(part, Node) and part.args and target != "_":
                    self.builder.names.setdefault(part, target)
        results = [self.values[name] for name in outputs] or [value]
        return [self.as_number(result, line.tree) for result in results]

    def unpack(self, value: Value, line: Line) -> Sequence[Value]:
        count = len(line.targets)
        if isinstance(value, tuple) and len(value) == count:
            return value
        if value is not UNKNOWN:
            got = len(value) if isinstance(value, tuple) else "1; use split to cut a row"
            self.problem(line.tree, f"expected {count} values to unpack, got {got}")
        return [UNKNOWN] * count

    def locate(self, tree: ast.expr) -> Location:
        assert self.line
        return self.line.locate(tree)

    def problem(self, tree: ast.expr, message: str) -> Node:
        """Reports an error, and returns a placeholder so that the build can go on."""
        subject = self.callers[-1].subject if self.callers else self.builder.subject
        self.builder.problems.append(Problem(self.locate(tree), subject, message))
        return UNKNOWN

    def give_up(self, tree: ast.expr, message: str) -> NoReturn:
        top = self.callers[0].location if len(self.callers) > 1 else self.locate(tree)
        raise SchemaError([*self.builder.problems, Problem(top, self.builder.subject, message)])

    def number(self, tree: ast.expr) -> Node:
        return self.as_number(self.value(tree), tree)

    def as_number(self, value: Value, tree: ast.expr) -> Node:
        if isinstance(value, Node):
            return where(value, 1, 0) if value.is_condition else value
        if isinstance(value, tuple):
            return self.problem(
                tree, f"expected one value, got {len(value)}; unpack them, or write {ast.unparse(tree)}[0]"
            )
        if isinstance(value, Word) and value.choices:
            example = f"{ast.unparse(tree)} == {value.choices[0]!r}"
            return self.problem(tree, f"expected a number, got a choice; compare it, as in {example}")
        return self.problem(tree, f"expected a number, got {'None' if value is None else 'a string'}")

    def condition(self, tree: ast.expr) -> Node:
        value = self.value(tree)
        if isinstance(value, Node) and value.is_condition:
            return value
        return whole_numbers.compare(Opcode.NE, self.as_number(value, tree), const(0))

    def value(self, tree: ast.expr) -> Value:
        self.builder.steps += 1
        if self.builder.steps > limits.INLINED_STEPS:
            self.give_up(
                tree, f"the formula has more than {limits.INLINED_STEPS} steps once its calls are inlined"
            )
        match tree:
            case ast.Constant(bool(flag)):
                return truth(flag)
            case ast.Constant(str(text)):
                return Word(text)
            case ast.Constant(int(number) | float(number)):
                return const(number)
            case ast.Constant(None):
                return None
            case ast.Name(name):
                return self.name(tree, name)
            case ast.UnaryOp(ast.Not(), operand):
                return ~self.condition(operand)
            case ast.UnaryOp(sign, operand):
                return -self.number(operand) if isinstance(sign, ast.USub) else self.number(operand)
            case ast.BinOp(left, operator, right):
                return as_wide(_OPERATORS[type(operator)], self.number(left), self.number(right))
            case ast.BoolOp(operator, operands):
                join = Node.__and__ if isinstance(operator, ast.And) else Node.__or__
                return reduce(join, map(self.condition, operands))
            case ast.Compare(left, operators, rights):
                sides = [(side, self.value(side)) for side in (left, *rights)]
                return reduce(Node.__and__, map(self.compare, operators, sides, sides[1:]))
            case ast.IfExp(test, taken, otherwise):
                return self.choose(self.condition(test), taken, otherwise)
            case ast.Tuple(items):
                return tuple(map(self.number, items))
            case ast.Subscript(whole, ast.Slice() as bounds):
                return self.slice(self.number(whole), bounds)
            case ast.Subscript(whole, ast.Constant(int(index))):
                parts = self.value(whole)
                if isinstance(parts, tuple) and index < len(parts):
                    return parts[index]
                if isinstance(parts, tuple):
                    return self.problem(tree, f"{ast.unparse(whole)} has only {len(parts)} values")
                element = f"{ast.unparse(whole)}[{index}:{index + 1}]"
                return (
                    parts
                    if parts is UNKNOWN
                    else self.problem(tree, f"for one element of a row, write {element}")
                )
            case ast.Call(ast.Name(name)):
                return self.call(tree, name)
        return self.problem(tree, f"a formula cannot say {ast.unparse(tree)}")

    def choose(self, condition: Node, taken: ast.expr, otherwise: ast.expr) -> Value:
        a, b = self.value(taken), self.value(otherwise)
        if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
            return tuple(as_wide(Opcode.WHERE, condition, *pair) for pair in zip(a, b, strict=True))
        return as_wide(Opcode.WHERE, condition, self.as_number(a, taken), self.as_number(b, otherwise))

    def name(self, tree: ast.expr, name: str) -> Value:
        if name in self.values:
            return self.values[name]
        if name in ("pi", "inf"):
            return const(getattr(math, name))
        if name in CONSTANTS:
            self.builder.along_rows = True
            return size(self.length) if name == "width" else position(self.length)
        if name in self.assigned:
            return self.problem(tree, f'"{name}" is used before the line that assigns it')
        if name in ("grad", "upstream") and self.callers and name not in self.functions():
            called = self.callers[-1].grad_name
            return self.problem(tree, f'unknown name "{name}"; a "backward" reads the gradient as "{called}"')
        if name in self.functions():
            example = "rand()" if name == "rand" else f"{name}(x)"
            return self.problem(tree, f'"{name}" is a function: call it, as in {example}')
        hint = suggestion(name, [*self.values, *CONSTANTS]) or '; is it missing from "inputs" or "params"?'
        return self.problem(tree, f'unknown name "{name}"{hint}')

    def compare(self, operator: ast.cmpop, *sides: tuple[ast.expr, Value]) -> Node:
        op = _COMPARISONS[type(operator)]
        (left, a), (right, b) = sides
        if a is UNKNOWN or b is UNKNOWN:
            return make(op, UNKNOWN, 0)
        if not (isinstance(a, Word) and isinstance(b, Word) and op in (Opcode.EQ, Opcode.NE)):
            return whole_numbers.compare(op, self.as_number(a, left), self.as_number(b, right))
        for tree, word, other in ((left, a, b), (right, b, a)):
            if other.choices and not word.choices:
                self.choice(tree, word.text, other.choices)
        return truth((a.text == b.text) == (op == Opcode.EQ))

    def choice(self, tree: ast.expr, choice: object, choices: Sequence[Choice]) -> Choice:
        if isinstance(choice, str | bool) and choice in choices:
            return choice
        hint = suggestion(choice, map(str, choices)) if isinstance(choice, str) else ""
        self.problem(tree, f"expected one of {', '.join(map(repr, choices))}, got {ast.unparse(tree)}{hint}")
        return choices[0]

    def slice(self, value: Node, bounds: ast.Slice) -> Node:
        self.builder.along_rows, self.builder.moves = True, self.builder.moves + 1
        start, stop = (self.slice_bound(tree) if tree else None for tree in (bounds.lower, bounds.upper))
        step = self.count(bounds.step, "a slice's step", limits.SLICE_STEP) if bounds.step else 1
        return movement.sliced(value, start, stop, step)

    def slice_bound(self, tree: ast.expr) -> Node | None:
        if (value := self.value(tree)) is None:
            return None
        bound = self.as_number(value, tree)
        if not all(
            n.op in _IN_BOUNDS or (n.op == Opcode.CONST and n.dtype is DType.WHOLE) for n in walk([bound])
        ):
            return self.problem(
                tree, "a slice's bound is made of whole numbers, params, width and len(...), with + - * // %"
            )
        return rewrite(
            [bound], lambda node, args: node.value if node.op == Opcode.SIZE else remake(node, args)
        )[bound]

    def count(self, tree: ast.expr, what: str, most: int) -> int:
        """A positive whole constant."""
        value = self.value(tree)
        if value is None or value is UNKNOWN:
            return 1
        if (
            isinstance(value, Node)
            and value.op == Opcode.CONST
            and value.dtype is DType.WHOLE
            and 0 < value.value <= most
        ):
            return int(value.value)
        self.problem(tree, f"{what} must be a constant from 1 to {most}, got {ast.unparse(tree)}")
        return 1


def as_wide(op: Opcode, *args: Node) -> Node:
    """As `make`, but x ** 0 and where(x > 0, 1, 1) stay as wide as x, since the result's shape follows."""
    node = make(op, *args)
    return (
        node if members(args[0].length) <= members(node.length) else intern(op, args, None, broadcast(*args))
    )
