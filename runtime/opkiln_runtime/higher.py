"""Derivatives of derivatives.

A backward always gets its value from its fused kernel. Only when that value is itself differentiated does the
op's module compute it a second time, from ops that have gradients, under a tape of its own.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import structure
from .arrays import beside, full, is_array, namespace
from .kernel import Kernels, Options
from .shapes import Placed, Space
from .tape import GradientTape, record, unwrap
from .traced import Traced, data_of, traced, wrap


class Recomputation:
    """A backward's operands as Tensors in the arithmetic's precision, each with all of the call's axes."""

    def __init__(
        self, cls: Any, kernels: Kernels, operands: Sequence[Any], params: Sequence[Any], options: Options
    ):
        self._cls, self._kernel, self._operands = cls, kernels.backward, operands
        self._plain, self._params, options = self._kernel.plain(operands, params, options)
        self._space = Space(kernels.op, self._kernel.reads, self._plain, options)
        self._neighbour = next(filter(is_array, self._plain), np.empty(0))

    def number(self, value: float) -> Any:
        return traced(self._cls, full(self._neighbour, (), value, self._space.real))

    def param(self, place: int) -> Any:
        return self.number(self._params[place])

    def operand(self, slot: int) -> Any:
        value, role, space = self._plain[slot], self._kernel.reads[slot], self._space
        if value is None and role.kind == "count":
            return self.number(math.prod(space.unreduced(space.op.results[0].per_row).shape))
        if not is_array(value):
            return self.number((role.default or 0) if value is None else value)
        tensor = (
            self._operands[slot] if isinstance(self._operands[slot], Traced) else traced(self._cls, value)
        )
        return self.aligned(tensor if tensor.dtype == space.real else tensor.astype(space.real), slot)

    def aligned(self, tensor: Any, slot: int) -> Any:
        """A Tensor with the shape of an operand, reshaped to broadcast as that operand does."""
        placed: Placed = self._space.places[slot]
        sizes = dict(zip(placed.axes, placed.shape, strict=True))
        return tensor.reshape([sizes.get(axis, 1) for axis in range(len(self._space.shape))])

    def given(self, slot: int) -> Any:
        is_count = self._kernel.reads[slot].kind == "count"
        return (
            self.number(self._space.reduction == "mean" if is_count else self._plain[slot] is not None) != 0
        )

    def width(self) -> Any:
        return self.number(self._width)

    def position(self) -> Any:
        return self._positions().astype(self._space.real)

    def picked(self, slot: int) -> Any:
        return self._positions() == self._index(slot)

    def in_row(self, slot: int) -> Any:
        return (self._index(slot) >= 0) & (self._index(slot) < self._width)

    def sum(self, x: Any) -> Any:
        return self.whole(x).sum(self._space.row_axes, keepdims=True)

    def max(self, x: Any) -> Any:
        return self.whole(x).max(self._space.row_axes, keepdims=True)

    def min(self, x: Any) -> Any:
        return self.whole(x).min(self._space.row_axes, keepdims=True)

    def whole(self, x: Any) -> Any:
        return structure.broadcast_to(self._tensor(x), self._space.shape)

    def detached(self, x: Any) -> Any:
        return self._tensor(x).detach()

    def per_row(self, x: Any) -> Any:
        return structure.broadcast_to(self._tensor(x), self._space.rows(keepdims=True).shape)

    def written(self, backward: Callable[..., Sequence[Any]], value: Any, *arguments: Any) -> Any:
        """The value of an inlined op, whose gradients in `arguments` are those that `backward` gives."""
        inputs = [self._tensor(x) for x in arguments]

        def gradients(grad: Any, wanted: Sequence[bool]) -> list[Any]:
            parts = backward(self, wrap(self._cls, grad), *inputs)
            summed = [
                structure.sum_to(part, x.shape) if flag and part is not None else None
                for part, x, flag in zip(parts, inputs, wanted, strict=True)
            ]
            return summed if isinstance(grad, Traced) else list(map(data_of, summed))

        return structure.derived("a written backward", inputs, value.data, gradients)

    def _tensor(self, x: Any) -> Any:
        return x if isinstance(x, Traced) else self.number(x)

    @property
    def _width(self) -> int:
        return math.prod(self._space.shape[axis] for axis in self._space.row_axes)

    def _index(self, slot: int) -> Any:
        return self.aligned(traced(self._cls, self._plain[slot]), slot)

    def _positions(self) -> Any:
        shape = [size if axis in self._space.row_axes else 1 for axis, size in enumerate(self._space.shape)]
        with beside(self._neighbour):
            return traced(self._cls, namespace(self._neighbour).arange(self._width).reshape(shape))


def record_backward(
    cls: Any, kernels: Kernels, operands: Sequence[Any], params: Sequence[Any], out: Any, **options: Any
) -> Any:
    """Runs an op's backward on Tensors, and records it on the open tapes."""
    name = f"{kernels.op.name}_backward"
    arrays, keys = unwrap(name, operands, out)
    result = kernels.backward.run(tuple(arrays), tuple(params), out, **options)
    grads = result if type(result) is tuple else (result,)
    places = [place for place, grad in enumerate(grads) if grad is not None]
    if keys is None or not places:
        return wrap(cls, result)

    def backward(incoming: Any, wanted: Sequence[bool], *saved: Any) -> list[Any]:
        recorded = any(isinstance(grad, Traced) for grad in (incoming if len(places) > 1 else [incoming]))
        inputs = [
            _source(cls, value) if flag and is_array(data_of(value)) else value
            for value, flag in zip(saved, wanted, strict=True)
        ]
        sources = [
            value for value, flag in zip(inputs, wanted, strict=True) if flag and isinstance(value, Traced)
        ]
        with GradientTape() as tape:
            call = Recomputation(cls, kernels, inputs, params, options)
            total = call.number(0)
            for place, grad in zip(places, incoming if len(places) > 1 else [incoming], strict=True):
                if grad is not None:
                    weight = call.aligned(wrap(cls, grad), kernels.backward.floats[place])
                    total = total + (call.whole(kernels.gradients[place](call)) * weight).sum()
        found = dict(zip(map(id, sources), tape.gradient(total, sources), strict=True))
        parts = [found.get(id(value)) for value in inputs]
        return parts if recorded else list(map(data_of, parts))

    present = tuple(grads[place] for place in places)
    tensors = record(cls, name, keys, present if len(present) > 1 else present[0], arrays, backward)
    remaining = iter(tensors if len(present) > 1 else [tensors])
    whole = tuple(None if grad is None else next(remaining) for grad in grads)
    return whole if type(result) is tuple else whole[0]


def _source(cls: Any, value: Any) -> Any:
    source = structure.identity(wrap(cls, value))
    source.requires_grad = True
    return source
