"""Optimisers as opkiln 0.1 and 0.2 stored them."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any


class Slot(SimpleNamespace):
    """One param and its state, in a pickled optimiser of arrays."""


def array_attributes(stored: dict[str, Any], state: Sequence[str], options: Sequence[str]) -> dict[str, Any]:
    """A pickled optimiser's attributes, from slots. In 0.1 a slot's state was a list."""
    if "_slots" not in stored:
        return stored
    attributes = {name: value for name, value in stored.items() if name != "_slots"}
    attributes |= {"_params": {slot.path: slot.param for slot in stored["_slots"]}, "_states": []}
    for slot in stored["_slots"]:
        arrays = dict(zip(state, slot.state, strict=False)) if isinstance(slot.state, list) else slot.state
        attributes["_states"].append({"step": slot.step, **arrays})
    if "stochastic_rounding" in options and not stored.get("stochastic_rounding"):
        attributes["stochastic_rounding"] = None  # False was the default, which no other format stored
    return attributes


def tensor_state(stored: Mapping[str, Any], pytorch_names: Mapping[str, str]) -> dict[str, Any]:
    """A param's state in PyTorch, whose arrays had the schema's names."""
    return {pytorch_names.get(key, key): value for key, value in stored.items()}
