"""A call's arguments as Dynamo can trace and guard them, where a transform or a tracer has wrapped them.

The trace then runs on the real ones, since it finds its inputs by their places in the arguments.
"""

import types
from typing import Any

import torch
from torch import Tensor

from . import private


def with_plain_tensors(frame: dict[str, Any], is_transformed: bool) -> dict[str, Any]:
    copies: dict[int, Any] = {}

    def plain(item: Any) -> Any:
        if isinstance(item, private.SYMBOLS):
            return private.hint(item)
        if id(item) not in copies:
            copies[id(item)] = item  # for whatever leads back to it
            copies[id(item)] = copy_of(item)
        return copies[id(item)]

    def copy_of(item: Any) -> Any:
        if isinstance(item, Tensor):
            return (
                _tensor_like(item, is_transformed) if is_transformed or not private.is_plain(item) else item
            )
        if type(item) in (list, tuple):
            return type(item)(map(plain, item))
        if type(item) is dict:
            return {key: plain(value) for key, value in item.items()}
        if isinstance(item, torch.nn.Module):
            module = object.__new__(type(item))
            vars(module).update(plain(vars(item)))
            return module
        if isinstance(item, types.FunctionType) and (item.__closure__ or item.__defaults__):
            cells = tuple(types.CellType(*map(plain, _contents(cell))) for cell in item.__closure__ or ())
            copy = types.FunctionType(item.__code__, item.__globals__, None, plain(item.__defaults__), cells)
            copy.__kwdefaults__, copy.__dict__ = plain(item.__kwdefaults__), vars(item)
            return copy
        return item

    return {name: plain(value) for name, value in frame.items()}


def _tensor_like(tensor: Tensor, is_transformed: bool) -> Tensor:
    """Under a transform any float tensor may be differentiated.

    That matters, since Dynamo drops the backward of an `autograd.Function` whose inputs require no gradient.
    """
    sizes, strides = ([*map(private.hint, numbers)] for numbers in (tensor.shape, tensor.stride()))
    copy = torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=tensor.device)
    return copy.requires_grad_(tensor.requires_grad or (is_transformed and tensor.is_floating_point()))


def _contents(cell: types.CellType) -> list[Any]:
    return [] if cell == types.CellType() else [cell.cell_contents]
