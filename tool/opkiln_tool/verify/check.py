"""Checks one subject in one dtype, on each device."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from opkiln_runtime.core.spec.dtypes import DType

from . import samples
from .batch_check import BatchCheck
from .batches import batches
from .domains import domain_of
from .loop_calls import loop_calls
from .loop_check import LoopCheck
from .measure import Finding, Verdict, worst_of
from .point_check import PointCheck
from .running import Runner
from .subjects import Subject


@dataclass(frozen=True)
class Outcome:
    subject: Subject
    dtype: DType
    device: str
    findings: list[Finding]

    @property
    def verdict(self) -> Verdict:
        return worst_of(finding.verdict for finding in self.findings)


def has_values(subject: Subject, dtype: DType) -> bool:
    """Whether the dtype has a value in the domain of each input."""
    with np.errstate(all="ignore"):
        return not any((domain := domain_of(item, dtype)) and domain.is_empty for item in subject.floats)


def cases(
    subject: Subject, dtype: DType, density: int = 1, rtol: float = 0
) -> Iterator[PointCheck | BatchCheck | LoopCheck]:
    """The samples with their references. `density` multiplies the number of elementwise inputs."""
    subject = subject.in_precision(dtype)
    if subject.has_axes:
        yield from (LoopCheck(subject, dtype, call, rtol) for call in loop_calls(subject, dtype))
        return
    if subject.is_elementwise:
        for index, settings in enumerate(subject.settings):
            full = index == 0 and len(subject.inputs) == 1
            count = (
                (320 if full else 96)
                if subject.arithmetic(dtype).itemsize == 8
                else (2**16 if full else 2**13)
            )
            columns = samples.points(subject, dtype, settings, count * density)
            yield PointCheck(subject, dtype, settings, columns, rtol)
    for batch in batches(subject, dtype):
        yield BatchCheck(subject, dtype, batch, rtol)


def check(
    package: ModuleType, subject: Subject, dtype: DType, devices: Mapping[str, ModuleType], rtol: float = 0
) -> list[Outcome]:
    """`devices` has the array module of each device, by name."""
    outcomes = [Outcome(subject, dtype, name, []) for name in devices]
    with np.errstate(all="ignore"):
        for case in cases(subject, dtype, rtol=rtol):
            for outcome, xp in zip(outcomes, devices.values(), strict=True):
                outcome.findings.extend(case.findings(Runner(package, xp, subject, dtype)))
    return outcomes
