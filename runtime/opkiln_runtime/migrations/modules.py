"""Finds the classes and functions that pickles of 0.1 and 0.2 name by their private modules."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each old module of the runtime, and the one that has its names today.
_MOVED = {
    "opkiln_runtime.optimizer_slots": "opkiln_runtime.migrations.optimizers",
    "opkiln_runtime.optim.slots": "opkiln_runtime.migrations.optimizers",
    "opkiln_runtime.torch.patching": "opkiln_runtime.migrations.patched",
}


class _Finder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_MOVED[module.__name__])


def install() -> None:
    """Python asks this finder last, and so only for modules that do not exist."""
    sys.meta_path.append(_Finder())
