"""Activations. These go by class, since a probe cannot find every kink and threshold."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .forms import Op, Ops, UnaryForm, Unrecognised, is_autocast, is_ordinary, require_own_forward


class _Entry(NamedTuple):
    op: str
    arguments: Callable[[Any], dict[str, object]] = lambda module: {}  # beside x
    # Whether the op can stand for the module at all, and whether it can for one input.
    suits: Callable[[Any], bool] = lambda module: not getattr(module, "inplace", False)
    takes: Callable[[Any, Tensor], bool] = lambda module, x: True


def _attributes(*names: str) -> Callable[[Module], dict[str, object]]:
    return lambda module: {name: getattr(module, name) for name in names}


def _wraps(function: Any, **keywords: Any) -> Callable[[Any], bool]:
    """Whether a module's `act` is this function of PyTorch's, or the module's own spelling of it."""

    def suits(module: Any) -> bool:
        act = getattr(module, "act", None)
        is_function = getattr(act, "func", act) is function and getattr(act, "keywords", {}) == keywords
        return is_function or getattr(act, "__self__", None) is module

    return suits


def _prelu_takes(module: Any, x: Tensor) -> bool:
    return x.ndim > 0 and is_ordinary(module.weight) and module.weight.dtype == x.dtype and not is_autocast(x)


def _tanh_form(module: Module) -> dict[str, Any]:
    return {"approximate": "tanh"}


# By the class's module and name, so that nothing has to be imported.
_CLASSES: Mapping[str, Mapping[str, _Entry]] = {
    "torch.nn.modules.activation": {
        "CELU": _Entry("celu", _attributes("alpha")),
        "ELU": _Entry("elu", _attributes("alpha")),
        "GELU": _Entry("gelu", _attributes("approximate")),
        "Hardsigmoid": _Entry("hardsigmoid"),
        "Hardswish": _Entry("hardswish"),
        "LeakyReLU": _Entry("leaky_relu", _attributes("negative_slope")),
        "LogSigmoid": _Entry("log_sigmoid"),
        "Mish": _Entry("mish"),
        "PReLU": _Entry(
            "prelu",
            _attributes("weight"),
            takes=_prelu_takes,
        ),
        "ReLU": _Entry("relu"),
        "ReLU6": _Entry("relu6", suits=lambda m: not m.inplace and (m.min_val, m.max_val) == (0, 6)),
        "SELU": _Entry("selu"),
        "SiLU": _Entry("silu"),
        "Sigmoid": _Entry("sigmoid"),
        # Past its threshold PyTorch's is a straight line. From 20 on only float64 can tell, up to 40.
        "Softplus": _Entry(
            "softplus",
            _attributes("beta"),
            suits=lambda m: m.threshold >= 20 and m.beta != 0,
            takes=lambda m, x: (x.dtype != torch.float64 or m.threshold >= 40) and not is_autocast(x),
        ),
        "Softsign": _Entry("softsign"),
        "Tanh": _Entry("tanh"),
    },
    "transformers.activations": {
        "GELUActivation": _Entry("gelu", suits=_wraps(torch.nn.functional.gelu)),
        "GELUTanh": _Entry("gelu", _tanh_form, _wraps(torch.nn.functional.gelu, approximate="tanh")),
        "NewGELUActivation": _Entry("gelu", _tanh_form),
        "SiLUActivation": _Entry("silu"),
    },
}
_UNSUITED = "it works in place, or its settings make it another function"


@dataclass(frozen=True, eq=False)
class Activation(UnaryForm):
    entry: _Entry

    def obstacle(self, module: Module, x: Tensor) -> str | None:
        if not self.entry.suits(module):
            return _UNSUITED
        return None if self.entry.takes(module, x) else "it has a rule of its own for these dtypes"

    def run(self, module: Module, x: Tensor) -> Tensor:
        return self.op(x, **self.entry.arguments(module))


def recognise(module: Module, ops: Ops) -> Activation | None:
    cls = type(module)
    entry = _CLASSES.get(cls.__module__, {}).get(cls.__qualname__)
    if entry is None:
        return None
    require_own_forward(module)
    if getattr(cls.forward, "__globals__", {}).get("__name__") != cls.__module__:
        raise Unrecognised("its class's forward was replaced")
    if not entry.suits(module):
        raise Unrecognised(_UNSUITED)
    return _form(ops[entry.op], entry)


@cache
def _form(op: Op, entry: _Entry) -> Activation:
    return Activation(op, (), entry)
