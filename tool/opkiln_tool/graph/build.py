"""Builds a formula's graph: resolves its names, checks its calls and inlines other ops."""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NoReturn

from ..schema import limits
from ..schema.model import Choice, Formula, Input, Line, Op, Param, Schema
from ..schema.problems import Location, Problem, SchemaError, suggestion
from .derive import written_step
from .hints import missing_function
from .nodes import (
    FALSE,
    POSITION,
    REDUCTIONS,
    WIDTH,
    Level,
    Node,
    const,
    intern,
    leaf,
    make,
    remake,
    rewrite,
    truth,
    where,
)
from .primitives import PRIMITIVES

CONSTANTS = {"pi": const(math.pi), "inf": const(math.inf), "width": WIDTH, "position": POSITION}
ARITIES = {name: len(primitive.rules) for name, primitive in PRIMITIVES.items() if primitive.public}
ARITIES |= {"where": 3, "pick": 2, "mean": 1} | dict.fromkeys(REDUCTIONS, 1)

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
_OPERATORS |= {ast.Mod: "mod", ast.FloorDiv: "floor_divide"}
_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
_PAIRWISE = {"max": "maximum", "min": "minimum"}
_UNKNOWN = leaf("param", "?", Level.UNIFORM)  # stands in after an error, so that later ones are found too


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
    """Builds the formulas of one op or optimiser, and notes what it learns about them on the way."""

    schema: Schema
    library: Schema  # the built-in ops
    subject: str
    problems: list[Problem] = field(default_factory=list)
    names: dict[Node, str] = field(default_factory=dict)  # what the author called each node
    inlined: dict[tuple[str, str], Op] = field(default_factory=dict)
    along_rows: bool = False
    steps: int = 0

    def scope(self, owner: Op | None, values: Mapping[str, Value]) -> Scope:
        return Scope(self, self.schema, (owner,) if owner else (), dict(values))


@dataclass
class Scope:
    """The names that one formula sees. Inputs, params and locals shadow ops, which shadow built-in names."""

    builder: Builder
    schema: Schema
    callers: tuple[Op, ...]  # ends with the op whose formula this is
    values: dict[str, Value]
    line: Line | None = None
    assigned: frozenset[str | None] = frozenset()  # by any line of the formula
    arguments: dict[str, Value] = field(default_factory=dict)  # the values before its first line

    def run(self, formula: Formula) -> Node:
        """Assigns the formula's locals and gives the value of its last line."""
        self.assigned = frozenset(line.target for line in formula)
        self.arguments = dict(self.values)
        for line in formula:
            self.line = line
            value = self.value(line.tree)
            if line.target:
                self.values[line.target] = value
                if isinstance(value, Node) and value.args:
                    self.builder.names.setdefault(value, line.target)
        return self.as_number(value, line.tree)

    def result(self, name: str) -> Node:
        assert self.line
        return self.as_number(self.values[name], self.line.tree)

    def ignored(self, op: Op) -> Node:
        """The condition under which a loss leaves a result out."""
        if not (op.loss and op.loss.ignore):
            return FALSE
        return self.afterwards({}, op.loss.ignore).condition(op.loss.ignore.tree)

    def written_backward(self, op: Op, grad: Value) -> dict[str, Node]:
        return {name: self.afterwards({op.grad_name: grad}).run(lines) for name, lines in op.backward.items()}

    def afterwards(self, more: Mapping[str, Value], line: Line | None = None) -> Scope:
        """What `ignore` and a written backward see: the formula's locals, and the arguments as they came."""
        return Scope(self.builder, self.schema, self.callers, {**self.values, **self.arguments, **more}, line)

    def locate(self, tree: ast.expr) -> Location:
        assert self.line
        return self.line.locate(tree)

    def problem(self, tree: ast.expr, message: str) -> Node:
        """Notes a mistake, and gives a value to go on with."""
        subject = self.callers[-1].subject if self.callers else self.builder.subject
        self.builder.problems.append(Problem(self.locate(tree), subject, message))
        return _UNKNOWN

    def give_up(self, tree: ast.expr, message: str) -> NoReturn:
        top = self.callers[0].location if len(self.callers) > 1 else self.locate(tree)
        raise SchemaError([*self.builder.problems, Problem(top, self.builder.subject, message)])

    def number(self, tree: ast.expr) -> Node:
        return self.as_number(self.value(tree), tree)

    def as_number(self, value: Value, tree: ast.expr) -> Node:
        if isinstance(value, Node):
            return where(value, 1, 0) if value.is_condition else value
        if isinstance(value, tuple):
            return self.problem(tree, f"this op has several results: write {ast.unparse(tree)}[0] and so on")
        if isinstance(value, Word) and value.choices:
            example = f"{ast.unparse(tree)} == {value.choices[0]!r}"
            return self.problem(tree, f"expected a number, got a choice; compare it, as in {example}")
        return self.problem(tree, f"expected a number, got {'None' if value is None else 'a string'}")

    def condition(self, tree: ast.expr) -> Node:
        value = self.value(tree)
        if isinstance(value, Node) and value.is_condition:
            return value
        return make("ne", self.as_number(value, tree), 0)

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
                return _as_wide(_OPERATORS[type(operator)], self.number(left), self.number(right))
            case ast.BoolOp(operator, operands):
                join = Node.__and__ if isinstance(operator, ast.And) else Node.__or__
                return reduce(join, map(self.condition, operands))
            case ast.Compare(left, operators, rights):
                sides = [(side, self.value(side)) for side in (left, *rights)]
                return reduce(Node.__and__, map(self.compare, operators, sides, sides[1:]))
            case ast.IfExp(test, taken, otherwise):
                return _as_wide("where", self.condition(test), self.number(taken), self.number(otherwise))
            case ast.Subscript(whole, ast.Constant(int(place))):
                parts = self.value(whole)
                if isinstance(parts, tuple) and place < len(parts):
                    return parts[place]
                return self.problem(
                    tree, "only the gradient of an op with that many results takes this index"
                )
            case ast.Call(ast.Name(name)):
                return self.call(tree, name)
        return self.problem(tree, f"a formula cannot say {ast.unparse(tree)}")

    def name(self, tree: ast.expr, name: str) -> Value:
        if name in self.values:
            return self.values[name]
        if name in CONSTANTS:
            self.builder.along_rows |= name in ("width", "position")
            return CONSTANTS[name]
        if name in self.assigned:
            return self.problem(tree, f'"{name}" is used before the line that assigns it')
        if name in ("grad", "upstream") and self.callers and name not in self.functions():
            called = self.callers[-1].grad_name
            return self.problem(tree, f'unknown name "{name}"; a "backward" reads the gradient as "{called}"')
        if name in self.functions():
            return self.problem(tree, f'"{name}" is a function: call it, as in {name}(x)')
        hint = suggestion(name, [*self.values, *CONSTANTS]) or '; is it missing from "inputs" or "params"?'
        return self.problem(tree, f'unknown name "{name}"{hint}')

    def compare(self, operator: ast.cmpop, *sides: tuple[ast.expr, Value]) -> Node:
        op = _COMPARISONS[type(operator)]
        (left, a), (right, b) = sides
        if a is _UNKNOWN or b is _UNKNOWN:
            return make(op, _UNKNOWN, 0)
        if not (isinstance(a, Word) and isinstance(b, Word) and op in ("eq", "ne")):
            return make(op, self.as_number(a, left), self.as_number(b, right))
        for tree, word, other in ((left, a, b), (right, b, a)):
            if other.choices and not word.choices:
                self.choice(tree, word.text, other.choices)
        return truth((a.text == b.text) == (op == "eq"))

    def choice(self, tree: ast.expr, choice: object, choices: Sequence[Choice]) -> Choice:
        if isinstance(choice, str | bool) and choice in choices:
            return choice
        hint = suggestion(choice, map(str, choices)) if isinstance(choice, str) else ""
        self.problem(tree, f"expected one of {', '.join(map(repr, choices))}, got {ast.unparse(tree)}{hint}")
        return choices[0]

    def functions(self) -> set[str]:
        return {*ARITIES, *self.schema.ops, *self.builder.library.ops}

    def call(self, tree: ast.Call, name: str) -> Value:
        own = bool(self.callers) and self.callers[-1].name == name
        library = self.builder.library
        if name in self.values:
            return self.bad_call(tree, f'"{name}" is a value here, so it cannot be called; rename it')
        if name in self.schema.ops and not own:
            return self.inline(tree, self.schema.ops[name], self.schema)
        if name in ARITIES and len(tree.args) == ARITIES[name] and not tree.keywords:
            return self.function(name, tree.args)
        if name in _PAIRWISE and len(tree.args) == 2:
            message = f'{name} takes one argument and runs along the row; did you mean "{_PAIRWISE[name]}"?'
        elif name in library.ops and not (own and self.schema.package == library.package):
            return self.inline(tree, library.ops[name], library)
        elif name in ARITIES:
            message = f"{name} takes {ARITIES[name]} arguments by position, got {ast.unparse(tree)}"
        elif own:
            message = f'"{name}" calls itself'
        else:
            message = missing_function(name, self.functions())
        return self.bad_call(tree, message)

    def bad_call(self, tree: ast.Call, message: str) -> Node:
        for argument in (*tree.args, *(keyword.value for keyword in tree.keywords)):
            self.value(argument)  # for its own mistakes
        return self.problem(tree, message)

    def function(self, name: str, trees: Sequence[ast.expr]) -> Node:
        if name == "where":
            return _as_wide("where", self.condition(trees[0]), self.number(trees[1]), self.number(trees[2]))
        if name == "clip":
            return make("clip", self.number(trees[0]), *map(self.bound, trees[1:], (-math.inf, math.inf)))
        args = [self.number(tree) for tree in trees]
        self.builder.along_rows |= name not in PRIMITIVES
        if name == "mean":
            return make("sum", args[0]) / WIDTH
        if name != "pick":
            return make(name, *args)
        if args[1] is _UNKNOWN:
            return _UNKNOWN
        if args[1].op != "index":
            return self.problem(trees[1], "pick's second argument must be an input of kind: index")
        picked = make("sum", where(make("picked", args[1]), args[0], 0))
        return picked + where(make("in_row", args[1]), 0, math.nan)

    def bound(self, tree: ast.expr, absent: float) -> Node:
        value = self.value(tree)
        return const(absent) if value is None else self.as_number(value, tree)

    def inline(self, tree: ast.Call, op: Op, schema: Schema) -> Node:
        if places := [place for place, caller in enumerate(self.callers) if caller is op]:
            cycle = [caller.name for caller in self.callers[places[0] :]]
            return self.bad_call(tree, f"ops call each other: {' -> '.join([*cycle, op.name])}")
        if len(self.callers) >= limits.INLINING_DEPTH:
            self.give_up(tree, f"calls of other ops are nested more than {limits.INLINING_DEPTH} deep")
        if op.outputs:
            return self.bad_call(tree, f'"{op.name}" has several results, so a formula cannot call it')
        self.builder.inlined[schema.package, op.name] = op
        arguments = self.bind(tree, op)
        if arguments is None:
            return _UNKNOWN
        outer, self.builder.along_rows = self.builder.along_rows, runs_along_rows(op)
        scope = Scope(self.builder, schema, (*self.callers, op), dict(arguments))
        if op.backward:
            result, ignored = scope.run_with_written_backward(op)
        else:
            result, ignored = scope.run(op.formula), scope.ignored(op)
        self.builder.along_rows |= outer
        return where(ignored, 0, result)

    def run_with_written_backward(self, op: Op) -> tuple[Node, Node]:
        """An inlined op's result as one step with gradients of its own, and what it ignores."""
        builder, given = self.builder, dict(self.values)
        # Numbers, params and indices stay as they are, since a formula may depend on what they are.
        nodes = {
            name: node
            for name, node in given.items()
            if isinstance(node, Node) and (node.args or node.op in ("input", "slope", "grad", "argument"))
        }
        widest = max([Level.ROW, *(node.level for node in given.values() if isinstance(node, Node))])
        for level in dict.fromkeys([widest, Level.ELEMENT]):  # a row op sees every argument at full width
            leaves = {name: leaf("argument", name, node.level and level) for name, node in nodes.items()}
            self.values = {**given, **leaves}
            result, ignored = self.run(op.formula), self.ignored(op)
            grad = leaf(
                "argument", op.grad_name, max(result.level, Level.ROW) if builder.along_rows else level
            )
            formulas = self.written_backward(op, grad)
            if not builder.along_rows:
                break
        values = {leaves[name]: node for name, node in nodes.items()}
        actual = rewrite([result, ignored], lambda node, args: values.get(node) or remake(node, args))
        for node in (node for node in actual if node in builder.names and actual[node].args):
            builder.names.setdefault(actual[node], builder.names[node])
        written = {leaves[name]: formula for name, formula in formulas.items() if name in leaves}
        step = written_step(result, actual[result], grad, values, written, level)
        if step.level > max(widest, actual[result].level):
            step = make("max", step)  # one value per row again; the equal elements share its gradient
        return step, actual[ignored]

    def bind(self, tree: ast.Call, op: Op) -> dict[str, Value] | None:
        """The value of each of the op's inputs and params in this call; None if the call is wrong."""
        known = len(self.builder.problems)
        names = [*(item.name for item in op.inputs), *(param.name for param in op.params)]
        if len(tree.args) > len(names):
            self.problem(tree, f"{op.name} takes ({', '.join(names)}), got {len(tree.args)} arguments")
        trees = dict(zip(names, tree.args, strict=False))
        for keyword in tree.keywords:
            word = keyword.arg or ""
            if word in ("axis", "keepdims", "reduction"):
                self.problem(keyword.value, f"an inlined op takes no {word}: it runs along the caller's rows")
            elif word not in names:
                self.problem(keyword.value, f'{op.name} has no argument "{word}"{suggestion(word, names)}')
            elif word in trees:
                self.problem(keyword.value, f'{op.name} got "{word}" twice')
            trees[word] = keyword.value
        values: dict[str, Value] = {}
        slots: list[Input | Param] = [*op.inputs, *op.params]
        for slot in slots:
            given = trees.get(slot.name, tree)
            value = self.value(given) if slot.name in trees else None
            if value is None and slot.default is None:
                self.problem(tree, f'{op.name} needs its argument "{slot.name}"')
            elif value is _UNKNOWN:
                continue  # it has been reported
            elif isinstance(slot, Param) and slot.choices:
                choice = slot.default if value is None else _literal(value)
                values[slot.name] = choice_value(slot, self.choice(given, choice, slot.choices))
            else:
                default = const(float(slot.default or 0))
                values[slot.name] = number = default if value is None else self.as_number(value, given)
                if isinstance(slot, Param):
                    self.check_limit(given, op, slot, number)
                elif slot.kind == "index" and number.op != "index":
                    self.problem(given, f'{op.name} needs an input of kind: index as "{slot.name}"')
        return values if len(values) == len(slots) and len(self.builder.problems) == known else None

    def check_limit(self, tree: ast.expr, op: Op, param: Param, value: Node) -> None:
        if not allows(self.builder, param, value):
            self.problem(tree, f"{op.name} needs {param.limit}, got {ast.unparse(tree)}")


def runs_along_rows(op: Op) -> bool:
    """Whether the op has rows whatever its formula says."""
    return op.axis != "one" or any(item.kind == "index" for item in op.inputs)


def _as_wide(op: str, *args: Node) -> Node:
    """As `make`, but x ** 0 and where(x > 0, 1, 1) stay as wide as x, since the result's shape follows."""
    node = make(op, *args)
    is_narrowed = node.level < Level.ELEMENT and args[0].level is Level.ELEMENT
    return intern(op, args, None, Level.ELEMENT) if is_narrowed else node


def _literal(value: Value) -> object:
    if isinstance(value, Word):
        return value.text
    return value.value if isinstance(value, Node) and value.op == "truth" else None


def allows(builder: Builder, param: Param, value: Node) -> bool:
    """False only if the value surely breaks the param's limit."""
    if param.limit is None:
        return True
    scope = Scope(builder, builder.schema, (), {param.name: value}, param.limit)
    return scope.condition(param.limit.tree) is not FALSE
