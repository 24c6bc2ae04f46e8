"""Finds the row of the one op that computes some values, and the space that it runs over."""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations, filterfalse

import torch

from ..schema import limits
from .axes import Axis, Dim, Dims, are_apart, flat, identify_if_possible, resolved, size_of
from .nodes import Along, Leaf, Node, Product, Value, free_axes, rewritten, row_steps, walk
from .origins import FuseError

_SECOND_ROW = "it runs along other dims than {}, and a kernel has one row; fuse the two parts separately"
_NOT_A_LOSS = (
    "a matrix product fuses only into one value for each of its rows, as in a loss; compute it outside"
)


class TwoRowsError(FuseError):
    """No one op computes these values, though several may."""


class Layout:
    """In an op with parts, all the axes in `row` lie at one place of the space, each with its own size."""

    def __init__(self, values: Sequence[Value]) -> None:
        roots, self.values = [value.node for value in values], [*values]
        _identify_repeated_inputs(roots)
        roots = _with_slices_only_if(_fits_a_formula, roots)
        self._row = _row(roots)
        roots = _with_slices_only_if(self._is_along_row, roots)
        self.values = [replace(value, node=root) for value, root in zip(values, roots, strict=True)]
        self.steps = [node for node in walk(roots) if isinstance(node, Along)]
        self.has_parts = any(node.is_part for node in self.steps)
        self._check_steps()
        for value in self.values:
            self._fit(value)
        if len({frozenset(flat(value.dims)).difference(self.row) for value in values}) > 1:
            raise TwoRowsError("its results have different shapes")

    @property
    def row(self) -> Dim:
        """Laying out another op may yet identify its axes with others."""
        return tuple(dict.fromkeys(resolved(self._row)))

    def is_per_row(self, value: Value) -> bool:
        return bool(self.row) and {*self.row}.isdisjoint(flat(value.dims))

    def space(self) -> Dims:
        """One dim for each axis, and for each dim of size 1, so that most operands need no view."""
        wide = [value for value in self.values if not self.is_per_row(value)]
        if not wide:
            dims = self.steps[0].dims
        elif self.row and wide[0].order:  # the result of an op along a row is contiguous
            dims = tuple(wide[0].dims[index] for index in wide[0].order)
        else:
            dims = wide[0].dims
        needed = dict.fromkeys([*flat(self.values[0].dims), *self.row])
        space: list[Dim] = []
        for dim in dims:
            kept: list[Dim] = [(axis,) for axis in resolved(dim) if axis in needed]
            space += kept or [()]
        leaves = [node for node in walk(value.node for value in self.values) if isinstance(node, Leaf)]
        if not any(len(leaf.dims) == len(space) for leaf in leaves) and not wide:
            space = [*filter(None, space)]
        placed = {*flat(space)}
        if self.has_parts:
            placed.update(self.row if placed.intersection(self.row) else self.row[1:])
        space = [*((axis,) for axis in needed if axis not in placed), *space]
        for row in self._counted_rows():
            ordered = iter(row)
            space = [(next(ordered),) if {*dim} & {*row} else dim for dim in space]
        return tuple(space)

    def _counted_rows(self) -> set[Dim]:
        """A position in a row of several axes depends on their order."""
        counting = [node for node in self.steps if node.index_kind or re.search(r"\barg(max|min)", node.form)]
        return {node.row for node in counting if len(node.row) > 1 and not self.has_parts}

    def _is_along_row(self, part: Along) -> bool:
        whole = [node for node in row_steps([value.node for value in self.values]) if not node.is_part]
        return {*part.row} <= {*self.row} and all(len(node.row) == 1 for node in whole)

    def _check_steps(self) -> None:
        for node in self.steps:
            first = self.steps[0]
            if self.has_parts:
                dims = [node.target] if isinstance(node, Product) else [*node.sources, node.target]
                fits = all(len(resolved(dim)) < 2 for dim in dims) and not any(
                    are_apart(ours, theirs) for ours in node.row for theirs in self.row
                )
            else:
                fits = {*node.row} == {*first.row} and len(self._counted_rows()) < 2
            if isinstance(node, Product) and not (fits and len(node.row) == 1):
                raise TwoRowsError(_NOT_A_LOSS, node.origin)
            if not fits:
                other = next((step for step in self.steps if step.row != node.row), first)
                raise TwoRowsError(_SECOND_ROW.format(other.origin.operation), node.origin)

    def _fit(self, value: Value) -> None:
        """A result has the whole row, or none of it and then no axis that the row's steps lack."""
        row, axes = self.row, flat(value.dims)
        free = free_axes([value.node])
        steps = [node for node in free if isinstance(node, Along)]
        if steps and {*row}.isdisjoint(axes):
            others = [axis for axis in axes if not any(axis in free[node] for node in steps)]
            if others and self.has_parts and not any(are_apart(others[-1], axis) for axis in row):
                self._row += (others[-1],)
            elif others and not identify_if_possible(row, tuple(others[-len(row) :])):
                raise TwoRowsError(_SECOND_ROW.format("the result"), steps[-1].origin)
        elif not self.has_parts and {*row} & {*axes} not in ({*row}, set()):
            raise TwoRowsError(_SECOND_ROW.format("the result"), self.steps[-1].origin)
        gathered = flat(node.target for node in self.steps if node.index_kind == "indices")
        for node in self.steps:
            if isinstance(node, Product) and not {*self.row}.difference(gathered).isdisjoint(
                flat(value.dims)
            ):
                raise TwoRowsError(_NOT_A_LOSS, node.origin)


def _identify_repeated_inputs(roots: Sequence[Node]) -> None:
    """The uses of an input share their axes where they can, so that the kernel reads it once."""
    leaves = [node for node in walk(roots) if isinstance(node, Leaf)]
    for first, second in combinations(leaves, 2):
        if first.array is second.array:
            for ours, theirs in zip(first.dims, second.dims, strict=True):
                identify_if_possible(ours, theirs)


def _slices(roots: Sequence[Node]) -> list[Along]:
    return [node for node in walk(roots) if isinstance(node, Along) and node.bounds is not None]


def _fits_a_formula(part: Along) -> bool:
    assert part.bounds
    return len(flat(part.sources)) == 1 >= len(resolved(part.target)) and part.bounds[2] <= limits.SLICE_STEP


def _row(roots: Sequence[Node]) -> Dim:
    """The axes of the steps along a row, and of the slices that are tied to those."""
    steps, slices = row_steps(roots), _slices(roots)
    whole = [node for node in steps if not node.is_part]
    for node in whole[1:]:
        identify_if_possible(whole[0].row, node.row)
    if not steps:
        # A kernel that takes the parts itself writes one gradient, where PyTorch would add up several.
        steps = [
            node
            for node in slices
            if node.target and (node.form.startswith("split") or flat(node.sources) == flat(node.dims)[-1:])
        ][:1]
    row = {axis: None for node in steps for axis in node.row}
    if any(len(node.row) > 1 for node in whole):  # an op with parts has a row of one axis
        return tuple(row)
    while tied := [axis for node in slices if row.keys() & node.row for axis in node.row if axis not in row]:
        row.update(dict.fromkeys(tied))
    return tuple(row)


def _with_slices_only_if(is_kept: Callable[[Along], bool], roots: list[Node]) -> list[Node]:
    while part := next(filterfalse(is_kept, _slices(roots)), None):
        roots = rewritten(roots, {part: _sliced_at_inputs(part)})
    return roots


def _sliced_at_inputs(part: Along) -> Node:
    """The slice's value, computed from slices of the inputs."""
    source, free = flat(part.sources), free_axes(part.args[:1])
    new: dict[Node, Node] = {}
    for node in walk(part.args[:1], lambda node: free[node].isdisjoint(source)):
        if free[node].isdisjoint(source):
            new[node] = node
        elif isinstance(node, Leaf):
            new[node] = _sliced_leaf(node, part)
        elif not isinstance(node, Along):
            new[node] = replace(node, args=tuple(new[arg] for arg in node.args))
        elif isinstance(node, Product) or {*source}.isdisjoint(resolved(node.target)):
            *dims, target = _renamed((*node.dims, node.target), source, part.target)
            new[node] = replace(
                node, args=tuple(new[arg] for arg in node.args), dims=tuple(dims), target=target
            )
        elif node.bounds:
            new[node] = _sliced_at_inputs(replace(part, args=(_sliced_at_inputs(node),)))
        else:
            raise FuseError(_SECOND_ROW.format(node.origin.operation), part.origin)
    return new[part.args[0]]


def _renamed(dims: Dims, source: Dim, target: Dim) -> Dims:
    names: dict[Axis, Dim] = {**dict.fromkeys(source, ()), source[0]: target}
    return tuple(flat(names.get(axis, (axis,)) for axis in resolved(dim)) for dim in dims)


def _sliced_leaf(leaf: Leaf, part: Along) -> Leaf:
    source, array, dims = flat(part.sources), leaf.array, [*map(resolved, leaf.dims)]
    if source not in dims:
        axes = flat(dims)
        first = axes.index(source[0]) if source[0] in axes else 0
        if axes[first : first + len(source)] != source:
            raise FuseError(
                "it slices a dim that a view merged from several; slice before the view", part.origin
            )
        dims = [
            *((axis,) for axis in axes[:first]),
            source,
            *((axis,) for axis in axes[first + len(source) :]),
        ]
        shape = [*map(size_of, dims)]
        array = array.view(shape, torch.reshape, shape)
    index = dims.index(source)
    dims[index] = part.target
    assert part.bounds
    shape = [*map(size_of, dims)]
    if part.share:  # its backward joins the parts' gradients, where those of slices are padded and added up
        array = array.view(shape, torch.chunk, part.share[0], index).view(
            shape, operator.getitem, part.share[1]
        )
    else:
        array = array.view(shape, torch.ops.aten.slice.Tensor, index, *part.bounds)
    return replace(leaf, array=array, dims=tuple(dims))
