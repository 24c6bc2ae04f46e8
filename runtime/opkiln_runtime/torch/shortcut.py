"""Hands calls on CPU tensors whose layout has been planned to `cpu/launcher/tensors.h`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..cpu import native
from ..job import keep_plan
from .layout import PLAIN_TENSORS, Settings, Wanted

_LIBRARY = (
    torch.Tensor.__dlpack_c_exchange_api__,
    *PLAIN_TENSORS,
    # What Inductor's code calls. It takes half the time of `empty_strided`.
    torch._C._dynamo.guards._empty_strided_cpu,  # type: ignore[attr-defined]
    *("is_neg", "storage_offset", "untyped_storage", "nbytes"),
)


class Shortcut:
    """`run` takes what `general` takes, and calls it for whatever it has not been taught."""

    def __init__(self, general: Callable[..., list[Any]]) -> None:
        self._entries: dict[Any, Any] = {}
        self.run: Callable[..., list[Any]] = native.load().bind_tensors((self._entries, general, _LIBRARY))

    def learn(
        self, operands: Sequence[Any], settings: Settings, wanted: Wanted, plan: bytes, results: Sequence[Any]
    ) -> None:
        key = native.loaded.tensor_key(_LIBRARY, tuple(operands), settings, wanted)
        if key is not None and all(result is None or result.numel() for result in results):
            layouts = (None if r is None else (tuple(r.shape), r.stride(), r.dtype) for r in results)
            keep_plan(self._entries, key, (plan, tuple(layouts)))
