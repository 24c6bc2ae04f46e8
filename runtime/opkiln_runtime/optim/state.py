"""The format of an optimiser's `state_dict`: a flat dict of NumPy arrays, none of which needs pickle."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.dispatch.arrays import device_of, is_array, to_device, to_host
from ..core.spec import dtypes
from ..core.spec.description import kind_of
from ..core.spec.hints import Array
from .rule import Rule
from .slots import Slot

FORMAT_VERSION = 1

State = Mapping[str, Any]


def save(rule: Rule, settings: Mapping[str, Any], slots: Sequence[Slot]) -> dict[str, Any]:
    prepared = rule.prepare(settings)  # refuses settings that could not be loaded again
    state = {"format_version": np.array(FORMAT_VERSION), "optimizer": np.array(rule.name)}
    for name, value in rule.stated(settings).items():
        state[f"setting.{name}"] = np.array(float(value) if name in rule.numbers else value)
    for slot in slots:
        slot.allocate(prepared)
        state[f"step.{slot.label}"] = np.array(slot.step, np.int64)
        for name, array in slot.state.items():
            state[f"state.{name}.{slot.label}"] = np.array(to_host(array))
    return state


def restore(rule: Rule, state: State, present: Mapping[str, Any], slots: Sequence[Slot]) -> dict[str, Any]:
    """Gives the settings, and changes the slots only once the whole state has been read and checked.

    An option that the state does not switch on keeps its `present` value.
    """
    _check_kind(rule, state)
    settings = rule.implied | {name: present[name] for name in rule.options}
    keys = {f"setting.{name}": name for name in rule.settings}
    _require(rule, state, [key for key, name in keys.items() if name not in settings])
    settings |= {name: _read(state, key).tolist() for key, name in keys.items() if key in state}
    used = rule.prepare(settings).update.state
    known = {"format_version", "optimizer", *keys}
    for slot in slots:
        _require(rule, state, [f"step.{slot.label}", *(f"state.{name}.{slot.label}" for name in used)])
        known |= {f"step.{slot.label}", *(f"state.{name}.{slot.label}" for name in rule.arrays)}
    if extra := sorted(set(state) - known, key=str):
        raise ValueError(f"{rule.name}: the state must be of the same params, but has an extra {extra[0]}")
    restored = [(_step(state, slot), _arrays(rule, state, slot)) for slot in slots]
    for slot, (step, arrays) in zip(slots, restored, strict=True):
        slot.step, slot.state = step, arrays
    return settings


def _check_kind(rule: Rule, state: State) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"{rule.name}: state must be a dict of arrays, got {kind_of(state)}")
    for key, expected in (("format_version", FORMAT_VERSION), ("optimizer", rule.name)):
        got = _read(state, key).tolist() if key in state else None
        if got != expected:
            raise ValueError(f"{rule.name}: the state's {key} must be {expected!r}, got {got!r}")


def _require(rule: Rule, state: State, keys: Sequence[str]) -> None:
    for key in keys:
        if key not in state:
            raise ValueError(f"{rule.name}: the state must be of the same params, but lacks {key}")


def _step(state: State, slot: Slot) -> int:
    key = f"step.{slot.label}"
    step = _read(state, key)
    if step.shape != () or step.dtype.kind not in "iu" or step < 0:
        raise ValueError(f"{slot.op}: {key} must be a count, got {step}")
    return int(step)


def _arrays(rule: Rule, state: State, slot: Slot) -> dict[str, Array]:
    arrays = {}
    for name in rule.arrays:
        key = f"state.{name}.{slot.label}"
        if key not in state:
            continue
        array = _read(state, key)
        if array.shape != slot.shape or not dtypes.is_float(array.dtype):
            raise ValueError(
                f"{rule.name}: {key} must be floats of shape {slot.shape}, "
                f"got {array.dtype} of shape {array.shape}"
            )
        arrays[name] = to_device(np.array(array, dtypes.arithmetic(slot.data.dtype)), device_of(slot.data))
    return arrays


def _read(state: State, key: str) -> "np.ndarray[Any, Any]":
    value = state[key]
    return to_host(value) if is_array(value) else np.asarray(value)
