"""A formula's values and gradients in any arithmetic, from the primitives' references alone."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

import numpy as np

from ..graph.derive import LIVE, Flow, apply_written
from ..graph.nodes import COMPARISONS, REDUCTIONS, Level, Node, walk
from ..graph.primitives import PRIMITIVES
from .arithmetic import Arithmetic, Array

_ROUND_NOTHING = {"neg", "abs", "sign", "floor", "round", "stop_gradient", "minimum", "maximum", "clip"}
_ROUND_NOTHING |= {"floor_divide"}
_LOGIC = {"and": np.logical_and, "or": np.logical_or, "not": np.logical_not}


def sum_to(values: Array, shape: Sequence[int]) -> Array:
    """Undoes broadcasting."""
    padded = (1,) * (values.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, size in enumerate(padded) if size != values.shape[axis])
    return (values.sum(axes, keepdims=True) if axes else values).reshape(shape)


class Evaluation:
    """One pass over a graph. `leaves` has each input and param by name; rows lie along the last axis."""

    def __init__(self, m: Arithmetic, leaves: Mapping[str, Array], shape: tuple[int, ...]) -> None:
        self.m, self._leaves, self._shape = m, leaves, shape
        self._values: dict[Node, Array] = {}
        self._slopes: dict[Node, Sequence[Array]] = {}
        self.indeterminate = np.zeros(shape, bool)  # where some step was 0 times infinity

    def value(self, root: Node) -> Array:
        for node in walk([root], self._values):
            if node not in self._values:
                args = [self._values[arg] for arg in node.args]
                self._values[node] = self._step(node, args) if args else self._leaf(node)
        return self._values[root]

    def _written(self, node: Node, gradient: Array, live: Array) -> Iterator[tuple[Node, Array, Array]]:
        """Each argument of an inlined op with its written gradient, and where that is live."""
        written, args = node.value, node.args[1:]
        inside = Evaluation(self.m, self._leaves, self._shape)
        inside._values.update(zip(written.arguments, map(self.value, args), strict=True))
        inside._values |= {written.grad: gradient, LIVE: self.m.where(live, 1, 0)}
        for arg, formula in zip(args, written.formulas, strict=True):
            if formula:
                flow = apply_written(formula, {written.grad: Flow(LIVE > 0, written.grad)}, {})
                yield arg, self._widened(inside.value(flow.value), written.level), inside.value(flow.live)

    def _widened(self, values: Array, level: Level) -> Array:
        return np.broadcast_to(values, self._shape if level is Level.ELEMENT else (*self._shape[:-1], 1))

    def _leaf(self, node: Node) -> Array:
        ones = (1,) * len(self._shape)
        if node.op == "truth":
            return np.full(ones, node.value)
        if node.op == "position":
            return self.m.cast(np.broadcast_to(np.arange(float(self._shape[-1])), self._shape))
        if node.op in ("const", "width"):
            return self.m.cast(np.full(ones, node.value if node.op == "const" else float(self._shape[-1])))
        values = self.m.cast(self._leaves[node.value])
        if node.op in ("input", "slope"):
            return np.broadcast_to(values, self._shape)
        return values.reshape(ones[values.ndim :] + values.shape)

    def _step(self, node: Node, args: list[Array]) -> Array:
        m, op, first = self.m, node.op, args[0]
        if op in COMPARISONS:
            return COMPARISONS[op](*args)
        if op in _LOGIC:
            return _LOGIC[op](*args)
        if op == "where":
            return np.where(*args)
        if op == "written":
            return self._widened(first, node.level)
        if op == "picked":
            return first == np.arange(self._shape[-1])
        if op == "in_row":
            return (first >= 0) & (first < self._shape[-1])
        if op in REDUCTIONS:
            return self._reduce(node, np.broadcast_to(first, self._shape))
        reference = PRIMITIVES[op].reference
        assert reference, op
        value, *self._slopes[node] = reference(m, *args)
        if op == "mul" and (lost := m.isnan(value)).any():
            self.indeterminate |= lost & ~m.isnan(first) & ~m.isnan(args[1])
        return value if op in _ROUND_NOTHING else m.rounded(value)

    def _reduce(self, node: Node, rows: Array) -> Array:
        m = self.m
        if node.op == "sum":
            self._slopes[node] = (m.cast(np.ones(self._shape)),)
            return m.rounded(np.ascontiguousarray(rows).sum(-1, keepdims=True))
        extreme = getattr(rows, node.op)(-1, keepdims=True)
        tied = m.where(rows == extreme, 1, 0)
        self._slopes[node] = (m.div(tied, tied.sum(-1, keepdims=True)),)
        return m.where(m.isnan(rows).any(-1, keepdims=True), np.nan, extreme)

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
            if not (node.args and arriving.get(node)):
                continue
            gradient, live = total(node)
            if node.op == "where":
                condition = self.value(node.args[0])
                send(node.args[1], gradient, live & condition)
                send(node.args[2], gradient, live & ~condition)
                continue
            if node.op == "written":  # an inlined op, whose backward is checked where it is defined
                for part in self._written(node, gradient, live):
                    send(*part)
                continue
            for arg, slope in zip(node.args, self._slopes[node], strict=True):
                if slope is not None and arg in active:
                    send(arg, m.rounded(gradient * slope), live)
        zeros = m.cast(np.zeros(self._shape))
        return [total(node)[0] if arriving[node] else zeros for node in inputs]
