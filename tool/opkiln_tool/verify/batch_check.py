"""Judges row ops, losses and summed gradients, whose limit is one for a whole batch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from opkiln_runtime.core.spec import dtypes
from opkiln_runtime.core.spec.description import Reduction
from opkiln_runtime.core.spec.dtypes import DType

from ..graph.opcodes import Opcode
from ..schema.model import Axis
from .arithmetic import Arithmetic, Array, Machine, precise
from .batches import Batch, larger
from .conditioning import rounding_changes
from .measure import Finding, distance, is_narrower, number, stored, ulp
from .running import Runner
from .stability import advice
from .subjects import Subject

_NEAR_MISS = 4  # times the limit
_LOST = 2.0**14  # ULP of the largest result, which is a thousandth of it in float32
_LONG_IS_LONGER = np.finfo(np.longdouble).nmant > np.finfo(np.float64).nmant


class CallCheck(ABC):
    """One call with its reference."""

    ulps = 4  # of the largest result
    times_stepwise = 2

    def __init__(self, subject: Subject, dtype: DType, rtol: float) -> None:
        self.subject, self.dtype, self._rtol, self._wide = subject, dtype, rtol, subject.arithmetic(dtype)
        self._stepwise = [array.astype(np.float64) for array in self._evaluate(Machine(self._wide))]
        longer = Machine(np.longdouble) if _LONG_IS_LONGER else precise(80)
        self._quick_arithmetic = longer if self._wide.itemsize == 8 else Machine(np.float64)
        self._quick = self._reference(self._quick_arithmetic)

    @cached_property
    def _exact(self) -> list[tuple[Array, Array]]:
        return self._reference(precise(160))

    @cached_property
    def _rounding(self) -> list[Array]:
        return rounding_changes(self._evaluate, self._wide)

    def _reference(self, m: Arithmetic) -> list[tuple[Array, Array]]:
        return [m.split(array) for array in self._evaluate(m)]

    @abstractmethod
    def _evaluate(self, m: Arithmetic) -> list[Array]:
        """Each quantity."""

    @abstractmethod
    def run(self, runner: Runner) -> dict[str, list[Array]]:
        """Each quantity from the kernels, by route."""

    @abstractmethod
    def _where(self, shape: tuple[int, ...], at: int, route: str) -> str:
        """The call, and the element of an array of that shape."""

    def findings(self, runner: Runner) -> list[Finding]:
        return list(self._judge(self.run(runner)))

    @property
    def _best(self) -> list[tuple[Array, Array]]:
        return self._quick

    @property
    def _is_binding(self) -> bool:
        return True

    @property
    def _allows_rounding(self) -> bool:
        return True

    def _fits(self, reference: Sequence[tuple[Array, Array]]) -> list[bool]:
        """If the largest element of a quantity is infinite, so is its limit."""
        return [not (abs(high) > np.finfo(self._wide).max).any() for high, _ in reference]

    def _judged(self, reference: Sequence[tuple[Array, Array]]) -> list[bool]:
        return [all(self._fits(reference))] * len(reference)

    def _judge(self, routes: Mapping[str, Sequence[Array]]) -> Iterator[Finding]:
        reference = self._best
        judged = self._judged(reference)
        for route, arrays in routes.items():
            for index, got in enumerate(arrays):
                if got is None or not judged[index]:
                    continue
                finding = self._worst(index, got, *reference[index], route)
                if finding.share > 1 and self._allows_rounding:
                    finding = self._worst(index, got, *reference[index], route, self._rounding[index])
                if 1 < finding.share < 2 and self._has_no_spare_digits:
                    exact = self._worst(index, got, *self._exact[index], route)
                    finding = min(finding, exact, key=lambda each: each.share)
                yield finding
                if self._is_lost(finding):
                    # Within the limit only because the formula is as far off when NumPy takes its steps.
                    yield replace(finding, limit=self.ulps, binding=False)

    def _is_lost(self, finding: Finding) -> bool:
        return self._is_far_off(finding) and bool(advice(self.subject.nodes))

    def _is_far_off(self, finding: Finding) -> bool:
        return finding.error > _LOST and not finding.failed and finding.rtol > self._rtol

    @property
    def _has_no_spare_digits(self) -> bool:
        """The quick reference's error functions are float64's."""
        uses = any(node.op in (Opcode.ERF, Opcode.ERFC, Opcode.NDTR) for node in self.subject.nodes)
        return uses and self._wide.itemsize == 8

    def _worst(
        self, index: int, got: Array, high: Array, low: Array, route: str, rounding: Array = 0
    ) -> Finding:
        subject, dtype = self.subject, self.subject.dtypes(self.dtype)[index]
        is_gradient = index >= len(subject.results)
        largest = np.max(abs(high), where=np.isfinite(high), initial=0)
        stepwise = self._stepwise[index]
        drift = distance(stepwise, high, low, self._wide)
        # Where NumPy rounds to another integer, that excuses no other element.
        counts = np.isfinite(stepwise) & np.isfinite(high) & dtypes.is_float(dtype)
        limit = max(
            self.ulps * ulp(largest, self._wide), self.times_stepwise * np.max(drift, where=counts, initial=0)
        )
        limits = np.full(high.shape, limit + self._rtol * largest) + rounding
        if is_narrower(dtype, self._wide):
            limits += 0.5 * ulp(abs(high) + limits, dtype)
        errors = np.where(
            is_gradient & np.isnan(high), 0, distance(got.reshape(high.shape), high, low, dtype)
        )
        at = int((errors / limits).argmax())
        unit = ulp(largest if dtype == self._wide else abs(high.flat[at]) + limits.flat[at], dtype)
        return Finding(
            subject.quantities[index],
            is_gradient,
            float(errors.flat[at] / unit),
            float(limits.flat[at] / unit),
            self._where(got.shape, at, route),
            float(got.flat[at]),
            float(high.flat[at]),
            self._is_binding,
            rtol=float(errors.max() / largest) if largest else np.inf,
        )


class BatchCheck(CallCheck):
    def __init__(self, subject: Subject, dtype: DType, batch: Batch, rtol: float = 0) -> None:
        self.batch, self._reduction, wide = batch, batch.recipe.reduction, subject.arithmetic(dtype)
        self._leaves = {name: stored(value, wide) for name, value in batch.settings.items()}
        self._leaves |= {item.name: batch.as_rows(item) for item in subject.inputs}
        for grad, values in zip(subject.grads, batch.grads, strict=True):
            self._leaves[grad.value] = values.reshape(batch.rows if values.ndim else 1, -1)
        super().__init__(subject, dtype, rtol)

    def _evaluate(self, m: Arithmetic) -> list[Array]:
        subject, count = self.subject, len(self.subject.results)
        found, run = subject.evaluate(m, self._leaves, self.batch.matrix)
        results, gradients = found[:count], [*map(self.batch.gathered, subject.differentiated, found[count:])]
        if self._reduction is Reduction.NONE:
            return [*results, *gradients]
        kept = np.broadcast_to(~run.value(subject.ignored), results[0].shape).sum()
        divisor = m.cast(np.full(1, float(kept) if self._reduction is Reduction.MEAN else 1.0))
        return [m.div(array, divisor) for array in (results[0].sum(keepdims=True), *gradients)]

    def run(self, runner: Runner) -> dict[str, list[Array]]:
        options: dict[str, object] = {"axis": -1} if self.subject.axis is Axis.ANY else {}
        options |= {"reduction": self._reduction.value} if self.subject.is_loss else {}
        return runner.routes(self.batch.inputs, self.batch.grads, {**self.batch.settings, **options})

    def findings(self, runner: Runner) -> list[Finding]:
        found = super().findings(runner)
        worst = max((finding.share for finding in found if finding.failed), default=0)
        # The limit compares two rounding errors. With few rows a near miss may be chance, so try more.
        if 1 < worst < _NEAR_MISS and (more := larger(self.subject, self.dtype, self.batch)):
            return BatchCheck(self.subject, self.dtype, more, self._rtol).findings(runner)
        return found

    @property
    def _best(self) -> list[tuple[Array, Array]]:
        return self._exact if self._needs_range else self._quick

    @property
    def _is_binding(self) -> bool:
        return self.subject.builtin or self.batch.is_moderate

    @property
    def _allows_rounding(self) -> bool:
        return not self.subject.builtin

    @cached_property
    def _needs_range(self) -> bool:
        """Whether the quick reference overflowed on its way to results that the dtype holds."""
        if all(np.isfinite(high).all() for high, _ in self._quick):
            return False
        leaves = {name: values[:1] if values.ndim == 2 else values for name, values in self._leaves.items()}

        def are_finite(m: Arithmetic) -> list[Array]:
            found, _ = self.subject.evaluate(m, leaves, (1, self.batch.matrix[1]))
            return [np.isfinite(m.split(values)[0]) for values in found]

        pairs = zip(are_finite(self._quick_arithmetic), are_finite(precise(160)), strict=True)
        return any((exact & ~quick).any() for quick, exact in pairs)

    def _where(self, shape: tuple[int, ...], at: int, route: str) -> str:
        batch, first = self.batch, self.subject.first.name
        words = [batch.description]
        if shape == batch.shape:
            position = ", ".join(map(str, np.unravel_index(at, batch.shape)))
            words.append(f"{first}[{position}]={number(batch.inputs[first].flat[at], self.dtype)}")
        if batch.recipe.setting:
            words += [f"{name}={value:g}" for name, value in batch.settings.items()]
        words += [self._reduction if self._reduction is not Reduction.NONE else "", route]
        return ", ".join(filter(None, words))
