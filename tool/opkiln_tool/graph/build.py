"""Builds a formula's calls: the language's functions, and other ops, which are inlined."""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..schema import limits
from ..schema.model import Axis, Input, InputKind, Line, Op, Param
from ..schema.problems import suggestion
from . import movement, whole_numbers
from .derive import written_step
from .expressions import UNKNOWN, Builder, Expressions, Value, Word, as_wide, choice_value
from .hints import missing_function
from .nodes import (
    FALSE,
    REDUCTIONS,
    WIDTH,
    ZERO,
    Axes,
    DType,
    Node,
    broadcast,
    const,
    leaf,
    make,
    meet,
    position,
    reduction,
    size,
    substitute,
    walk,
    where,
)
from .opcodes import Opcode
from .primitives import PRIMITIVES

# The number of arguments of each function. None is any number from one on.
_ROW_FUNCTIONS: dict[str, int | None] = dict.fromkeys(
    [*REDUCTIONS, "mean", "var", "argmax", "argmin", "len"], 1
)
_ROW_FUNCTIONS |= {"pick": 2, "gather": 2, "split": 2, "interleave": 2, "concat": None}
ARITIES = {str(name): len(primitive.rules) for name, primitive in PRIMITIVES.items() if primitive.public}
FUNCTIONS = {**ARITIES, "where": 3, "rand": 0, "linear": 2, **_ROW_FUNCTIONS}

_ARRAYS = (Opcode.INPUT, Opcode.CHANNEL, Opcode.STATE, Opcode.GRAD, Opcode.ARGUMENT)
_PAIRWISE = {"max": "maximum", "min": "minimum"}
_AN_INDEX = "one whole number for each row (an input of kind: index, or an argmax, for example)"
_INDICES = "a row of whole numbers (an input of kind: indices, for example)"


def scope_of(builder: Builder, owner: Op | None, values: Mapping[str, Value], length: Node = WIDTH) -> Scope:
    return Scope(builder, builder.schema, (owner,) if owner else (), dict(values), length)


class Scope(Expressions):
    def ignored(self, op: Op) -> Node:
        """The condition under which a loss leaves a result out."""
        if not (op.loss and op.loss.ignore):
            return FALSE
        return self.after_formula({}, op.loss.ignore).condition(op.loss.ignore.tree)

    def written_backward(self, op: Op, grads: Sequence[Node]) -> dict[str, Node]:
        incoming = {op.grad_name: tuple(grads) if op.outputs else grads[0]}
        return {name: self.after_formula(incoming).run(lines)[0] for name, lines in op.backward.items()}

    def after_formula(self, more: Mapping[str, Value], line: Line | None = None) -> Scope:
        """What `ignore` and a written backward see: the formula's locals, and the arguments as they came."""
        return replace(
            self, values={**self.values, **self.arguments, **more}, line=line, assigned=frozenset()
        )

    def functions(self) -> set[str]:
        return {*FUNCTIONS, *self.schema.ops, *self.builder.library.ops}

    def call(self, tree: ast.Call, name: str) -> Value:
        own = bool(self.callers) and self.callers[-1].name == name
        library, count = self.builder.library, len(tree.args)
        if name in self.values:
            return self.bad_call(tree, f'"{name}" is a value here, so it cannot be called; rename it')
        if name in self.schema.ops and not own:
            return self.inline(tree, self.schema.ops[name], in_library=False)
        if name in FUNCTIONS and not tree.keywords and FUNCTIONS[name] in (count, None if count else 0):
            return (
                self.row_function(name, tree.args)
                if name in _ROW_FUNCTIONS
                else self.function(name, tree.args)
            )
        if name in _PAIRWISE and count == 2:
            message = f'{name} takes one argument and runs along the row; did you mean "{_PAIRWISE[name]}"?'
        elif name in library.ops and not (own and self.schema.package == library.package):
            return self.inline(tree, library.ops[name], in_library=True)
        elif name in FUNCTIONS:
            wanted = "one or more" if FUNCTIONS[name] is None else FUNCTIONS[name]
            noun = "argument" if wanted == 1 else "arguments"
            message = f"{name} takes {wanted} {noun} by position, got {ast.unparse(tree)}"
        elif own:
            message = f'"{name}" calls itself'
        else:
            message = missing_function(name, self.functions())
        return self.bad_call(tree, message)

    def bad_call(self, tree: ast.Call, message: str) -> Node:
        for argument in (*tree.args, *(keyword.value for keyword in tree.keywords)):
            self.value(argument)  # reports the errors inside it
        return self.problem(tree, message)

    def function(self, name: str, trees: Sequence[ast.expr]) -> Node:
        if name == "where":
            return as_wide(
                Opcode.WHERE, self.condition(trees[0]), self.number(trees[1]), self.number(trees[2])
            )
        if name == "rand":
            self.builder.streams += 1
            return leaf(
                Opcode.RANDOM, self.builder.streams - 1, Axes(True, self.length if self.draws_rows else None)
            )
        if name == "linear":
            return self.linear(trees)
        if name == "clip":
            return make(
                Opcode.CLIP, self.number(trees[0]), *map(self.clip_bound, trees[1:], (-math.inf, math.inf))
            )
        return make(Opcode(name), *map(self.number, trees))

    def linear(self, trees: Sequence[ast.expr]) -> Node:
        """The product, as an input of the row op that is left when the formula is cut here."""
        builder, factors = self.builder, [*map(self.number, trees)]
        op = self.callers[0] if self.callers else None
        kinds = (InputKind.PLAIN, InputKind.WEIGHT)
        allowed = (
            [item.name for item in op.inputs if item.kind in kinds and item.default is None] if op else []
        )
        if UNKNOWN in factors:
            return UNKNOWN
        for tree, factor in zip(trees, factors, strict=True):
            if factor.op != Opcode.INPUT or factor.value not in (*allowed, *builder.factors):
                message = "linear takes two of the op's inputs as they are, plain and with no default"
                return self.problem(tree, f"{message}, got {ast.unparse(tree)}")
        assert op
        pair = factors[0].value, factors[1].value
        if pair not in builder.products:
            if len(builder.products) == limits.PRODUCTS:
                return self.problem(
                    trees[0], f"a formula has at most {limits.PRODUCTS} different linear(...)"
                )
            taken = {*(item.name for item in op.inputs), *(param.name for param in op.params), *op.outputs}
            names = (f"logits{number or ''}" for number in itertools.count())
            builder.products[pair] = next(n for n in names if n not in {*taken, *builder.products.values()})
        builder.along_rows, name = True, builder.products[pair]
        return leaf(
            Opcode.INPUT, name, Axes(True, WIDTH if self.length is WIDTH else movement.input_length(name))
        )

    def clip_bound(self, tree: ast.expr, absent: float) -> Node:
        value = self.value(tree)
        return const(absent) if value is None else self.as_number(value, tree)

    def row_function(self, name: str, trees: Sequence[ast.expr]) -> Value:
        self.builder.along_rows = True
        if name in ("split", "concat", "interleave", "gather"):
            self.builder.moves += 1
        first = self.number(trees[0])
        length = first.length or self.length
        match name:
            case "len" if any(
                n.op == Opcode.INPUT and n.value in self.builder.factors for n in walk([first])
            ):
                return self.problem(
                    trees[0], "an input of linear has no row of its own; pass its width as a param"
                )
            case "len":
                return size(movement.length_of(first))
            case "mean":
                return _mean(first, length)
            case "var":
                return _variance(first, length)
            case "argmax" | "argmin":
                return whole_numbers.first_extreme(Opcode(name.removeprefix("arg")), first, length)
            case "pick":
                return self.pick(first, length, trees[1])
            case "gather":
                return self.gather(first, length, trees[1])
            case "split":
                known = len(self.builder.problems)
                parts = self.count(trees[1], "the number of parts", limits.SPLIT_PARTS)
                return movement.split(first, parts) if len(self.builder.problems) == known else UNKNOWN
            case "concat":
                return movement.concat([first, *map(self.number, trees[1:])])
            case "interleave":
                return movement.interleave(first, self.number(trees[1]))
        return reduction(Opcode(name), first, length)

    def pick(self, row: Node, length: Node, tree: ast.expr) -> Node:
        index = self.number(tree)
        if index is UNKNOWN:
            return UNKNOWN
        if not _is_index(index):
            return self.problem(tree, f"pick's second argument must be {_AN_INDEX}, got {ast.unparse(tree)}")
        picked = reduction(
            Opcode.SUM, where(whole_numbers.compare(Opcode.EQ, position(length), index), row, 0), length
        )
        return picked + where(whole_numbers.in_row(index, length), 0, whole_numbers.OUT_OF_RANGE)

    def gather(self, row: Node, length: Node, tree: ast.expr) -> Node:
        indices = self.number(tree)
        if indices is UNKNOWN:
            return UNKNOWN
        if self.callers and (self.callers[0].axes or self.callers[0].state):
            return self.problem(tree, 'an op with "axes" or "state" cannot gather')
        if not _are_indices(indices):
            hint = "; for one index, use pick" if _is_index(indices) else ""
            return self.problem(
                tree, f"gather's second argument must be {_INDICES}, got {ast.unparse(tree)}{hint}"
            )
        return movement.gather(row, indices, length)

    def inline(self, tree: ast.Call, op: Op, in_library: bool) -> Value:
        builder, schema = self.builder, self.builder.library if in_library else self.schema
        if depths := [depth for depth, caller in enumerate(self.callers) if caller is op]:
            cycle = [caller.name for caller in self.callers[depths[0] :]]
            return self.bad_call(tree, f"ops call each other: {' -> '.join([*cycle, op.name])}")
        if len(self.callers) >= limits.INLINING_DEPTH:
            self.give_up(tree, f"calls of other ops are nested more than {limits.INLINING_DEPTH} deep")
        if op.state:
            return self.bad_call(
                tree, f"{op.name} is a recurrence, which no formula can call; pass its result in"
            )
        builder.inlined[schema.package, op.name] = op
        arguments = self.bind(tree, op)
        if arguments is None:
            return UNKNOWN
        if op.groups and not self.has_groups(arguments[op.groups]):
            message = f'{op.name} runs over groups, so its caller needs "groups", and must pass that param'
            return self.problem(tree, message)
        plain = (arguments[item.name] for item in op.inputs if item.kind is InputKind.PLAIN)
        length = next((v.length for v in plain if isinstance(v, Node) and v.length), None)
        outer, builder.along_rows = builder.along_rows, runs_along_rows(op)
        scope = Scope(builder, schema, (*self.callers, op), dict(arguments), length or self.length)
        scope.draws_rows = bool(length) or not (self.callers and self.callers[0].runs_in_stages)
        if op.backward:
            results, ignored = scope.run_with_written_backward(op)
        else:
            results, ignored = scope.run(op.formula, op.outputs), scope.ignored(op)
        builder.along_rows |= outer
        pairs = zip(results, op.result_dtypes, strict=True)
        values = tuple(whole_numbers.rounded(where(ignored, 0, result), dtype) for result, dtype in pairs)
        for param in (param for param in op.params if param.limit):
            builder.limited.append((self.as_number(arguments[param.name], tree), param, values[0]))
        return values if op.outputs else values[0]

    def has_groups(self, count: Value) -> bool:
        groups = self.callers[0].groups if self.callers else None
        return isinstance(count, Node) and not count.args and groups is not None and count.value == groups

    def run_with_written_backward(self, op: Op) -> tuple[list[Node], Node]:
        """An inlined op's results as `written` nodes, which carry its backward, and its `ignore`."""
        builder, given = self.builder, dict(self.values)
        streams, moves = builder.streams, builder.moves
        # Indices and uniform values stay as they are, since a pick or a slice depends on what they are.
        nodes = {
            name: node
            for name, node in given.items()
            if isinstance(node, Node) and not node.is_uniform and (node.args or node.op in _ARRAYS)
        }
        widest = broadcast(*(node for node in given.values() if isinstance(node, Node)))._replace(rows=True)

        def run(axes: Axes | None) -> tuple[dict[str, Node], list[Node], Node, list[Node], dict[str, Node]]:
            """The formula and its backward, on leaves with these axes, or else each with its argument's."""
            leaves = {name: _argument(name, node, axes) for name, node in nodes.items()}
            self.values, builder.streams = {**given, **leaves}, streams
            results, ignored = self.run(op.formula, op.outputs), self.ignored(op)
            lengths = [r.length if builder.along_rows else meet(r.length, widest.length) for r in results]
            pairs = zip(op.grad_names, lengths, strict=True)
            grads = [leaf(Opcode.ARGUMENT, name, Axes(True, length)) for name, length in pairs]
            return leaves, results, ignored, grads, self.written_backward(op, grads)

        found = run(widest)
        if builder.moves > moves:
            found = run(None)
        elif builder.along_rows and not widest.length:  # a row op sees every argument at full width
            found = run(Axes(True, self.length))
        leaves, results, ignored, grads, formulas = found

        values = {leaves[name]: node for name, node in nodes.items()}
        actual = substitute([*results, ignored], values)
        for node in (node for node in actual if node in builder.names and actual[node].args):
            builder.names.setdefault(actual[node], builder.names[node])
        steps = []
        for result, grad in zip(results, grads, strict=True):
            # A backward is linear in its gradients, so each result is handled with the others' at 0.
            alone = substitute(formulas.values(), {other: ZERO for other in grads if other is not grad})
            written = {leaves[name]: alone[formula] for name, formula in formulas.items() if name in leaves}
            step = written_step(result, actual[result], grad, values, written)
            if step.length and not (widest.length or actual[result].length):
                # Back to one value per row. The elements are all equal, so they share its gradient evenly.
                step = reduction(Opcode.MAX, step, step.length)
            steps.append(step)
        return steps, actual[ignored]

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
            elif word == "seed" and word not in names:
                self.problem(keyword.value, "an inlined op takes no seed: it draws with the caller's")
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
            elif value is UNKNOWN:
                continue  # it has been reported
            elif isinstance(slot, Param) and slot.choices:
                choice = slot.default if value is None else _literal(value)
                values[slot.name] = choice_value(slot, self.choice(given, choice, slot.choices))
            else:
                default = const(float(slot.default or 0))
                values[slot.name] = number = default if value is None else self.as_number(value, given)
                if isinstance(slot, Param):
                    self.check_limit(given, op, slot, number)
                elif slot.kind is InputKind.INDEX and not _is_index(number):
                    self.problem(given, f'{op.name} needs {_AN_INDEX} as "{slot.name}"')
                elif slot.kind is InputKind.INDICES and not _are_indices(number):
                    self.problem(given, f'{op.name} needs {_INDICES} as "{slot.name}"')
        return values if len(values) == len(slots) and len(self.builder.problems) == known else None

    def check_limit(self, tree: ast.expr, op: Op, param: Param, value: Node) -> None:
        if not allows(self.builder, param, value):
            self.problem(tree, f"{op.name} needs {param.limit}, got {ast.unparse(tree)}")


def runs_along_rows(op: Op) -> bool:
    """Whether the op has rows whatever its formula says."""
    has_rows = any(item.kind.is_per_row or item.kind.is_integer for item in op.inputs)
    return op.axis is not Axis.ONE or bool(op.row) or has_rows


def _is_index(value: Node) -> bool:
    return not value.length and whole_numbers.whole_sources(value) is not None


def _are_indices(value: Node) -> bool:
    return bool(value.length) and whole_numbers.whole_sources(value) is not None


def _argument(name: str, value: Node, axes: Axes | None) -> Node:
    """A leaf that stands for a value. That of an index is one too."""
    if _is_index(value):
        return leaf(Opcode.ARGUMENT, name, value.axes, DType.WHOLE)
    return leaf(Opcode.ARGUMENT, name, axes or value.axes, DType.WHOLE if _are_indices(value) else None)


def _mean(value: Node, length: Node) -> Node:
    return reduction(Opcode.SUM, value, length) / size(length)


def _variance(value: Node, length: Node) -> Node:
    """The distances' own mean is the rounding error of the row's, so a large mean costs no digits."""
    distance = value - make(Opcode.STOP_GRADIENT, _mean(value, length))
    squares, residue = _mean(distance * distance, length), _mean(distance, length)
    variance = where(squares < math.inf, squares - residue * residue, squares)
    return variance - make(Opcode.STOP_GRADIENT, make(Opcode.MINIMUM, variance, 0))


def _literal(value: Value) -> object:
    if isinstance(value, Word):
        return value.text
    return value.value if isinstance(value, Node) and value.op == Opcode.TRUTH else None


def allows(builder: Builder, param: Param, value: Node) -> bool:
    """False only if the value surely breaks the param's limit."""
    if param.limit is None:
        return True
    scope = Scope(builder, builder.schema, (), {param.name: value}, line=param.limit)
    return scope.condition(param.limit.tree) is not FALSE
