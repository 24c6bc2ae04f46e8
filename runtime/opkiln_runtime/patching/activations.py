"""Activations. These go by class, since a probe cannot find every kink and threshold.

ReLU, Sigmoid and Tanh are not here. PyTorch's save their result, which the next layer saves anyway, and an
op would save the input as well.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .forms import (
    OTHER_DTYPES,
    Op,
    Ops,
    UnaryForm,
    Unfit,
    Unrecognised,
    is_autocast,
    is_plain_float,
    require_own_forward,
)


class _Entry(NamedTuple):
    op: str
    arguments: Callable[[Any], dict[str, object]] = lambda module: {}  # beside x
    # Whether the op matches the module's settings, and whether it accepts one input.
    matches: Callable[[Any], bool] = lambda module: not getattr(module, "inplace", False)
    accepts: Callable[[Any, Tensor], bool] = lambda module, x: True


def _attributes(*names: str) -> Callable[[Module], dict[str, object]]:
    return lambda module: {name: getattr(module, name) for name in names}


def _wraps(function: Any, **keywords: Any) -> Callable[[Any], bool]:
    """Whether a module's `act` is this function of PyTorch's, or the module's own spelling of it."""

    def matches(module: Any) -> bool:
        act = getattr(module, "act", None)
        is_function = getattr(act, "func", act) is function and getattr(act, "keywords", {}) == keywords
        return is_function or getattr(act, "__self__", None) is module

    return matches


def _prelu_accepts(module: Any, x: Tensor) -> bool:
    return (
        x.ndim > 0 and is_plain_float(module.weight) and module.weight.dtype == x.dtype and not is_autocast(x)
    )


def _tanh_approximation(module: Module) -> dict[str, Any]:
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
        "PReLU": _Entry("prelu", _attributes("weight"), accepts=_prelu_accepts),
        "ReLU6": _Entry("relu6", matches=lambda m: not m.inplace and (m.min_val, m.max_val) == (0, 6)),
        "SELU": _Entry("selu"),
        "SiLU": _Entry("silu"),
        # PyTorch's is linear past its threshold. That is within rounding from 20 on, or 40 in float64.
        "Softplus": _Entry(
            "softplus",
            _attributes("beta"),
            matches=lambda m: m.threshold >= 20 and m.beta != 0,
            accepts=lambda m, x: (x.dtype != torch.float64 or m.threshold >= 40) and not is_autocast(x),
        ),
        "Softsign": _Entry("softsign"),
    },
    "transformers.activations": {
        "GELUActivation": _Entry("gelu", matches=_wraps(torch.nn.functional.gelu)),
        "GELUTanh": _Entry("gelu", _tanh_approximation, _wraps(torch.nn.functional.gelu, approximate="tanh")),
        "NewGELUActivation": _Entry("gelu", _tanh_approximation),
        "SiLUActivation": _Entry("silu"),
    },
}
_OTHER_FUNCTION = "it works in place, or its settings make it another function"


@dataclass(frozen=True, eq=False)
class Activation(UnaryForm):
    entry: _Entry

    def run(self, module: Module, x: Tensor) -> Tensor:
        if not self.entry.matches(module):
            raise Unfit(_OTHER_FUNCTION)
        if not self.entry.accepts(module, x):
            raise Unfit(OTHER_DTYPES)
        return self.op(x, **self.entry.arguments(module))


def recognise(module: Module, ops: Ops) -> Activation | None:
    cls = type(module)
    entry = _CLASSES.get(cls.__module__, {}).get(cls.__qualname__)
    if entry is None:
        return None
    require_own_forward(module)
    if getattr(cls.forward, "__globals__", {}).get("__name__") != cls.__module__:
        raise Unrecognised("its class's forward was replaced")
    if not entry.matches(module):
        raise Unrecognised(_OTHER_FUNCTION)
    return _form(ops[entry.op], entry)


@cache
def _form(op: Op, entry: _Entry) -> Activation:
    return Activation(op, (), entry)
