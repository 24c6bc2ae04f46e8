"""What all forms share: the subclass's `forward`, the checks of each call, and the count of fallbacks."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from ..torch.layout import FLOATS, PLAIN_TENSORS
from ..torch.private import has_hooks

Op = Callable[..., Any]
Ops = Mapping[str, Op]
# The attributes that a `forward` read while it was probed, with their values. A method's is its function.
Attributes = tuple[tuple[str, object], ...]

NOT_PLAIN = "not a plain float tensor on the CPU or CUDA"
OTHER_DTYPES = "the original treats these dtypes differently"

fallbacks: WeakKeyDictionary[Module, Counter[str]] = WeakKeyDictionary()


class Unrecognised(Exception):
    """A module resembles a form but cannot be swapped. The message says why."""


@dataclass(frozen=True, eq=False)
class Form:
    """How to run a recognised module with an op. Modules that compute the same thing share one."""

    op: Op

    def members(self, base: type[Module]) -> dict[str, object]:
        """The body of the subclass that calls the op."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class UnaryForm(Form):
    """The form of a module that takes one tensor."""

    attributes: Attributes

    def fallback_reason(self, module: Module, x: Tensor) -> str | None:
        """Why this call must go to the original `forward`, or None."""
        raise NotImplementedError

    def run(self, module: Module, x: Tensor) -> Tensor:
        raise NotImplementedError

    def members(self, base: type[Module]) -> dict[str, object]:
        original = base.forward

        @functools.wraps(original)
        def forward(module: Module, /, *args: Any, **keywords: Any) -> Any:
            if len(args) != 1 or keywords:
                reason: str | None = "not called with one positional argument"
            elif not is_plain_float(args[0]):
                reason = f"the input is {NOT_PLAIN}"
            elif base.forward is not original:
                reason = "its class's forward was replaced"
            else:
                reason = changed_attribute(module, self.attributes) or self.fallback_reason(module, args[0])
            if reason is None:
                return self.run(module, args[0])
            note_fallback(module, reason)
            return base.forward(module, *args, **keywords)

        return {"forward": forward}


def form_of(module: object) -> Form | None:
    return getattr(type(module), "_opkiln_form", None)


def note_fallback(module: Module, reason: str) -> None:
    if not torch.compiler.is_compiling():  # Dynamo would guard on the count, and recompile at every call
        fallbacks.setdefault(module, Counter())[reason] += 1


def changed_attribute(module: Module, attributes: Attributes) -> str | None:
    for name, value in attributes:
        found = getattr(module, name, None)
        if (found.__func__ if isinstance(found, MethodType) else found) != value:
            return f"its {name} has changed since patch"
    return None


def require_own_forward(module: Module) -> None:
    if "forward" in vars(module):
        raise Unrecognised("its forward was replaced")


def is_hooked(module: Module) -> bool:
    """Whether the module has hooks, or a `forward` set on the instance."""
    return has_hooks(module) or "forward" in module.__dict__


def is_plain_float(x: object) -> TypeGuard[Tensor]:
    return (
        type(x) in PLAIN_TENSORS
        and isinstance(x, Tensor)
        and x.dtype in FLOATS
        and (x.is_cpu or x.is_cuda)
        and x.layout == torch.strided
        and not x.is_nested
        and not _is_exporting_onnx()
    )


def call_in_layout(op: Op, is_contiguous: bool, x: Tensor, *others: Tensor, **params: object) -> Tensor:
    """Calls an op along the last dim. The result is contiguous if asked, and else has x's memory order.

    Later code may rely on the layout: a `view` needs it, and attention makes a copy without it.
    """
    if is_contiguous or x.is_contiguous():
        return op(x, *others, **params).contiguous()
    order = [x.ndim - 1]
    for dim in reversed(range(x.ndim - 1)):  # by falling stride; Dynamo cannot trace `sorted` with such keys
        order.insert(len([other for other in order[:-1] if x.stride(other) > x.stride(dim)]), dim)
    operands = [other if other.ndim == 1 else other.permute(order) for other in (x, *others)]
    return op(*operands, **params).movedim(tuple(range(x.ndim)), order)


def is_autocast(x: Tensor) -> bool:
    return torch.is_autocast_enabled(x.device.type)


def _is_exporting_onnx() -> bool:
    """ONNX knows PyTorch's ops alone. Only the exporter that is built on `torch.jit` passes real tensors."""
    return torch.jit.is_tracing() and torch.onnx.is_in_onnx_export()  # type: ignore[attr-defined, no-untyped-call]
