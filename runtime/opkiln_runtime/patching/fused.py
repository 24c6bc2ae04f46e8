"""Activations and norms that no form matches. `fuse` makes an op of the module's own code."""

import functools
import inspect
import re
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from ..torch.private import is_eager
from .forms import (
    NOT_PLAIN,
    Form,
    Op,
    Ops,
    Unrecognised,
    calls,
    count,
    fallbacks,
    is_plain_float,
    is_small_inference,
    require_own_forward,
    thread,
)
from .probing import ModuleProxy, probing, sample

NAME = "fuse"
_NORM, _ACTIVATION = "Norm(?!ed|al)", "Activation|GELU|[eI]E?LU|Swish|Snake"
_ONE_KERNEL = {"layer_norm", "group_norm", "batch_norm", "instance_norm", "super"}

refusals: WeakKeyDictionary[Module, str] = WeakKeyDictionary()  # `fuse` can tell only from a call's arguments


def fused_method(base: type[Module], name: str, fuse: Op) -> Op:
    """A method that runs the base's through `fuse`, where that can and gains."""
    original = getattr(base, name)
    fused = functools.cache(lambda: fuse(original))  # it imports Dynamo

    @functools.wraps(original)
    def method(module: Module, /, *args: Any, **keywords: Any) -> Any:
        current = getattr(base, name)
        if not is_eager() or thread.is_fusing or (args and is_small_inference(args[0])):
            return current(module, *args, **keywords)
        tensors = [
            item for item in (*args, *keywords.values(), *module.parameters()) if isinstance(item, Tensor)
        ]
        if current is not original:
            count(fallbacks, module, f"its class's {name} was replaced")
        elif not all(map(_is_plain, tensors)):
            count(fallbacks, module, f"an input or a param is {NOT_PLAIN}")
        elif module not in refusals:
            thread.is_fusing = True
            try:
                result = fused()(module, *args, **keywords)
                count(calls, module, NAME)
                return result
            except NotImplementedError as error:
                refusals[module] = f"fuse refused {str(error).splitlines()[0]}"
            finally:
                thread.is_fusing = False
        return current(module, *args, **keywords)

    return method


def _is_plain(x: Tensor) -> bool:
    return is_plain_float(x) or (type(x) is Tensor and x.dtype in (torch.bool, torch.int32, torch.int64))


@dataclass(frozen=True, eq=False)
class Fused(Form):
    def members(self, base: type[Module]) -> dict[str, object]:
        return {"forward": fused_method(base, "forward", self.op)}


_form = functools.cache(Fused)


def recognise(module: Module, ops: Ops) -> Fused | None:
    """A name only selects what to try: `fuse` computes what the code says, or refuses."""
    name, forward = type(module).__name__, inspect.unwrap(type(module).forward)
    is_norm = re.search(_NORM, name)
    if not (is_norm or re.search(_ACTIVATION, name)) or forward.__module__.startswith("torch."):
        return None
    require_own_forward(module)
    if any(next(child.parameters(), None) is not None for child in module.children()):
        return None
    if _ONE_KERNEL.intersection(getattr(getattr(forward, "__code__", None), "co_names", ())):
        raise Unrecognised("it leaves the work to a kernel of PyTorch's")
    if not (is_norm or next(module.parameters(), None) is not None or _saves_its_input(module)):
        raise Unrecognised("it does not save its input for the backward, and an op would")
    return _form(ops["fuse"])


def _saves_its_input(module: Module) -> bool:
    saved: list[int] = []
    with (
        probing(),
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), torch.tensor),
    ):
        x = sample(2, 8).requires_grad_()
        ModuleProxy(module)(x, **module._modules)
    return x.data_ptr() in saved
