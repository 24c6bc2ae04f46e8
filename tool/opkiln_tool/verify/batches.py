"""Judges row ops, losses and summed gradients, whose limit is one for a whole batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from .arithmetic import Arithmetic, Array, Machine, precise
from .measure import DType, Finding, arithmetic_of, distance, number, stored, ulp
from .reference import sum_to
from .running import Runner
from .samples import Batch
from .stability import advice
from .subjects import Subject

_ULPS = 4  # of the batch's largest result
_TIMES_STEPWISE = 2
_NEAR_MISS = 4  # times the limit
_LOST = 2.0**14  # ULP of the largest result, which is a thousandth of it in float32
_LONG_IS_LONGER = np.finfo(np.longdouble).nmant > np.finfo(np.float64).nmant


class Rows:
    """A batch with its reference."""

    def __init__(self, subject: Subject, dtype: DType, batch: Batch) -> None:
        self.subject, self.dtype, self.batch = subject, dtype, batch
        self._wide = arithmetic_of(dtype)
        self._reduction = batch.options.get("reduction", "none")
        self._stepwise = [array.astype(np.float64) for array in self._evaluate(Machine(self._wide))]
        longer = Machine(np.longdouble) if _LONG_IS_LONGER else precise(80)
        self._quick = self._reference(longer if dtype.itemsize == 8 else Machine(np.float64))

    @cached_property
    def _exact(self) -> list[tuple[Array, Array]]:
        return self._reference(precise(160))

    def _reference(self, m: Arithmetic) -> list[tuple[Array, Array]]:
        return [m.split(array) for array in self._evaluate(m)]

    def _evaluate(self, m: Arithmetic) -> list[Array]:
        subject, batch = self.subject, self.batch
        leaves = {name: stored(value, self._wide) for name, value in batch.settings.items()}
        leaves |= {grad.value: values for grad, values in zip(subject.grads, batch.grads, strict=True)}
        for item in subject.inputs:
            given = batch.inputs[item.name]
            given = np.full(1, item.default) if given is None else given
            leaves[item.name] = given[:, None] if item.kind == "index" else given
        found, run = subject.evaluate(m, leaves, batch.shape)
        results, slopes = found[: len(subject.results)], found[len(subject.results) :]
        slopes = [sum_to(s, leaves[item.name].shape) for s, item in zip(slopes, subject.floats, strict=True)]
        if self._reduction == "none":
            return [*results, *slopes]
        kept = np.broadcast_to(~run.value(subject.ignored), results[0].shape).sum()
        divisor = m.cast(np.full(1, float(kept) if self._reduction == "mean" else 1.0))
        return [m.div(array, divisor) for array in (results[0].sum(keepdims=True), *slopes)]

    def run(self, runner: Runner) -> dict[str, list[Array]]:
        batch = self.batch
        grads = [g[..., 0] if flag else g for g, flag in zip(batch.grads, self.subject.per_row, strict=True)]
        if self._reduction != "none":
            grads = [batch.grads[0].reshape(())]
        return runner.routes(batch.inputs, grads, {**batch.settings, **batch.options})

    def findings(self, runner: Runner) -> list[Finding]:
        found = list(self._judge(self.run(runner)))
        worst = max((finding.share for finding in found if finding.failed), default=0)
        # The limit compares two rounding errors. Where a few rows set both, a near miss is NumPy's luck.
        if 1 < worst < _NEAR_MISS and self.batch.larger:
            return Rows(self.subject, self.dtype, self.batch.larger()).findings(runner)
        return found

    def _judge(self, routes: Mapping[str, Sequence[Array]]) -> Iterator[Finding]:
        reference = self._exact if self._needs_range else self._quick
        if any((abs(high) > np.finfo(self._wide).max).any() for high, _ in reference):
            return  # the largest result is infinite, and so is the batch's limit
        for route, arrays in routes.items():
            for place, got in enumerate(arrays):
                if got is None:
                    continue
                finding = self._worst(place, got, *reference[place], route)
                if 1 < finding.share < 2 and self._has_no_spare_digits:
                    finding = self._worst(place, got, *self._exact[place], route)
                yield finding
                if finding.error > _LOST and not finding.failed and advice(self.subject.nodes):
                    # Within the limit only because the formula is as far off when NumPy takes its steps.
                    yield replace(finding, limit=_ULPS, binding=False)

    @property
    def _has_no_spare_digits(self) -> bool:
        """The quick reference's error functions are float64's."""
        uses = any(node.op in ("erf", "erfc", "ndtr") for node in self.subject.nodes)
        return uses and self.dtype.itemsize == 8

    @cached_property
    def _needs_range(self) -> bool:
        """Whether the quick reference overflowed on its way to results that the dtype holds."""
        if all(np.isfinite(high).all() for high, _ in self._quick):
            return False
        batch = self.batch
        inputs = dict(batch.inputs)
        for item in self.subject.inputs:
            if item.kind == "index" or np.ndim(inputs[item.name]) == 2:
                inputs[item.name] = inputs[item.name][:1]
        first = replace(batch, shape=(1, batch.shape[1]), inputs=inputs, grads=[g[:1] for g in batch.grads])
        row = Rows(self.subject, self.dtype, first)
        pairs = zip(row._quick, row._exact, strict=True)
        return any((np.isfinite(exact[0]) & ~np.isfinite(quick[0])).any() for quick, exact in pairs)

    def _worst(self, place: int, got: Array, high: Array, low: Array, route: str) -> Finding:
        subject, batch, dtype = self.subject, self.batch, self.dtype
        is_gradient = place >= len(subject.results)
        got = got.reshape(high.shape)
        largest = np.max(abs(high), where=np.isfinite(high), initial=0)
        stepwise = self._stepwise[place]
        drift = distance(stepwise, high, low, self._wide)
        drift = np.max(drift, where=np.isfinite(stepwise) & np.isfinite(high), initial=0)
        limits = np.full(high.shape, max(_ULPS * ulp(largest, self._wide), _TIMES_STEPWISE * drift))
        if dtype.itemsize == 2:
            limits += 0.5 * ulp(abs(high) + limits, dtype)
        errors = np.where(is_gradient & np.isnan(high), 0, distance(got, high, low, dtype))
        at = np.unravel_index((errors / limits).argmax(), high.shape)
        first = subject.floats[0].name
        words = [batch.description]
        if high.shape == batch.shape == np.shape(batch.inputs[first]):
            words.append(f"{first}[{at[0]}, {at[1]}]={number(batch.inputs[first][at], dtype)}")
        if batch.settings is not subject.settings[0]:
            words += [f"{name}={value:g}" for name, value in batch.settings.items()]
        words += [self._reduction if self._reduction != "none" else "", route]
        unit = ulp(largest if dtype.itemsize > 2 else abs(high[at]) + limits[at], dtype)
        return Finding(
            subject.quantities[place],
            is_gradient,
            float(errors[at] / unit),
            float(limits[at] / unit),
            ", ".join(filter(None, words)),
            float(got[at]),
            float(high[at]),
            batch.binding,
        )
