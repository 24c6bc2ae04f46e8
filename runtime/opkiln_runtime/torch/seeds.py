"""A call's seed as a tensor, so that a compiled call draws a new one each time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import traceback
from torch.utils.checkpoint import CheckpointPolicy

from ..core.spec.seeds import checked_seed
from . import library
from .private import is_eager


def draw(op: str, inputs: Sequence[Any], seed: Any) -> Tensor:
    """The seed's two halves. With no `seed`, they come from the generator of the inputs' device."""
    device = next(value for value in inputs if isinstance(value, Tensor)).device
    if seed is None:
        halves = torch.randint(2**32, (2,), device=device)
        return halves if is_eager() or torch.compiler.is_exporting() else _SAVED(halves)
    if type(seed) is not int or not 0 <= seed < 2**64:
        seed = checked_seed(op, seed)
    return torch.stack([torch.full((), half, device=device) for half in (seed % 2**32, seed // 2**32)])


def _saved(seed: Tensor) -> Tensor:
    """Under a memory budget a compiled backward recomputes what it can, and would draw the seed again."""
    policy = traceback.get_current_meta().get("recompute")
    traceback.get_current_meta()["recompute"] = CheckpointPolicy.MUST_SAVE
    try:
        return seed + 0
    finally:
        del traceback.get_current_meta()["recompute"]
        if policy is not None:
            traceback.get_current_meta()["recompute"] = policy


_KEYS = ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode")
_SAVED = library.define("_saved_seed", "default", "(Tensor seed) -> Tensor", dict.fromkeys(_KEYS, _saved))
