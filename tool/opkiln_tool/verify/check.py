"""Checks one subject in one dtype, on each device."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from . import samples
from .batches import Rows
from .measure import DType, Finding
from .points import Points
from .running import Runner
from .subjects import Subject


@dataclass(frozen=True)
class Outcome:
    subject: Subject
    dtype: DType
    device: str
    findings: list[Finding]

    @property
    def verdict(self) -> str:
        if any(finding.failed for finding in self.findings):
            return "FAIL"
        return "warn" if any(finding.warned for finding in self.findings) else "ok"


def cases(subject: Subject, dtype: DType, density: int = 1) -> Iterator[Points | Rows]:
    """The samples with their references. `density` multiplies the number of elementwise inputs."""
    subject = subject.in_precision(dtype)
    if subject.is_elementwise:
        for place, settings in enumerate(subject.settings):
            full = place == 0 and len(subject.inputs) == 1
            count = (320 if full else 96) if dtype.itemsize == 8 else (2**16 if full else 2**13)
            yield Points(subject, dtype, settings, samples.points(subject, dtype, settings, count * density))
    for batch in samples.batches(subject, dtype):
        yield Rows(subject, dtype, batch)


def check(
    package: ModuleType, subject: Subject, dtype: DType, devices: Mapping[str, ModuleType], density: int = 1
) -> list[Outcome]:
    """`devices` has the array module of each device, by name."""
    outcomes = [Outcome(subject, dtype, name, []) for name in devices]
    with np.errstate(all="ignore"):
        for case in cases(subject, dtype, density):
            for outcome, xp in zip(outcomes, devices.values(), strict=True):
                outcome.findings.extend(case.findings(Runner(package, xp, subject, dtype)))
    return outcomes
