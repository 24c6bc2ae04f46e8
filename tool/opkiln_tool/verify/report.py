"""The table of worst errors, and what is said below it."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from opkiln_runtime.core.spec.dtypes import DType

from ..schema.model import Op
from .check import Outcome
from .measure import HELD_UP_TO, Finding, Verdict, finfo, worst_of
from .stability import advice
from .subjects import Subject

_LARGEST_RTOL = 1e-2  # that is worth suggesting
_EXTREME = (
    "inexact at extreme inputs",
    f"a formula is held to the limits for inputs up to {HELD_UP_TO:g} in size",
)
_MAGNIFIED = "its steps magnify rounding errors", "the same loop in NumPy, at that precision, is as far off"


def _ulps(value: float) -> str:
    return f"{value:.2f}" if value < 100 else f"{value:.3g}"


class ErrorTable:
    """Its rows are printed as they come, so its widths are fixed at the start."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._width = max(map(len, ["op", *labels]))
        self.header = self._line("op", "device", "dtype", "of", "ULP", "limit", "", "at")

    def _line(self, *cells: str) -> str:
        op, device, dtype, quantity, error, limit, verdict, where = cells
        start = f"{op:{self._width}}  {device:6}  {dtype:8}  {quantity:12}"
        return f"{start}  {error:>8}  {limit:>8}  {verdict:4}  {where}"

    def rows(self, outcome: Outcome) -> Iterator[str]:
        """The worst value and the worst gradient."""
        for is_gradient in (False, True):
            found = [finding for finding in outcome.findings if finding.is_gradient == is_gradient]
            if found:
                worst = max(found, key=lambda each: (each.failed, each.warned, each.binding, each.share))
                names = (outcome.subject.label, outcome.device, outcome.dtype.name, worst.quantity)
                yield self._line(*names, _ulps(worst.error), _ulps(worst.limit), worst.verdict, worst.where)


def notes(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """What the author of one subject should know, from all of its outcomes."""
    subject = outcomes[0].subject
    start = f"{subject.entry.location}: {subject.entry.subject}"
    if subject.choices:
        start += f" with {', '.join(f'{name}={choice!r}' for name, choice in subject.choices.items())}"
    if subject.surrogates:
        names = " and ".join(subject.surrogates)
        yield f"{start}: note: the backward of {names} is straight-through, so it is held to its own text"
    pairs = [(outcome, finding) for outcome in outcomes for finding in outcome.findings]
    hints = [f"  unstable as written: {hint}" for hint in advice(subject.nodes)]
    if failures := [pair for pair in pairs if pair[1].failed]:
        yield f"{start}: past the error limits"
        examples = _examples(failures)
        for outcome, finding in examples:
            dtype = subject.dtypes(outcome.dtype)[subject.quantities.index(finding.quantity)]
            yield from (f"  {_example(outcome, finding)}", f"    {_how_wrong(finding, dtype)}")
        yield from hints
        rtol = max(finding.rtol for _, finding in failures)
        yield from (f"  {text}" for text in _remedies(subject, [finding for _, finding in examples], rtol))
        return
    if cancelling := dict.fromkeys(f.quantity for _, f in pairs if f.cancels and f.binding):
        yield f"{start}: note: the limit allows for digits that its steps lose in {', '.join(cancelling)}"
    if warnings := [pair for pair in pairs if pair[1].warned]:
        kind, reason = _MAGNIFIED if subject.states else _EXTREME
        yield f"{start}: warning: {kind}"
        yield f"  {_example(*_examples(warnings)[0])}"
        yield from hints or [f"  {reason}"]


def _examples(faults: Sequence[tuple[Outcome, Finding]]) -> list[tuple[Outcome, Finding]]:
    """The worst of each quantity, in float32 if it has one: that is what most callers use."""
    ranked = sorted(faults, key=lambda pair: (pair[0].dtype.name == "float32", pair[1].share))
    worst = {finding.quantity: (outcome, finding) for outcome, finding in ranked}
    return [worst[quantity] for quantity in faults[0][0].subject.quantities if quantity in worst]


def _example(outcome: Outcome, finding: Finding) -> str:
    digits = 17 if outcome.dtype.itemsize == 8 else 9
    return (
        f"{finding.quantity} at {finding.where} ({outcome.dtype.name}, {outcome.device}): "
        f"got {finding.got:.{digits}g}, expected {finding.expected:.{digits}g}"
    )


def _how_wrong(finding: Finding, dtype: DType) -> str:
    got, expected = finding.got, finding.expected
    if not math.isfinite(got):
        return "a step on the way overflows, or has no value, as 0 / 0 and inf - inf have none"
    if not math.isfinite(expected):
        return "the exact formula has no finite value there"
    if dtype.kind in "biu" or not expected:
        return f"that is off by {abs(got - expected):.2g}"
    if not got:
        return "the whole result is lost: a step on the way cancels, underflows or overflows"
    relative, held = abs(got / expected - 1), round((finfo(dtype).nmant + 1) * math.log10(2))
    if relative > 0.1:
        return "not even its first digit is right"
    right = min(int(-math.log10(max(relative, 1e-17))), held - 1)
    return f"that is off by {relative:.1e} of itself: about {right} of {dtype.name}'s {held} digits are right"


def _remedies(subject: Subject, failures: Sequence[Finding], rtol: float) -> Iterator[str]:
    failed = {finding.quantity for finding in failures}
    for name in subject.written:
        if f"d/d{name}" in failed and name not in subject.surrogates:
            yield f"the written backward of {name} is not the derivative there; leave it out to derive it"
    if not subject.written and all(finding.is_gradient for finding in failures):
        yield "only the derived gradient fails; a written backward can give it a stable form"
    if isinstance(subject.entry, Op) and not all(
        finding.is_gradient and subject.written for finding in failures
    ):
        yield _domain_hint(subject, failures[0])
    if rtol < _LARGEST_RTOL:
        yield f"to accept errors of this size, give --rtol 1e{math.ceil(math.log10(rtol))}"


def _domain_hint(subject: Subject, failure: Finding) -> str:
    name, value = failure.suspect or (subject.first.name, math.inf)
    domain = f"{'1e-3' if abs(value) < 1 else '-10'} <= {name} <= 10"
    return f"if your inputs never get there, say where they lie, as in {{name: {name}, domain: {domain}}}"


def summary(outcomes: Sequence[Outcome]) -> str:
    verdicts: dict[str, Verdict] = {}
    for outcome in outcomes:
        name = outcome.subject.entry.name
        verdicts[name] = worst_of([outcome.verdict, verdicts.get(name, Verdict.OK)])
    counts = Counter(verdicts.values())
    warnings = f" ({counts[Verdict.WARN]} with warnings)" if counts[Verdict.WARN] else ""
    passed = f"{counts[Verdict.OK] + counts[Verdict.WARN]} passed{warnings}"
    failed = [name for name, verdict in verdicts.items() if verdict is Verdict.FAIL]
    return passed + (f", {len(failed)} failed: {', '.join(failed)}" if failed else "")
