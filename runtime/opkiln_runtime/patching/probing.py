"""Runs a module's `forward` on small CPU tensors, with other weights, and leaves the module untouched.

Equal values on a sample prove little alone: a clamp at 1000 would pass. So a probe allows only smooth
functions, and two of those that agree at random points agree everywhere. It also notes each attribute that
the `forward` reads, so that later calls can check that none has changed.
"""

import inspect
import warnings
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from ..torch.private import map_tensors
from .forms import Attributes, Unrecognised

ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "rdiv", "neg"})
CASTS = frozenset({"to", "float", "type", "type_as", "dtype", "device", "contiguous"})
# The allowed functions that CUDA's autocast runs in float32, from ATen/autocast_mode.h.
_WIDENED = {"pow", "square", "rsqrt", "reciprocal", "sum", "norm", "layer_norm"}
if torch.ops.aten.rms_norm.default.has_kernel_for_dispatch_key(torch.DispatchKey.AutocastCUDA):
    _WIDENED.add("rms_norm")  # from PyTorch 2.12 on
_CONSTANTS = (type(None), int, float, str, torch.dtype, BuiltinFunctionType, FunctionType)


class AllowOnly(TorchFunctionMode):
    """Refuses all but some of PyTorch's functions, and imitates CUDA's autocast where that is on."""

    def __init__(self, allowed: Container[str]) -> None:
        self._allowed = allowed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function_name(func)
        if name not in self._allowed:
            raise Unrecognised(f"its forward uses {name}")
        if name in _WIDENED and torch.is_autocast_enabled("cuda") and torch.is_autocast_enabled("cpu"):
            args, kwargs = map_tensors(Tensor, lambda x: x.float() if x.itemsize < 4 else x, (args, kwargs))
        return func(*args, **(kwargs or {}))


class AllBut(frozenset[str]):
    """For `AllowOnly`, where a computation is too long to list what it may use."""

    def __contains__(self, name: object) -> bool:
        return not super().__contains__(str(name).removesuffix("_"))


def function_name(func: Any) -> str:
    """`mul` for `torch.mul`, `Tensor.mul` and `Tensor.__mul__`; `shape` for the getter of `Tensor.shape`."""
    name: str = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
    return name[2:-2] if name.startswith("__") else name


class ModuleProxy:
    """Calls a module's `forward` with some of its attributes replaced."""

    def __init__(self, module: Module) -> None:
        self._base = base = type(module)
        self._parts: Mapping[str, object] = {}
        self._read: dict[str, object] = {}

        def read(instance: object, name: str) -> object:
            if name == "__class__":  # which is enough for `super` and `isinstance`
                return base
            if name in self._parts:
                return self._parts[name]
            member = inspect.getattr_static(module, name, None)
            if isinstance(member, (FunctionType, property)) and name not in vars(module):
                if isinstance(member, FunctionType):
                    self._read[name] = member
                return member.__get__(instance, base)
            if not _is_constant(value := getattr(module, name, None)):
                raise Unrecognised(f"its forward reads self.{name}")
            self._read[name] = value
            return getattr(module, name)

        def write(instance: object, name: str, value: object) -> None:
            raise Unrecognised(f"its forward sets self.{name}")

        self._instance = type(base.__name__, (), {"__getattribute__": read, "__setattr__": write})()

    def __call__(self, x: Tensor, /, **parts: object) -> object:
        self._parts = parts
        return self._base.forward(self._instance, x)

    @property
    def attributes(self) -> Attributes:
        return tuple(self._read.items())


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, _CONSTANTS)


def require_one_input(module: Module) -> None:
    if len(inspect.signature(type(module).forward).parameters) != 2:
        raise Unrecognised("its forward takes more than one input")


@contextmanager
def autocast_as_on(device: str | None) -> Iterator[None]:
    """Imitates autocast on a type of device. CUDA turns on the CPU's too: a module may query either."""
    before = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", device == "cuda")
    try:
        with torch.autocast("cpu", enabled=device is not None):
            yield
    finally:
        torch.set_autocast_enabled("cuda", before)


@contextmanager
def probing() -> Iterator[None]:
    """Isolates a probe from the caller's modes and random state. Any error becomes `Unrecognised`."""
    with (
        warnings.catch_warnings(action="ignore"),
        torch.inference_mode(False),
        torch.enable_grad(),
        autocast_as_on(None),
        torch.device("cpu"),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(0)
        try:
            yield
        except Unrecognised:
            raise
        except Exception as error:
            summary = f"{type(error).__name__}: {error}".splitlines()[0][:120]
            raise Unrecognised(f"its forward failed on a small input ({summary})") from error


def sample(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype)


def tensors_in(tree: object) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(Tensor, found.append, tree)
    return found


def attempt(call: Callable[..., object], *args: object, **keywords: object) -> object:
    """The result, or None if the call does not take these operands."""
    try:
        return call(*args, **keywords)
    except (RuntimeError, Unrecognised):
        return None


def agree(found: object, expected: Tensor, *dtypes: torch.dtype) -> bool:
    """Equal within a few epsilons of the narrowest dtype, relative to each row's largest value."""
    if not isinstance(found, Tensor) or found.shape != expected.shape:
        return False
    eps = max(torch.finfo(dtype).eps for dtype in dtypes or [torch.float32])
    tolerance = 64 * eps if eps < 1e-6 else 8 * eps
    return bool(((found - expected).abs() <= tolerance * expected.abs().amax(-1, keepdim=True)).all())


def gradients_agree(found: Sequence[Tensor], expected: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Equal values may hide a `Function` with a backward of its own."""
    grads = [torch.randn_like(result) for result in expected]
    theirs, ours = (torch.autograd.grad(ys, inputs, grads, retain_graph=True) for ys in (found, expected))
    return all((a - b).norm() <= 1e-4 * b.norm() for a, b in zip(theirs, ours, strict=True))
