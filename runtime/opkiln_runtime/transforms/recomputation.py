"""Derivatives of a backward.

A backward always gets its value from its fused kernel. Only when that value is itself differentiated does the
op's module compute it again, from ops that have gradients. Its `_gradient_of_<input>` functions do that, on a
`Recomputation`.
"""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol

from ..jobs.space import Space
from ..spec.description import Kind, Reduction
from ..spec.hints import Shape

Value = Any  # one of the namespace's arrays, or a number
WrittenBackward = Callable[..., Sequence[Value | None]]


class Namespace(Protocol):
    """Differentiable arrays on one device, in one precision: the tape's Tensors, or PyTorch's."""

    def ops(self, package: ModuleType) -> ModuleType:
        """The built-in package's ops on these arrays."""

    def is_array(self, value: object) -> bool: ...
    def number(self, value: float) -> Value: ...
    def as_real(self, x: Value) -> Value: ...
    def as_index(self, x: Value) -> Value: ...
    def arange(self, count: int) -> Value: ...
    def reshape(self, x: Value, shape: Sequence[int]) -> Value: ...
    def broadcast_to(self, x: Value, shape: Shape) -> Value: ...

    def reduce(self, name: str, x: Value, axes: tuple[int, ...]) -> Value:
        """The sum, max or min, with the axes kept."""

    def with_backward(self, backward: WrittenBackward, value: Value, inputs: Sequence[Value]) -> Value:
        """`value`, with `backward(grad, *inputs)` as the gradients of `inputs`, summed to their shapes."""


class Recomputation:
    """A backward's operands in the arithmetic's precision, each with all of the call's axes."""

    def __init__(self, xp: Namespace, space: Space, operands: Sequence[Any], params: Sequence[float]) -> None:
        self._xp, self._space, self._operands, self._params = xp, space, operands, params
        self.ops, self.number = xp.ops, xp.number

    def param(self, index: int) -> Value:
        return self.number(self._params[index])

    def operand(self, slot: int) -> Value:
        value, read = self._operands[slot], self._space.kernel.reads[slot]
        if self._xp.is_array(value):
            return self.aligned(self._xp.as_real(value), slot)
        if value is None and read.kind is Kind.COUNT:
            return self.number(math.prod(self._space.unreduced().shape))
        return self.number((read.default or 0) if value is None else value)

    def aligned(self, x: Value, slot: int) -> Value:
        """An array with the shape of an operand, reshaped to broadcast as that operand does."""
        sizes = dict(zip(self._space.places[slot].axes, x.shape, strict=True))
        return self._xp.reshape(x, [sizes.get(axis, 1) for axis in range(len(self._space.shape))])

    def given(self, slot: int) -> Value:
        if self._space.kernel.reads[slot].kind is Kind.COUNT:
            return self.number(self._space.reduction is Reduction.MEAN) != 0
        return self.number(self._operands[slot] is not None) != 0

    def width(self) -> Value:
        return self.number(self._space.width)

    def position(self) -> Value:
        return self._xp.as_real(self._positions())

    def picked(self, slot: int) -> Value:
        return self._positions() == self._index(slot)

    def in_row(self, slot: int) -> Value:
        return (self._index(slot) >= 0) & (self._index(slot) < self._space.width)

    def sum(self, x: Value) -> Value:
        return self._xp.reduce("sum", self.whole(x), self._space.row_axes)

    def max(self, x: Value) -> Value:
        return self._xp.reduce("max", self.whole(x), self._space.row_axes)

    def min(self, x: Value) -> Value:
        return self._xp.reduce("min", self.whole(x), self._space.row_axes)

    def whole(self, x: Value) -> Value:
        return self._xp.broadcast_to(self._array(x), self._space.shape)

    def per_row(self, x: Value) -> Value:
        return self._xp.broadcast_to(self._array(x), self._space.rows(keepdims=True).shape)

    def detached(self, x: Value) -> Value:
        return self._array(x).detach()

    def written(self, backward: WrittenBackward, value: Value, *arguments: Value) -> Value:
        """The value of an inlined op, whose gradients in `arguments` are those that `backward` gives."""
        inputs = [self._array(x) for x in arguments]
        return self._xp.with_backward(lambda *given: backward(self, *given), value, inputs)

    def _array(self, x: Value) -> Value:
        return x if self._xp.is_array(x) else self.number(x)

    def _index(self, slot: int) -> Value:
        return self.aligned(self._xp.as_index(self._operands[slot]), slot)

    def _positions(self) -> Value:
        space = self._space
        shape = [size if axis in space.row_axes else 1 for axis, size in enumerate(space.shape)]
        return self._xp.reshape(self._xp.arange(space.width), shape)
