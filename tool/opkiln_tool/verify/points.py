"""Judges elementwise results, each against its own limit.

float64 is the quick reference for the narrower dtypes. mpmath decides every float64 result, the worst of the
others, and a sample of those where the quick reference cancels or overflows as the kernel may.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ..graph.primitives import PRIMITIVES
from .arithmetic import Arithmetic, Array, Machine, Perturbed, precise
from .measure import HELD_UP_TO, DType, Finding, arithmetic_of, assignments, distance, spacing, stored, ulp
from .running import Runner
from .subjects import Subject

_ULPS = 8
_ULPS_BUILTIN = 6  # with no allowance for the inputs
_ULPS_HALF = 0.6
_MOVE = 4  # ULP, by which each input is moved
_BITS = 160
_DOUBTFUL_SAMPLE = 48


@dataclass(frozen=True)
class Curve:
    """Every result of one quantity, with its error and limit in ULP."""

    got: Array
    expected: Array
    error: Array
    limit: Array


class Points:
    """A sample with its reference, which is refined as kernels are judged and so is shared by devices."""

    def __init__(
        self, subject: Subject, dtype: DType, settings: Mapping[str, float], columns: Mapping[str, Array]
    ) -> None:
        self.subject, self.dtype, self.settings, self.columns = subject, dtype, settings, columns
        self._wide = wide = arithmetic_of(dtype)
        self._results = results = len(subject.results)
        # An optimiser's params are combined on the host in float64, and its state is never 16-bit.
        self._params = {name: stored(v, wide) if subject.grads else v for name, v in settings.items()}
        self._dtypes = [dtype if subject.grads or name == "p" else wide for name in subject.quantities]
        self._names = [item.name for item in subject.inputs]
        inputs = np.array([columns[name] for name in self._names])
        self._infinite = np.isinf(inputs).any(0)
        self._everything = everything = np.arange(inputs.shape[1])
        # A tail that has underflowed cannot be brought back by a huge second input, in any formula.
        self._unary_builtin = subject.builtin and len(inputs) == 1
        self._binding: Array = self._unary_builtin | ~(abs(inputs) > HELD_UP_TO).any(0)
        usual = all(p.default == {**settings, **subject.choices}[p.name] for p in subject.entry.params)
        cancels = any(PRIMITIVES[node.op].cancels for node in subject.nodes if node.op in PRIMITIVES)
        self._tight = self._unary_builtin and usual and dtype.itemsize > 2 and not cancels
        largest = np.max([abs(columns[grad.value]) for grad in subject.grads] or [1.0], axis=0)
        self._scales = [1.0] * results + [largest] * (len(self._dtypes) - results)

        self._high, self._low, self._unchecked = self._evaluate(Machine(np.float64), everything)
        self._slack = self._moved(Machine(np.float64), everything)
        doubt = abs(self._evaluate(Perturbed(), everything)[0] - self._high) / self._units(self._high)
        doubt = np.where(np.isnan(doubt), np.inf, doubt).max(0) * (2.0**-29 if wide.itemsize == 8 else 1)
        self._doubtful = (doubt > 0.01) & ~np.isnan(inputs).any(0)
        self._settled = np.zeros(len(everything), bool)

        if dtype.itemsize == 8:
            self._slack[:] = 0
            self._refine(everything, settle=False)
        for region in (self._binding, ~self._binding):
            places = np.flatnonzero(self._doubtful & region)
            self._refine(places[:: len(places) // _DOUBTFUL_SAMPLE + 1], settle=False)

    def _units(self, values: Array) -> Array:
        return np.array([ulp(row, self._wide, by) for row, by in zip(values, self._scales, strict=True)])

    def _evaluate(
        self, m: Arithmetic, places: Array, changed: Mapping[str, Array] | None = None
    ) -> tuple[Array, Array, Array]:
        """Each quantity as high + low, and where the formula leaves it open."""
        leaves = {name: column[places] for name, column in self.columns.items()}
        found, run = self.subject.evaluate(m, {**self._params, **leaves, **(changed or {})}, places.shape)
        high, low = m.split(np.array(found))
        undefined, results = np.isnan(high), self._results
        unchecked = undefined & (run.indeterminate | self._infinite[places])
        unchecked[results:] = undefined[results:] | undefined[:results].any(0)
        return high, low, unchecked

    def _moved(self, m: Arithmetic, places: Array) -> Array:
        """What moving each input by 4 ULP changes, summed over the inputs."""
        high, low = self._high[:, places], self._low[:, places]
        total = np.zeros_like(high)
        for name in self._names:
            column, change = self.columns[name][places], np.zeros_like(high)
            for step in (-_MOVE, _MOVE):
                moved = m.cast(column) + m.cast(step * spacing(column, self._wide))
                other, rest, _ = self._evaluate(m, places, {name: moved})
                gap = distance(other, high, low - rest, self._wide)
                change = np.fmax(change, np.where(np.isnan(other) | np.isnan(high), 0, gap))
            total += change
        return total

    def _refine(self, places: Array, settle: bool) -> None:
        # Enough bits to subtract numbers near 1 and still resolve the smallest ULP that counts.
        most = 1200 if self.dtype.itemsize == 8 else 320
        for bits, chosen in ((_BITS, ~self._doubtful[places]), (most, self._doubtful[places])):
            if len(some := places[chosen]):
                quick = self._high[:, some]
                high, self._low[:, some], self._unchecked[:, some] = self._evaluate(precise(bits), some)
                # mpmath has no -0, so it cannot tell on which side of a pole it is.
                self._high[:, some] = np.where(np.isinf(high) & np.isinf(quick), quick, high)
                self._slack[:, some] = self._moved(precise(bits), some) if settle else 0
        self._settled[places] = settle
        if len(self._names) == 1:
            self._take_limits(places[self._infinite[places]])

    def _take_limits(self, places: Array) -> None:
        """At an infinite input, a formula that says inf * 0 means its limit, if it has one."""
        if len(places) and self._unchecked[:, places].any():
            m, name = precise(_BITS), self._names[0]
            far = m.cast(np.sign(self.columns[name][places])) * 2**1100
            near, further = (self._evaluate(m, places, {name: far * by})[0] for by in (1, 3**50))
            known = self._unchecked[:, places] & (near == further)
            self._high[:, places] = np.where(known, near, self._high[:, places])
            self._unchecked[:, places] &= ~known

    def settle(self) -> None:
        """Has mpmath decide every point."""
        self._refine(self._everything, settle=True)

    def curve(self, place: int, got: Array) -> Curve:
        dtype, high, scale = self._dtypes[place], self._high[place], self._scales[place]
        unit = ulp(high, dtype, scale)
        error = np.where(self._unchecked[place], 0, distance(got, high, self._low[place], dtype) / unit)
        if self._tight and place < self._results:
            return Curve(got, high, error, np.full(len(got), float(_ULPS_BUILTIN)))
        allowance = (_ULPS * ulp(high, self._wide, scale) + self._slack[place]) / unit
        return Curve(got, high, error, allowance + _ULPS_HALF * (dtype.itemsize == 2))

    def run(self, runner: Runner) -> dict[str, list[Array]]:
        """The kernels' results. A channel weight has one value for each column of a single row."""
        kinds = {item.name: item.kind for item in self.subject.inputs}
        inputs = {n: self.columns[n] if kinds[n] == "channel" else self.columns[n][None] for n in kinds}
        grads = [self.columns[grad.value][None] for grad in self.subject.grads]
        routes = runner.routes(inputs, grads, self.settings)
        return {route: [array.ravel() for array in arrays] for route, arrays in routes.items()}

    def findings(self, runner: Runner) -> Iterator[Finding]:
        routes = self.run(runner)
        self._refine(np.flatnonzero(self._infinite & ~self._settled)[:_DOUBTFUL_SAMPLE], settle=True)
        for route, arrays in routes.items():
            for place, got in enumerate(arrays):
                if route and np.array_equal(got, routes[""][place], equal_nan=True):
                    continue
                for region in (self._binding, ~self._binding):
                    if region.any():
                        yield self._worst(place, got, region, route)

    def _worst(self, place: int, got: Array, region: Array, route: str) -> Finding:
        count = 4
        while True:
            curve = self.curve(place, got)
            shares = np.where(np.isinf(curve.error), np.inf, curve.error / curve.limit)
            shares = np.where(region, shares, -1)
            certain, open_ = np.where(self._settled, shares, -1), np.where(self._settled, -1, shares)
            if certain.max() > 1 or open_.max() <= min(certain.max() + 0.02, 1):
                break
            worst = np.argsort(-open_, kind="stable")[:count]
            self._refine(worst[open_[worst] >= 0], settle=True)
            count *= 2
        at = certain.argmax()
        shown = [*self._names, *(grad.value for grad in self.subject.grads if place >= self._results)]
        values = {name: self.columns[name][at] for name in shown}
        values = {name: value for name, value in values.items() if name in self._names or value != 1}
        changed = {} if self.settings is self.subject.settings[0] else self.settings
        words = [*assignments(values, self.dtype), *(f"{k}={v:g}" for k, v in changed.items()), route]
        return Finding(
            self.subject.quantities[place],
            place >= self._results,
            float(curve.error[at]),
            float(curve.limit[at]),
            ", ".join(filter(None, words)),
            float(got[at]),
            float(curve.expected[at]),
            bool(self._binding[at]),
        )
