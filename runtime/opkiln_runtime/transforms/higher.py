"""Records an op's backward on the tape, so that it has derivatives itself."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ..array_ops import indexing, structure
from ..autograd.op_launchers import Launchers
from ..autograd.tape import GradientTape, record, unwrap
from ..autograd.traced import Traced, data_of, traced, wrap
from ..dispatch.arrays import device_context, full, is_array, namespace
from ..jobs.space import Options, Space
from ..spec.dtypes import DType
from ..spec.hints import Array, Shape
from .recomputation import Recomputation, WrittenBackward


class _Tensors:
    """The `Namespace` of the tape's Tensors, on the device of `neighbour`."""

    def __init__(self, cls: type[Traced], neighbour: Array) -> None:
        self._cls, self._neighbour = cls, neighbour

    def ops(self, package: ModuleType) -> ModuleType:
        return package

    def is_array(self, value: object) -> bool:
        return isinstance(value, Traced)

    def number(self, value: float, dtype: DType) -> Any:
        return traced(self._cls, full(self._neighbour, (), value, dtype))

    def astype(self, x: Any, dtype: DType) -> Any:
        return x if x.dtype == dtype else structure.astype(x, dtype)

    def integers(self, x: Any) -> Array:
        return x.data.astype(np.int64, copy=False)

    def constant(self, x: Array) -> Any:
        return traced(self._cls, namespace(self._neighbour).asarray(x))

    def numbering(self, shape: Shape) -> Array:
        return namespace(self._neighbour).arange(math.prod(shape), dtype=np.int64).reshape(shape)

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

    def with_backward(self, backward: WrittenBackward, value: Any, inputs: Sequence[Any]) -> Any:
        def gradients(grad: Any, wanted: Sequence[bool]) -> list[Any]:
            parts = backward(wrap(self._cls, grad), *inputs)
            summed = [
                structure.sum_to(part, x.shape) if flag and part is not None else None
                for part, x, flag in zip(parts, inputs, wanted, strict=True)
            ]
            return summed if isinstance(grad, Traced) else list(map(data_of, summed))

        return structure.derived("a written backward", inputs, value.data, gradients)


def _recomputation(
    cls: type[Traced], kernels: Launchers, operands: Sequence[Any], params: Sequence[Any], options: Options
) -> Recomputation:
    plain, numbers, options = kernels.backward.plain([*map(data_of, operands)], params, options)
    space = Space(kernels.spec.backward, plain, options)
    tensors = [
        given if isinstance(given, Traced) else traced(cls, value) if is_array(value) else value
        for given, value in zip(operands, plain, strict=True)
    ]
    neighbour = next(filter(is_array, plain), np.empty(0))
    return Recomputation(_Tensors(cls, neighbour), space, tensors, numbers)


def record_backward(
    cls: Any, kernels: Launchers, operands: Sequence[Any], params: Sequence[Any], out: Any, **options: Any
) -> Any:
    """Runs an op's backward on Tensors, and records it on the open tapes."""
    name = f"{kernels.spec.op.name}_backward"
    arrays, keys = unwrap(name, operands, out)
    result = kernels.backward.run(tuple(arrays), tuple(params), out, **options)
    grads = result if type(result) is tuple else (result,)
    places = [place for place, grad in enumerate(grads) if grad is not None]
    if keys is None or not places:
        return wrap(cls, result)

    def backward(incoming: Any, wanted: Sequence[bool], *saved: Any) -> list[Any]:
        given = incoming if len(places) > 1 else [incoming]
        recorded = any(isinstance(grad, Traced) for grad in given)
        inputs = [
            _source(cls, value) if flag and is_array(data_of(value)) else value
            for value, flag in zip(saved, wanted, strict=True)
        ]
        sources = [
            value for value, flag in zip(inputs, wanted, strict=True) if flag and isinstance(value, Traced)
        ]
        with GradientTape() as tape, device_context(data_of(next(g for g in given if g is not None))):
            call = _recomputation(cls, kernels, inputs, params, options)
            seeds = []
            for place, grad in zip(places, given, strict=True):
                if grad is not None:
                    slot = kernels.spec.backward.differentiated[place]
                    pair = kernels.spec.gradients[place](call), call.aligned(wrap(cls, grad), slot)
                    seeds.append((call.spread(pair[0], slot), call.spread(pair[1], slot)))
        found = dict(zip(map(id, sources), tape._gradients(seeds, sources), strict=True))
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
