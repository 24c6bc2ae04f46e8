"""An optimiser's maths as its generated module describes it: settings in, a kernel and its scalars out."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.spec.description import Choices, Entry, as_number
from ..core.spec.hints import Array
from ..core.spec.kernel import update_kernel
from .options import MASTER, OPTIONS, checked_option

# From the step's number and the settings, the parts of an update that are the same for every element.
Scalars = Callable[..., Sequence[Any]]

_IMMUTABLE = frozenset({float, int, bool, str, type(None)})


class Update:
    """The kernel for one combination of choices."""

    def __init__(
        self,
        rule: "Rule",
        file: str,
        entry: Entry,
        count: int,
        scalars: Scalars,
        state: Sequence[str],
        idle: Mapping[str, tuple[int, bool]],
        reads_step: bool,
    ) -> None:
        """`state` names the arrays that this kernel uses.

        Those in `idle` are not used while the scalar with that index has that value.
        """
        self.scalars, self.state, self.idle = scalars, state, idle
        self.reads_step = reads_step  # whether the scalars depend on the step's number
        self.always = [name for name in self.state if name not in self.idle]
        # A skipped step writes back the old values, even those that the formula does not read.
        self.kernel = update_kernel(rule.name, file, self.state, entry._replace(unread=()), count)


class Prepared(NamedTuple):
    """A step's kernel, scalars and options, for one set of checked settings."""

    update: Update
    scalars: Callable[[int], tuple[float, ...]]  # from the step's number
    state: list[str | None]  # the kernel's state arrays, with None for one that these settings leave idle
    master_weights: bool
    stochastic_rounding: bool
    max_grad_norm: float | None

    def needs(self, param: Array) -> list[str]:
        """The names of the arrays that a param's state must have."""
        return [*filter(None, self.state), *([MASTER] if self.master_weights and param.itemsize == 2 else [])]

    def reads_step(self, param: Array) -> bool:
        return self.update.reads_step or (self.stochastic_rounding and param.itemsize == 2)


class Rule:
    """Its settings are `numbers` (run-time values), `switches` (which choose a kernel) and `options`.

    `added` has the defaults of the params that older checkpoints lack, and `pytorch_state` PyTorch's names.
    """

    def __init__(
        self,
        name: str,
        file: str,
        state: Sequence[str],
        numbers: Sequence[str],
        limits: Mapping[str, Callable[[Any], None]],
        switches: Sequence[str],
        variants: Mapping[Any, tuple[Any, ...]],
        options: Sequence[str],
        added: Mapping[str, Any] | None = None,
        pytorch_state: Mapping[str, str] | None = None,
    ) -> None:
        self.name, self.state, self.limits = name, state, limits
        self.numbers, self.switches, self.options = numbers, switches, options
        self.settings = (*numbers, *switches, *options)
        self.implied = {**(added or {}), **{option: OPTIONS[option] for option in options}}
        self.arrays = (*state, MASTER) if MASTER in options else state  # all that a param's state may hold
        self.pytorch_state = pytorch_state or {}
        kernels = {choice: Update(self, file, *variant) for choice, variant in variants.items()}
        self.variants = Choices(name, switches, kernels)
        self._last: tuple[Mapping[str, Any], Prepared] | None = None

    def stated(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that a checkpoint holds: all but those that have their implied value."""
        implied = self.implied
        return {key: value for key, value in settings.items() if key not in implied or value != implied[key]}

    def prepare(self, settings: Mapping[str, Any]) -> Prepared:
        """Checks the settings."""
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

        options: dict[str, Any] = dict(OPTIONS)
        options |= {name: checked_option(self.name, name, settings[name]) for name in self.options}
        if "stochastic_rounding" in self.options and options["stochastic_rounding"] is None:
            options["stochastic_rounding"] = not options[MASTER]
        idle = {name for name, (index, value) in update.idle.items() if at_step(1)[index] == value}
        return Prepared(update, at_step, [None if name in idle else name for name in update.state], **options)
