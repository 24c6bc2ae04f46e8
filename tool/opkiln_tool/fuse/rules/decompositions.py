"""Operations that are traced as others. Each takes and gives fake tensors.

PyTorch has a decomposition for nearly everything, but some lose the operation's gradient, so they are listed.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import private
from ..axes import holds
from ..origins import FuseError

_PYTORCHS = """_fused_rms_norm aminmax deg2rad rad2deg glu heaviside isneginf isposinf logaddexp2 nansum
    norm sinc special_entr special_xlog1py stack tril triu unbind"""


def _split(x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    """`sizes` is those of all parts, or that of each but the last."""
    if not isinstance(sizes, Sequence):
        count = max(-(private.hint(x.size(dim)) // -max(private.hint(sizes), 1)), 1)
        sizes = [*[sizes] * (count - 1), x.size(dim) - sizes * (count - 1)]
    ends = pairwise(accumulate(sizes, initial=0))
    return [torch.ops.aten.slice(x, dim, start, stop) for start, stop in ends]


def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    shape = [*[1] * (len(repeats) - x.ndim), *x.shape]
    pairs = [*zip(repeats, shape, strict=True)]
    apart = x.reshape([size for _, length in pairs for size in (1, length)])
    return apart.expand([size for pair in pairs for size in pair]).reshape([a * b for a, b in pairs])


def _pad(x: Tensor, pads: Sequence[int], value: float = 0) -> Tensor:
    for dim, before, after in zip(reversed(range(x.ndim)), pads[::2], pads[1::2], strict=False):
        start, stop = (-pad if holds(pad < 0) else 0 for pad in (before, after))
        x = x.narrow(dim, start, x.size(dim) - start - stop)
        sizes = (before + start, after + stop)
        ends = [x.new_full([*x.shape[:dim], size, *x.shape[dim + 1 :]], value) for size in sizes]
        x = torch.cat([ends[0], x, ends[1]], dim)
    return x


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        if holds(x.size(dim) > 0):
            x = torch.cat(x.tensor_split([-shift % x.size(dim)], dim)[::-1], dim)
    return x


def _index_put(x: Tensor, indices: Sequence[Tensor | None], value: Tensor, adds: bool = False) -> Tensor:
    """`x[mask] = number`."""
    *skipped, mask = indices
    if mask is None or mask.dtype != torch.bool or any(i is not None for i in skipped) or value.ndim:
        raise FuseError(
            "a formula can assign one number under a mask, and to no other index; use torch.where"
        )
    mask = mask[(..., *[None] * (x.ndim - len(skipped) - mask.ndim))]
    return torch.where(mask, x + value if adds else value, x)


def _rrelu(
    x: Tensor, noise: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False
) -> Tensor:
    if training:
        return torch.where(x > 0, x, x * torch.empty_like(x).uniform_(low, high))
    return F.leaky_relu(x, (low + high) / 2)


def _index(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """`table[labels]`, such as the weights of classes, and `rows[arange(len(rows)), labels]`."""
    index = indices[-1]
    index = torch.where(index < 0, index + x.size(-1), index).long()
    return x.expand(*index.shape, -1).gather(-1, index[..., None])[..., 0]


def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    dim %= max(x.ndim, 1)
    if dim < x.ndim - 1:  # the backward of a gather would visit the whole table for each element of a row
        raise FuseError("a formula selects only along the last dim; look it up outside")
    return x.gather(dim, index.long().expand(*x.shape[:-1], index.numel())) if x.ndim else x


def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.ndim else ():
        index = torch.arange(x.size(dim) - 1, -1, -1, device=x.device)
        x = x.gather(dim, index.view(-1, *[1] * (x.ndim - 1 - dim % x.ndim)).expand_as(x))
    return x


def _dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1)


def _batched_dots(x: Tensor, y: Tensor) -> Tensor:
    if not (holds(x.size(1) == 1) or holds(y.size(2) == 1)):
        raise FuseError("a formula has no product of batches of matrices; compute it outside")
    return _dot(x[:, :, None], y.mT[:, None])


def _margins(
    x: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = 1,
) -> Tensor:
    """`multi_margin_loss`. PyTorch's decomposition indexes the weight."""
    rows, index = x.reshape(-1, x.size(-1)), target.reshape(-1, 1)
    terms = F.relu(margin - rows.gather(1, index) + rows) ** int(p)
    if weight is not None:
        terms = terms * weight.expand_as(rows).gather(1, index)
    losses = torch.where(torch.arange(rows.size(1), device=x.device) == index, 0, terms).mean(1)
    return (losses.view(target.shape) if x.ndim == 1 else losses, losses.mean(), losses.sum())[reduction]


_OURS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["split", "unsafe_split", "split_with_sizes"], _split),
    "repeat": _repeat,
    "constant_pad_nd": _pad,
    "roll": _roll,
    "index_put": _index_put,
    "index": _index,
    "rrelu_with_noise": _rrelu,
    "index_select": _index_select,
    "flip": _flip,
    "dot": _dot,
    "mv": _dot,
    "bmm": _batched_dots,
    "multi_margin_loss": _margins,
}


def decomposition(function: Any) -> Callable[..., Any] | None:
    name = private.name_of(function)
    return private.decomposition(function) if name in _PYTORCHS.split() else _OURS.get(name)
