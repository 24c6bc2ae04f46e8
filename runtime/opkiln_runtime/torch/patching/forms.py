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

from ..layout import FLOATS, PLAIN_TENSORS
from ..private import has_hooks

Op = Callable[..., Any]
Ops = Mapping[str, Op]
# The attributes that a `forward` read while it was probed, with their values. A method's is its function.
Settings = tuple[tuple[str, object], ...]

UNUSUAL = "not a plain float tensor on the CPU or CUDA"

fallbacks: WeakKeyDictionary[Module, Counter[str]] = WeakKeyDictionary()


class Unrecognised(Exception):
    """Why a module that resembles a form is left alone."""


@dataclass(frozen=True, eq=False)
class Form:
    """What was found out about a module. Modules that are alike share one."""

    op: Op

    def members(self, base: type[Module]) -> dict[str, object]:
        """The body of the subclass that calls the op."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class UnaryForm(Form):
    """The form of a module that takes one tensor."""

    settings: Settings

    def obstacle(self, module: Module, x: Tensor) -> str | None:
        """Why the op cannot stand for the module in this call."""
        raise NotImplementedError

    def run(self, module: Module, x: Tensor) -> Tensor:
        raise NotImplementedError

    def members(self, base: type[Module]) -> dict[str, object]:
        original = base.forward

        @functools.wraps(original)
        def forward(module: Module, /, *args: Any, **keywords: Any) -> Any:
            if len(args) != 1 or keywords:
                obstacle: str | None = "not called with one positional argument"
            elif not is_ordinary(args[0]):
                obstacle = f"the input is {UNUSUAL}"
            elif base.forward is not original:
                obstacle = "its class's forward was replaced"
            else:
                obstacle = changed(module, self.settings) or self.obstacle(module, args[0])
            if obstacle is None:
                return self.run(module, args[0])
            note_fallback(module, obstacle)
            return base.forward(module, *args, **keywords)

        return {"forward": forward}


def form_of(module: object) -> Form | None:
    return getattr(type(module), "_opkiln_form", None)


def note_fallback(module: Module, reason: str) -> None:
    if not torch.compiler.is_compiling():  # a count in a graph's guards would recompile it at every call
        fallbacks.setdefault(module, Counter())[reason] += 1


def changed(module: Module, settings: Settings) -> str | None:
    for name, value in settings:
        found = getattr(module, name, None)
        if (found.__func__ if isinstance(found, MethodType) else found) != value:
            return f"its {name} has changed since patch"
    return None


def require_own_forward(module: Module) -> None:
    if "forward" in vars(module):
        raise Unrecognised("its forward was replaced")


def is_observed(module: Module) -> bool:
    """Whether anything but its class's `forward` sees a call of the module."""
    return has_hooks(module) or "forward" in module.__dict__


def is_ordinary(x: object) -> TypeGuard[Tensor]:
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
    """Calls an op along the last dim, for a result that is contiguous or else has its dims in x's order.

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
