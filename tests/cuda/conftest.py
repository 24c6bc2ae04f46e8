import sys
from functools import lru_cache

import pytest
from cuda_checks import SMALL_GPU, all_kernels

from opkiln_runtime.core.backends.cuda import planning as launches


@pytest.fixture(scope="session")
def cupy(cuda):
    return cuda.xp


@pytest.fixture(scope="session")
def forget_plans():
    # Searching is slow, and only an import brings new launchers.
    kernels = lru_cache(maxsize=1)(lambda _modules: all_kernels())

    def forget():
        for kernel in kernels(len(sys.modules)):
            kernel.plans.clear()

    return forget


class Planning:
    """The steps of the calls that a test makes, on a GPU that the test may make smaller."""

    def __init__(self, cupy):
        self.steps, self.hardware, self._arch = [], {}, int(cupy.cuda.Device().compute_capability)

    def choose(self, strategy):
        """Plans for a small GPU, which has clusters only if that is the strategy under test."""
        if strategy == "cluster" and self._arch < 90:
            pytest.skip("this GPU has no clusters")
        self.hardware = SMALL_GPU | ({} if strategy == "cluster" else {"arch": 75})


@pytest.fixture
def planning(cuda, monkeypatch, forget_plans):
    seen, plan = Planning(cuda.xp), launches.steps

    def steps(job, hardware, misaligned=()):
        found = plan(job, hardware._replace(**seen.hardware), misaligned)
        seen.steps += found
        return found

    forget_plans()
    monkeypatch.setattr(launches, "steps", steps)
    yield seen
    forget_plans()
