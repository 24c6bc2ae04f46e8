"""The table of worst errors, and what is said below it."""

from collections import Counter
from collections.abc import Iterator, Sequence

from .check import Outcome
from .measure import HELD_UP_TO, Finding
from .stability import advice


def _ulps(value: float) -> str:
    return f"{value:.2f}" if value < 100 else f"{value:.3g}"


class Table:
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
                verdict = "FAIL" if worst.failed else "warn" if worst.warned else "ok"
                names = (outcome.subject.label, outcome.device, outcome.dtype.name, worst.quantity)
                yield self._line(*names, _ulps(worst.error), _ulps(worst.limit), verdict, worst.where)


def notes(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """What the author of one subject should know, from all of its outcomes."""
    subject = outcomes[0].subject
    start = f"{subject.entry.location}: {subject.entry.subject}"
    if subject.choices:
        start += f" with {', '.join(f'{name}={choice!r}' for name, choice in subject.choices.items())}"
    for name in subject.surrogates:
        yield f"{start}: note: the formula is flat in {name}, so its backward is held to its own text"
    pairs = [(outcome, finding) for outcome in outcomes for finding in outcome.findings]
    failures = [pair for pair in pairs if pair[1].failed]
    faults = failures or [pair for pair in pairs if pair[1].warned]
    if not faults:
        return
    yield f"{start}: {'past the error limits' if failures else 'warning: inexact at extreme inputs'}"
    quantities = dict.fromkeys(finding.quantity for _, finding in faults)
    for quantity in quantities:
        # float32 is what most callers use.
        own = [pair for pair in faults if pair[1].quantity == quantity]
        yield "  " + _example(*max(own, key=lambda pair: (pair[0].dtype.name == "float32", pair[1].share)))
    hints = advice(subject.nodes)
    yield from (f"  unstable as written: {hint}" for hint in hints)
    for name in subject.written:
        if failures and f"d/d{name}" in quantities and name not in subject.surrogates:
            yield f"  the written backward of {name} is not the derivative there; leave it out to derive it"
    if failures and not (hints or subject.written) and all(finding.is_gradient for _, finding in failures):
        yield "  the derived gradient loses its digits there; a written backward can give it a stable form"
    if not failures and not hints:
        yield f"  a formula is held to the limits for inputs up to {HELD_UP_TO:g} in size"


def _example(outcome: Outcome, finding: Finding) -> str:
    digits = 17 if outcome.dtype.itemsize == 8 else 9
    return (
        f"{finding.quantity} at {finding.where} ({outcome.dtype.name}, {outcome.device}): "
        f"got {finding.got:.{digits}g}, expected {finding.expected:.{digits}g}"
    )


def summary(outcomes: Sequence[Outcome]) -> str:
    verdicts: dict[str, set[str]] = {}
    for outcome in outcomes:
        verdicts.setdefault(outcome.subject.entry.name, set()).add(outcome.verdict)
    counts = Counter(next(v for v in ("FAIL", "warn", "ok") if v in seen) for seen in verdicts.values())
    warnings = f" ({counts['warn']} with warnings)" if counts["warn"] else ""
    passed = f"{counts['ok'] + counts['warn']} passed{warnings}"
    failed = [name for name, seen in verdicts.items() if "FAIL" in seen]
    return passed + (f", {len(failed)} failed: {', '.join(failed)}" if failed else "")
