"""Valid arguments for any op of a schema, for the tests that run over all of them. It needs NumPy alone."""

from typing import NamedTuple

import numpy as np

POSITIVE = {"log", "log1p", "log2", "log10", "xlogy", "pow", "rsqrt", "sqrt", "div", "lgamma", "digamma"}
# What brings any number into an op's domain, away from its poles.
INTO_DOMAIN = {
    **dict.fromkeys([*POSITIVE, "rg_lru"], lambda x: np.abs(x) + 0.5),
    **dict.fromkeys(["asin", "acos", "atanh", "tan"], lambda x: np.sin(x) * 0.9),
    **dict.fromkeys(["selective_scan", "mamba2_scan", "gated_delta_rule"], lambda x: np.sin(x) / 4),
    "acosh": lambda x: np.abs(x) + 1.5,
}
# The backward requires a seed, and so does a test that calls an op twice.
KEYWORDS = {"dropout": {"seed": 7}, "group_norm": {"groups": 2}, "linear_recurrence": {"axis": 0}}


class Arguments(NamedTuple):
    inputs: list[np.ndarray]  # one for each of the op's, the optional ones too
    keywords: dict  # those that its forward or its backward requires


def input_shape(op, item, shape):
    names = (item.axes or "").split() if hasattr(item, "axes") else op.axes_of(item.name)
    if names and op.axis != "time":  # time has the first length, the row the last, and any other axis 2
        return tuple({"time": shape[0], op.row: shape[-1]}.get(axis, 2) for axis in names)
    if op.name == "rope" and item.kind == "weight":
        return (shape[-1] // 2,)
    if op.name.startswith("linear_") and item.name in ("hidden", "weight"):
        return (*shape[:-1], 4) if item.name == "hidden" else (shape[-1], 4)
    by_kind = {"plain": shape, "weight": shape[-1:], "channel": shape[1:2]}
    return by_kind.get(item.kind, shape[:-1])


def arguments(op, shape=(3, 6), dtype=np.float32, seed=0):
    """`op` is the schema's entry, and `shape` that of its plain inputs. Axes 1 and -1 need even lengths."""
    rng, inputs = np.random.default_rng(seed), []
    for item in (item for item in op.inputs if item.kind != "first"):
        own = input_shape(op, item, shape)
        if item.kind == "index":
            inputs.append(rng.integers(shape[-1], size=own))
        elif item.name == "reset":
            inputs.append(rng.random(own) < 0.25)
        else:
            values = 2 * rng.standard_normal(own)
            inputs.append(np.asarray(INTO_DOMAIN.get(op.name, np.asarray)(values)).astype(dtype))
    return Arguments(inputs, dict(KEYWORDS.get(op.name, {})))
