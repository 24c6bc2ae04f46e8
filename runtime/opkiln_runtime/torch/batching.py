"""Runs an op under `torch.vmap`: once, with the batch as one more leading axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from ..core.jobs.space import Options, Space
from ..core.ops.op import Op
from ..core.spec.buffers import ShapeDtype
from ..core.spec.description import InputKind, Reduction
from .layout import NOT_TENSORS, common_device, outline, sizes, space_of, to_torch

Run = Callable[[Sequence[Any], Options], Sequence[Any]]


class Adapter(Protocol):
    op: Op

    def __call__(self, operands: Any, params: Any, options: Options) -> tuple[Any, ...]: ...


def run(
    adapter: Adapter,
    counter: Adapter | None,
    size: int,
    dims: Sequence[Any],
    operands: Sequence[Any],
    params: Sequence[float],
    options: Options,
) -> list[Any]:
    """The results, with the batch first. `dims` says where each tensor has it, if at all."""
    op = adapter.op
    # Even an operand that the samples share gets the axis, so that each has its own gradient of it.
    batched = [
        x if type(x) in NOT_TENSORS else x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim in zip(operands, dims, strict=False)
    ]
    common_device(op.spec.name, op.reads, batched)
    samples = [
        ShapeDtype(x.shape[1:], x.dtype) if type(x) is ShapeDtype else x for x in map(outline, batched)
    ]
    space = space_of(op.steps[-1], samples, options)
    if not space.takes_batch:
        each = ([x if type(x) in NOT_TENSORS else x[index] for x in batched] for index in range(size))
        results = zip(*(adapter(tuple(sample), params, options) for sample in each), strict=True)
        return [None if parts[0] is None else torch.stack(parts) for parts in results]

    aligned = [
        x if type(x) in NOT_TENSORS else x[(slice(None), *[None] * space.missing_axes(slot))]
        for slot, x in enumerate(batched)
    ]
    # A tensor of rank 0 has an axis now, and must still not widen the result.
    options = {**options, **space.batched_options(), "dtype": to_torch(space.dtype)}
    found: Sequence[Any]
    if space.reduction is Reduction.NONE:
        found = adapter(tuple(aligned), params, options)
    else:
        found = _reduced(adapter, counter, size, space, aligned, params, options)
    if not op.differentiated:
        return [*found]
    pairs = zip(found, op.differentiated, strict=True)
    return [None if grad is None else grad.reshape(batched[slot].shape) for grad, slot in pairs]


def _reduced(
    adapter: Adapter,
    counter: Adapter | None,
    size: int,
    space: Space,
    operands: list[Any],
    params: Sequence[float],
    options: Options,
) -> Sequence[Any]:
    """A kernel would reduce over the batch too, so it runs unreduced, and each sample is reduced here."""
    op, shape, real = adapter.op, sizes(space.unreduced().shape), to_torch(space.real)
    options = {**options, "reduction": Reduction.NONE.value, "dtype": real}

    def total(each: torch.Tensor) -> torch.Tensor:
        return each.reshape(size, math.prod(shape)).sum(1)

    divisor: Any = math.prod(shape) if space.reduction is Reduction.MEAN else 1
    if counter and space.reduction is Reduction.MEAN:
        inputs = [x if type(x) in NOT_TENSORS else x.detach() for x in operands[: len(counter.op.reads)]]
        divisor = total(counter(tuple(inputs), params, {**options, "wanted": (True,)})[0])
    if not op.differentiated:
        [losses] = adapter(tuple(operands), params, options)
        return [(total(losses) / divisor).to(to_torch(space.result_dtype(op.writes[0])))]

    # Each term of a derivative has one factor with the loss's shape: `grad`, or a cotangent of its gradient.
    grads = {
        slot: grad
        for slot, (read, grad) in enumerate(zip(op.reads, operands, strict=True))
        if read.kind is InputKind.GRAD and grad is not None
    }
    for slot, grad in grads.items():
        operands[slot] = (grad.to(real) / divisor).reshape(size, *[1] * len(shape)).expand(size, *shape)
    pairs = zip(adapter(tuple(operands), params, options), op.differentiated, strict=True)
    return [
        (total(found) / divisor).to(grads[slot].dtype) if slot in grads and found is not None else found
        for found, slot in pairs
    ]
