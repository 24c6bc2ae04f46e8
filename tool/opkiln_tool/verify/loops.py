"""An op with named axes or a state, as a plain loop over its steps in any arithmetic."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..schema.model import TIME, Op
from .arithmetic import Arithmetic, Array
from .reference import Evaluation, sum_to
from .subjects import Subject

BATCH, _NO_ROW = "_batch", "_row"
_CHANNEL = "channel"  # what a recurrence with no `axes` is given beside time


@dataclass(frozen=True)
class Axes:
    """The axes of a call, with one batch axis. The loop sees every array along all of them, in `order`."""

    op: Op

    def of(self, array: str) -> tuple[str, ...]:
        if self.op.axes:
            return (BATCH, *self.op.axes_of(array))
        is_state = any(state.name == array for state in self.op.state)
        return (BATCH, _CHANNEL) if is_state else (BATCH, TIME, _CHANNEL)

    @property
    def row(self) -> str:
        return self.op.row or _NO_ROW

    @cached_property
    def order(self) -> list[str]:
        """That in which the op numbers its random draws."""
        arrays = [*self.op.result_names, *(state.name for state in self.op.state), *self.op.array_names]
        return [*{axis: None for name in arrays for axis in self.of(name) if axis != self.row}, self.row]

    def aligned(self, array: str, values: Array) -> Array:
        own = self.of(array)
        values = values.reshape((1,) * (len(own) - values.ndim) + values.shape)
        values = values.transpose([own.index(axis) for axis in self.order if axis in own])
        return values[tuple(slice(None) if axis in own else None for axis in self.order)]

    def packed(self, array: str, values: Array) -> Array:
        """The inverse of `aligned`. Along an axis that the array lacks, it takes the first element."""
        own = self.of(array)
        kept = [axis for axis in self.order if axis in own]
        values = values[tuple(slice(None) if axis in own else 0 for axis in self.order)]
        return values.transpose([kept.index(axis) for axis in own])


@dataclass(frozen=True)
class Loop:
    """One call. A state is kept for every row, even along the axes that it lacks."""

    subject: Subject
    axes: Axes
    shape: tuple[int, ...]  # along all the axes
    inputs: Mapping[str, Array]  # as they are passed, and then the first states; None if absent
    grads: list[Array]  # of the results, and then of the last states
    settings: Mapping[str, float]
    reverse: bool = False

    def evaluate(self, m: Arithmetic) -> list[Array]:
        """Each quantity. The loops carry only the states and their gradients; the rest follows at once."""
        subject, axes = self.subject, self.axes
        arrays = {item.name: self._given(item.name, item.default) for item in subject.inputs}
        shapes = {name: values.shape for name, values in arrays.items()}
        names = [*axes.op.result_names, *subject.states]
        for name, grad, values in zip(names, subject.grads, self.grads, strict=True):
            arrays[grad.value] = self._in_first_copy(axes.aligned(name, values), name in subject.states)
        arrays = {name: m.cast(values) for name, values in arrays.items()}
        rows = np.arange(math.prod(self.shape[:-1])).reshape(*self.shape[:-1], 1)
        if subject.states:
            arrays |= self._carried(m, arrays, rows)
        found, _ = subject.evaluate(m, {**self.settings, **arrays}, self.shape, rows)

        first, last = (-1, 0) if self.reverse else (0, -1)
        quantities = [
            axes.packed(name, self._at(values, last) if name in subject.states else values)
            for name, values in zip(names, found, strict=False)
        ]
        for item, gradient in zip(subject.differentiated, found[len(names) :], strict=True):
            gradient = self._at(gradient, first) if item.name in subject.states else gradient
            quantities.append(axes.packed(item.name, sum_to(gradient, shapes[item.name])))
        return quantities

    def _given(self, name: str, default: float | None) -> Array:
        values = self.inputs[name]
        return self.axes.aligned(name, np.array(default) if values is None else values)

    def _in_first_copy(self, grad: Array, is_state: bool) -> Array:
        """A gradient counts once, so it is 0 along the axes that its array lacks but at index 0."""
        pairs = zip(self.axes.order[:-1], self.shape, strict=False)
        whole = np.zeros([*(1 if is_state and axis == TIME else n for axis, n in pairs), grad.shape[-1]])
        whole[tuple(map(slice, grad.shape))] = grad
        return whole

    @cached_property
    def _time(self) -> int:
        return self.axes.order.index(TIME)

    def _at(self, values: Array, step: int) -> Array:
        is_timeless = values.shape[self._time] == 1
        return values if is_timeless else values[(*[slice(None)] * self._time, step, None)]

    def _carried(self, m: Arithmetic, arrays: Mapping[str, Array], rows: Array) -> dict[str, Array]:
        """For every step, the states before it and the gradients of those after it."""
        subject, count = self.subject, len(self.subject.states)
        steps = range(self.shape[self._time])[:: -1 if self.reverse else 1]
        shape = (*self.shape[: self._time], 1, *self.shape[self._time + 1 :])
        roots = [*zip(subject.results.values(), subject.grads, subject.differentiable, strict=True)]
        leaves, grads = [subject.leaves[name] for name in subject.states], subject.grads[-count:]
        kept: dict[str, list[Array]] = {node.value: [] for node in (*leaves, *grads)}

        runs: list[Evaluation] = []
        states = {name: arrays[name] for name in subject.states}
        for step in steps:
            given = {name: self._at(values, step) for name, values in arrays.items()} | states
            runs.append(run := subject.evaluation(m, {**self.settings, **given}, shape, self._at(rows, step)))
            for node in leaves:
                kept[node.value].append(run.value(node))
            pairs = zip(subject.states, roots[-count:], strict=True)
            states = {name: run.widened(run.value(new), grad.length) for name, (new, grad, _) in pairs}

        carried = [arrays[grad.value] for grad in grads]
        while runs:
            run = runs.pop()
            for grad, values in zip(grads, carried, strict=True):
                kept[grad.value].insert(0, values)
            seeds = [(result, run.value(grad)) for result, grad, flag in roots[:-count] if flag]
            seeds += [(new, values) for (new, _, _), values in zip(roots[-count:], carried, strict=True)]
            carried = run.gradients(seeds, leaves)
        return {name: np.concatenate(each[:: steps.step], self._time) for name, each in kept.items()}
