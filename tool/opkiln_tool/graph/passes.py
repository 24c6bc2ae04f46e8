"""Splits a kernel into passes over a row. online.py merges some of them for CUDA."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .nodes import PER_ROW, REDUCTIONS, WIDTH, DType, Node, is_query, members, walk
from .opcodes import Opcode
from .primitives import is_costly

_MOST_KEPT = 2  # each kept value costs a row of scratch memory, or of registers
COSTLY_STEPS = 12  # about what an exponential costs, in additions


class Shift(NamedTuple):
    """What an online pass subtracts from x."""

    peak: Node  # max(x)
    is_guarded: bool  # it is 0 where that is infinite


class Weight(NamedTuple):
    """exp(step) ** powers * step ** steps, where a rise of the max has added `step` to x - max."""

    powers: int
    steps: int


class Rescale(NamedTuple):
    """A sum after a rise of the max, as a weighted sum of those before it. Sums are known by index."""

    target: int
    shift: Shift
    parts: tuple[tuple[Weight, int], ...]


class Online(NamedTuple):
    """Sums that read the maxima of their own pass."""

    sums: tuple[Node, ...]
    wanted: int  # how many of `sums` are the formula's; the rest only serve the rescales
    rescales: tuple[Rescale, ...]


@dataclass(frozen=True)
class Pass:
    before: tuple[Node, ...]  # per-row values that have just become known
    length: Node
    reductions: tuple[Node, ...]
    stores: tuple[int, ...]  # indices of full-width results. Passes that store come last.
    keeps: tuple[Node, ...]  # values that it leaves in scratch memory for a later pass
    recalls: tuple[Node, ...]  # values that an earlier pass left there
    online: Online | None = None

    @property
    def sums(self) -> tuple[Node, ...]:
        return self.online.sums if self.online else ()


@dataclass(frozen=True)
class Schedule:
    passes: tuple[Pass, ...]
    after: tuple[Node, ...]
    kept: tuple[Node, ...]
    cost: int  # roughly, in additions for each element

    @property
    def terms(self) -> int:
        """The most reductions that one pass makes at once."""
        return max((len(pass_.reductions) + len(pass_.sums) for pass_ in self.passes), default=0)


def schedule(
    full: Sequence[tuple[Node, Node]], per_row: Sequence[Node], known: Collection[Node], mixes: bool = False
) -> Schedule:
    """Plans a kernel that stores each of `full` along its length, and needs `per_row` at each row's end.

    A reduction runs one pass after the last reduction that it reads. Nothing as wide as the row is stored
    before the last pass, so a result may overwrite an input. With `mixes`, that pass may reduce as well.
    """
    stored = [node for node, _ in full]
    order = walk([*stored, *per_row], known)
    depth = depths(order, known)
    inner = [node for node in order if node not in known]
    outer = {node for node in order if not node.length}

    needed = {*stored, *per_row}
    for node in (node for node in inner if not is_query(node)):
        needed.update(arg for arg in node.args if node not in outer or depth[arg] != depth[node])
    named = [
        node
        for node in order
        if node in outer and node in needed and node.op not in (Opcode.CONST, Opcode.TRUTH)
    ]

    # Work on rows of different lengths goes into passes of its own.
    last = max(depth.values(), default=0)
    reductions: dict[tuple[int, frozenset[Node]], list[Node]] = {}
    for node in sorted((node for node in inner if node.op in REDUCTIONS), key=depth.__getitem__):
        reductions.setdefault((depth[node] - 1, members(node.value)), []).append(node)
    stores: dict[frozenset[Node], list[int]] = {}
    for index, (_, length) in enumerate(full):
        stores.setdefault(members(length), []).append(index)
    work: list[tuple[int, Node, list[Node], list[int]]]
    work = [(stage, group[0].value, group, []) for (stage, _), group in reductions.items()]
    if mixes and work and all(depth[node] < last for node in stored):
        work[-1][3].extend(stores.pop(members(work[-1][1]), ()))
    work += [(last, full[indices[0]][1], [], indices) for indices in stores.values()]

    roots = [[*(n.args[0] for n in group), *(stored[i] for i in indices)] for _, _, group, indices in work]
    may_keep = all(length is WIDTH for _, length, _, _ in work)
    keeps, recalls, cost = _carry_over(roots, outer, _MOST_KEPT if may_keep else 0)
    ready = {stage: tuple(node for node in named if depth[node] == stage) for stage in range(last + 1)}
    passes = tuple(
        Pass(ready.pop(stage, ()), length, tuple(group), tuple(indices), tuple(keep), tuple(recall))
        for (stage, length, group, indices), keep, recall in zip(work, keeps, recalls, strict=True)
    )
    return Schedule(passes, ready.get(last, ()), tuple(node for keep in keeps for node in keep), cost)


def depths(order: Sequence[Node], known: Collection[Node] = ()) -> dict[Node, int]:
    """How many passes come before each node can be computed."""
    depth: dict[Node, int] = {}
    for node in order:
        waits = 0 if node in known else max((depth[arg] for arg in node.args), default=0)
        depth[node] = waits + (node.op in REDUCTIONS and node not in known)
    return depth


def _carry_over(
    roots: list[list[Node]], outer: set[Node], most_kept: int
) -> tuple[list[list[Node]], list[list[Node]], int]:
    """What each pass keeps and recalls: the costly values that an earlier pass computed anyway."""
    keeps: list[list[Node]] = [[] for _ in roots]
    recalls: list[list[Node]] = [[] for _ in roots]
    computed_in: dict[Node, int] = {}
    kept: set[Node] = set()
    cost = 0
    for stage, stage_roots in enumerate(roots):
        for node in walk(stage_roots, outer | computed_in.keys()):
            if node in computed_in and (node in kept or len(kept) < most_kept):
                recalls[stage].append(node)
                if node not in kept:
                    kept.add(node)
                    keeps[computed_in[node]].append(node)
        for node in walk(stage_roots, outer | {*recalls[stage]}):
            if node not in outer and node not in recalls[stage]:
                cost += COSTLY_STEPS if is_costly(node) else 1
                if node.dtype is DType.REAL and (is_costly(node) or any(a in computed_in for a in node.args)):
                    computed_in.setdefault(node, stage)
    return keeps, recalls, cost


def statistics(results: Sequence[Node], gradients: Sequence[Node]) -> tuple[Node, ...]:
    """The per-row values to save for the backward: those that it reads, or their reductions if fewer."""
    reduced: set[Node] = set()
    for node in walk(results):
        if node.op in REDUCTIONS or any(arg in reduced for arg in node.args):
            reduced.add(node)
    candidates = {
        node for node in reduced if node.axes == PER_ROW and node.dtype in (DType.REAL, DType.WHOLE)
    }
    reductions = {node for node in candidates if node.op in REDUCTIONS}
    frontiers = (
        [node for node in walk(gradients, stop) if node in stop] for stop in (candidates, reductions)
    )
    return min(map(tuple, frontiers), key=lambda frontier: len(frontier))
