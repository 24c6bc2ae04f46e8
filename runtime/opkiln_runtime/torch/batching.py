"""Runs a kernel under `torch.vmap`: once, with the batch as one more leading axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core.jobs.space import Space
from ..core.spec.buffers import ShapeDtype
from ..core.spec.description import Axis, InputKind
from ..core.spec.kernel import Kernel
from .call import Call
from .layout import common_device, kernel_options, outline, sizes, space_of, to_torch

Run = Callable[[Sequence[Any], Call], Sequence[Any]]


def run(
    kernel: Kernel, op: Run, size: int, dims: Sequence[Any], tensors: Sequence[Any], call: Call
) -> list[Any]:
    """The results, with the batch first. `dims` says where each tensor has it, if at all."""
    batched = batch_first(size, dims, tensors)
    operands = call.operands(kernel.op, batched)
    common_device(kernel, operands)
    samples = [
        ShapeDtype(o.shape[1:], o.dtype) if type(o) is ShapeDtype else o for o in map(outline, operands)
    ]
    space = space_of(kernel, samples, kernel_options(kernel, call.settings(kernel.op), None))
    if kernel.op.axis is Axis.GROUPS or any(
        read.kind in (InputKind.CHANNEL, InputKind.SEED) for read in kernel.reads
    ):
        return one_by_one(op, size, batched, call)

    aligned = list(batched)
    for slot, read in enumerate(kernel.reads):
        while read.kind is InputKind.COTANGENT:
            read = kernel.reads[read.result]
        if read.kind in (InputKind.PLAIN, InputKind.WEIGHT) and (tensor := batched[slot]) is not None:
            aligned[slot] = tensor[(slice(None), *[None] * (len(space.shape) + 1 - tensor.ndim))]
    call = call._replace(dim=[axis + 1 for axis in space.row_axes] if kernel.op.axis else None)
    results = (
        op(aligned, call) if call.reduction == "none" else _reduced(kernel, op, size, space, aligned, call)
    )
    if not call.wanted:
        return list(results)
    floats = [batched[slot] for slot in kernel.differentiated]
    return [
        grad.reshape(tensor.shape) if flag and tensor is not None else grad
        for grad, flag, tensor in zip(results, call.wanted, floats, strict=True)
    ]


def batch_first(size: int, dims: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    """Even an operand that the samples share gets the axis, so that each has its own gradient of it."""
    return [
        None
        if tensor is None
        else tensor.expand(size, *tensor.shape)
        if dim is None
        else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, dims, strict=False)
    ]


def one_by_one(op: Run, size: int, batched: Sequence[Any], call: Call) -> list[Any]:
    """For ops in which an axis in front would move the channels, or change the random numbers."""
    samples = [op([None if t is None else t[index] for t in batched], call) for index in range(size)]
    return [
        torch.stack(parts) if not call.wanted or call.wanted[index] else parts[0]
        for index, parts in enumerate(zip(*samples, strict=True))
    ]


def _reduced(
    kernel: Kernel, op: Run, size: int, space: Space, tensors: list[Any], call: Call
) -> Sequence[Any]:
    """A kernel would reduce over the batch too, so it runs unreduced, and each sample is reduced here."""
    kinds = [read.kind for read in kernel.reads]
    shape, real = sizes(space.unreduced().shape), to_torch(space.real)
    divisor: Any = 1  # of the kernel that counts, and of a sum
    if InputKind.COUNT in kinds:
        count, tensors[kinds.index(InputKind.COUNT)] = tensors[kinds.index(InputKind.COUNT)], None
        if call.reduction == "mean":
            divisor = math.prod(shape) if count is None else count
    unreduced = call._replace(reduction="none")
    if call.wanted:
        slot = kinds.index(InputKind.GRAD)
        grad = tensors[slot]
        tensors[slot] = (grad.to(real) / divisor).reshape(size, *[1] * len(shape)).expand(size, *shape)
        results = [*op(tensors, unreduced)]
        if slot in kernel.differentiated and call.wanted[index := kernel.differentiated.index(slot)]:
            results[index] = (results[index].reshape(size, math.prod(shape)).sum(1) / divisor).to(grad.dtype)
        return results
    losses, *statistics = op(tensors, unreduced._replace(dtype=real))
    total = losses.reshape(size, math.prod(shape)).sum(1) / divisor
    return [total.to(to_torch(space.dtype)) if InputKind.COUNT in kinds else total, *statistics]
