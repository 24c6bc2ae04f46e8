"""Times several ways of doing one thing, side by side."""

import gc
import time
from collections.abc import Callable, Mapping

_BLOCK_SECONDS = 0.001
PAUSE_SECONDS = 0.005  # by then the last library's threads have stopped spinning
_SHORT_SECONDS, _LONG_SECONDS = 0.001, 0.5


def race(
    calls: Mapping[str, Callable[[], object]], pause: float = PAUSE_SECONDS, rounds: int = 0
) -> dict[str, float]:
    """The best time of each call, in seconds. Each has been made once before.

    The calls take turns, so that a noisy moment does not fall on one alone.
    """
    gc.disable()
    try:
        best = {name: _block(call, 1) for name, call in calls.items()}
        # A short call's first blocks wake its threads and fill the caches.
        least = min(best.values())
        fewest, blocks = (4, 3) if least < _SHORT_SECONDS else (2, 1) if least < _LONG_SECONDS else (1, 1)
        for _ in range(max(rounds, fewest)):
            for name, call in calls.items():
                _busy_wait(pause)
                for _ in range(blocks if best[name] < 2 * _SHORT_SECONDS else 1):
                    best[name] = min(best[name], _block(call, int(_BLOCK_SECONDS / best[name]) + 1))
        return best
    finally:
        gc.enable()


def _block(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _busy_wait(seconds: float) -> None:
    """After a sleep, Linux may wake a library's workers on the caller's own core."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass
