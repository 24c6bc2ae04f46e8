"""The format of an optimiser's `state_dict`: a flat dict of NumPy arrays, none of which needs pickle."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.dispatch.arrays import device_of, is_array, to_device, to_host
from ..core.spec import dtypes
from ..core.spec.description import kind_of
from ..core.spec.hints import Array
from .params import allocate
from .rule import Rule
from .step import State

FORMAT_VERSION = 1

Saved = Mapping[str, Any]
Labelled = Sequence[tuple[str, Array, State]]  # each param's label, its array and its state


def save(rule: Rule, settings: Mapping[str, Any], params: Labelled) -> dict[str, Any]:
    prepared = rule.prepare(settings)  # refuses settings that could not be loaded again
    saved = {"format_version": np.array(FORMAT_VERSION), "optimizer": np.array(rule.name)}
    for name, value in rule.stated(settings).items():
        saved[f"setting.{name}"] = np.array(float(value) if name in rule.numbers else value)
    for label, param, state in params:
        allocate(rule, param, state, prepared.needs(param))
        saved[f"step.{label}"] = np.array(state["step"], np.int64)
        saved |= {
            f"state.{name}.{label}": np.array(to_host(x)) for name, x in state.items() if name != "step"
        }
    return saved


def load(rule: Rule, saved: Saved, present: Saved, params: Labelled) -> tuple[dict[str, Any], list[State]]:
    """The settings, and each param's state. An option that was not saved keeps its `present` value."""
    if not isinstance(saved, Mapping):
        raise TypeError(f"{rule.name}: state must be a dict of arrays, got {kind_of(saved)}")
    for key, expected in (("format_version", FORMAT_VERSION), ("optimizer", rule.name)):
        got = _read(saved, key).tolist() if key in saved else None
        if got != expected:
            raise ValueError(f"{rule.name}: the state's {key} must be {expected!r}, got {got!r}")
    settings = rule.implied | {name: present[name] for name in rule.options}
    keys = {f"setting.{name}": name for name in rule.settings}
    _require(rule, saved, [key for key, name in keys.items() if name not in settings])
    settings |= {name: _read(saved, key).tolist() for key, name in keys.items() if key in saved}
    used = [*filter(None, rule.prepare(settings).state)]
    known = {"format_version", "optimizer", *keys}
    for label, _, _ in params:
        _require(rule, saved, [f"step.{label}", *(f"state.{name}.{label}" for name in used)])
        known |= {f"step.{label}", *(f"state.{name}.{label}" for name in rule.arrays)}
    if extra := sorted(set(saved) - known, key=str):
        raise ValueError(f"{rule.name}: the state must be of the same params, but has an extra {extra[0]}")
    return settings, [_state(rule, saved, label, param) for label, param, _ in params]


def _require(rule: Rule, saved: Saved, keys: Sequence[str]) -> None:
    for key in keys:
        if key not in saved:
            raise ValueError(f"{rule.name}: the state must be of the same params, but lacks {key}")


def _state(rule: Rule, saved: Saved, label: str, param: Array) -> State:
    step = _read(saved, f"step.{label}")
    if step.shape != () or step.dtype.kind not in "iu" or step < 0:
        raise ValueError(f"{rule.name}: step.{label} must be a count, got {step}")
    state: State = {"step": int(step)}
    for name in rule.arrays:
        if (key := f"state.{name}.{label}") not in saved:
            continue
        array = _read(saved, key)
        if array.shape != param.shape or not dtypes.is_float(array.dtype):
            raise ValueError(
                f"{rule.name}: {key} must be floats of shape {param.shape}, "
                f"got {array.dtype} of shape {array.shape}"
            )
        state[name] = to_device(np.array(array, dtypes.arithmetic(param.dtype)), device_of(param))
    return state


def _read(saved: Saved, key: str) -> "np.ndarray[Any, Any]":
    value = saved[key]
    return to_host(value) if is_array(value) else np.asarray(value)
