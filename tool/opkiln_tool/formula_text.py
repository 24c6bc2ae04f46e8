"""Writes a graph in the words of the formula language, for people to read."""

import math
import re
from collections.abc import Mapping, Sequence

from .emit.printer import ARITHMETIC, Binding, Printer, Syntax, Text
from .graph import movement
from .graph.build import FUNCTIONS
from .graph.expressions import CONSTANTS
from .graph.liveness import spell_out
from .graph.movement import Window
from .graph.nodes import (
    FALSE,
    FULL,
    ONE,
    PER_ROW,
    TRUE,
    WIDTH,
    ZERO,
    Node,
    intern,
    make,
    position,
    remake,
    rewrite,
    size,
    walk,
    where,
)
from .graph.opcodes import Opcode
from .schema import limits

_INFIX = ARITHMETIC | {
    Opcode.DIV: ("/", Binding.PRODUCT),
    Opcode.FLOOR_DIVIDE: ("//", Binding.PRODUCT),
    Opcode.MOD: ("%", Binding.PRODUCT),
    Opcode.AND: ("and", Binding.LOGIC),
    Opcode.OR: ("or", Binding.LOGIC),
}
# Formulas do not write these: inf * 0, whole numbers and broadcasting are handled for them.
_IMPLICIT = {Opcode.ZERO_WHERE_ZERO, Opcode.CUSTOM_VJP, Opcode.EXACT, Opcode.REAL, Opcode.WHOLE, Opcode.FOLD}
_PUT_NOTE = "# put(v, n, start, step) is a row of n zeros, with v at [start::step]."
_SCATTER_NOTE = "# scatter(v, indices, n) is a row of n zeros, with each element of v added at its index."


def formula_text(
    roots: Sequence[Node],
    names: Mapping[Node, str],
    taken: set[str],
    leaves: Mapping[Node, str],
    named: bool = False,
) -> tuple[list[str], list[str]]:
    """The lines that the roots need, with comments on what is not in the language, and each root's text."""
    masks = _window_masks(roots)
    plain = rewrite(roots, lambda node, args: TRUE if node in masks else _in_formula_words(node, args))
    roots = [plain[root] for root in roots]
    order = walk(roots)
    hints = {plain[node]: name for node, name in names.items() if node in plain and plain[node].args}
    printer = Printer(_SYNTAX, hints, {*taken, *FUNCTIONS, *CONSTANTS})
    draws = {node: printer.fresh("draw") for node in order if node.op == Opcode.RANDOM}
    known = {node: _leaf_text(node) for node in order if not node.args and isinstance(node.value, str)}
    printer.names = known = known | draws | dict(leaves)
    lines, texts = printer.block(roots, [*known], named=roots if named else ())
    notes = [
        f"# {name} is drawn again from the seed, as the formula's rand() drew it." for name in draws.values()
    ]
    if any(node.op == Opcode.PUT for node in order):
        notes.append(_PUT_NOTE)
    if any(node.op == Opcode.SCATTER for node in order):
        notes.append(_SCATTER_NOTE)
    return [*notes, *(f"{line.name} = {line.text}" for line in lines)], texts


def _window_masks(roots: Sequence[Node]) -> set[Node]:
    """The masks that only mark the window of a `put`. They are redundant, since it is 0 outside."""
    constant: set[Node] = set()
    has_put: set[Node] = set()
    for node in walk(roots):
        if node.op == Opcode.CONST or (node.args and constant.issuperset(node.args)):
            constant.add(node)
        if node.op == Opcode.PUT or not has_put.isdisjoint(node.args):
            has_put.add(node)
    return {node for node in constant & has_put if node.is_condition}


def _leaf_text(node: Node) -> str:
    return f"len({node.value})" if node.op == Opcode.LENGTH else str(node.value)


def _in_formula_words(node: Node, args: list[Node]) -> Node:
    """A movement's bounds become arguments, so that they are printed as expressions are."""
    if node.op in _IMPLICIT:
        return args[0]
    match node.op:
        case Opcode.GIVEN | Opcode.IN_ROW:
            return FALSE if args[0].op == Opcode.COUNT else TRUE
        case Opcode.PICKED:
            return intern(Opcode.EQ, (position(WIDTH), args[0]), None, FULL)
        case Opcode.SIZE:
            return _number(node.value)
        case Opcode.DIV if node.args[0].op == Opcode.SUM and node.args[1] is size(node.args[0].value):
            return intern(Opcode.MEAN, args[0].args, None, PER_ROW)
        case Opcode.TAKE:
            return _sliced(node, args[0])
        case Opcode.PUT:
            bounds = _number(node.value.whole), _number(node.value.start)
            return intern(Opcode.PUT, (args[0], *bounds), node.value, node.axes)
        case Opcode.SCATTER:
            return intern(Opcode.SCATTER, (*args, _number(node.value)), node.value, node.axes)
        case Opcode.ADD:
            return _joined(remake(node, args))
        case Opcode.WHERE if args[2] is ZERO:
            return _masked_inside(*args[:2]) or remake(node, args)
    return spell_out(node, args)


def _number(length: Node) -> Node:
    """A length or a bound, for a call in which slices are in range and no row of length 1 is broadcast."""

    def rule(node: Node, args: list[Node]) -> Node:
        match node.op:
            case Opcode.MEET:
                return min(args, key=lambda arg: len(walk([arg])))
            case Opcode.BOUND if args[0].op == Opcode.CONST and args[0].value < 0:
                return args[1] - -float(args[0].value)
            case Opcode.BOUND:
                return args[1] + args[0] if args[0].op == Opcode.NEG else args[0]
            case Opcode.STEPS:
                count = args[1] - args[0]
                return count if args[2] is ONE else make(Opcode.FLOOR_DIVIDE, count + (args[2] - 1), args[2])
            case Opcode.SPLIT:
                return make(Opcode.FLOOR_DIVIDE, *args)
        return remake(node, args)

    return rewrite([length], rule)[length]


def _sliced(node: Node, value: Node) -> Node:
    start, step, count, whole = node.value
    first, end = _number(start), _number(whole)
    is_slice = count.op == Opcode.STEPS and count.args[0] is start and count.args[2].value == step
    stop = _number(count.args[1]) if is_slice else first + _number(count) * step
    is_last = count.op == Opcode.SPLIT and start is count * (count.args[1] - 1) and count.args[0] is whole
    if stop is end or is_last or whole is start + count or (step > 1 and whole is step * count):
        return intern(Opcode.TAKE, (value, first), node.value, node.axes)
    return intern(Opcode.TAKE, (value, first, stop), node.value, node.axes)


def _masked_inside(condition: Node, value: Node) -> Node | None:
    """where(put(c) != 0, put(v), 0) as put(where(c, v, 0))."""
    if not (condition.op == Opcode.NE and condition.args[1] is ZERO and value.op == Opcode.PUT):
        return None
    mask = condition.args[0]
    if mask.op != Opcode.PUT or mask.value != value.value:
        return None
    flags, part = mask.args[0], value.args[0]
    if flags.op == Opcode.WHERE and set(flags.args[1:]) == {ZERO, ONE}:
        inside = where(flags.args[0], *(part if flag is ONE else ZERO for flag in flags.args[1:]))
        return remake(value, [inside, *value.args[1:]])
    return None


def _joined(total: Node) -> Node:
    """A sum that puts back every part of a `split`, as their `concat`."""
    terms: list[Node] = []
    pending = [total]
    while pending:
        node = pending.pop()
        if node.op == Opcode.ADD and len(terms) + len(pending) < limits.SPLIT_PARTS:
            pending += node.args
        elif node.op == Opcode.PUT:
            terms.append(node)
        else:
            return total
    row = intern(Opcode.INPUT, (), "row", total.axes._replace(length=terms[0].value.whole))
    windows: list[Window] = [part.value for part in movement.split(row, len(terms))]
    parts = {term.value: term.args[0] for term in terms}
    if parts.keys() != set(windows) or not all(part.length for part in parts.values()):
        return total
    return intern(Opcode.JOIN, tuple(parts[window] for window in windows), tuple(windows), total.axes)


def _constant(value: float | bool) -> Text:
    if math.isnan(value):
        return Text("inf - inf", Binding.SUM)
    text = repr(value).removesuffix(".0")
    return Text(text, Binding.UNARY if text.startswith("-") else Binding.ATOM)


def _call(node: Node, args: list[str]) -> str:
    atoms = [text if re.fullmatch(r"[\w.]+(\[[^\[]*\])*", text) else f"({text})" for text in args]
    match node.op:
        case Opcode.NOT:
            return f"(not {atoms[0]})"
        case Opcode.POW:
            return " ** ".join(atoms)
        case Opcode.TAKE:
            start, stop, step = "" if node.args[1] is ZERO else args[1], "".join(args[2:]), node.value.step
            return f"{atoms[0]}[{start}:{stop}:{step}]" if step > 1 else f"{atoms[0]}[{start}:{stop}]"
        case Opcode.PUT:
            return f"put({', '.join(args)}, {node.value.step})"
        case Opcode.JOIN:
            return f"{'concat' if node.value[0].step == 1 else 'interleave'}({', '.join(args)})"
    return f"{node.op}({', '.join(args)})"


_SYNTAX = Syntax(_INFIX, {Opcode.NEG: "-"}, _constant, _call)
