"""The settings that the runtime gives to every optimiser, unless its schema uses the name."""

from typing import Any

import numpy as np

from ..core.spec.description import as_number

# With their defaults. Half-precision params are rounded at random unless they have master weights.
OPTIONS = {"master_weights": False, "stochastic_rounding": None, "max_grad_norm": None}
MASTER = "master_weights"  # the key of a param's float32 copy in its state
NORM_EPS = 1e-6  # what PyTorch's `clip_grad_norm_` adds to the norm


def checked_option(op: str, name: str, value: Any) -> bool | float | None:
    if value is None and OPTIONS[name] is None:
        return None
    if name != "max_grad_norm":
        if not isinstance(value, int | np.bool_) or value not in (False, True):
            raise ValueError(f"{op}: {name} must be False or True, got {value!r}")
        return bool(value)
    if not as_number(op, name, value) > 0:
        raise ValueError(f"{op}: {name} must be positive or None, got {value}")
    return float(value)
