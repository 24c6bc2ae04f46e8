"""Records an op's backward on the tape, so that it has derivatives itself.

A derivative comes from its kernel if the op has one of that order, and is then recorded in the same way.
"""

import math
from collections.abc import Sequence
from itertools import compress
from types import ModuleType
from typing import Any

import numpy as np

from ...core.dispatch.arrays import device_context, full, is_array, namespace
from ...core.jobs.space import Options, Space
from ...core.spec.dtypes import DType
from ...core.spec.hints import Array, Shape
from ...core.spec.orders import Order
from ..array_ops import indexing, structure
from ..autograd.op_launchers import Launchers
from ..autograd.tape import GradientTape, record, unwrap
from ..autograd.traced import Traced, any_tensor, data_of, traced, wrap
from .recomputation import Function, Gradients, unfused


class _Tensors:
    """The `Namespace` of the tape's Tensors, on the device of `reference`."""

    def __init__(self, cls: type[Traced], reference: Array) -> None:
        self._cls, self._reference = cls, reference

    def ops(self, package: ModuleType) -> ModuleType:
        return package

    def is_array(self, value: object) -> bool:
        return isinstance(value, Traced)

    def number(self, value: float, dtype: DType) -> Any:
        return traced(self._cls, full(self._reference, (), value, dtype))

    def astype(self, x: Any, dtype: DType) -> Any:
        return x if x.dtype == dtype else structure.astype(x, dtype)

    def integers(self, x: Any) -> Array:
        return x.data.astype(np.int64, copy=False)

    def constant(self, x: Array) -> Any:
        return traced(self._cls, namespace(self._reference).asarray(x))

    def numbering(self, shape: Shape) -> Array:
        return namespace(self._reference).arange(math.prod(shape), dtype=np.int64).reshape(shape)

    def take(self, x: Any, axis: int, part: slice) -> Any:
        return indexing.take(x, (*[slice(None)] * axis, part))

    def put(self, x: Any, axis: int, part: slice, shape: Shape) -> Any:
        return indexing.scatter(shape, [(x, (*[slice(None)] * axis, part))])

    def reshape(self, x: Any, shape: Shape) -> Any:
        return x if x.shape == shape else structure.reshape(x, shape)

    def broadcast_to(self, x: Any, shape: Shape) -> Any:
        return structure.broadcast_to(x, shape)

    def reduce(self, name: str, x: Any, axes: tuple[int, ...]) -> Any:
        return getattr(x, name)(axes, keepdims=True)

    def with_backward(self, backward: Function, value: Any, inputs: Sequence[Any]) -> Any:
        def gradients(grad: Any, wanted: Sequence[bool]) -> list[Any]:
            parts = backward(wrap(self._cls, grad), *inputs)
            summed = [
                structure.sum_to(part, x.shape) if flag and part is not None else None
                for part, x, flag in zip(parts, inputs, wanted, strict=True)
            ]
            return summed if isinstance(grad, Traced) else list(map(data_of, summed))

        return structure.derived("a written backward", inputs, value.data, gradients)

    def pull_back(self, function: Function, sources: Sequence[Any], weights: Sequence[Any]) -> Gradients:
        # An alias takes only the gradient that reaches it here, even if one source was computed from another.
        aliases = [*map(structure.identity, sources)]
        for alias in aliases:
            alias.requires_grad = True
        with GradientTape() as tape:
            seeds = [pair for pair in zip(function(*aliases), weights, strict=True) if pair[0] is not None]
        return tape._gradients(seeds, aliases) if seeds else [None] * len(sources)


def record_backward(
    cls: Any, kernels: Launchers, operands: Sequence[Any], params: Sequence[Any], out: Any, **options: Any
) -> Any:
    """Runs an op's backward on Tensors, and records it on the open tapes."""
    return _record(cls, kernels, kernels.first_order, operands, tuple(params), out, options)


def _record(
    cls: Any,
    kernels: Launchers,
    order: Order,
    operands: Sequence[Any],
    params: Any,
    out: Any,
    options: Options,
) -> Any:
    name = f"{kernels.spec.op.name}_backward"
    arrays, keys = unwrap(name, operands, out)
    result = kernels.by_order[order].run(tuple(arrays), params, out, **options)
    grads = result if type(result) is tuple else (result,)
    present = tuple([grad for grad in grads if grad is not None])
    if keys is None or not present:
        return wrap(cls, result)
    is_present = [grad is not None for grad in grads]

    def backward(incoming: Any, needed: Sequence[bool], *saved: Any) -> list[Any]:
        cotangents = _expanded(incoming if type(incoming) is tuple else [incoming], is_present)
        return _derivative(cls, kernels, order.next, saved, cotangents, params, options, needed)

    tensors = record(cls, name, keys, present if len(present) > 1 else present[0], arrays, backward)
    if len(present) == len(grads):
        return tensors
    return tuple(_expanded(tensors if len(present) > 1 else [tensors], is_present))


def _expanded(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    """The next value for each true flag, and None for each false one."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in flags]


def _derivative(
    cls: Any,
    kernels: Launchers,
    order: Order,
    saved: Sequence[Any],
    cotangents: Sequence[Any],
    params: Any,
    options: Options,
    needed: Sequence[bool],
) -> list[Any]:
    """The gradient of each saved operand: Tensors if the cotangents are, and otherwise arrays."""
    found: list[Any] = [None] * len(saved)
    wanted, operands = order.wanted(needed, cotangents), (*saved, *cotangents)
    if True not in wanted:
        return found
    slots, is_recorded = order.slots, any_tensor(*cotangents)
    if order.kernel is None:
        slots = [*compress(slots, wanted)]
        grads = _unfused(cls, kernels, order, operands, params, options, slots)
        grads = grads if is_recorded else [*map(data_of, grads)]
    elif is_recorded:
        grads = _record(cls, kernels, order, operands, params, None, {**options, "wanted": wanted})
    else:
        grads = kernels.by_order[order].run(operands, params, None, **{**options, "wanted": wanted})
    for slot, grad in zip(slots, grads, strict=True):
        found[slot] = grad
    return found


def _unfused(
    cls: Any,
    kernels: Launchers,
    order: Order,
    operands: Sequence[Any],
    params: Any,
    options: Options,
    slots: Sequence[int],
) -> Gradients:
    arrays, count = [*map(data_of, operands)], len(kernels.spec.backward.reads)
    plain, numbers, options = kernels.backward.plain(arrays[:count], params, options)
    tensors = [
        given if isinstance(given, Traced) else traced(cls, value) if is_array(value) else value
        for given, value in zip(operands, [*plain, *arrays[count:]], strict=True)
    ]
    reference, space = next(filter(is_array, arrays[count:])), Space(kernels.spec.backward, plain, options)
    with device_context(reference):
        return unfused(_Tensors(cls, reference), order, space, tensors, numbers, slots)
