"""The settings that the runtime gives to every optimiser, unless its schema uses the name."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..core.spec.description import as_number

# With the values that switch them off.
OPTIONS = {"master_weights": False, "stochastic_rounding": False, "max_grad_norm": None}
MASTER = "master_weights"  # the key of a param's float32 copy in its state
NORM_EPS = 1e-6  # what PyTorch's `clip_grad_norm_` adds to the norm


def checked_option(op: str, name: str, value: Any) -> bool | float | None:
    if OPTIONS[name] is False:
        if not isinstance(value, int | np.bool_) or value not in (False, True):
            raise ValueError(f"{op}: {name} must be False or True, got {value!r}")
        return bool(value)
    if value is None:
        return None
    if not as_number(op, name, value) > 0:
        raise ValueError(f"{op}: {name} must be positive or None, got {value}")
    return float(value)


def add_keywords(cls: Any, defaults: Mapping[str, Any], keep: Callable[[Any, dict[str, Any]], None]) -> None:
    """Adds arguments to a constructor from generator version 1. `keep` gets them before it runs."""
    generated = cls.__init__

    @functools.wraps(generated)
    def construct(self: Any, /, *args: Any, **keywords: Any) -> None:
        keep(self, {name: keywords.pop(name, default) for name, default in defaults.items()})
        generated(self, *args, **keywords)

    cls.__init__ = construct
