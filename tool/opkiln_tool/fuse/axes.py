"""The axes that a function's tensors run along.

A dim of a tensor is a tuple of axes: none if its size is 1, and several if a view merged them. Dims that meet
in an operation are identified, and a view that cuts a dim splits its axis. So no view moves any data: at the
end, each input is viewed along the axes that are left.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from torch.fx.experimental.symbolic_shapes import guard_or_false

from .origins import FuseError

Size: TypeAlias = Any  # an int or a SymInt
holds = guard_or_false  # whether a comparison of sizes is true. Dynamo then guards the outcome.


class Axis:
    def __init__(self, size: Size) -> None:
        self.size = size
        self.became: Dim = ()  # the axis that it was identified with, or those that it was split into
        self.beside: set[Axis] = set()  # those that lie with it in one tensor


Dim: TypeAlias = tuple[Axis, ...]
Dims: TypeAlias = tuple[Dim, ...]


def resolved(axes: Iterable[Axis]) -> Dim:
    return tuple(final for axis in axes for final in (resolved(axis.became) or (axis,)))


def flat(dims: Iterable[Dim]) -> Dim:
    return resolved(axis for dim in dims for axis in dim)


def size_of(dim: Dim) -> Size:
    return math.prod([axis.size for axis in dim[1:]], start=dim[0].size) if dim else 1


def new_dim(size: Size) -> Dim:
    return () if holds(size == 1) else (Axis(size),)


def keep_apart(axes: Dim) -> None:
    """Notes that these lie in one tensor, and so can never be one axis."""
    for axis in axes:
        axis.beside.update(other for other in axes if other is not axis)


def new_part(source: Dim, size: Size) -> Dim:
    """The dim of a slice. The inputs may be sliced in its place, and it then lies beside their other axes."""
    target = new_dim(size)
    for other in resolved(other for axis in resolved(source) for other in axis.beside):
        keep_apart(() if other in resolved(source) else (*target, other))
    return target


def are_apart(first: Axis, second: Axis) -> bool:
    return second in resolved(first.beside)


def identify(first: Dim, second: Dim) -> None:
    """Makes one dim of two that have one size."""
    left, right = resolved(first), resolved(second)
    while left and right:
        a, b = left[0], right[0]
        if len(left) == len(right) == 1 or holds(a.size == b.size):
            _merge(a, b)
            left, right = left[1:], right[1:]
        elif not (_split_off(a, b.size) or _split_off(b, a.size)):
            raise FuseError(
                "its operands are views that cut one dim in two ways; reshape one of them outside"
            )
        left, right = resolved(left), resolved(right)


def identify_if_possible(first: Dim, second: Dim) -> bool:
    """For axes that nothing ties together, such as one that a sum has used up, and one of the result."""
    first, second = resolved(first), resolved(second)
    if len(first) != len(second):
        return False
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if a is not b]
    if any(are_apart(a, b) for a, b in pairs) or not all(holds(a.size == b.size) for a, b in pairs):
        return False
    identify(first, second)
    return True


def regrouped(dims: Dims, shape: Sequence[Size]) -> Dims | None:
    """The dims of a reshaped tensor, or None if its axes do not divide so, as from (2, 3) to (3, 2)."""
    axes, result = [*flat(dims)], [()] * len(shape)
    wanted = [index for index, size in enumerate(shape) if not holds(size == 1)]
    found: dict[int, Dim] = {}
    while wanted and axes and holds(axes[-1].size == shape[wanted[-1]]):
        found[wanted.pop()] = (axes.pop(),)
    if len(axes) == 1 and wanted:
        axes = [*_split(axes[0], [shape[index] for index in wanted])]
    for index in wanted:
        dim = tuple(axes) if index == wanted[-1] else _leading(axes, shape[index])
        if not dim or not holds(size_of(dim) == shape[index]):
            return None
        found[index], axes = dim, [*resolved(axes)][len(dim) :]
    return None if axes else tuple(found.get(index, dim) for index, dim in enumerate(result))


def _leading(axes: Sequence[Axis], size: Size) -> Dim:
    """The first axes that make up that size, the last of them split if need be."""
    for count, axis in enumerate(axes):
        if holds(axis.size == size) or _split_off(axis, size):
            return (*axes[:count], resolved([axis])[0])
        if not _divides(axis.size, size):
            break
        size //= axis.size
    return ()


def _divides(part: Size, whole: Size) -> bool:
    return holds(part > 0) and holds(whole > 0) and holds(whole % part == 0)


def _split_off(axis: Axis, size: Size) -> bool:
    return _divides(size, axis.size) and bool(_split(axis, [size, axis.size // size]))


def _split(axis: Axis, sizes: Sequence[Size]) -> Dim:
    axis.became = tuple(map(Axis, sizes))
    for part in axis.became:
        part.beside.update(axis.beside)
    keep_apart(axis.became)
    return axis.became


def _merge(kept: Axis, other: Axis) -> None:
    if are_apart(kept, other):
        raise FuseError(
            "it pairs different elements of one computed tensor, as y + y.T does; "
            "compute that tensor once for each use, or outside"
        )
    if kept is not other:
        other.became = (kept,)
        kept.beside |= other.beside
