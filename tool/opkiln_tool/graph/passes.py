"""Splits a kernel into passes over a row. Every target follows the same plan."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from .nodes import FACTS, REDUCTIONS, Level, Node, walk
from .primitives import is_costly

_MOST_KEPT = 2  # each kept value costs a row of scratch memory, or of registers
_COSTLY_STEPS = 12  # about what an exponential costs, in additions


@dataclass(frozen=True)
class Pass:
    before: tuple[Node, ...]  # per-row values that have just become known
    reductions: tuple[Node, ...]  # none in the last pass, which stores the full-width results
    keeps: tuple[Node, ...]
    recalls: tuple[Node, ...]


@dataclass(frozen=True)
class Schedule:
    passes: tuple[Pass, ...]
    after: tuple[Node, ...]
    kept: tuple[Node, ...]
    cost: int  # roughly, in additions for each element

    @property
    def terms(self) -> int:
        """The most reductions that one pass makes at once."""
        return max((len(step.reductions) for step in self.passes), default=0)


def schedule(full: Sequence[Node], per_row: Sequence[Node], known: Collection[Node]) -> Schedule:
    """Plans a kernel that stores `full` for each element and needs `per_row` at the end of each row.

    A reduction runs one pass after the last reduction that it reads. Nothing as wide as the row is stored
    before the last pass, so a result may overwrite an input.
    """
    order = walk([*full, *per_row], known)
    depth = depths(order, known)
    inner = [node for node in order if node not in known]
    reductions = [node for node in inner if node.op in REDUCTIONS]
    outer = {node for node in order if node.level < Level.ELEMENT}

    needed = {*full, *per_row}
    for node in (node for node in inner if node.op not in FACTS):
        needed.update(arg for arg in node.args if node not in outer or depth[arg] != depth[node])
    named = [node for node in order if node in outer and node in needed and node.op not in ("const", "truth")]

    last = max(depth.values(), default=0)
    stages = [[node for node in reductions if depth[node] == stage + 1] for stage in range(last)]
    roots = [[node.args[0] for node in stage] for stage in stages] + [list(full)] * bool(full)
    keeps, recalls, cost = _carry_over(roots, outer)

    def ready(stage: int) -> tuple[Node, ...]:
        return tuple(node for node in named if depth[node] == stage)

    passes = tuple(
        Pass(ready(stage), tuple([*stages, []][stage]), tuple(keeps[stage]), tuple(recalls[stage]))
        for stage in range(len(roots))
    )
    return Schedule(passes, () if full else ready(last), tuple(node for ks in keeps for node in ks), cost)


def depths(order: Sequence[Node], known: Collection[Node] = ()) -> dict[Node, int]:
    """How many passes come before each node can be computed."""
    depth: dict[Node, int] = {}
    for node in order:
        waits = 0 if node in known else max((depth[arg] for arg in node.args), default=0)
        depth[node] = waits + (node.op in REDUCTIONS and node not in known)
    return depth


def _carry_over(roots: list[list[Node]], outer: set[Node]) -> tuple[list[list[Node]], list[list[Node]], int]:
    """What each pass keeps and recalls: the costly values that an earlier pass computed anyway."""
    keeps: list[list[Node]] = [[] for _ in roots]
    recalls: list[list[Node]] = [[] for _ in roots]
    computed_in: dict[Node, int] = {}
    kept: set[Node] = set()
    cost = 0
    for stage, stage_roots in enumerate(roots):
        for node in walk(stage_roots, outer | computed_in.keys()):
            if node in computed_in and (node in kept or len(kept) < _MOST_KEPT):
                recalls[stage].append(node)
                if node not in kept:
                    kept.add(node)
                    keeps[computed_in[node]].append(node)
        for node in walk(stage_roots, outer | {*recalls[stage]}):
            if node not in outer and node not in recalls[stage]:
                cost += _COSTLY_STEPS if is_costly(node) else 1
                if not node.is_condition and (is_costly(node) or any(a in computed_in for a in node.args)):
                    computed_in.setdefault(node, stage)
    return keeps, recalls, cost


def statistics(results: Sequence[Node], gradients: Sequence[Node]) -> tuple[Node, ...]:
    """The forward's per-row values at which the backward stops, or the reductions behind them if fewer."""
    reduced: set[Node] = set()
    for node in walk(results):
        if node.op in REDUCTIONS or any(arg in reduced for arg in node.args):
            reduced.add(node)
    candidates = {node for node in reduced if node.level is Level.ROW and not node.is_condition}
    reductions = {node for node in candidates if node.op in REDUCTIONS}
    frontiers = (
        [node for node in walk(gradients, stop) if node in stop] for stop in (candidates, reductions)
    )
    return min(map(tuple, frontiers), key=lambda frontier: len(frontier))
