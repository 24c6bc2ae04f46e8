"""The format of an optimiser's `state_dict`: a flat dict of NumPy arrays, none of which needs pickle."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..dispatch.arrays import device_of, is_array, to_device, to_host
from ..spec import dtypes
from ..spec.description import kind_of
from ..spec.hints import Array
from .rule import Rule
from .slots import Slot

FORMAT_VERSION = 1

State = Mapping[str, Any]


def save(rule: Rule, settings: Mapping[str, Any], slots: Sequence[Slot]) -> dict[str, Any]:
    rule.prepare(settings)  # refuses settings that could not be loaded again
    state = {"format_version": np.array(FORMAT_VERSION), "optimizer": np.array(rule.name)}
    state |= {f"setting.{name}": np.array(float(settings[name])) for name in rule.numbers}
    state |= {f"setting.{name}": np.array(settings[name]) for name in rule.switches}
    for slot in slots:
        state[f"step.{slot.label}"] = np.array(slot.step, np.int64)
        for name, array in zip(rule.state, slot.state, strict=True):
            state[f"state.{name}.{slot.label}"] = np.array(to_host(array))
    return state


def restore(rule: Rule, state: State, slots: Sequence[Slot]) -> dict[str, Any]:
    """Gives the settings, and changes the slots only once the whole state has been read and checked."""
    _check_keys(rule, state, slots)
    settings = {name: _read(state, f"setting.{name}").tolist() for name in rule.settings}
    rule.prepare(settings)
    restored = [(_step(state, slot), _arrays(rule, state, slot)) for slot in slots]
    for slot, (step, arrays) in zip(slots, restored, strict=True):
        slot.step, slot.state = step, arrays
    return settings


def _check_keys(rule: Rule, state: State, slots: Sequence[Slot]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"{rule.name}: state must be a dict of arrays, got {kind_of(state)}")
    for key, expected in (("format_version", FORMAT_VERSION), ("optimizer", rule.name)):
        got = _read(state, key).tolist() if key in state else None
        if got != expected:
            raise ValueError(f"{rule.name}: the state's {key} must be {expected!r}, got {got!r}")
    keys = {"format_version", "optimizer", *(f"setting.{name}" for name in rule.settings)}
    for slot in slots:
        keys |= {f"step.{slot.label}", *(f"state.{name}.{slot.label}" for name in rule.state)}
    if odd := sorted(keys ^ set(state), key=str):
        problem = "lacks" if odd[0] in keys else "has an extra"
        raise ValueError(f"{rule.name}: the state must be of the same params, but {problem} {odd[0]}")


def _step(state: State, slot: Slot) -> int:
    key = f"step.{slot.label}"
    step = _read(state, key)
    if step.shape != () or step.dtype.kind not in "iu" or step < 0:
        raise ValueError(f"{slot.op}: {key} must be a count, got {step}")
    return int(step)


def _arrays(rule: Rule, state: State, slot: Slot) -> list[Array]:
    arrays = []
    for name in rule.state:
        key = f"state.{name}.{slot.label}"
        array = _read(state, key)
        if array.shape != slot.shape or not dtypes.is_float(array.dtype):
            raise ValueError(
                f"{rule.name}: {key} must be floats of shape {slot.shape}, "
                f"got {array.dtype} of shape {array.shape}"
            )
        arrays.append(to_device(np.array(array, dtypes.arithmetic(slot.data.dtype)), device_of(slot.data)))
    return arrays


def _read(state: State, key: str) -> "np.ndarray[Any, Any]":
    value = state[key]
    return to_host(value) if is_array(value) else np.asarray(value)
