"""Opens the pickles of patched models that 0.1 and 0.2 wrote."""

from importlib import import_module
from typing import Any


def _unpickle(base: type, op: Any, role: str | None = None) -> Any:
    """`op` is the op that the module called, or with the role "extra" the user's `forward`."""
    return import_module("opkiln.torch").unpickle_patched(base, role, op if role == "extra" else None)
