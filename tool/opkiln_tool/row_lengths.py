"""Finds lengths of rows that an op with parts accepts, for the commands that make up calls."""

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from opkiln_runtime.core.spec.parts import Rows

# Computes a call's lengths from those of its inputs, and gives the ones that must not be 0.
Measure = Callable[[Rows, Sequence[int]], Iterable[int]]
# What an input's length might become, to repair a call.
Repairs = Callable[[int], Iterable[float]]

_TRIES = 2000
_LONGEST = 2**18


class _Attempt(NamedTuple):
    """The most promising sorts first."""

    rank: int  # minus the checks that it passed
    distance: float  # from the lengths that were asked for
    lengths: tuple[int, ...]
    broadcasts: int  # of rows of length 1, which exercise little
    repairs: Repairs | None  # None if it is accepted


class _RefusedError(Exception):
    def __init__(self, repairs: Repairs) -> None:
        self.repairs = repairs


class _Probe(Rows):
    """Counts the checks that a call passes, and says how to repair the one that it fails."""

    passed = broadcasts = 0

    def meet(self, *lengths: int) -> int:
        self.broadcasts += lengths.count(1)
        for a, b in itertools.pairwise(length for length in lengths if length != 1):
            if a != b:
                raise _RefusedError(_towards(a, b))
            self.passed += 1
        return int(super().meet(*lengths))

    def split(self, length: int, parts: int) -> int:
        if length % parts:
            raise _RefusedError(lambda n: (n + -length % parts, n * parts))
        self.passed += 1
        return length // parts

    def nonempty(self, length: int) -> int:
        if not length:
            raise _RefusedError(_doubled)
        return length


def _towards(a: int, b: int) -> Repairs:
    return lambda n: (*((n * a / b, n * b / a) if a and b else ()), n + a - b, n + b - a)


def accepted_lengths(
    measure: Measure, count: int, width: int, is_partial: bool = False, absent: Collection[int] = ()
) -> tuple[int, ...] | None:
    """A length for each of `count` inputs. The first is near `width` if it can be.

    The search starts with equal lengths, or for a partial call, such as a partial rotation, with later inputs
    a quarter as long. It then changes one input at a time, from the call that has passed the most checks.
    """
    others = max(width // 4, 2) if is_partial else width
    start = tuple(1 if index in absent else others if index else width for index in range(count))

    def tried(lengths: tuple[int, ...]) -> _Attempt:
        probe = _Probe("")
        repairs: Repairs | None
        try:
            repairs = None if all(measure(probe, lengths)) else _doubled
        except _RefusedError as error:
            repairs = error.repairs
        except ZeroDivisionError:
            repairs = _doubled
        # The first input's length counts twice.
        distance = sum(
            abs(math.log(n / m)) for n, m in [*zip(lengths, start, strict=True), (lengths[0], width)]
        )
        return _Attempt(-probe.passed, distance, lengths, probe.broadcasts, repairs)

    pending, seen = [tried(start)], {start}
    accepted: list[_Attempt] = []
    while pending and len(seen) < (_TRIES // 10 if accepted else _TRIES):
        attempt = heapq.heappop(pending)
        if attempt.repairs is None:
            accepted.append(attempt)
            if not attempt.broadcasts:
                break
            continue
        for index in (index for index in range(count) if index not in absent):
            for length in attempt.repairs(attempt.lengths[index]):
                changed = (*attempt.lengths[:index], int(length), *attempt.lengths[index + 1 :])
                if length == int(length) and 2 <= length <= _LONGEST and changed not in seen:
                    seen.add(changed)
                    heapq.heappush(pending, tried(changed))
    accepted += [attempt for attempt in pending if attempt.repairs is None]
    return min(accepted, key=lambda each: (each.broadcasts, each.distance)).lengths if accepted else None


def _doubled(length: int) -> Iterable[float]:
    return (2 * length,)
