"""Every entry of the built-in schema is held to its formula by the checker behind `opkiln verify`."""

import itertools
import zlib
from functools import lru_cache
from importlib.util import find_spec

import numpy as np
import pytest

import opkiln as ok
from devices import FLOAT_NAMES, float_type
from opkiln_tool.generate import analyse_schema
from opkiln_tool.schema.validate import data_file
from opkiln_tool.verify import batch_check, point_check
from opkiln_tool.verify.arithmetic import Machine
from opkiln_tool.verify.check import cases
from opkiln_tool.verify.running import Runner
from opkiln_tool.verify.subjects import subjects

SCHEMA = analyse_schema(data_file("ml_training.json"))
SUBJECTS = {s.label: s for name in (*SCHEMA.ops, *SCHEMA.optimizers) for s in subjects(SCHEMA, name)}
ACTIVATIONS = {"relu", "sigmoid", "tanh", "silu", "mish", "softplus", "gelu", "leaky_relu", "elu", "celu"}
ACTIVATIONS |= {"selu", "log_sigmoid", "softsign", "hardswish", "hardsigmoid", "relu6"}
IN_EVERY_DTYPE = ACTIVATIONS | {"prelu", "softmax", "log_softmax", "logsumexp"}
# Less common functions, whose maths test_lanes.py checks. Each gets float32 on one device.
ONCE = {"tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh", "ceil", "exp2"}
ONCE |= {"log2", "log10", "logaddexp", "xlogy", "lgamma", "digamma", "log_ndtr", "mod", "floor_divide"}


def variants():
    """Each variant costs its compilation, so most ops get float32 and one more unless `slow` is on."""
    devices = ("cpu", "cuda")
    others = [(dtype, device) for dtype in FLOAT_NAMES if dtype != "float32" for device in devices]
    for label, subject in SUBJECTS.items():
        one_more = others[zlib.crc32(label.encode()) % len(others)]
        for dtype, device in itertools.product(FLOAT_NAMES, devices):
            quick = subject.entry.name in IN_EVERY_DTYPE or dtype == "float32" or (dtype, device) == one_more
            if label in ONCE:
                quick = (dtype, device) == ("float32", one_more[1])
            yield pytest.param(label, dtype, device, marks=() if quick else pytest.mark.slow)


@pytest.fixture(autouse=True)
def reference(dtype, monkeypatch):
    """Where there is no mpmath, long double has digits enough to judge every dtype but float64."""
    if dtype != "float64" and find_spec("mpmath") is None:
        for module in (point_check, batch_check):
            monkeypatch.setattr(module, "precise", lambda _: Machine(np.longdouble))


@lru_cache(1)  # the devices come one after the other, and share the reference
def referenced(label, dtype, density):
    return list(cases(SUBJECTS[label], float_type(dtype), density))


def findings(label, dtype, device, density=1):
    runner = Runner(ok, device.xp, SUBJECTS[label], float_type(dtype))
    with np.errstate(all="ignore"):
        return [found for case in referenced(label, dtype, density) for found in case.findings(runner)]


@pytest.mark.parametrize(
    ("label", "dtype", "device"), list(variants()), indirect=["device"], scope="function"
)
def test_values_and_gradients_are_within_the_limits(label, dtype, device):
    found = findings(label, dtype, device)
    subject = SUBJECTS[label]
    assert {each.quantity for each in found} == set(subject.quantities)
    assert [each for each in found if each.failed] == []
    if subject.entry.name in ACTIVATIONS:
        assert all(each.binding for each in found)
        if dtype in ("float32", "float64") and label != "gelu[tanh]":
            assert found[0].limit == 6


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("label", [label for label, subject in SUBJECTS.items() if subject.is_elementwise])
def test_a_denser_sample_is_within_the_limits(device, label, dtype):
    assert [each for each in findings(label, dtype, device, density=8) if each.failed] == []
