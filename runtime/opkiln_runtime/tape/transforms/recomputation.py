"""An op's backward again, from ops that have gradients, for the derivatives that have no kernel.

The op's module does that in its `_gradient_of_<input>` functions, on a `Recomputation`. In an op that takes
parts of rows, they refer to lengths and windows by their index in the call's `Space`.
"""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol

from ...core.jobs.space import Space, with_size
from ...core.spec.description import InputKind, Reduction
from ...core.spec.dtypes import FLOAT64, DType
from ...core.spec.hints import Shape
from ...core.spec.orders import Order
from ...core.spec.parts import Size
from ...core.spec.seeds import philox_bits

Value = Any  # one of the namespace's arrays, or a number
Integers = Any  # an int64 array of the library underneath, whose arithmetic stays in int64
Gradients = Sequence[Value | None]
Function = Callable[..., Gradients]


class Namespace(Protocol):
    """Differentiable arrays on one device: the tape's Tensors, or PyTorch's."""

    def ops(self, package: ModuleType) -> ModuleType:
        """The built-in package's ops on these arrays."""

    def is_array(self, value: object) -> bool: ...
    def number(self, value: float, dtype: DType) -> Value: ...
    def astype(self, x: Value, dtype: DType) -> Value: ...
    def reshape(self, x: Value, shape: Shape) -> Value: ...
    def broadcast_to(self, x: Value, shape: Shape) -> Value: ...

    def integers(self, x: Value) -> Integers: ...
    def constant(self, x: Integers) -> Value: ...

    def numbering(self, shape: Shape) -> Integers:
        """Each element's index in C order."""

    def reduce(self, name: str, x: Value, axes: tuple[int, ...]) -> Value:
        """The sum, max or min, with the axes kept."""

    def take(self, x: Value, axis: int, part: slice) -> Value: ...

    def put(self, x: Value, axis: int, part: slice, shape: Shape) -> Value:
        """Zeros of that shape, with `x` in that part."""

    def with_backward(self, backward: Function, value: Value, inputs: Sequence[Value]) -> Value:
        """`value`, with `backward(grad, *inputs)` as the gradients of `inputs`, summed to their shapes."""

    def pull_back(self, function: Function, sources: Sequence[Value], weights: Sequence[Value]) -> Gradients:
        """The sources' gradients, given those of the results of `function(*sources)`."""


def unfused(
    xp: Namespace,
    order: Order,
    space: Space,
    operands: Sequence[Any],
    params: Sequence[float],
    slots: Sequence[int],
) -> Gradients:
    """The gradients in those slots of a higher derivative, op by op. `space` is that of the backward."""
    lower = order.lower
    assert lower
    before, cotangents = operands[: len(lower.reads)], operands[len(lower.reads) :]
    given = {slot: value for slot, value in zip(lower.slots, cotangents, strict=True) if value is not None}

    def results(*sources: Value) -> Gradients:
        replaced = dict(zip(slots, sources, strict=True))
        values = [replaced.get(*pair) for pair in enumerate(before)]
        if lower.number > 1:
            return unfused(xp, lower, space, values, params, [*given])
        call = Recomputation(xp, space, values, params)
        return [call.spread(order.kernels.gradients[lower.slots.index(slot)](call), slot) for slot in given]

    weights = [*given.values()]
    if lower.number == 1:  # its results are not yet summed to their inputs' shapes
        call = Recomputation(xp, space, before, params)
        weights = [call.spread(call.aligned(value, slot), slot) for slot, value in given.items()]
    return xp.pull_back(results, [before[slot] for slot in slots], weights)


class Recomputation:
    """A backward's operands in the arithmetic's precision, each with all of the call's axes.

    What is asked for as `exact` is in float64.
    """

    def __init__(self, xp: Namespace, space: Space, operands: Sequence[Any], params: Sequence[float]) -> None:
        self._xp, self._space, self._operands, self._params = xp, space, operands, params
        self.ops = xp.ops

    def number(self, value: float, exact: bool = False) -> Value:
        return self._xp.number(value, FLOAT64 if exact else self._space.real)

    def exact(self, x: Value) -> Value:
        return self._float(x, exact=True)

    def param(self, index: int, exact: bool = False) -> Value:
        return self.number(self._params[index], exact)

    def operand(self, slot: int, exact: bool = False) -> Value:
        value, read = self._operands[slot], self._space.kernel.reads[slot]
        if self._xp.is_array(value):
            return self.aligned(self._float(value, exact), slot)
        if value is None and read.kind is InputKind.COUNT:
            return self.number(math.prod(self._space.unreduced().shape))
        return self.number((read.default or 0) if value is None else value, exact)

    def aligned(self, x: Value, slot: int) -> Value:
        """An array with the shape of an operand, reshaped to broadcast as that operand does."""
        return self._xp.reshape(x, self._space.aligned(self._space.places[slot]))

    def spread(self, x: Value, slot: int) -> Value:
        """Broadcasts as far as an operand does."""
        space = self._space
        if space.kernel.reads[slot].per_row:
            return self.per_row(x)
        return self._with_length(x, space.length(space.places[slot])) if space.kernel.parts else self.whole(x)

    def given(self, slot: int) -> Value:
        if self._space.kernel.reads[slot].kind is InputKind.COUNT:
            return self.number(self._space.reduction is Reduction.MEAN) != 0
        return self.number(self._operands[slot] is not None) != 0

    def width(self, exact: bool = False, length: int | None = None) -> Value:
        return self.number(self._length(length), exact)

    def position(self, exact: bool = False, length: int | None = None) -> Value:
        return self._float(self._xp.constant(self._positions(length)), exact)

    def picked(self, slot: int) -> Value:
        return self._xp.constant(self._positions(None)) == self._index(slot)

    def in_row(self, slot: int, length: int | None = None) -> Value:
        return (self._index(slot) >= 0) & (self._index(slot) < self.width(True, length))

    def random(self, stream: int, length: int | None = None) -> Value:
        """The numbers that the kernels draw."""
        pairs = zip(self._space.kernel.reads, self._operands, strict=True)
        halves = [value for read, value in pairs if read.kind is InputKind.SEED]
        key = [self._xp.integers(half) if self._xp.is_array(half) else int(half) for half in halves]
        shape = self._space.shape
        if length is not None:
            shape = with_size(shape, self._space.row_axes[0], self._length(length))
        index = self._xp.numbering(shape)
        return self._float(self._xp.constant(philox_bits(key, stream, index) >> 8)) * 2.0**-24

    def sum(self, x: Value, length: int | None = None) -> Value:
        return self._xp.reduce("sum", self.whole(x, length), self._space.row_axes)

    def max(self, x: Value, length: int | None = None) -> Value:
        return self._xp.reduce("max", self.whole(x, length), self._space.row_axes)

    def min(self, x: Value, length: int | None = None) -> Value:
        return self._xp.reduce("min", self.whole(x, length), self._space.row_axes)

    def take(self, x: Value, window: int) -> Value:
        start, step, count, whole = self._space.windows[window - 1]
        part = slice(start, start + step * count, step)
        return self._xp.take(self._with_length(x, whole), self._space.row_axes[0], part)

    def put(self, x: Value, window: int) -> Value:
        start, step, count, whole = self._space.windows[window - 1]
        axis, part = self._space.row_axes[0], slice(start, start + step * count, step)
        return self._xp.put(
            self._with_length(x, count), axis, part, with_size(self._space.shape, axis, whole)
        )

    def fold(self, x: Value, length: int, target: int) -> Value:
        """Undoes the broadcast of a row from the target's length."""
        is_same = self._length(length) == self._length(target)
        return self.whole(x, length) if is_same else self.sum(x, length)

    def whole(self, x: Value, length: int | None = None) -> Value:
        if length is None:
            return self._xp.broadcast_to(self._array(x), self._space.shape)
        return self._with_length(x, self._length(length))

    def per_row(self, x: Value) -> Value:
        return self._xp.broadcast_to(self._array(x), self._space.rows(keepdims=True).shape)

    def detached(self, x: Value) -> Value:
        return self._array(x).detach()

    def written(self, backward: Function, value: Value, *arguments: Value) -> Value:
        """The value of an inlined op, whose gradients in `arguments` are those that `backward` gives."""
        inputs = [self._array(x) for x in arguments]
        return self._xp.with_backward(lambda *given: backward(self, *given), value, inputs)

    def _array(self, x: Value) -> Value:
        return x if self._xp.is_array(x) else self.number(x)

    def _float(self, x: Value, exact: bool = False) -> Value:
        if not self._xp.is_array(x):
            return self.number(x, exact)
        return self._xp.astype(x, FLOAT64 if exact else self._space.real)

    def _index(self, slot: int) -> Value:
        return self.aligned(self._xp.constant(self._xp.integers(self._operands[slot])), slot)

    def _length(self, length: int | None) -> Size:
        return self._space.width if length is None else self._space.lengths[length]

    def _with_length(self, x: Value, size: Size) -> Value:
        return self._xp.broadcast_to(
            self._array(x), with_size(self._space.shape, self._space.row_axes[0], size)
        )

    def _positions(self, length: int | None) -> Integers:
        space = self._space
        shape = tuple(size if axis in space.row_axes else 1 for axis, size in enumerate(space.shape))
        if length is not None:
            shape = with_size(shape, space.row_axes[0], space.lengths[length])
        return self._xp.numbering(shape)
