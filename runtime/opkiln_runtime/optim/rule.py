"""An optimiser's maths as its generated module describes it: settings in, a kernel and its scalars out."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..dispatch.array_launcher import ArrayLauncher
from ..spec.description import Choices, Entry, as_number
from ..spec.kernel import Kernel, update_kernel

# From the step's number and the settings, the parts of an update that are the same for every element.
Scalars = Callable[..., Sequence[Any]]


class Update(ArrayLauncher):
    def __init__(self, kernel: Kernel, scalars: Scalars) -> None:
        super().__init__(kernel)
        self.scalars = scalars

    @functools.cached_property
    def reads_step(self) -> bool:
        """Whether the scalars depend on the step's number. Released packages say so only in their code."""
        import dis

        step = self.scalars.__code__.co_varnames[0]
        loads = (item.argval for item in dis.get_instructions(self.scalars) if "LOAD_FAST" in item.opname)
        return any(step in (names if isinstance(names, tuple) else [names]) for names in loads)


Prepared = tuple[Update, Callable[[int], tuple[float, ...]]]
_IMMUTABLE = frozenset({float, int, bool, str})


class Rule:
    """Its settings are `numbers`, which are run-time values, and `switches`, which choose a variant."""

    def __init__(
        self,
        name: str,
        file: str,
        state: Sequence[str],
        numbers: Sequence[str],
        limits: Mapping[str, Callable[[Any], None]],
        switches: Sequence[str],
        variants: Mapping[Any, tuple[Entry, int, Scalars]],
    ) -> None:
        self.name = name
        self.state = state
        self.numbers = numbers
        self.limits = limits
        self.switches = switches
        self.settings = (*numbers, *switches)
        kernels = {
            choice: Update(update_kernel(name, file, state, entry, count), scalars)
            for choice, (entry, count, scalars) in variants.items()
        }
        self.variants = Choices(name, switches, kernels)
        self._last: tuple[Mapping[str, Any], Prepared] | None = None

    def prepare(self, settings: Mapping[str, Any]) -> Prepared:
        """Checks the settings. Gives the kernel, and its scalars as a function of the step's number."""
        if not _IMMUTABLE.issuperset(map(type, settings.values())):
            return self._prepare(settings)
        last = self._last
        if last is None or last[0] != settings:
            last = self._last = dict(settings), self._prepare(settings)
        return last[1]

    def _prepare(self, settings: Mapping[str, Any]) -> Prepared:
        numbers = [np.float64(as_number(self.name, name, settings[name])) for name in self.numbers]
        for name, check in self.limits.items():
            check(settings[name])
        choices = tuple(settings[name] for name in self.switches)
        update = self.variants[choices[0] if len(choices) == 1 else choices]

        @functools.lru_cache(maxsize=16)  # params that have been skipped are at other steps
        @np.errstate(all="ignore")
        def at_step(step: int) -> tuple[float, ...]:
            return tuple(map(float, update.scalars(np.float64(step), *numbers)))

        return update, at_step
