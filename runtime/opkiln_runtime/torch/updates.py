"""Carries out an optimiser's step on tensors that have been checked."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from ..core.dispatch.launcher import InPlaceCall, Launcher
from ..core.dispatch.plumbing import SQUARED_NORM
from ..optim.options import NORM_EPS
from ..optim.rule import Prepared
from . import memory, sharding
from .launch import TensorLauncher
from .layout import to_numpy

_PARAM_BITS = 20  # of a 32-bit rounding stream id, for the param's index; the rest are for its shard


class ParamStep(NamedTuple):
    """A param that has a gradient."""

    param: torch.Tensor
    number: int  # among all the params
    prepared: Prepared
    local: torch.Tensor  # the param, or this rank's shard of it
    grad: torch.Tensor  # the gradient of `local`


class _InPlaceLauncher(TensorLauncher):
    """Every result has an `out`, so PyTorch's rules for new tensors do not apply."""

    job = Launcher.job


_launcher = cache(_InPlaceLauncher)


def state_dtype(param: torch.Tensor) -> torch.dtype:
    return torch.float64 if param.dtype is torch.float64 else torch.float32


def take_step(work: Sequence[ParamStep], states: Mapping[torch.Tensor, dict[str, Any]]) -> None:
    calls = [
        (_launcher(item.prepared.update.kernel), _call(item, states[item.param], scale))
        for item, scale in zip(work, _clipping_scales(work), strict=True)
    ]
    if _share_memory([tensor for item in work for tensor in (item.local, item.grad)]):
        for launcher, call in calls:
            launcher.run(*call)
    else:
        for launcher in dict.fromkeys(launcher for launcher, _ in calls):
            launcher.run_many([call for own, call in calls if own is launcher])
    for item in work:
        states[item.param]["step"] += 1
    # So that a backward which saved a param refuses to use its new value.
    torch.autograd.graph.increment_version({tensor for item in work for tensor in (item.param, item.local)})


def _call(item: ParamStep, state: dict[str, Any], scale: torch.Tensor | None) -> InPlaceCall:
    param, stream, prepared, local, grad = item
    step, arrays = int(state.setdefault("step", 0)) + 1, {}
    for name in prepared.state(local):
        if name not in state:  # the kernel replaces master weights that do not match their param
            state[name] = _zeros_for(param)
        arrays[name] = state[name] if local is param else sharding.local(state[name])
    if local is not param:  # shards draw their own roundings, and replicas the same
        stream += sharding.shard_number(param) << _PARAM_BITS
    return prepared.call(local, grad, arrays, scale, step, stream % 2**32)


def _zeros_for(param: torch.Tensor) -> torch.Tensor:
    array = torch.empty_like(param, dtype=state_dtype(param))
    if array.is_cpu:
        memory.with_huge_pages(sharding.local(array))
    return array.zero_()


def _share_memory(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the order of the updates may matter. A tensor with gaps counts as its whole storage."""

    def extent(tensor: torch.Tensor) -> tuple[int, int]:
        if tensor.is_contiguous():
            return tensor.data_ptr(), tensor.nbytes
        return tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()

    return any(start + size > later for (start, size), (later, _) in pairwise(sorted(map(extent, tensors))))


def _clipping_scales(work: Sequence[ParamStep]) -> list[torch.Tensor | None]:
    """For each param, the factor that brings the joint norm down to its group's limit, if it has one."""
    groups: dict[object, list[ParamStep]] = {}
    for item in work:
        if item.prepared.max_grad_norm:
            key = item.grad.device, state_dtype(item.grad), sharding.layout(item.param)
            groups.setdefault(key, []).append(item)
    if not groups:
        return [None] * len(work)
    squares = [_squared_norm(group) for group in groups.values()]
    main_device = next((square for square in squares if square.is_cuda), squares[0]).device
    norm = torch.stack([square.to(main_device) for square in squares]).sum().sqrt()

    @cache
    def scale(limit: float | None, device: torch.device, dtype: torch.dtype) -> torch.Tensor | None:
        return None if limit is None else (limit / (norm + NORM_EPS)).clamp(max=1).to(device, dtype)

    return [scale(item.prepared.max_grad_norm, item.local.device, state_dtype(item.local)) for item in work]


def _squared_norm(group: Sequence[ParamStep]) -> torch.Tensor:
    """Summed over all shards. The gradients have one device, state dtype and sharding."""
    first = group[0]
    sums = first.grad.new_empty(len(group), dtype=state_dtype(first.grad))
    calls: list[InPlaceCall] = [
        ((item.grad,), (), out) for item, out in zip(group, sums.unbind(), strict=True)
    ]
    _launcher(SQUARED_NORM).run_many(calls, shape=(), dtype=to_numpy(sums.dtype))
    return sharding.sum_over_shards(sums.sum(dtype=torch.float64), first.param)
