"""Judges ops with named axes, and recurrences, against a plain loop."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from opkiln_runtime.core.spec.dtypes import DType

from ..schema.model import Axis
from .arithmetic import Arithmetic, Array
from .batch_check import CallCheck
from .conditioning import rounding_changes
from .loop_calls import LoopCall
from .measure import Finding, stored
from .running import Runner
from .stability import advice
from .subjects import Subject

_TRIALS = 4  # few, since each is a whole loop, and only the largest change in an array counts


class LoopCheck(CallCheck):
    """A call with its reference. A step hands its error on, so luck counts for more than in a batch."""

    ulps = 8
    times_stepwise = 4

    def __init__(self, subject: Subject, dtype: DType, batch: LoopCall, rtol: float = 0) -> None:
        settings = {name: stored(value, subject.arithmetic(dtype)) for name, value in batch.settings.items()}
        self.batch, self._loop = batch, replace(batch, settings=settings)
        super().__init__(subject, dtype, rtol)

    def _evaluate(self, m: Arithmetic) -> list[Array]:
        return self._loop.evaluate(m)

    @cached_property
    def _rounding(self) -> list[Array]:
        return [change.max() for change in rounding_changes(self._evaluate, self._wide, _TRIALS)]

    def run(self, runner: Runner) -> dict[str, list[Array]]:
        options: dict[str, object] = {"reverse": self.batch.reverse} if self.subject.states else {}
        options |= {"axis": -2} if self.subject.axis is Axis.TIME else {}
        options |= {"reduction": "none"} if self.subject.is_loss else {}
        return runner.routes(self.batch.inputs, self.batch.grads, {**self.batch.settings, **options})

    def _judged(self, reference: Sequence[tuple[Array, Array]]) -> list[bool]:
        """A state or a gradient that overflows is no excuse for the results."""
        fits, outputs = self._fits(reference), len(self.subject.results) - len(self.subject.states)
        return [flag and all(fits[:outputs]) for flag in fits]

    def _is_lost(self, finding: Finding) -> bool:
        return self._is_far_off(finding) and bool(self.subject.states or advice(self.subject.nodes))

    def _where(self, shape: tuple[int, ...], at: int, route: str) -> str:
        position = f"element [{', '.join(map(str, np.unravel_index(at, shape)))}]" if shape else ""
        changed = self.batch.settings.items() if self.batch.recipe.setting else ()
        words = [self.batch.description, position, *(f"{name}={value:g}" for name, value in changed), route]
        return ", ".join(filter(None, words))
