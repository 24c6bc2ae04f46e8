"""Gives an optimiser to a `transformers.Trainer`, or to a subclass such as TRL's."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..core.spec.description import kind_of
from ..optim.rule import Rule

# The names that `TrainingArguments` has for an optimiser's settings. Weight decay comes in the param groups.
_NAMES = {"lr": "learning_rate", "beta1": "adam_beta1", "beta2": "adam_beta2", "eps": "adam_epsilon"}


class _Settings(Mapping[str, Any]):
    """Read when the trainer makes its optimiser, since a search changes the arguments for each trial."""

    def __init__(self, trainer: Any, rule: Rule, given: Mapping[str, Any]) -> None:
        self._trainer, self._given = trainer, given
        self._names = {*given, *_NAMES.keys() & rule.numbers}

    def __getitem__(self, name: str) -> Any:
        return self._given[name] if name in self._given else getattr(self._trainer.args, _NAMES[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def set_optimizer(trainer: Any, kind: type, rule: Rule, settings: Mapping[str, Any]) -> None:
    if not hasattr(trainer, "optimizer_cls_and_kwargs"):
        raise TypeError(f"{rule.name}: trainer must be a transformers.Trainer, got {kind_of(trainer)}")
    if trainer.optimizer is not None:
        raise ValueError(f"{rule.name}: the trainer must have no optimiser yet; call use_in before training")
    if "weight_decay" in settings:  # each of the trainer's groups would override it
        raise ValueError(f"{rule.name}: weight_decay must be set in the trainer's arguments, not in use_in")
    if (decay := trainer.args.weight_decay) and "weight_decay" not in rule.settings:
        raise ValueError(f"{rule.name}: the trainer's weight_decay must be 0, as it has none, got {decay}")
    trainer.optimizer_cls_and_kwargs = kind, _Settings(trainer, rule, settings)
