"""The graph of a traced function: steps of a formula, over the tensors that PyTorch holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from . import origins
from .axes import Axis, Dim, Dims, Size, flat, keep_apart, resolved, size_of


@dataclass(eq=False)
class Array:
    """A tensor outside the kernels: an argument, or what a call of PyTorch's or an earlier op gives."""

    shape: Sequence[Size]
    dtype: torch.dtype
    device: torch.device
    name: str = ""
    function: Callable[..., Any] | None = None
    args: Sequence[Any] = ()  # arrays, numbers, lists of them, dtypes and the like
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    stage: Sequence[Value] = ()  # the values that are computed together, of which it is one
    index: int = 0  # in its stage
    position: float = math.inf  # among the function's inputs
    requires_grad: bool = False  # of an input
    is_in_order: bool = False  # of an input: its dims lie in memory as those of a contiguous tensor do
    constant: torch.Tensor | None = None

    def view(self, shape: Sequence[Size], function: Callable[..., Any], *args: Any) -> Array:
        return Array(
            shape, self.dtype, self.device, self.name, function, (self, *args), position=self.position
        )


@dataclass(eq=False, kw_only=True)
class Node:
    """An elementwise step."""

    dtype: torch.dtype
    form: str = ""  # in the formula language, with a, b, c and so on for the arguments
    args: tuple[Node, ...] = ()
    name: str = ""
    needs_float64: bool = False  # it works on integers that float32 may not hold
    origin: origins.Origin = field(default_factory=origins.current.get)


@dataclass(eq=False, kw_only=True)
class Number(Node):
    value: Any
    is_param: bool


@dataclass(eq=False, kw_only=True)
class Leaf(Node):
    array: Array
    dims: Dims


@dataclass(eq=False, kw_only=True)
class Along(Node):
    """A step along a row. It uses up a dim of each of its first arguments, and may give a new one."""

    sources: Dims
    target: Dim = ()
    dims: Dims  # of the first argument
    is_part: bool = False  # it takes or joins parts, so its dims may differ in size
    bounds: tuple[Size, Size, Size] | None = None  # of a slice
    share: tuple[int, int] | None = None  # of a slice that is one of equal parts: their number, and its index
    last_axis_form: str = ""  # a better form, for an op that runs along the last axis
    index_kind: str = ""  # the kind of input that its second argument should be
    loss: str = ""  # "sum" or "mean", if it is that of all elements. A second argument says which to ignore.

    @property
    def row(self) -> Dim:
        return tuple(dict.fromkeys(flat([*self.sources, self.target])))


@dataclass(eq=False, kw_only=True)
class Product(Along):
    """`linear` of two leaves. Its sources are the dims that it sums over, and its target is the row."""

    @property
    def row(self) -> Dim:
        return resolved(self.target)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the traced function. Its node does not vary along the dims that were expanded."""

    node: Node
    dims: Dims
    dtype: torch.dtype
    device: torch.device
    array: Array | None = None  # if PyTorch can make it from the arguments, with no kernel of ours
    order: tuple[int, ...] | None = None  # of a result: its dims as they should lie in memory, slowest first

    def __post_init__(self) -> None:
        keep_apart(flat(self.dims))

    @property
    def shape(self) -> list[Size]:
        return [*map(size_of, self.dims)]

    def viewed(self, dims: Iterable[Dim]) -> Value:
        return Value(self.node, tuple(dims), self.dtype, self.device)


def argument_name(index: int) -> str:
    """What a form calls its argument."""
    return chr(ord("a") + index) if index < 26 else f"a{index}"


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """Each node after its arguments. Those of a node at which it stops are left out."""
    order: dict[Node, None] = {}
    pending = [(root, False) for root in reversed([*roots])]
    while pending:
        node, is_ready = pending.pop()
        if is_ready or stop(node):
            order.setdefault(node)
        elif node not in order:
            pending += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return [*order]


def row_steps(roots: Sequence[Node]) -> list[Along]:
    """The steps that need a row. A slice does not, since the inputs can be sliced instead."""
    return [node for node in walk(roots) if isinstance(node, Along) and node.bounds is None]


def free_axes(roots: Iterable[Node]) -> dict[Node, set[Axis]]:
    """The axes that each node varies along."""
    found: dict[Node, set[Axis]] = {}
    for node in walk(roots):
        axes = {*flat(node.dims)} if isinstance(node, Leaf) else set()
        sources = node.sources if isinstance(node, Along) else ()
        for index, arg in enumerate(node.args):
            axes |= found[arg].difference(flat(sources[index : index + 1]))
        found[node] = axes.union(resolved(node.target)) if isinstance(node, Along) else axes
    return found


def rewritten(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    new = {**replacements}
    for node in walk(roots, replacements.__contains__):
        if node not in new:
            args = tuple(new[arg] for arg in node.args)
            new[node] = node if args == node.args else replace(node, args=args)
    return [new[root] for root in roots]
