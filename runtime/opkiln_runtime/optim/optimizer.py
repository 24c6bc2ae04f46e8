"""The base class of every generated optimiser."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from ..core.spec.hints import Tree
from ..migrations.optimizers import array_attributes
from ..tape.autograd.traced import data_of
from . import state as optimizer_state
from .params import ArrayStep, allocate, flatten, label, match
from .rule import Rule
from .step import Item, State


class Optimizer:
    """Updates params in place. Its settings, such as ``lr``, are attributes that may change between steps."""

    _rule: ClassVar[Rule]

    def __init__(self, params: Tree) -> None:
        prepared = self._rule.prepare(self._settings())
        self._params, self._absent = flatten(self._rule.name, params)
        self._states: list[State] = [{"step": 0} for _ in self._params]
        for _, param, state in self._labelled():
            allocate(self._rule, param, state, prepared.needs(param))

    def step(self, grads: Tree) -> None:
        """Takes one step. ``grads`` has the params' structure, or is a flat list; a None skips its param.

        A step that is refused or interrupted is either whole or not taken.
        """
        prepared, items = self._rule.prepare(self._settings()), []
        grads = match(self._rule.name, self._params, self._absent, grads)
        for number, (path, param) in enumerate(self._params.items()):
            if (grad := grads[number]) is not None:  # a Tensor's `data` may have been replaced
                state = self._states[number]
                items.append(tuple.__new__(Item, (path, state, number, data_of(param), data_of(grad), state)))
        ArrayStep(self._rule, {}).take([(prepared, items)])

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings and the state, as a flat dict of arrays for ``numpy.savez``."""
        return optimizer_state.save(self._rule, self._settings(), self._labelled())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores what ``state_dict`` gave, settings included. A state that is refused changes nothing."""
        settings, self._states = optimizer_state.load(self._rule, state, self._settings(), self._labelled())
        for name, value in settings.items():
            setattr(self, name, value)

    def __repr__(self) -> str:
        settings = "".join(
            f", {name}={value!r}" for name, value in self._rule.stated(self._settings()).items()
        )
        return f"{type(self).__name__}({len(self._params)} param(s){settings})"

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        rule = self._rule  # a pickle may be older than some of its settings
        vars(self).update(rule.implied | array_attributes(attributes, rule.state, rule.options))

    def _labelled(self) -> optimizer_state.Labelled:
        pairs = zip(self._params.items(), self._states, strict=True)
        return [(label(path), data_of(param), state) for (path, param), state in pairs]

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._rule.settings}

    if not TYPE_CHECKING:  # a type checker that saw this method would let every misspelling through

        def __setattr__(self, name: str, value: Any) -> None:
            """Refuses a misspelt setting, which steps would ignore. A user's subclass may have any."""
            rule, is_generated = self._rule, "_rule" in vars(type(self))
            if is_generated and not (name in rule.settings or name.startswith("_") or hasattr(self, name)):
                raise AttributeError(
                    f"{rule.name}: there is no setting {name!r}; it has {', '.join(rule.settings) or 'none'}"
                )
            object.__setattr__(self, name, value)
