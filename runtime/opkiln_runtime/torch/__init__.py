"""The bridge to PyTorch, and the only part of the runtime that imports it.

A call is checked in operators.py. autograd.py adapts an `Op` to autograd, and runs it through launch.py, or
through registered.py if it is being traced or transformed. The names below are for generated code.
"""

try:
    from torch import Tensor, dtype
    from torch.nn import Module
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "the `torch` submodule of an opkiln package needs PyTorch; install it with `pip install torch`",
        name="torch",
    ) from None

from ..migrations import overloads
from . import library
from .operators import operator, require_values_only
from .optimizer import Optimizer, Params

__all__ = [
    "Module",
    "Optimizer",
    "Params",
    "Tensor",
    "dtype",
    "operator",
    "require_values_only",
]

library.resolvers.append(overloads.resolve)
