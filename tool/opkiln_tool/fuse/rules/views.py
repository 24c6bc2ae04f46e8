"""Views, which only rename axes, and the operations that take or join parts of a dim."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...schema import limits
from .. import origins, private
from ..axes import Dim, Dims, Size, holds, identify, new_dim, new_part, regrouped, resolved, size_of
from ..nodes import Along, Value, argument_name
from ..origins import FuseError
from ..values import array_of, leaf, literal, number, spread, step, unrounded
from .elementwise import cast

_FEW = 8  # elements of a dim, such as a layer's coefficients, that are best taken apart in one call


def _with(dims: Dims, index: int, dim: Dim) -> Dims:
    index %= len(dims)
    return (*dims[:index], dim, *dims[index + 1 :])


def reshaped(x: Value, shape: Sequence[Size]) -> Value:
    dims = regrouped(x.dims, shape)
    if dims is None:
        stored = array_of(x if x.array else replace(x, dtype=unrounded(x.dtype)))
        return replace(leaf(stored.view(shape, torch.reshape, [*shape])), dtype=x.dtype, array=None)
    return _interleaved(x, dims) or x.viewed(dims)


def _interleaved(x: Value, dims: Dims) -> Value | None:
    """`stack([a, b], -1).flatten(-2)`, which would otherwise make rows of two elements."""
    node = x.node
    if not (isinstance(node, Along) and node.form == "concat(a, b)" and not any(node.sources)):
        return None
    for index, dim in enumerate(dims):
        if len(dim) == 2 and resolved(dim[1:]) == resolved(node.target):
            target = new_dim(size_of(dim))
            joined = replace(node, form="interleave(a, b)", sources=(dim[:1], dim[:1]), target=target)
            joined.dims = _with(dims, index, dim[:1])
            return Value(joined, _with(dims, index, target), x.dtype, x.device)
    return None


def _expand(like: torch.Tensor, x: Value, *options: Any) -> Value:
    dims = ((),) * (like.ndim - len(x.dims)) + x.dims
    return x.viewed(dim or new_dim(size) for dim, size in zip(dims, like.shape, strict=True))


def _broadcast_in_dim(like: torch.Tensor, x: Value, shape: Any, places: Sequence[int]) -> Value:
    dims = dict(zip(places, x.dims, strict=True))
    return _expand(like, x.viewed(dims.get(index, ()) for index in range(like.ndim)))


def _transpose(like: object, x: Value, first: Any = 0, second: int = -1) -> Value:
    if isinstance(first, Sequence):
        return x.viewed(x.dims[index] for index in first)
    return x.viewed(_with(_with(x.dims, first, x.dims[second]), second, x.dims[first]) if x.dims else ())


def sliced(x: Value, index: int, start: Size, stop: Size, stride: Size, length: Size) -> Value:
    """`start` and `stop` are as in Python, and `length` is what they leave."""
    source = x.dims[index]
    if holds(length == size_of(source)):
        return x.viewed(x.dims)
    if not source:
        return x.viewed(_with(x.dims, index, new_dim(0)))
    stop = None if type(stop) is int and stop >= sys.maxsize else stop
    start = None if type(start) is int and start == 0 else start
    ends = {
        letter: number(end, name)
        for letter, name, end in [("b", "start", start), ("c", "stop", stop)]
        if end is not None
    }
    stride = int(stride)
    form = f"a[{'b' * ('b' in ends)}:{'c' * ('c' in ends)}{f':{stride}' * (stride != 1)}]"
    args = [ends.get(letter) or literal(0) for letter in "bc"]
    given = origins.current.get().numbers
    is_literal = all(not end.is_param and end.value in given for end in ends.values())
    is_element = holds(length == 1)
    share = None
    if stride == 1 and (holds(size_of(source) <= _FEW) if is_element else not is_literal):
        share = _equal_part(size_of(source), start or 0, length)
    if share and not is_element:
        form, args = "split(a, {})[{}]".format(*share), []
    x, target = spread(x, [index % len(x.dims)]), new_part(source, length)
    node = Along(
        dtype=x.dtype,
        form=form,
        args=(x.node, *args),
        sources=(source,),
        target=target,
        dims=x.dims,
        is_part=True,
        bounds=(start, stop, stride),
        share=share,
    )
    return Value(node, _with(x.dims, index, target), x.dtype, x.device)


def _equal_part(size: Size, start: Size, length: Size) -> tuple[int, int] | None:
    """The number of parts and the index of this one, if the slice is a fixed share of its dim."""
    whole, first, part = map(private.hint, (size, start, length))
    if not part or first < 0 or whole % part or first % part or whole // part > limits.SPLIT_PARTS:
        return None
    count, index = whole // part, first // part
    if not private.symbols(start) | private.symbols(length) <= private.symbols(size):
        return None
    return (count, index) if holds(length * count == size) and holds(start == length * index) else None


def _slice(like: torch.Tensor, x: Value, index: int, start: Size, stop: Size, stride: Size) -> Value:
    return sliced(x, index, start, stop, stride, like.shape[index])


def _select(like: torch.Tensor, x: Value, index: int, position: Size) -> Value:
    part = sliced(x, index, position, None if holds(position == -1) else position + 1, 1, 1)
    return part.viewed(dim for at, dim in enumerate(part.dims) if at != index % len(x.dims))


def joined(parts: Sequence[Value], index: int) -> Value:
    first = parts[0]
    for part in parts[1:]:
        for at, (ours, theirs) in enumerate(zip(first.dims, part.dims, strict=True)):
            if at != index % len(first.dims):
                identify(ours, theirs)
    if len(parts) == 1:
        return first.viewed(first.dims)
    sources = tuple(part.dims[index] for part in parts)
    target = new_dim(sum(map(size_of, sources)))
    form = f"concat({', '.join(map(argument_name, range(len(parts))))})"
    args = tuple(
        spread(part, [index % len(part.dims)]).node if part.dims[index] else part.node for part in parts
    )
    node = Along(
        dtype=first.dtype, form=form, args=args, sources=sources, target=target, dims=first.dims, is_part=True
    )
    return Value(node, _with(first.dims, index, target), first.dtype, first.device)


def _cat(like: torch.Tensor, parts: Sequence[Value], index: int) -> Value:
    parts = [cast(like, part) for part in parts if len(part.dims) == like.ndim]
    return joined([part for part in parts if not holds(part.shape[index] == 0)] or parts[:1], index)


def slice_scatter(old: Value, new: Value, index: int, start: Size, stop: Size, stride: Size) -> Value:
    """`old`, with that slice replaced."""
    size, length = old.shape[index], new.shape[index]
    if holds(length == 0):
        return old
    start = 0 if start is None else start
    if holds(start < 0):
        start = start + size if holds(start + size > 0) else 0
    if holds(stride == 1) or holds(length == 1):
        before = sliced(old, index, 0, start, 1, start)
        after = sliced(old, index, start + length, None, 1, size - start - length)
        return joined([part for part in (before, new, after) if not holds(part.shape[index] == 0)], index)
    if holds(stride == 2) and holds(length * 2 == size):
        parts = [sliced(old, index, 1 - int(start), None, 2, length), new][:: 1 if int(start) else -1]
        identify(parts[0].dims[index], parts[1].dims[index])
        both = joined(parts, index)
        return replace(both, node=replace(both.node, form="interleave(a, b)"))
    raise FuseError("a formula can write to a run of elements, or to every other one, and to no other slice")


def _reshape(like: torch.Tensor, x: Value, *options: Any) -> Value:
    return reshaped(x, like.shape)


RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "alias", "squeeze", "unsqueeze")
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(["permute", "transpose", "t"], _transpose),
    "expand": _expand,
    "prims::broadcast_in_dim": _broadcast_in_dim,
    "detach": lambda like, x: step("stop_gradient(a)", x),
    "slice": _slice,
    "select": _select,
    "cat": _cat,
    "slice_scatter": lambda like, *args: slice_scatter(*args),
}


def written_through(name: str, old: Value, new: Value, *args: Any) -> Value:
    """`old` after `new` is written to the view of it that this operation made."""
    if name in RESHAPES:
        return reshaped(new, old.shape)
    if RULES[name] is _transpose:
        if args and isinstance(args[0], Sequence):
            args = (sorted(range(len(old.dims)), key=lambda at: args[0][at] % len(old.dims)),)
        return _transpose(None, new, *args)
    if name == "slice":
        return slice_scatter(old, new, *args)
    if name == "select":
        index = args[0] % len(old.dims)
        return slice_scatter(
            old, new.viewed((*new.dims[:index], (), *new.dims[index:])), index, args[1], None, 1
        )
    raise FuseError(f"it writes through `{name}`; compute a new tensor instead")
