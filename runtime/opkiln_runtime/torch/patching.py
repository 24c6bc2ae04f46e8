"""Makes a model's activations and norms call generated ops.

A module is not replaced: its class becomes a subclass with another `forward`. So its params, hooks and place
in the `state_dict` stay, a shared module stays shared, and `isinstance` still finds it.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from ..spec.description import kind_of
from .layout import FLOATS, PLAIN_TENSORS


class _Swap(NamedTuple):
    op: str
    arguments: Callable[[Any, Any], dict[str, Any]] = lambda module, x: {}  # beside x
    # Whether the op can stand for the module at all, and whether it can for one input.
    suits: Callable[[Any], bool] = lambda module: not getattr(module, "inplace", False)
    takes: Callable[[Any, Any], bool] = lambda module, x: True


def _attributes(*names: str) -> Callable[[Any, Any], dict[str, Any]]:
    return lambda module, x: {name: getattr(module, name) for name in names}


def _is_autocast(x: Any) -> bool:
    return torch.is_autocast_enabled(x.device.type)


def _alike(x: Any, *weights: Any) -> bool:
    """With mixed dtypes, each module has its own rule for that of its result."""
    return all(w is None or (type(w) in PLAIN_TENSORS and w.dtype == x.dtype) for w in weights)


def _norm_takes(x: Any, width: int, *weights: Any) -> bool:
    is_half = x.dtype.itemsize < 4  # autocast widens some norms, on some devices
    return x.ndim > 0 and x.shape[-1] == width and _alike(x, *weights) and not (is_half and _is_autocast(x))


def _has_one_dim(module: Any) -> bool:
    return len(module.normalized_shape) == 1


def _rms_arguments(module: Any, x: Any) -> dict[str, Any]:
    default = torch.finfo(torch.float64 if x.dtype == torch.float64 else torch.float32).eps
    return {"weight": module.weight, "eps": default if module.eps is None else module.eps}


def _wraps(function: Any, **keywords: Any) -> Callable[[Any], bool]:
    """Whether a module's `act` is this function of PyTorch's, or the module's own spelling of it."""

    def suits(module: Any) -> bool:
        act = getattr(module, "act", None)
        is_function = getattr(act, "func", act) is function and getattr(act, "keywords", {}) == keywords
        return is_function or getattr(act, "__self__", None) is module

    return suits


def _tanh_form(module: Any, x: Any) -> dict[str, Any]:
    return {"approximate": "tanh"}


# By the class's module and name, so that nothing has to be imported.
_SWAPS: Mapping[str, Mapping[str, _Swap]] = {
    "torch.nn.modules.activation": {
        "CELU": _Swap("celu", _attributes("alpha")),
        "ELU": _Swap("elu", _attributes("alpha")),
        "GELU": _Swap("gelu", _attributes("approximate")),
        "Hardsigmoid": _Swap("hardsigmoid"),
        "Hardswish": _Swap("hardswish"),
        "LeakyReLU": _Swap("leaky_relu", _attributes("negative_slope")),
        "LogSigmoid": _Swap("log_sigmoid"),
        "Mish": _Swap("mish"),
        "PReLU": _Swap(
            "prelu",
            _attributes("weight"),
            takes=lambda m, x: x.ndim > 0 and _alike(x, m.weight) and not _is_autocast(x),
        ),
        "ReLU": _Swap("relu"),
        "ReLU6": _Swap("relu6", suits=lambda m: not m.inplace and (m.min_val, m.max_val) == (0, 6)),
        "SELU": _Swap("selu"),
        "SiLU": _Swap("silu"),
        "Sigmoid": _Swap("sigmoid"),
        # Past its threshold PyTorch's is a straight line. From 20 on only float64 can tell, up to 40.
        "Softplus": _Swap(
            "softplus",
            _attributes("beta"),
            suits=lambda m: m.threshold >= 20 and m.beta != 0,
            takes=lambda m, x: (x.dtype != torch.float64 or m.threshold >= 40) and not _is_autocast(x),
        ),
        "Softsign": _Swap("softsign"),
        "Tanh": _Swap("tanh"),
    },
    "torch.nn.modules.normalization": {
        "LayerNorm": _Swap(
            "layer_norm",
            _attributes("weight", "bias", "eps"),
            _has_one_dim,
            lambda m, x: _norm_takes(x, m.normalized_shape[0], m.weight, m.bias),
        ),
        "RMSNorm": _Swap(
            "rms_norm",
            _rms_arguments,
            _has_one_dim,
            lambda m, x: _norm_takes(x, m.normalized_shape[0], m.weight),
        ),
    },
    "transformers.activations": {
        "GELUActivation": _Swap("gelu", suits=_wraps(torch.nn.functional.gelu)),
        "GELUTanh": _Swap("gelu", _tanh_form, _wraps(torch.nn.functional.gelu, approximate="tanh")),
        "NewGELUActivation": _Swap("gelu", _tanh_form),
        "SiLUActivation": _Swap("silu"),
    },
    "transformers.models.llama.modeling_llama": {
        # It rounds a float64 input to float32.
        "LlamaRMSNorm": _Swap(
            "rms_norm",
            lambda m, x: {"weight": m.weight, "eps": m.variance_epsilon},
            lambda m: m.weight.ndim == 1,
            lambda m, x: x.dtype != torch.float64 and _norm_takes(x, m.weight.shape[0], m.weight),
        ),
    },
}


def patch(model: torch.nn.Module, ops: Mapping[str, Any]) -> dict[str, str]:
    """The op that each swapped module now calls, by the module's name."""
    found = [
        (name, module, swap.op)
        for name, module in _named_modules("patch", model)
        if (swap := _swap_for(module)) and swap.op in ops
    ]
    for module, op in {id(module): (module, op) for _, module, op in found}.values():
        base: Any = type(module)
        module.__class__ = _patched_class(base, ops[op])
    return {name: op for name, _, op in found}


def unpatch(model: torch.nn.Module) -> dict[str, str]:
    """The op that each restored module called, by the module's name."""
    found = {name: m for name, m in _named_modules("unpatch", model) if hasattr(type(m), "_opkiln_op")}
    ops = {name: str(module._opkiln_op) for name, module in found.items()}
    for module in found.values():
        module.__class__ = _unpatched_class(type(module))
    return ops


def _unpatched_class(cls: type) -> type:
    if not hasattr(cls, "_opkiln_op"):
        return cls
    if "_opkiln_op" in vars(cls):
        return cls.__bases__[0]
    # Parametrizations and sharding give a module a subclass of its own, as `patch` does.
    return type(cls.__name__, tuple(map(_unpatched_class, cls.__bases__)), dict(vars(cls)))


def _named_modules(caller: str, model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{caller}: model must be a torch.nn.Module, got {kind_of(model)}")
    return model.named_modules(remove_duplicate=False)


def _swap_for(module: torch.nn.Module) -> _Swap | None:
    cls = type(module)
    swap = _SWAPS.get(cls.__module__, {}).get(cls.__qualname__)
    # Other libraries replace `forward`, on the module or on its class.
    home = getattr(cls.forward, "__globals__", {}).get("__name__", "")
    is_original = home == cls.__module__ and "forward" not in vars(module)
    return swap if swap and is_original and swap.suits(module) else None


@cache
def _patched_class(base: Any, op: Callable[..., Any]) -> Any:
    name, arguments, suits, takes = _SWAPS[base.__module__][base.__qualname__]

    class Patched(base):  # type: ignore[misc]
        _opkiln_op = name

        def forward(self, *args: Any, **keywords: Any) -> Any:
            if (
                len(args) == 1
                and not keywords
                and _is_ordinary(x := args[0])
                and not _is_exporting_onnx()
                and suits(self)
                and takes(self, x)
            ):
                return op(x, **arguments(self, x))
            return base.forward(self, *args, **keywords)

        def __reduce_ex__(self, protocol: Any) -> Any:
            return _unpickle, (base, op), self.__getstate__()

    Patched.__name__ = Patched.__qualname__ = f"Opkiln{base.__name__}"
    return Patched


def _unpickle(base: Any, op: Callable[..., Any]) -> Any:
    return object.__new__(_patched_class(base, op))


def _is_exporting_onnx() -> bool:
    """ONNX knows PyTorch's ops alone. Only the exporter that is built on `torch.jit` passes real tensors."""
    return torch.jit.is_tracing() and torch.onnx.is_in_onnx_export()  # type: ignore[attr-defined, no-untyped-call]


def _is_ordinary(x: Any) -> bool:
    return (
        type(x) in PLAIN_TENSORS
        and x.dtype in FLOATS
        and (x.is_cpu or x.is_cuda)
        and x.layout == torch.strided
        and not x.is_nested
    )
