"""Steps that move elements along a row. Each has another as its transpose, and so as its gradient.

take     the elements in a window                 transposes to put
put      zeros, with a value in a window          transposes to take
join     a row whose windows each hold a value    transposes to a take for each
fold     the sum over a broadcast of length 1     is the transpose of that broadcast
gather   the elements at some indices             transposes to scatter
scatter  zeros, with a value added at each index  transposes to gather

A scatter skips an index that is out of range. A gather gives any value for one, so it is always masked.

Lengths and bounds are nodes too. They are known once a call's shapes are, and the runtime computes them.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple, cast

from .nodes import (
    BY_INDEX,
    FALSE,
    ONE,
    TRUE,
    UNIFORM,
    ZERO,
    Axes,
    DType,
    Node,
    const,
    intern,
    leaf,
    make,
    meet,
    members,
    reduction,
    walk,
    where,
)
from .opcodes import Opcode
from .whole_numbers import OUT_OF_RANGE, exact, in_row, is_within


class Window(NamedTuple):
    """The positions `start + step * i`, for i below `size`, in a row of length `whole`."""

    start: Node
    step: int
    size: Node
    whole: Node


def input_length(name: str) -> Node:
    return leaf(Opcode.LENGTH, name, UNIFORM, DType.WHOLE)


ROW_STEP = input_length("_rows.step")  # `step` of the runtime's `Rows`


def length_of(value: Node) -> Node:
    return value.length or ONE


def take(value: Node, window: Window) -> Node:
    return intern(Opcode.TAKE, (value,), window, Axes(value.axes.rows, window.size))


def put(value: Node, window: Window) -> Node:
    return intern(Opcode.PUT, (value,), window, Axes(value.axes.rows, window.whole))


def _join(parts: Sequence[Node], windows: Sequence[Window]) -> Node:
    return intern(
        Opcode.JOIN, tuple(parts), tuple(windows), Axes(any(p.axes.rows for p in parts), windows[0].whole)
    )


def fold(value: Node, length: Node, target: Node) -> Node:
    """`value`, on a row of `length`, summed to the row of length `target` that was broadcast to it."""
    if members(length) <= members(target):
        return value
    return intern(Opcode.FOLD, (value,), (length, target), Axes(True, target))


def _by_index(op: Opcode, value: Node, indices: Node, whole: Node) -> Node:
    return intern(op, (value, indices), whole, Axes(True, indices.length if op == Opcode.GATHER else whole))


def windows_of(node: Node) -> Sequence[Window]:
    """For each argument of a take, a put or a join, its window."""
    windows: Sequence[Window] = node.value if node.op == Opcode.JOIN else [node.value]
    return windows


def lengths_in(roots: Iterable[Node]) -> list[Node]:
    """Every length and bound that a graph mentions. Computing them checks a call's lengths."""
    found: list[Node | None] = []
    for node in walk(roots):
        found += [node.length, node.value if node.op == Opcode.SIZE else None]
        if node.op in BY_INDEX:
            found.append(node.value)
        if node.op == Opcode.WHOLE:  # an argmax or an argmin
            found.append(make(Opcode.NONEMPTY, node.args[0].value))
        if node.op in (Opcode.TAKE, Opcode.PUT, Opcode.JOIN):
            for window in windows_of(node):
                found += window.start, window.size, window.whole
    return [*dict.fromkeys(filter(None, found))]


# Slices and joins, as formulas write them


def sliced(value: Node, start: Node | None, stop: Node | None, step: int) -> Node:
    whole = length_of(value)
    first = ZERO if start is None else make(Opcode.BOUND, start, whole)
    last = whole if stop is None else make(Opcode.BOUND, stop, whole)
    return take(value, Window(first, step, make(Opcode.STEPS, first, last, step), whole))


def split(value: Node, parts: int) -> tuple[Node, ...]:
    whole = length_of(value)
    count = make(Opcode.SPLIT, whole, parts)
    return tuple(take(value, Window(count * k if k else ZERO, 1, count, whole)) for k in range(parts))


def concat(parts: Sequence[Node]) -> Node:
    starts = [ZERO]
    for part in parts:
        starts.append(starts[-1] + length_of(part))
    whole = starts.pop()
    return _join(parts, [Window(s, 1, length_of(p), whole) for s, p in zip(starts, parts, strict=True)])


def interleave(first: Node, second: Node) -> Node:
    count = meet(first.length, second.length) or ONE
    return _join([first, second], [Window(const(start), 2, count, 2 * count) for start in (0, 1)])


def gather(value: Node, indices: Node, whole: Node) -> Node:
    return where(in_row(indices, whole), _by_index(Opcode.GATHER, value, exact(indices), whole), OUT_OF_RANGE)


# Transposes


def source_length(node: Node, index: int) -> Node:
    """The length to which a movement broadcasts its argument at that index."""
    if node.op == Opcode.FOLD:
        return cast(Node, node.value[0])
    if node.op in BY_INDEX:
        return cast(Node, node.value) if node.op == Opcode.GATHER and not index else length_of(node.args[1])
    window = windows_of(node)[index]
    return window.whole if node.op == Opcode.TAKE else window.size


def transposed(node: Node, index: int, value: Node, live: Node) -> Node:
    """A value that lies along a movement's result, moved back to lie along its argument at that index."""
    if node.op == Opcode.TAKE:
        return value if value is ZERO else put(value, node.value)
    if node.op == Opcode.GATHER:  # a value that is not live must not be added to one that is
        return _by_index(Opcode.SCATTER, masked(value, live), node.args[1], node.value)
    if node.op == Opcode.FOLD or not value.length:
        return value
    if node.op == Opcode.SCATTER:
        return _by_index(Opcode.GATHER, value, node.args[1], node.value)
    return take(value, windows_of(node)[index])


def transposed_condition(node: Node, index: int, condition: Node) -> Node:
    if node.op == Opcode.FOLD or condition is FALSE or (node.op == Opcode.GATHER and index):
        return condition
    if node.op in (Opcode.TAKE, Opcode.GATHER):
        return make(Opcode.NE, transposed(node, index, where(condition, 1, 0), TRUE), 0)
    if node.op == Opcode.SCATTER:
        moved = make(Opcode.NE, transposed(node, index, where(condition, 1, 0), TRUE), 0)
        return is_within(node.args[1], node.value) & moved
    return _take_condition(condition, windows_of(node)[index])


def _inside(condition: Node) -> tuple[Node, Node] | None:
    """For a condition that a put or a scatter has moved, the one that it was given, and that movement."""
    moved = condition.args[0] if condition.op == Opcode.NE and condition.args[1] is ZERO else None
    if moved is None or moved.op not in (Opcode.PUT, Opcode.SCATTER):
        return None
    return make(Opcode.NE, moved.args[0], 0), moved


def _take_condition(condition: Node, window: Window) -> Node:
    if not condition.length:
        return condition
    if condition.op in (Opcode.AND, Opcode.OR) and any(map(_inside, _terms(condition, condition.op))):
        return reduce(
            partial(make, condition.op), (_take_condition(c, window) for c in _terms(condition, condition.op))
        )
    if (inside := _inside(condition)) and inside[1].value == window:
        return inside[0]
    return make(Opcode.NE, take(where(condition, 1, 0), window), 0)


def _terms(node: Node, op: Opcode) -> list[Node]:
    """The operands of a chain of that step."""
    seen, pending = {}, [node]
    while pending:
        term = pending.pop()
        if term not in seen:
            seen[term] = term.op != op
            pending += reversed(term.args) if term.op == op else ()
    return [term for term, is_operand in seen.items() if is_operand]


def masked(value: Node, condition: Node) -> Node:
    """The value where the condition holds, and 0 elsewhere. A sum of puts and scatters needs no mask."""
    return value if _is_zero_outside(value, condition) else where(condition, value, 0)


def _is_zero_outside(value: Node, condition: Node) -> bool:
    if condition is TRUE:
        return True
    parts = dict.fromkeys(filter(None, map(_inside, _terms(condition, Opcode.OR))))

    def is_moved_as(term: Node, inner: Node, moved: Node) -> bool:
        if (term.op, term.value, term.args[1:]) != (moved.op, moved.value, moved.args[1:]):
            return False
        is_masked = term.op == Opcode.SCATTER and term.args[0].args[::2] == (inner, ZERO)
        return is_masked or _is_zero_outside(term.args[0], inner)

    terms = (-term if term.op == Opcode.NEG else term for term in _terms(value, Opcode.ADD))
    return all(any(is_moved_as(term, *part) for part in parts) for term in terms)


def moved_condition(node: Node, conditions: Sequence[Node]) -> Node:
    """Conditions on a movement's arguments, moved as they are."""
    conditions = conditions[:1] if node.op in BY_INDEX else conditions
    if all(condition is FALSE for condition in conditions):
        return FALSE
    if node.op not in (Opcode.PUT, Opcode.SCATTER) and all(condition is TRUE for condition in conditions):
        return TRUE
    flags = (*(where(c, 1, 0) for c in conditions), *node.args[len(conditions) :])
    return make(Opcode.NE, intern(node.op, flags, node.value, node.axes), 0)


def row_sum(value: Node, length: Node) -> Node:
    """That of a scatter runs over its indices, which are usually far fewer than its elements."""
    if value.op == Opcode.NEG and value.args[0].op == Opcode.SCATTER:
        return -row_sum(-value, length)
    if value.op == Opcode.SCATTER and value.value is length:
        terms, indices = value.args
        return reduction(Opcode.SUM, where(is_within(indices, length), terms, 0), length_of(indices))
    return reduction(Opcode.SUM, value, length)


def anywhere(condition: Node) -> Node:
    """Whether the condition holds for any element of the row."""
    if (inside := _inside(condition)) and inside[1].op == Opcode.SCATTER:
        return row_sum(inside[1], inside[1].value) > 0
    return (
        reduction(Opcode.MAX, where(condition, 1, 0), condition.length) > 0 if condition.length else condition
    )


def any_of(conditions: Collection[Node]) -> Node:
    """Leaves out a scatter's mask where the whole row is live because of it. That saves the scatter."""

    def is_implied(condition: Node) -> bool:
        inside = _inside(condition)
        return bool(inside and inside[1].op == Opcode.SCATTER) and anywhere(condition) in conditions

    return reduce(Node.__or__, (condition for condition in conditions if not is_implied(condition)), FALSE)


def any_onto(conditions: Iterable[Node], target: Node | None) -> Node:
    """Where any of the conditions holds, for a value of length `target` that was broadcast to theirs."""
    by_length: dict[frozenset[Node], Node] = {}
    for condition in conditions:
        key = members(meet(condition.length, target))
        by_length[key] = by_length.get(key, FALSE) | condition

    def narrowed(condition: Node) -> Node:
        if target is None:
            return anywhere(condition)
        length = meet(condition.length, target) or target
        return (
            condition
            if members(length) == members(target)
            else fold(where(condition, 1, 0), length, target) > 0
        )

    return reduce(Node.__or__, map(narrowed, by_length.values()), FALSE)
