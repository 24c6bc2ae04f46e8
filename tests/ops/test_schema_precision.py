"""Every entry of the built-in schema is held to its formula by the checker behind `opkiln verify`."""

import itertools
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
from sampling import ACTIVATIONS, DEVICES, sample, slow_unless

SCHEMA = analyse_schema(data_file("ml_training.json"))
SUBJECTS = {s.label: s for name in (*SCHEMA.ops, *SCHEMA.optimizers) for s in subjects(SCHEMA, name)}


def variants():
    """An op's first case gets its whole sample, and the others take turns at its pairs."""
    for name in (*SCHEMA.ops, *SCHEMA.optimizers):
        pairs = sorted(sample(name))
        for number, subject in enumerate(subjects(SCHEMA, name)):
            quick = [pairs[number % len(pairs)]] if number else pairs
            if subject.states:  # seconds each; tests/recurrences has a sample
                quick = []
            for dtype, device in itertools.product(FLOAT_NAMES, DEVICES):
                marks = slow_unless((dtype, device) in quick)
                # A GPU's machine has many cores, and only a GPU has the real errors of exp and division.
                if device == "cuda" and (dtype == "float32" or name in ACTIVATIONS):
                    marks.append(pytest.mark.gpu_verdict)
                yield pytest.param(subject.label, dtype, device, marks=marks)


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
