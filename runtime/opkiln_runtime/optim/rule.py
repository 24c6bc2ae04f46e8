"""An optimiser's maths as its generated module describes it: settings in, a kernel and its scalars out."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.dispatch.array_launcher import ArrayLauncher
from ..core.dispatch.launcher import InPlaceCall
from ..core.spec.description import Choices, Entry, as_number
from ..core.spec.hints import Array
from ..core.spec.kernel import update_kernel
from .options import MASTER, OPTIONS, checked_option

# From the step's number and the settings, the parts of an update that are the same for every element.
Scalars = Callable[..., Sequence[Any]]

_IMMUTABLE = frozenset({float, int, bool, str, type(None)})


class Update(ArrayLauncher):
    """The kernel for one combination of choices."""

    def __init__(
        self,
        rule: "Rule",
        file: str,
        entry: Entry,
        count: int,
        scalars: Scalars,
        state: Sequence[str] | None = None,
    ) -> None:
        """`state` names the arrays that this kernel uses, if it does not use them all."""
        self.scalars, self.state = scalars, rule.state if state is None else state
        super().__init__(update_kernel(rule.name, file, self.state, entry, count))

    @functools.cached_property
    def reads_step(self) -> bool:
        """Whether the scalars depend on the step's number. Released packages have no flag for that."""
        import dis

        step = self.scalars.__code__.co_varnames[0]
        loads = (item.argval for item in dis.get_instructions(self.scalars) if "LOAD_FAST" in item.opname)
        return any(step in (names if isinstance(names, tuple) else [names]) for names in loads)


class Prepared(NamedTuple):
    """A step's kernel, scalars and options, for one set of checked settings."""

    update: Update
    scalars: Callable[[int], tuple[float, ...]]  # from the step's number
    master_weights: bool
    stochastic_rounding: bool
    max_grad_norm: float | None

    def state(self, param: Array) -> Sequence[str]:
        """The names of the arrays that a param needs."""
        return (
            [*self.update.state, MASTER] if self.master_weights and param.itemsize == 2 else self.update.state
        )

    def reads_step(self, param: Array) -> bool:
        return self.update.reads_step or (self.stochastic_rounding and param.itemsize == 2)

    def call(
        self,
        param: Array,
        grad: Array,
        state: Mapping[str, Array],
        scale: Array | None,
        step: int,
        stream: int,
    ) -> InPlaceCall:
        """One param's step. Its rounding is drawn from `step` and `stream`, so a resumed run repeats it."""
        arrays = [state[name] for name in self.update.state]
        is_half = param.itemsize == 2
        master = state[MASTER] if is_half and self.master_weights else None
        seed = (float(step), float(stream)) if is_half and self.stochastic_rounding else (None, None)
        return (
            (param, grad, *arrays, master, scale, *seed, None),
            self.scalars(step),
            (param, *arrays, master),
        )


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
        variants: Mapping[Any, tuple[Entry, int, Scalars] | tuple[Entry, int, Scalars, Sequence[str]]],
        options: Sequence[str] | None = None,
        added: Mapping[str, Any] | None = None,
        pytorch_state: Mapping[str, str] | None = None,
    ) -> None:
        self.name, self.state, self.limits = name, state, limits
        self.names = {*numbers, *switches, *state}  # the schema's own
        self.is_version_1 = options is None  # its classes' constructors lack the options
        if options is None:
            options = [option for option in OPTIONS if option not in self.names]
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
        return Prepared(update, at_step, **options)
