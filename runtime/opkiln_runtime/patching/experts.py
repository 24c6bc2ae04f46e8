"""The experts of a `transformers` mixture, which share their `forward` and each define a gate.

The gate goes through `fuse`. The grouped product after it recomputes the gate's result in the backward.
"""

import functools
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Dropout, Module

from ..torch import products
from ..torch.private import is_eager
from . import fused, projection
from .forms import (
    Call,
    Form,
    Ops,
    Unrecognised,
    calls,
    count,
    is_plain_float,
    is_small_inference,
    require_own_forward,
    thread,
)
from .functions import Function, Swap, redirect
from .probing import agree, gradients_agree, probing, sample

_SHARED = "transformers.integrations.moe"
_GROUPED = "auto", "grouped_mm"  # the implementations that use grouped products


@dataclass(frozen=True, eq=False)
class Experts(Form):
    copies: dict[Function, Function]  # of the shared forwards, with their products swapped

    def members(self, base: type[Module]) -> dict[str, object]:
        original, gate = base.forward, fused.fused_method(base, "_apply_gate", self.op)
        implementations = sys.modules[_SHARED].ALL_EXPERTS_FUNCTIONS

        def apply_gate(module: Module, gate_up: Tensor) -> Tensor:
            result: Tensor = gate(module, gate_up)
            if is_eager() and thread.call and thread.call.module is module and _is_repeatable(module):
                thread.gate = result, (functools.partial(gate, module), gate_up)
            return result

        @functools.wraps(original)
        def forward(module: Any, /, *args: Any, **keywords: Any) -> Any:
            is_ours = is_eager() and base.forward is original and not (args and is_small_inference(args[0]))
            copy = is_ours and self.copies.get(implementations.get(module.config._experts_implementation))
            if not copy:
                return base.forward(module, *args, **keywords)
            outer, thread.call = thread.call, Call(module, args, keywords)
            try:
                return copy(module, *args, **keywords)
            finally:
                thread.call, thread.gate = outer, None

        return {"forward": forward, "_apply_gate": apply_gate}


def _is_repeatable(module: Module) -> bool:
    """Whether its gate gives the same result again in the backward."""
    return module not in fused.refusals and not any(isinstance(m, Dropout) for m in module.children())


def _grouped_product(stock: Function, x: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    """The rows of x up to each of `offs`, times that expert's matrix."""
    made_by = thread.gate[1] if thread.gate and thread.gate[0] is x and torch.is_grad_enabled() else ()
    if is_plain_float(x) and is_plain_float(weight) and x.dtype == weight.dtype and _has_grouped_mm(x):
        uses_onednn = products.suits_onednn(x[: len(x) // len(offs)], weight[0].T)
        if uses_onednn:
            count(calls, thread.call.module, projection.ONEDNN)
        if made_by or uses_onednn:
            return projection.multiply(x, weight.mT, None, offs, made_by)
    return stock(x, weight, offs=offs)


def _has_grouped_mm(x: Tensor) -> bool:
    return x.dtype != torch.float64 and (x.is_cpu or torch.cuda.get_device_capability(x.device) >= (8, 0))


def _recognise_product(name: str, stock: Function, ops: Ops) -> Swap | None:
    if name != "_grouped_mm":
        return None
    with probing():
        x, weight = sample(7, 8).requires_grad_(), sample(3, 8, 4).requires_grad_()
        ends = torch.tensor([2, 2, 7], dtype=torch.int32)
        found, expected = stock(x, weight, offs=ends), torch.cat([x[:2] @ weight[0], x[2:] @ weight[2]])
        if not (agree(found, expected) and gradients_agree([found], [expected], [x, weight])):
            return None
    return Swap("", functools.partial(_grouped_product, stock))


_known: dict[int, Experts] = {}


def recognise(module: Any, ops: Ops) -> Experts | None:
    shared = getattr(type(module).forward, "__globals__", {}).get("__name__") == _SHARED
    if not (shared and hasattr(module, "_apply_gate")):
        if type(module).__name__.endswith("Experts") and next(module.parameters(False), None) is not None:
            raise Unrecognised("its gate is written into its forward")
        return None
    if not getattr(module, "has_gate", True):
        return None
    require_own_forward(module)
    if id(ops) not in _known:
        forwards = filter(None, map(sys.modules[_SHARED].ALL_EXPERTS_FUNCTIONS.get, _GROUPED))
        forms = {forward: redirect(forward, _recognise_product, ops) for forward in forwards}
        _known[id(ops)] = Experts(ops["fuse"], {forward: form.op for forward, form in forms.items() if form})
    return _known[id(ops)]
