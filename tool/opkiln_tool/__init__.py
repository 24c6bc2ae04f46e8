"""The opkiln generator. `load`, `op` and `SchemaError` are public; for the rest, use the `opkiln` command."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .loading import load
    from .notebook import op
    from .schema.problems import SchemaError

__all__ = ["SchemaError", "load", "op"]

_MODULES = {"load": ".loading", "op": ".notebook", "SchemaError": ".schema.problems"}


def __getattr__(name: str) -> object:
    """Imports on first use, so that the command starts without the generator and its dependencies."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
