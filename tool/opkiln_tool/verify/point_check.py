"""Judges elementwise results, each against its own limit.

float64 is the quick reference for the narrower dtypes. mpmath decides every float64 result, the worst of the
others, and a sample of those where the quick reference cancels or overflows as the kernel may.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from opkiln_runtime.core.spec.dtypes import DType

from ..graph.primitives import PRIMITIVES
from ..schema.model import InputKind
from .arithmetic import Arithmetic, Array, Machine, Perturbed, precise
from .conditioning import rounding_changes
from .measure import HELD_UP_TO, Finding, assignments, distance, is_narrower, spacing, stored, ulp
from .reference import JUMPS
from .running import Runner
from .subjects import Subject

_ULPS = 8
_ULPS_BUILTIN = 6  # with no allowance for the inputs
_ULPS_HALF = 0.6
_TIMES_ROUNDING = 2  # what rounding the formula's own steps was seen to change
_MOST_FOR_ROUNDING = 16  # times the limit of a value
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
    relative: Array  # the error, as a share of the exact result
    cancels: Array  # whether the error is far more than the inputs explain


class PointCheck:
    """A sample with its reference, which is refined as kernels are judged and so is shared by devices."""

    def __init__(
        self,
        subject: Subject,
        dtype: DType,
        settings: Mapping[str, float],
        columns: Mapping[str, Array],
        rtol: float = 0,
    ) -> None:
        self.subject, self.dtype, self.settings, self.columns = subject, dtype, settings, columns
        self._rtol = rtol
        self._wide = wide = subject.arithmetic(dtype)
        self._results = results = len(subject.results)
        # An optimiser's params are combined on the host in float64.
        self._params = {name: stored(v, wide) if subject.grads else v for name, v in settings.items()}
        self._dtypes = subject.dtypes(dtype)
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
        doubt = abs(self._evaluate(Perturbed(2.0**-49), everything)[0] - self._high) / self._units(self._high)
        doubt = np.where(np.isnan(doubt), np.inf, doubt).max(0) * (2.0**-29 if wide.itemsize == 8 else 1)
        self._doubtful = (doubt > 0.01) & ~np.isnan(inputs).any(0)
        self._settled = np.zeros(len(everything), bool)
        # What rounding the formula's own steps can change, and where it can tip a step such as `round` over.
        # Both are found only for results that are past the limit without them.
        self._rounding, self._jumps = np.zeros_like(self._high), np.zeros(len(everything), bool)
        self._has_rounding = np.full(len(everything), subject.builtin)

        if wide.itemsize == 8:
            self._slack[:] = 0
            self._refine(everything, settle=False)
        for region in (self._binding, ~self._binding):
            indices = np.flatnonzero(self._doubtful & region)
            self._refine(indices[:: len(indices) // _DOUBTFUL_SAMPLE + 1], settle=False)

    def _units(self, values: Array) -> Array:
        return np.array([ulp(row, self._wide, by) for row, by in zip(values, self._scales, strict=True)])

    def _leaves(self, indices: Array) -> dict[str, Array]:
        return {**self._params, **{name: column[indices] for name, column in self.columns.items()}}

    def _evaluate(
        self, m: Arithmetic, indices: Array, changed: Mapping[str, Array] | None = None
    ) -> tuple[Array, Array, Array]:
        """Each quantity as high + low, and where the formula leaves it open."""
        found, run = self.subject.evaluate(
            m, {**self._leaves(indices), **(changed or {})}, indices.shape, indices
        )
        high, low = m.split(np.array(found))
        undefined, results = np.isnan(high), self._results
        unchecked = undefined & (run.indeterminate | self._infinite[indices])
        unchecked[results:] = undefined[results:] | undefined[:results].any(0)
        return high, low, unchecked

    def _moved(self, m: Arithmetic, indices: Array) -> Array:
        """What moving each input by 4 ULP changes, summed over the inputs."""
        high, low = self._high[:, indices], self._low[:, indices]
        total = np.zeros_like(high)
        for name in self._names:
            column, change = self.columns[name][indices], np.zeros_like(high)
            for step in (-_MOVE, _MOVE):
                moved = m.cast(column) + m.cast(step * spacing(column, self._wide))
                other, rest, _ = self._evaluate(m, indices, {name: moved})
                gap = distance(other, high, low - rest, self._wide)
                change = np.fmax(change, np.where(np.isnan(other) | np.isnan(high), 0, gap))
            total += change
        return total

    def _refine(self, indices: Array, settle: bool) -> None:
        # Enough bits to subtract numbers near 1 and still resolve the smallest ULP that counts.
        most = 1200 if self._wide.itemsize == 8 else 320
        for bits, chosen in ((_BITS, ~self._doubtful[indices]), (most, self._doubtful[indices])):
            if len(some := indices[chosen]):
                quick = self._high[:, some]
                high, self._low[:, some], self._unchecked[:, some] = self._evaluate(precise(bits), some)
                # mpmath has no -0, so it cannot tell on which side of a pole it is.
                self._high[:, some] = np.where(np.isinf(high) & np.isinf(quick), quick, high)
                self._slack[:, some] = self._moved(precise(bits), some) if settle else 0
        self._settled[indices] = settle
        if len(self._names) == 1:
            self._take_limits(indices[self._infinite[indices]])

    def _take_limits(self, indices: Array) -> None:
        """At an infinite input, a formula that says inf * 0 means its limit, if it has one."""
        if len(indices) and self._unchecked[:, indices].any():
            m, name = precise(_BITS), self._names[0]
            far = m.cast(np.sign(self.columns[name][indices])) * 2**1100
            near, further = (self._evaluate(m, indices, {name: far * by})[0] for by in (1, 3**50))
            known = self._unchecked[:, indices] & (near == further)
            self._high[:, indices] = np.where(known, near, self._high[:, indices])
            self._unchecked[:, indices] &= ~known

    def _allow_for_rounding(self, indices: Array) -> bool:
        """Whether there was anything to add."""
        indices = indices[~self._has_rounding[indices]]
        if not len(indices):
            return False
        leaves, count = self._leaves(indices), len(self._dtypes)
        decisions = [node for node in self.subject.nodes if node.is_condition or node.op in JUMPS]

        def evaluate(m: Arithmetic) -> list[Array]:
            found, run = self.subject.evaluate(m, leaves, indices.shape, indices)
            return [*found, *(m.cast(np.broadcast_to(run.value(node), indices.shape)) for node in decisions)]

        changes = np.array(rounding_changes(evaluate, self._wide))
        self._rounding[:, indices], self._jumps[indices] = changes[:count], changes[count:].any(0)
        self._has_rounding[indices] = True
        return True

    def settle(self) -> None:
        """Has mpmath decide every point."""
        self._refine(self._everything, settle=True)
        self._allow_for_rounding(self._everything)

    def curve(self, index: int, got: Array) -> Curve:
        dtype, high, scale = self._dtypes[index], self._high[index], self._scales[index]
        unit = ulp(high, dtype, scale)
        error = np.where(self._unchecked[index], 0, distance(got, high, self._low[index], dtype) / unit)
        if self._tight and index < self._results:
            allowance = capped = widened = _ULPS_BUILTIN * unit
        else:
            allowance = _ULPS * ulp(high, self._wide, scale) + self._slack[index]
            capped = _MOST_FOR_ROUNDING * allowance
            widened = np.fmax(allowance, _TIMES_ROUNDING * self._rounding[index])
        # A value that cancels has a better form. The author does not choose the form of a derivative.
        if (
            index < self._results
            or self.subject.differentiated[index - self._results].name in self.subject.surrogates
        ):
            widened = np.where(self._jumps, widened, np.fmin(widened, capped))
        extra = self._rtol * np.nan_to_num(abs(high), posinf=0) / unit
        if is_narrower(dtype, self._wide):
            extra += _ULPS_HALF
        cancels = (error > capped / unit + extra) & ~self._jumps
        return Curve(got, high, error, widened / unit + extra, error * unit / abs(high), cancels)

    def run(self, runner: Runner) -> dict[str, list[Array]]:
        """The kernels' results. A channel weight has one value for each column of a single row."""
        kinds = {item.name: item.kind for item in self.subject.inputs}
        inputs = {
            n: self.columns[n] if kinds[n] is InputKind.CHANNEL else self.columns[n][None] for n in kinds
        }
        grads = [self.columns[grad.value][None] for grad in self.subject.grads]
        routes = runner.routes(inputs, grads, self.settings)
        return {route: [array.ravel() for array in arrays] for route, arrays in routes.items()}

    def findings(self, runner: Runner) -> Iterator[Finding]:
        routes = self.run(runner)
        self._refine(np.flatnonzero(self._infinite & ~self._settled)[:_DOUBTFUL_SAMPLE], settle=True)
        for route, arrays in routes.items():
            for index, got in enumerate(arrays):
                if route and np.array_equal(got, routes[""][index], equal_nan=True):
                    continue
                for region in (self._binding, ~self._binding):
                    if region.any():
                        yield self._worst(index, got, region, route)

    def _worst(self, index: int, got: Array, region: Array, route: str) -> Finding:
        count = 4
        while True:
            curve = self.curve(index, got)
            shares = np.where(np.isinf(curve.error), np.inf, curve.error / curve.limit)
            shares = np.where(region, shares, -1)
            if self._allow_for_rounding(np.flatnonzero(shares > 1)):
                continue
            certain, open_ = np.where(self._settled, shares, -1), np.where(self._settled, -1, shares)
            if certain.max() > 1 or open_.max() <= min(certain.max() + 0.02, 1):
                break
            worst = np.argsort(-open_, kind="stable")[:count]
            self._refine(worst[open_[worst] >= 0], settle=True)
            count *= 2
        at = certain.argmax()
        inputs = {name: self.columns[name][at] for name in self._names}
        grads = {
            grad.value: self.columns[grad.value][at] for grad in self.subject.grads if index >= self._results
        }
        values = inputs | {name: value for name, value in grads.items() if value not in (0, 1)}
        changed = {} if self.settings is self.subject.settings[0] else self.settings
        words = [*assignments(values, self.dtype), *(f"{k}={v:g}" for k, v in changed.items()), route]
        return Finding(
            self.subject.quantities[index],
            index >= self._results,
            float(curve.error[at]),
            float(curve.limit[at]),
            ", ".join(filter(None, words)),
            float(got[at]),
            float(curve.expected[at]),
            bool(self._binding[at]),
            self._suspect(shares > 1),
            float(np.max(np.nan_to_num(curve.relative, nan=np.inf), where=shares > 1, initial=0)),
            bool((curve.cancels & region & (shares <= 1)).any()),
        )

    def _suspect(self, failing: Array) -> tuple[str, float] | None:
        """The input whose size is furthest from 1 in nine failures out of ten."""
        if not failing.any():
            return None
        found = {}
        for name in self._names:
            values = self.columns[name][failing]
            distances = np.nan_to_num(abs(np.log(abs(values))))
            at = np.argsort(distances)[len(values) // 10]
            found[name, float(values[at])] = distances[at]
        return max(found, key=found.__getitem__)
