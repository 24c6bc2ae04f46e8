"""Cuts a step into stages, so that no costly value is computed again along an axis that it lacks.

A stage is a kernel over some of the op's axes, and runs through the whole sequence. It has the results and
the states with just those axes. What it needs of fewer axes, such as the norm of a key that all the columns
of a state read, an earlier stage leaves in a temporary.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..schema.model import Op
from .axes import Names, outer_axes, variation
from .nodes import MOVEMENTS, REDUCTIONS, DType, Node, leaf, substitute, walk
from .opcodes import Opcode
from .primitives import is_costly

_ALONG_ROW = (*REDUCTIONS, *MOVEMENTS, Opcode.POSITION, Opcode.SIZE, Opcode.STATE, Opcode.CUSTOM_VJP)


class Extent(NamedTuple):
    axes: Names
    spans_row: bool  # if not, it is elementwise, and a row that its inputs broadcast stays of length 1


@dataclass
class Cut:
    """One stage's share of the step. It reads an earlier stage's temporary as an input."""

    extent: Extent
    results: dict[str, Node] = field(default_factory=dict)  # the op's, and temporaries
    updates: dict[str, Node] = field(default_factory=dict)  # of the states
    images: dict[Node, Node] = field(default_factory=dict)  # what the step's nodes are here


def cut(op: Op, results: Mapping[str, Node], updates: Mapping[str, Node], length: Node) -> list[Cut]:
    """The stages in the order in which they run. `length` is the row's."""
    roots = [*results.values(), *updates.values()]
    axes, worth = variation(op, roots), _worth_a_stage(op, roots, length)
    pending: dict[Extent, Cut] = {}

    def stage(axes: Names, spans_row: bool = True) -> Cut:
        return pending.setdefault(Extent(axes, spans_row), Cut(Extent(axes, spans_row)))

    for name, value in results.items():
        stage(outer_axes(op, name)).results[name] = value
    for name, value in updates.items():
        stage(outer_axes(op, name)).updates[name] = value

    cuts: list[Cut] = []
    temporaries: dict[Node, Node] = {}
    while pending:  # a stage is complete once those with more axes are done
        last = pending.pop(max(pending, key=lambda extent: len(extent.axes)))
        own = [*last.results.values(), *last.updates.values()]
        narrower = {node for node in worth if axes[node] < last.extent.axes}
        imported = [node for node in walk(own, narrower) if node in narrower]
        for node in (node for node in imported if node not in temporaries):
            name = f"_{len(temporaries) + 1}"
            temporaries[node] = leaf(Opcode.INPUT, name, node.axes._replace(rows=True))
            spans_row = not op.row or any(step.op in _ALONG_ROW for step in walk([node]))
            stage(axes[node], spans_row).results[name] = node
        last.images = substitute(own, {node: temporaries[node] for node in imported})
        last.results = {name: last.images[node] for name, node in last.results.items()}
        last.updates = {name: last.images[node] for name, node in last.updates.items()}
        cuts.insert(0, last)
    return cuts


def _worth_a_stage(op: Op, roots: list[Node], length: Node) -> set[Node]:
    """The numbers that depend on a state, a reduction or a costly function.

    Beside the work along a row, a function that is called once for the row costs too little.
    """
    found: set[Node] = set()
    for node in walk(roots):
        is_heavy = is_costly(node) and (node.length if op.row else node.axes.rows)
        if is_heavy or node.op in (Opcode.STATE, *REDUCTIONS) or not found.isdisjoint(node.args):
            found.add(node)
    return {node for node in found if node.dtype is DType.REAL and node.length in (None, length)}
