from weakref import WeakSet

import pytest
from cuda_checks import SMALL_GPU, all_kernels

from opkiln_runtime.core.backends.cuda import planning as launches
from opkiln_runtime.core.dispatch.launcher import Launcher


@pytest.fixture(scope="session")
def cupy(cuda):
    return cuda.xp


@pytest.fixture(scope="session")
def forget_plans():
    # Searching is slow, so it is done once, and later launchers are noted as they are made.
    launchers, initialise = WeakSet(all_kernels()), Launcher.__init__

    def noted(self, *args, **kwargs):
        initialise(self, *args, **kwargs)
        launchers.add(self)

    def forget():
        for launcher in launchers:
            launcher.plans.clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Launcher, "__init__", noted)
        yield forget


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
