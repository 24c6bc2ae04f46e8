"""What all forms share: the subclass's `forward`, the checks of each call, and the counts of calls."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple, TypeGuard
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

# Without gradients, an op saves less time than its call takes on fewer elements than this, as in decoding.
_FEWEST_ELEMENTS = 1 << 15

calls: WeakKeyDictionary[Module, Counter[str]] = WeakKeyDictionary()  # by op
fallbacks: WeakKeyDictionary[Module, Counter[str]] = WeakKeyDictionary()  # by reason


class Call(NamedTuple):
    """Of a module's `forward`, for the swapped functions that it calls."""

    module: Module
    args: tuple[Any, ...]
    keywords: dict[str, Any]


class _Thread(threading.local):
    call: Any = None
    gate: Any = None  # the latest result of some experts' gate, and how to make it again
    is_fusing = False  # whether `fuse` is running a forward, which must call PyTorch alone


thread = _Thread()


class Unrecognised(Exception):
    """A module resembles a form but cannot be swapped. The message says why."""


class Unfit(Exception):
    """This call must go to the original code. The message says why."""


@dataclass(frozen=True, eq=False)
class Form:
    """How to run a recognised module with an op. Modules that compute the same thing share one."""

    op: Op

    @property
    def op_names(self) -> tuple[str, ...]:
        return (getattr(self.op, "__name__", type(self.op).__name__),)

    def members(self, base: type[Module]) -> dict[str, object]:
        """The body of the subclass that calls the op."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class UnaryForm(Form):
    """The form of a module that takes one tensor."""

    attributes: Attributes

    def run(self, module: Module, x: Tensor) -> Tensor:
        """May raise `Unfit`, before it has any effect."""
        raise NotImplementedError

    def saves_launches(self, base: type[Module]) -> bool:
        """Whether the original takes so many kernels that on a GPU the op is faster at any size."""
        return False

    def members(self, base: type[Module]) -> dict[str, object]:
        original, (name,), saves_launches = base.forward, self.op_names, self.saves_launches(base)

        @functools.wraps(original)
        def forward(module: Module, /, *args: Any, **keywords: Any) -> Any:
            if (args and is_small_inference(args[0], saves_launches)) or thread.is_fusing:
                return base.forward(module, *args, **keywords)
            try:
                if len(args) != 1 or keywords:
                    raise Unfit("not called with one positional argument")
                if not is_plain_float(args[0]):
                    raise Unfit(f"the input is {NOT_PLAIN}")
                if base.forward is not original:
                    raise Unfit("its class's forward was replaced")
                if reason := changed_attribute(module, self.attributes):
                    raise Unfit(reason)
                result = self.run(module, args[0])
                count(calls, module, name)
                return result
            except Unfit as error:
                count(fallbacks, module, error.args[0])
            return base.forward(module, *args, **keywords)

        return {"forward": forward}


def form_of(module: object) -> Form | None:
    return getattr(type(module), "_opkiln_form", None)


def count(table: WeakKeyDictionary[Module, Counter[str]], module: Module, key: str) -> None:
    if not torch.compiler.is_compiling():  # Dynamo would guard on the count, and recompile at every call
        if (counts := table.get(module)) is None:
            counts = table[module] = Counter()
        counts[key] += 1


def is_small_inference(x: object, saves_launches: bool = False) -> bool:
    return (
        not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        and type(x) is Tensor
        and x.numel() < _FEWEST_ELEMENTS
        and (x.is_cpu or not saves_launches)
    )


def changed_attribute(module: Module, attributes: Attributes) -> str | None:
    for name, value in attributes:
        found = getattr(module, name, None)
        if (found.__func__ if isinstance(found, MethodType) else found) != value:
            return f"its {name} has changed since patch"
    return None


def require_own_forward(module: Module) -> None:
    if "forward" in vars(module):
        raise Unrecognised(
            "its forward was replaced; patch the model before a trainer or accelerate wraps it"
        )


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
