"""Finds the classes and functions that pickles of 0.1 and 0.2 name by their private modules."""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from typing import Any

# Each old module or folder of the runtime, and the one that has its names today.
_MOVED = {
    "optimizer_slots": "migrations.optimizers",
    "optim.slots": "migrations.optimizers",
    "torch.patching": "migrations.patched",
    **{name: f"core.{name}" for name in ("spec", "backends", "dispatch")},
    **{name: f"tape.{name}" for name in ("autograd", "tensor")},
}


class _Finder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        for old, new in _MOVED.items():
            if f"{name}.".startswith(f"opkiln_runtime.{old}."):
                return ModuleSpec(name, self, loader_state=name.replace(old, new, 1), is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        module.__getattr__ = partial(getattr, import_module(module.__spec__.loader_state))


def install() -> None:
    """Python asks this finder last, and so only for modules that do not exist."""
    sys.meta_path.append(_Finder())
