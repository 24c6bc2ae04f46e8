"""Adapts the modules of generator version 1."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from ..autograd.traced import any_tensor


class _OpsByOperand:
    """The built-in ops for the tape's Tensors, or else those for PyTorch's."""

    def __init__(self, package: ModuleType) -> None:
        self._package = package

    def __getattr__(self, name: str) -> Callable[..., Any]:
        package = self._package
        return lambda *args: getattr(package if any_tensor(*args) else package.torch, name)(*args)


def serve_torch(gradients: Sequence[Callable[..., Any]]) -> None:
    """Such a module's gradient functions call the built-in ops by its global `_ok`, whatever their arrays."""
    names = gradients[0].__globals__
    if isinstance(names.get("_ok"), ModuleType):
        names["_ok"] = _OpsByOperand(names["_ok"])
