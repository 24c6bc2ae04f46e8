"""Ops on DTensors. Kernels run on each rank's own shard.

One rule serves every op. Along each dim of the mesh, a call stays sharded on the axis that its first sharded
input has, unless rows run along that axis: then it is gathered.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.jobs.space import AxisMap, Options, Space
from ..core.spec.buffers import dense_strides
from ..core.spec.description import OpSpec, Reduction
from . import private
from .autograd import Params, TorchOp
from .layout import common_device, outline, space_of, to_torch
from .sharding import is_sharded

Axes = Sequence[int | None]  # for each dim of the mesh, the axis of the call's space that it shards

_SCALAR = AxisMap((), ())


@private.disable_dynamo
def call_sharded(op: TorchOp, operands: Sequence[Any], params: Params, options: Options) -> tuple[Any, ...]:
    spec = op.op.spec
    inputs, rest = operands[: len(spec.inputs)], operands[len(spec.inputs) :]
    mesh = _common_mesh(spec, inputs)
    common_device(spec.name, spec.inputs, inputs)
    space = space_of(op.op.steps[-1], [*map(outline, inputs)], options)
    places = space.places[: len(inputs)]
    axes = [_sharded_axis(space, inputs, places, mesh_dim) for mesh_dim in range(mesh.ndim)]
    if spec.seed:  # a draw depends on its element's index in the whole tensor
        axes, rest = [None] * mesh.ndim, _seeds_of_first_rank(rest, mesh)
    shards = (
        *(_shard(value, placed, mesh, axes) for value, placed in zip(inputs, places, strict=True)),
        *rest,
    )
    if space.reduction is Reduction.NONE or all(axis is None for axis in axes):
        results = op(shards, params, options)
        return tuple(_as_dtensor(part, space.result(index), mesh, axes) for index, part in enumerate(results))

    # The shards' losses are summed in a dtype that does not overflow, and divided only then.
    wide = {"dtype": torch.float32} if space.dtype.itemsize < 4 else {}
    [part] = op(shards, params, {**options, **wide, "reduction": Reduction.SUM.value})
    loss = _as_dtensor(part, _SCALAR, mesh, axes)
    if space.reduction is Reduction.MEAN and op.op.counter is None:
        loss = loss / math.prod(space.unreduced().shape)
    elif space.reduction is Reduction.MEAN:  # if every result is ignored, it is NaN and its gradients are 0
        with torch.no_grad():
            total = _as_dtensor(op.find("counter")(shards, params, options)[0], _SCALAR, mesh, axes)
        loss = loss / total.clamp(min=1) + 0 / total
    return (loss.to(to_torch(space.result_dtype(spec.results[0]))),)


def _common_mesh(op: OpSpec, inputs: Sequence[Any]) -> Any:
    named = [(read.name, value) for read, value in zip(op.inputs, inputs, strict=True)]
    first, mesh = next((name, value.device_mesh) for name, value in named if is_sharded(value))
    for name, value in named:
        if is_sharded(value) and value.device_mesh != mesh:
            raise ValueError(f"{op.name}: {name} must be on {mesh}, as {first} is, got {value.device_mesh}")
        if isinstance(value, Tensor) and value.ndim and not is_sharded(value):
            raise TypeError(
                f"{op.name}: {name} must be a DTensor, as {first} is, got a torch.Tensor; "
                "say how the ranks share it with DTensor.from_local or distribute_tensor"
            )
    return mesh


def _seeds_of_first_rank(seeds: Sequence[Any], mesh: Any) -> list[Any]:
    """The first rank's seed, since the ranks' generators may differ."""
    from torch.distributed.tensor import distribute_tensor

    return [None if half is None else distribute_tensor(half, mesh).to_local() for half in seeds]


def _sharded_axis(
    space: Space, inputs: Sequence[Any], places: Sequence[AxisMap], mesh_dim: int
) -> int | None:
    from torch.distributed.tensor import Shard

    for value, placed in zip(inputs, places, strict=True):
        if is_sharded(value) and type(placement := value.placements[mesh_dim]) is Shard:
            axis = placed.axes[placement.dim]
            if axis not in space.row_axes and placed.shape[placement.dim] > 1:
                return axis
    return None


def _placements(placed: AxisMap, axes: Axes, is_summed: bool) -> list[Any]:
    """An array is replicated over a sharded axis that it lacks. A gradient or a loss is summed there."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    dims = {axis: dim for dim, axis in enumerate(placed.axes) if placed.shape[dim] > 1}
    return [
        Shard(dims[axis]) if axis in dims else Partial() if is_summed and axis is not None else Replicate()
        for axis in axes
    ]


def _shard(value: Any, placed: AxisMap, mesh: Any, axes: Axes) -> Any:
    from torch.distributed.tensor import DTensor

    if not isinstance(value, Tensor):
        return value
    whole: Any = value if is_sharded(value) else DTensor.from_local(value, mesh)
    moved = whole.redistribute(mesh, _placements(placed, axes, is_summed=False))
    return moved.to_local(grad_placements=_placements(placed, axes, is_summed=True))


def _as_dtensor(part: Tensor, placed: AxisMap, mesh: Any, axes: Axes) -> Any:
    from torch.distributed.tensor import DTensor

    # A shard may be too small to show its memory order, and all ranks must state the same.
    shape, strides = torch.Size(placed.shape), dense_strides(placed.shape, 1)
    placements = _placements(placed, axes, is_summed=True)
    whole = DTensor.from_local(part.contiguous(), mesh, placements, shape=shape, stride=strides)
    return whole.redistribute(mesh, _placements(placed, axes, is_summed=False))
