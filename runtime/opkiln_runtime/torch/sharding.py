"""A DTensor's part on this rank. Importing DTensor takes most of a second, so this never does so first."""

import sys
from typing import Any

from torch import Tensor

from .layout import PLAIN_TENSORS

_MODULE = "torch.distributed.tensor"


def is_sharded(value: object) -> bool:
    """Whether it is a DTensor."""
    if type(value) in PLAIN_TENSORS or not isinstance(value, Tensor):
        return False  # Dynamo would go through all of `sys.modules`, which an import may change meanwhile
    return _MODULE in sys.modules and isinstance(value, sys.modules[_MODULE].DTensor)


def local(tensor: Any, like: Any = None) -> Any:
    """This rank's part of a DTensor, laid out as `like` is. Anything else stays as it is."""
    if not is_sharded(tensor):
        return tensor
    if is_sharded(like) and tensor.placements != like.placements:
        tensor = tensor.redistribute(like.device_mesh, like.placements)
    part = tensor.to_local()
    return part.wait() if hasattr(part, "wait") else part  # the result of a collective


def layout(tensor: Any) -> object:
    """Equal for tensors that are spread over the ranks in the same way."""
    return (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else None


def shard_number(tensor: Any) -> int:
    """Which of a DTensor's shards this rank has. Replicas have the same number."""
    number, mesh = 0, tensor.device_mesh
    for placement, size, index in zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True):
        number = number if placement.is_replicate() else number * size + index
    return number


def sum_over_shards(value: Tensor, tensor: Any) -> Tensor:
    """The total of a value that each rank has computed from its part of `tensor`."""
    if not is_sharded(tensor):
        return value
    from torch.distributed.tensor import DTensor, Partial

    placements = [placement if placement.is_replicate() else Partial() for placement in tensor.placements]
    return local(DTensor.from_local(value, tensor.device_mesh, placements).full_tensor())
