"""Decides which ops compute a function's results.

Nearly always that is one op. Results of different shapes get one each. A step that runs along the per-row
results of another row, as a loss for each sequence does, gets a second op, which reads those small results.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch

from . import private
from .axes import Axis, are_apart, flat, holds, size_of
from .layout import Layout, TwoRowsError
from .nodes import Along, Array, Leaf, Node, Value, free_axes, rewritten, row_steps, walk
from .values import along, leaf, spread, unrounded


@dataclass
class Call:
    """One op. With a `reduction` it is a loss of the layout's first value; a second says what to ignore."""

    layout: Layout
    results: list[Value]  # of the stage, as they were asked for
    reduction: str = ""


class Stages:
    def __init__(self, arrays: Sequence[Array]) -> None:
        self.calls: dict[Value, Call] = {}
        self._readers = Counter[Array]()  # how many steps of any op, or calls of PyTorch's, read each array
        for array in arrays:
            self._read(array)

    def is_read_once(self, array: Array) -> bool:
        return self._readers[array] == 1

    def _read(self, array: Array) -> None:
        self._readers[array] += 1
        if self._readers[array] > 1:
            return
        private.map_only(Array, self._read, (array.args, array.kwargs))
        if array.stage and array.stage[0] not in self.calls:
            calls = _calls(array.stage)
            self.calls.update((value, call) for call in calls for value in call.results)
            for call in calls:
                roots = [value.node for value in call.layout.values]
                for node in [*roots, *(arg for step in walk(roots) for arg in step.args)]:
                    if isinstance(node, Leaf):
                        self._read(node.array)


def _calls(stage: Sequence[Value]) -> list[Call]:
    calls: list[Call] = []
    for value in stage:
        if loss := _loss(value):
            calls.append(loss)
            continue
        alone = _laid_out([spread(value)])
        for call in (call for call in calls if not call.reduction):
            try:
                call.layout = Layout([*call.layout.values, *alone.values])
            except TwoRowsError:
                continue
            call.results.append(value)
            break
        else:
            calls.append(Call(alone, [value]))
    return calls


def _loss(value: Value) -> Call | None:
    """A sum or a mean of all elements, with the numbers that scale it moved inside."""
    total, scalings = value.node, []
    while total.form in ("-a", "a * b", "a / b"):
        varying = [arg for arg in total.args if any(isinstance(node, Leaf) for node in walk([arg]))]
        if len(varying) != 1 or (total.form == "a / b" and varying[0] is total.args[1]):
            return None
        scalings.append(total)
        total = varying[0]
    if not (isinstance(total, Along) and total.loss) or flat(value.dims):
        return None
    if scalings and holds(size_of(total.row) == 0):
        return None
    [inner] = rewritten([value.node], {total: total.args[0]})
    values = [Value(node, total.dims, value.dtype, value.device) for node in (inner, *total.args[1:])]
    layout = _laid_out(values)
    if layout.row and not layout.is_per_row(terms := layout.values[0]):
        if len(values) > 1:
            return None
        # The generator takes an input that spreads a per-row value over the row of a loss for a mistake.
        terms = terms.viewed((axis,) for axis in flat(terms.dims))
        row = [index for index, (axis,) in enumerate(terms.dims) if axis in layout.row]
        layout = _laid_out([along(f"{total.loss}(a)", terms, row)])
    return Call(layout, [value], total.loss)


def _laid_out(values: Sequence[Value]) -> Layout:
    while True:
        try:
            return Layout(values)
        except TwoRowsError:
            roots = [value.node for value in values]
            stored = next(_per_row_results(roots, values[0].device), None)
            if stored is None:
                raise
            roots = _reading(roots, stored)
            values = [replace(value, node=root) for value, root in zip(values, roots, strict=True)]


def _per_row_results(roots: Sequence[Node], device: torch.device) -> Iterator[list[Value]]:
    """For each row, the last nodes that are one value for each such row, and depend on no other row."""
    steps, free = row_steps(roots), free_axes(roots)
    for first in steps:
        same = {node for node in steps if not any(are_apart(*pair) for pair in _new_pairs(first, node))}
        reductions = [node for node in steps if node in same and not node.target]
        axes = [
            *dict.fromkeys(
                axis for node in reductions for axis in [*flat(node.dims), *free[node]] if axis in free[node]
            )
        ]
        is_stored = partial(_is_stored, same, {*axes}, free, roots)
        if nodes := [*filter(is_stored, walk(roots, is_stored))]:
            yield [
                Value(
                    node, tuple((axis,) for axis in axes if axis in free[node]), unrounded(node.dtype), device
                )
                for node in nodes
            ]


def _new_pairs(first: Along, other: Along) -> list[tuple[Axis, Axis]]:
    return [] if {*first.row} == {*other.row} else [*product(first.row, other.row)]


def _is_stored(
    same: set[Along], axes: set[Axis], free: dict[Node, set[Axis]], roots: Sequence[Node], node: Node
) -> bool:
    if node in roots or not free[node] <= axes:
        return False
    below = row_steps([node])
    return bool(below) and same.issuperset(below)


def _reading(roots: Sequence[Node], stage: list[Value]) -> list[Node]:
    """The roots, reading these values from memory."""
    leaves = {}
    for index, value in enumerate(stage):
        array = Array(
            value.shape, value.dtype, value.device, value.node.name or "rows", stage=stage, index=index
        )
        leaves[value.node] = leaf(array, value.dims).node
    return rewritten(roots, leaves)
