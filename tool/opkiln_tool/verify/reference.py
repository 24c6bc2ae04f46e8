"""A formula's values and gradients in any arithmetic, from the primitives' references alone."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

import numpy as np

from ..graph.derive import Flow, apply_written, live_leaf
from ..graph.movement import Window, source_length, windows_of
from ..graph.nodes import BY_INDEX, COMPARISONS, MOVEMENTS, REDUCTIONS, WIDTH, DType, Node, walk
from ..graph.opcodes import Opcode
from ..graph.primitives import PRIMITIVES
from ..graph.recurrence import ROW
from .arithmetic import Arithmetic, Array
from .draws import draws
from .lengths import Lengths

# Steps whose results jump, as a condition's does.
JUMPS = {Opcode.SIGN, Opcode.FLOOR, Opcode.ROUND, Opcode.FLOOR_DIVIDE, Opcode.ROUND_TO_BITS}
_ROUND_NOTHING = JUMPS | {Opcode.NEG, Opcode.ABS, Opcode.STOP_GRADIENT}
_ROUND_NOTHING |= {Opcode.MINIMUM, Opcode.MAXIMUM, Opcode.CLIP}
_ROUND_ONCE = {Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.DIV, Opcode.SQRT, Opcode.MOD}
_FUNCTION_ERROR = 3  # of the other functions, in roundings
_LOGIC = {Opcode.AND: np.logical_and, Opcode.OR: np.logical_or, Opcode.NOT: np.logical_not}

Part = tuple[Node, Array, Array]  # an argument, its gradient, and where that is live


def sum_to(values: Array, shape: Sequence[int]) -> Array:
    """Undoes broadcasting."""
    padded = (1,) * (values.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, size in enumerate(padded) if size != values.shape[axis])
    return (values.sum(axes, keepdims=True) if axes else values).reshape(shape)


class Evaluation:
    """One pass over a graph. `leaves` has each input and param by name; rows lie along the last axis.

    An op that takes parts of rows needs its `lengths`. `indices` are those of the elements, or of the
    rows, in their call, if these are only some of them.
    """

    def __init__(
        self,
        m: Arithmetic,
        leaves: Mapping[str, Array],
        shape: tuple[int, ...],
        lengths: Mapping[str, float] | None = None,
        indices: Array = None,
    ) -> None:
        self.m, self._leaves, self._shape, self._indices = m, leaves, shape, indices
        self._given = lengths
        self._lengths = Lengths({WIDTH.value: shape[-1], ROW.value: shape[-1], **(lengths or {})})
        self._values: dict[Node, Array] = {}
        self._derivatives: dict[Node, Sequence[Array]] = {}
        self.indeterminate: Array = np.False_  # where some step was 0 times infinity

    def value(self, root: Node) -> Array:
        for node in walk([root], self._values):
            if node not in self._values:
                args = [self._values[arg] for arg in node.args]
                self._values[node] = self._step(node, args) if args else self._leaf(node)
        return self._values[root]

    def shape(self, length: Node | None) -> tuple[int, ...]:
        return (*self._shape[:-1], self._lengths[length])

    def widened(self, values: Array, length: Node | None) -> Array:
        return np.broadcast_to(values, self.shape(length))

    def _leaf(self, node: Node) -> Array:
        cast, ones = self.m.cast, (1,) * len(self._shape)
        match node.op:
            case Opcode.TRUTH:
                return np.full(ones, node.value)
            case Opcode.CONST:
                return cast(np.full(ones, node.value))
            case Opcode.WIDTH | Opcode.SIZE:
                return cast(np.full(ones, float(self._lengths[node if node is WIDTH else node.value])))
            case Opcode.POSITION:
                return self.widened(cast(np.arange(float(self._lengths[node.length]))), node.length)
            case Opcode.RANDOM:
                shape = self.shape(node.length)
                starts = np.zeros((1, 1), int) if self._indices is None else self._indices.reshape(-1, 1)
                count = math.prod(shape) // len(starts)
                indices = starts * count + np.arange(count)
                return cast(draws(indices, node.value).reshape(shape))
        values = cast(self._leaves[node.value])
        return values.reshape(ones) if node.is_uniform else self.widened(values, node.length)

    def _step(self, node: Node, args: list[Array]) -> Array:
        op, first = node.op, args[0]
        if op in COMPARISONS:
            return COMPARISONS[op](*args)
        if op in _LOGIC:
            return _LOGIC[op](*args)
        if op in REDUCTIONS:
            return self._reduce(node, self.widened(first, node.value))
        if op in MOVEMENTS:
            return self._move(node, [self.widened(a, source_length(node, k)) for k, a in enumerate(args)])
        match op:
            case Opcode.WHERE:
                return np.where(*args)
            case Opcode.CUSTOM_VJP:
                return self.widened(first, node.length)
            case Opcode.PICKED:
                return first == np.arange(self._lengths[node.length])
            case Opcode.IN_ROW:
                return (first >= 0) & (first < self._lengths[node.value])
            case Opcode.EXACT | Opcode.REAL | Opcode.WHOLE:
                self._derivatives[node] = (None,)
                return first
        return self._primitive(node, args)

    def _primitive(self, node: Node, args: list[Array]) -> Array:
        m, reference = self.m, PRIMITIVES[node.op].reference
        assert reference, node.op
        value, *self._derivatives[node] = reference(m, *args)
        if node.op == Opcode.MUL and not self._given and (lost := m.isnan(value)).any():
            self.indeterminate = self.indeterminate | lost & ~m.isnan(args[0]) & ~m.isnan(args[1])
        is_count = node.dtype is DType.EXACT or (node.dtype is DType.WHOLE and not node.is_uniform)
        if node.op in _ROUND_NOTHING or is_count:
            return value
        return m.rounded(value, 1 if node.op in _ROUND_ONCE else _FUNCTION_ERROR)

    def _reduce(self, node: Node, rows: Array) -> Array:
        m = self.m
        if node.op == Opcode.SUM:
            self._derivatives[node] = (m.cast(np.ones(rows.shape)),)
            return m.rounded(m.cast(np.ascontiguousarray(rows).sum(-1, keepdims=True)))
        identity = -math.inf if node.op == Opcode.MAX else math.inf
        extreme = getattr(rows, node.op)(-1, keepdims=True, initial=identity)
        tied = m.where(rows == extreme, 1, 0)
        self._derivatives[node] = (m.div(tied, tied.sum(-1, keepdims=True)),)
        return m.where(m.isnan(rows).any(-1, keepdims=True), np.nan, extreme)

    def _move(self, node: Node, rows: list[Array]) -> Array:
        if node.op == Opcode.FOLD:
            return sum_to(rows[0], self.shape(node.length))
        if node.op in BY_INDEX:
            return self._by_index(node.op, rows[0], node)
        if node.op == Opcode.TAKE:
            return rows[0][..., self._lengths.positions(node.value)]
        return self._put(rows, windows_of(node))

    def _by_index(self, op: Opcode, values: Array, node: Node) -> Array:
        """Gathers or scatters at the node's indices. One that is out of range is left out of a scatter."""
        indices = self.widened(self.value(node.args[1]), node.args[1].length).astype(np.float64)
        inside = (indices >= 0) & (indices < self._lengths[node.value])
        places = (*np.indices(indices.shape)[:-1], np.where(inside, indices, 0).astype(np.int64))
        if op == Opcode.GATHER:
            return values[places]
        sums = self._zeros(values, node.value)
        np.add.at(sums, tuple(axis[inside] for axis in places), values[inside])
        return sums

    def _zeros(self, like: Array, length: Node) -> Array:
        shape = self.shape(length)
        return np.zeros(shape, bool) if like.dtype == bool else self.m.cast(np.zeros(shape))

    def _put(self, parts: Sequence[Array], windows: Sequence[Window]) -> Array:
        whole = self._zeros(parts[0], windows[0].whole)
        for part, window in zip(parts, windows, strict=True):
            whole[..., self._lengths.positions(window)] = part
        return whole

    def gradients(self, seeds: Sequence[tuple[Node, Array]], inputs: Sequence[Node]) -> list[Array]:
        """Reverse mode. Each gradient goes with a mask, so that a branch that is not taken adds nothing."""
        m = self.m
        order = walk(root for root, _ in seeds)
        active = set(inputs)
        for node in order:
            if not (node.is_condition or active.isdisjoint(node.args)):
                active.add(node)
        arriving: dict[Node, list[tuple[Array, Array]]] = {node: [] for node in active}

        def send(node: Node, gradient: Array, live: Array) -> None:
            if node in active:
                shape = self.value(node).shape
                gradient, live, _ = np.broadcast_arrays(gradient, live, self.value(node))
                masked = gradient if live.all() else m.where(live, gradient, 0)
                arriving[node].append((sum_to(masked, shape), sum_to(live, shape) > 0))

        def total(node: Node) -> tuple[Array, Array]:
            gradients, masks = zip(*arriving[node], strict=True)
            return reduce(np.add, gradients), reduce(np.logical_or, masks)

        for root, grad in seeds:
            send(root, grad, np.True_)
        for node in reversed(order):
            if node.args and arriving.get(node):
                for part in self._backward(node, *total(node), active):
                    send(*part)
        return [
            total(node)[0] if arriving[node] else m.cast(np.zeros(self.shape(node.length))) for node in inputs
        ]

    def _backward(self, node: Node, gradient: Array, live: Array, active: set[Node]) -> Iterator[Part]:
        match node.op:
            case Opcode.WHERE:
                condition = self.value(node.args[0])
                yield node.args[1], gradient, live & condition
                yield node.args[2], gradient, live & ~condition
            case Opcode.CUSTOM_VJP:  # an inlined op, whose backward is checked where it is defined
                yield from self._written(node, gradient, live)
            case Opcode.TAKE:
                yield node.args[0], self._put([gradient], [node.value]), self._put([live], [node.value])
            case Opcode.JOIN | Opcode.PUT:
                for arg, window in zip(node.args, windows_of(node), strict=True):
                    positions = self._lengths.positions(window)
                    yield arg, gradient[..., positions], live[..., positions]
            case Opcode.GATHER:
                sums, reached = (self._by_index(Opcode.SCATTER, part, node) for part in (gradient, live))
                yield node.args[0], sums, reached
            case Opcode.FOLD:
                yield node.args[0], self.widened(gradient, source_length(node, 0)), live
            case _:
                for arg, derivative in zip(node.args, self._derivatives[node], strict=True):
                    if derivative is not None and arg in active:
                        product = gradient * derivative
                        yield arg, product if isinstance(derivative, int) else self.m.rounded(product), live

    def _written(self, node: Node, gradient: Array, live: Array) -> Iterator[Part]:
        written, args = node.value, node.args[1:]
        reached = live_leaf(written.grad.axes)
        inside = Evaluation(self.m, self._leaves, self._shape, self._given, self._indices)
        inside._values.update(zip(written.arguments, map(self.value, args), strict=True))
        inside._values |= {written.grad: gradient, reached: self.m.where(live, 1, 0)}
        for index, (arg, formula) in enumerate(zip(args, written.formulas, strict=True)):
            if formula:
                flow = apply_written(formula, {written.grad: Flow(reached > 0, written.grad)}, {})
                yield (
                    arg,
                    self.widened(inside.value(flow.value), written.length(index)),
                    inside.value(flow.live),
                )
