"""The bridge to PyTorch, and the only part of the runtime that imports it.

A call is checked in checks.py. It reaches launch.py through eager.py, or through registered.py if it is
being traced or transformed.

The names below are for generated code, and stay as they are for as long as the generator's version is served.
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

from .checks import require_values_only
from .operators import operator
from .optimizer import Optimizer, Params
from .released import serve_released

__all__ = [
    "Module",
    "Optimizer",
    "Params",
    "Tensor",
    "dtype",
    "operator",
    "require_values_only",
    "serve_released",
]
