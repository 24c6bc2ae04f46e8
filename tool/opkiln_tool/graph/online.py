"""Merges a pass that finds a max with the next, which sums functions of z = x - max, into one online pass.

The sums are taken against the largest x so far. When that rises, every earlier z changes by the same
`step`, so each exp(z) is multiplied by `power` = exp(step), and no earlier z is 0 any more. The passes merge
if that turns each sum into a combination of sums. This extends the online softmax of Milakov and Gimelshein.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from .nodes import ONE, WIDTH, ZERO, Node, make, reduction, walk, where
from .opcodes import Opcode
from .passes import Online, Pass, Rescale, Schedule, Shift, Weight

_MOST_SUMS = 12  # each takes two registers
_EXPONENTIALS = (Opcode.EXP, Opcode.EXP_NEGATIVE)
_PLAIN, _STEP, _POWER = Weight(powers=0, steps=0), Weight(powers=0, steps=1), Weight(powers=1, steps=0)

# A term after a rise, as a weighted sum of terms before it.
_Expansion = dict[Weight, Node]


def merge_online(schedule: Schedule) -> Schedule:
    passes: list[Pass] = []
    waiting: tuple[Node, ...] = ()  # per-row values that a merged pass has put off
    for pass_ in schedule.passes:
        if passes and not passes[-1].online and (online := _find(passes[-1].reductions, pass_.reductions)):
            passes[-1], waiting = replace(passes[-1], online=online), pass_.before
        else:
            passes.append(replace(pass_, before=(*waiting, *pass_.before), keeps=(), recalls=()))
            waiting = ()
    if len(passes) == len(schedule.passes):
        return schedule
    return replace(schedule, passes=tuple(passes), after=(*waiting, *schedule.after), kept=())


def _find(firsts: Sequence[Node], seconds: Sequence[Node]) -> Online | None:
    if not seconds or any(node.op != Opcode.SUM for node in seconds):
        return None
    terms, rescales = [node.args[0] for node in seconds], []
    for index, term in enumerate(terms):  # `_sums_of` appends to `terms` on the way
        shift, expansion = _expand_by_its_shift(term, firsts)
        if expansion is None or len(terms) > _MOST_SUMS:
            return None
        if shift:
            parts = [(weight, k) for weight, part in expansion.items() for k in _sums_of(part, terms)]
            rescales.append(Rescale(index, shift, tuple(parts)))
    return Online(tuple(reduction(Opcode.SUM, term, WIDTH) for term in terms), len(seconds), tuple(rescales))


def _sums_of(term: Node, terms: list[Node]) -> list[int]:
    """The indices of the terms that add up to this one. It is appended if there are none."""
    if term not in terms:
        for index, other in enumerate(terms):
            if other.op == Opcode.SUB and other.args[0] is term and other.args[1] in terms:
                return [index, terms.index(other.args[1])]
        terms.append(term)
    return [terms.index(term)]


def _expand_by_its_shift(term: Node, firsts: Collection[Node]) -> tuple[Shift | None, _Expansion | None]:
    nodes = walk([term], firsts)
    for peak in (node for node in nodes if node in firsts and node.op == Opcode.MAX):
        finite = where(make(Opcode.EQ, make(Opcode.ABS, peak), math.inf), 0, peak)
        for shift in (peak, finite):
            if (z := peak.args[0] - shift) in nodes:
                return Shift(peak, is_guarded=shift is finite), _expand(nodes, z, firsts)
    return None, _expand(nodes, None, firsts)


def _expand(nodes: Sequence[Node], z: Node | None, firsts: Collection[Node]) -> _Expansion | None:
    """The last node's expansion. None if it reads the first pass except through z, or in an unknown way."""
    moving: dict[Node, _Expansion | None] = {}
    for node in nodes:
        if node is z:
            moving[node] = {_PLAIN: node, _STEP: ONE}
        elif node in firsts:
            moving[node] = None
        elif any(arg in moving for arg in node.args):
            moving[node] = _step(node, z, [moving.get(arg, {_PLAIN: arg}) for arg in node.args])
    return moving.get(nodes[-1], {_PLAIN: nodes[-1]})


def _step(node: Node, z: Node | None, args: list[_Expansion | None]) -> _Expansion | None:
    first = node.args[0]
    if node.op in _EXPONENTIALS:
        return {_POWER: node} if first is z else None
    if node.op == Opcode.WHERE and first.op == Opcode.EQ and first.args == (z, ZERO):
        return args[2] and _add(args[2], {})
    for e, other in (node.args, node.args[::-1]) if node.op == Opcode.MUL else ():
        # exp(z) * z, guarded against inf * 0. With another factor, that would depend on when the max rose.
        if e.op in _EXPONENTIALS and e.args[0] is z and other is where(make(Opcode.EQ, e, 0), 0, z):
            return {_POWER: node, Weight(powers=1, steps=1): e}
    known = [arg for arg in args if arg is not None]
    if len(known) < len(args):
        return None
    match node.op, known:
        case Opcode.NEG, [a]:
            return {weight: -part for weight, part in a.items()}
        case Opcode.ADD, [a, b]:
            return _add(a, b)
        case Opcode.SUB, [a, b]:
            return _add(a, {weight: -part for weight, part in b.items()})
        case Opcode.MUL, [a, b]:
            return _multiply(a, b)
        case Opcode.FMA, [a, b, c]:
            product = _multiply(a, b)
            return None if product is None else _add(product, c)
        case Opcode.DIV, [a, b] if b.keys() == {_PLAIN}:
            return {weight: part / b[_PLAIN] for weight, part in a.items()}
        case Opcode.WHERE, [_, a, b]:
            return {weight: where(first, a.get(weight, ZERO), b.get(weight, ZERO)) for weight in a | b}
    return None


def _add(a: _Expansion, b: _Expansion) -> _Expansion:
    sums = {weight: a.get(weight, ZERO) + b.get(weight, ZERO) for weight in a | b}
    return {weight: part for weight, part in sums.items() if part not in (ZERO, -ZERO)}


def _multiply(a: _Expansion, b: _Expansion) -> _Expansion | None:
    product: _Expansion = {}
    for one, left in a.items():
        for other, right in b.items():
            weight = Weight(one.powers + other.powers, one.steps + other.steps)
            if max(weight) > 1:  # the square of a huge step would overflow
                return None
            product = _add(product, {weight: left * right})
    return product
