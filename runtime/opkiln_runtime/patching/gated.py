"""Gated MLPs: `down(activation(gate(x)) * up(x))`, where gate and up may be halves of one projection.

The projections may be any modules, so adapters, quantised layers and their hooks work.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Dropout, Module

from . import activations
from .activations import Activation
from .forms import (
    NOT_PLAIN,
    Attributes,
    Ops,
    UnaryForm,
    Unfit,
    Unrecognised,
    count,
    fallbacks,
    form_of,
    is_autocast,
    is_hooked,
    is_plain_float,
    require_own_forward,
)
from .probing import AllowOnly, ModuleProxy, agree, gradients_agree, probing, require_one_input, sample
from .projection import project_product

_ALLOWED = frozenset({"mul", "chunk", "split", "silu", "gelu", "dtype"})
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


class _Wiring(NamedTuple):
    activation: str
    before: tuple[str, ...]  # the children that take x, in the order of their calls: one if packed
    is_gate_first: bool
    after: tuple[str, ...]  # the children that the product then passes through


@dataclass(frozen=True, eq=False)
class Gated(UnaryForm):
    wiring: _Wiring
    skipped: tuple[tuple[str, str], ...]  # the activations that the op replaces: (child, function)
    inspected: tuple[str, ...]  # the children whose weight's dtype the forward reads, as T5's does to cast

    def run(self, module: Module, x: Tensor) -> Tensor:
        for name, function in self.skipped:
            child = getattr(module, name)
            if _function_of(child, form_of(child)) != function:
                raise Unfit(f"its {name} has changed since patch")
            if is_hooked(child):
                raise Unfit(f"its {name} has hooks")
        for name in self.inspected:
            dtype = getattr(getattr(getattr(module, name), "weight", None), "dtype", None)
            if dtype not in ((x.dtype, torch.float32) if is_autocast(x) else (x.dtype,)):
                raise Unfit(f"its {name} has another dtype than the input")

        parts = [getattr(module, name)(x) for name in self.wiring.before]
        if not self.wiring.is_gate_first:
            parts.reverse()
        after = [getattr(module, name) for name in self.wiring.after]
        after = [child for child in after if not _is_idle_dropout(child)]
        if not all(is_plain_float(part) for part in parts):
            count(fallbacks, module, f"a projection is {NOT_PLAIN}")
            y = _reference(self.wiring.activation, parts)
        elif after:
            y = project_product(after.pop(0), self._product, *parts)
        else:
            y = self._product(*parts)
        for child in after:
            y = child(y)
        return y

    def _product(self, *parts: Tensor) -> Tensor:
        activation = self.wiring.activation
        if len(parts) == 1:
            return self.op(*parts, activation=activation)
        return self.op(*parts, approximate="tanh") if activation == "gelu_tanh" else self.op(*parts)


def _is_idle_dropout(module: Module) -> bool:
    return type(module) is Dropout and not (module.training and module.p) and not is_hooked(module)


def _reference(activation: str, parts: list[Tensor]) -> Tensor:
    gate, up = parts if len(parts) == 2 else parts[0].chunk(2, -1)
    return _FUNCTIONS[activation](gate) * up


def _function_of(module: Module, form: object) -> str | None:
    """Which of `_FUNCTIONS` an activation is."""
    if not (isinstance(form, Activation) and form.entry.op in _FUNCTIONS and form.entry.matches(module)):
        return None
    return "gelu_tanh" if form.entry.arguments(module).get("approximate") == "tanh" else form.entry.op


_known: dict[tuple[object, ...], Gated] = {}


def recognise(module: Module, ops: Ops) -> Gated | None:
    children = dict(module.named_children())
    try:
        if len(children) < 2:
            raise Unrecognised("it has no separate modules for its projections")
        require_own_forward(module)
        skipped = {
            name: function
            for name, child in children.items()
            if (function := _function_of(child, form_of(child) or activations.recognise(child, ops)))
        }
        with probing():
            require_one_input(module)
            wiring, attributes, inspected = _probe(module, skipped)
    except Unrecognised:
        is_mlp = re.search("mlp|feedforward|ffn|gated.*dense", type(module).__name__.lower())
        if is_mlp and "experts" not in children:  # worth reporting; the gate of a mixture is its experts'
            raise
        return None
    name = "packed_glu" if len(wiring.before) == 1 else "swiglu" if wiring.activation == "silu" else "geglu"
    fields = ops[name], attributes, wiring, tuple(skipped.items()), inspected
    return _known.setdefault(fields, Gated(*fields))


class _Call(NamedTuple):
    child: str
    input: Tensor
    output: Tensor


def _opaque(name: str, call: Callable[[Tensor], Tensor], inspected: set[str]) -> object:
    """A proxy for a child. The `forward` may call it, and read nothing of it but a weight."""
    weight = sample(1)

    def read(instance: object, attribute: str) -> Tensor:
        if attribute != "weight":
            raise Unrecognised(f"its forward reads self.{name}.{attribute}")
        inspected.add(name)
        return weight

    return type(name, (), {"__call__": staticmethod(call), "__getattribute__": read})()


def _record_call(calls: list[_Call], child: str, output: Tensor, x: Tensor) -> Tensor:
    calls.append(_Call(child, x, output))
    return output


def _probe(module: Module, skipped: dict[str, str]) -> tuple[_Wiring, Attributes, tuple[str, ...]]:
    """Children other than activations may compute anything, so their proxies return random values."""
    proxy, wirings, inspected = ModuleProxy(module), set(), set[str]()
    for training, rows in ((True, (2, 3)), (False, (4,))):
        calls: list[_Call] = []
        parts, width = {}, 64
        for name, child in module.named_children():
            width = getattr(child, "out_features", width)
            call = partial(_record_call, calls, name, 2 * sample(*rows, width).requires_grad_())
            parts[name] = _opaque(name, _FUNCTIONS[skipped[name]] if name in skipped else call, inspected)
        x = sample(*rows, 8)
        with AllowOnly(_ALLOWED):
            result = proxy(x, training=training, **parts)
        wirings.add(_wiring(x, calls, result))
    if len(wirings) > 1:
        raise Unrecognised("its values depend on the input's shape, or on training")
    return wirings.pop(), proxy.attributes, tuple(sorted(inspected))


def _wiring(x: Tensor, calls: list[_Call], result: object) -> _Wiring:
    taken = sum(call.input is x for call in calls)
    before, after = calls[:taken], calls[taken:]
    product, *passed = [*(call.input for call in after), result]
    is_chain = all(given is call.output for given, call in zip(passed, after, strict=True))
    is_each_once = len({call.child for call in calls}) == len(calls)
    if taken in (1, 2) and is_chain and is_each_once and isinstance(product, Tensor):
        outputs = [call.output for call in before]
        for activation in _FUNCTIONS:
            for is_gate_first in (True, False):
                expected = _reference(activation, outputs if is_gate_first else outputs[::-1])
                if agree(product, expected) and gradients_agree([product], [expected], outputs):
                    names = [tuple(call.child for call in part) for part in (before, after)]
                    return _Wiring(activation, names[0], is_gate_first, names[1])
    raise Unrecognised("it is not gated as down(act(gate(x)) * up(x)), with SiLU or GELU")
