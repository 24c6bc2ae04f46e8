"""The tests' recurrences, and arguments for them."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import yaml

import opkiln as ok
from opkiln_tool import load
from opkiln_tool.schema.validate import data_file

SCHEMA = Path(__file__).with_name("recurrences.yaml")
ENTRIES = json.loads(data_file("ml_training.json").read_bytes())["ops"]
ENTRIES |= yaml.safe_load(SCHEMA.read_text())["ops"]
# Two chunks of steps, and axes that fill no whole number of vectors, teams or slabs.
LENGTHS = {"time": 37, "channel": 21, "n": 18, "head": 2, "key": 10, "value": 19, "tap": 4}
LENGTHS |= {"query": 3, "d": 5, "i": 3, "j": 3}


@cache
def mine():
    return load(SCHEMA)


def package_of(name):
    return ok if hasattr(ok, name) else mine()


def name_of(entry):
    return entry if isinstance(entry, str) else entry["name"]


def draw(name, array, batch=(), **lengths):
    """Values for one of an op's arrays, with which the recurrence stays bounded."""
    axes = ENTRIES[name]["axes"][array].split()
    shape = (*(batch if "time" in axes else ()), *((LENGTHS | lengths)[axis] for axis in axes))
    values = np.random.default_rng([*array.encode(), *shape]).standard_normal(shape, np.float32)
    if array == "reset":
        return values > 1.2
    if array in ("dt", "dt_bias", "beta", "rate", "weights"):
        return abs(values) / 4
    return {"A": -abs(values), "g": -abs(values) / 4, "w": -abs(values), "k": values / 4}.get(array, values)


def inputs(name, batch=(), **lengths):
    return [draw(name, name_of(entry), batch, **lengths) for entry in ENTRIES[name]["inputs"]]


def states(name, **lengths):
    return [draw(name, name_of(entry), **lengths) for entry in ENTRIES[name].get("state", [])]


def listed(value):
    return [*value] if isinstance(value, tuple) else [value]
