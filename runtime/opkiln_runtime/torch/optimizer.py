"""A schema's optimiser as a `torch.optim.Optimizer`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import torch

from ..migrations import checkpoints
from ..migrations.optimizers import tensor_state
from ..optim.rule import Prepared, Rule
from ..optim.signals import uninterrupted
from ..optim.step import require_distinct
from . import private, trainers
from .layout import PLAIN_TENSORS
from .namesakes import OPTIMIZER_KEYS, OPTIMIZER_SWITCHES
from .updates import TensorStep, state_dtype

Params: TypeAlias = Iterable[torch.Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, torch.Tensor]]

_BETAS = ("beta1", "beta2")
_FROM_SCALER = ("grad_scale", "found_inf")  # attributes that `GradScaler` sets for the length of a step


class Optimizer(torch.optim.Optimizer):
    """Each step is one fused kernel over all the params. The state of a half-precision param is float32."""

    _rule: ClassVar[Rule]
    _step_supports_amp_scaling = True  # `GradScaler` then leaves unscaling and skipping to the kernel
    _recount: Callable[[], None] | None = None

    def __init__(self, params: Params, settings: Mapping[str, Any], betas: Sequence[float] | None = None):
        defaults = dict(settings)
        if self._has_betas():  # PyTorch's schedulers and param groups know the two as one setting
            pair = tuple(defaults.pop(name) for name in _BETAS)
            defaults["betas"] = pair if betas is None else betas
        self._prepare(defaults)
        # torch.distributed.checkpoint looks for every key of a group, and older checkpoints lack these.
        super().__init__(params, OPTIMIZER_KEYS.get(self._rule.name, {}) | self._rule.stated(defaults))

    @classmethod
    def use_in(cls, trainer: Any, /, **settings: Any) -> None:
        """Makes this the optimiser of a `transformers.Trainer`, or of one of TRL's trainers.

        It gets the learning rate, betas, epsilon and weight decay of the trainer's arguments, and the
        trainer's groups without decay. `settings` adds others, such as ``master_weights=True``.
        """
        trainers.set_optimizer(trainer, cls, cls._rule, settings)

    @classmethod
    def upgrade_checkpoint(cls, folder: str | Path) -> None:
        """Lets this class load a `torch.distributed.checkpoint` folder that opkiln 0.1 or 0.2 saved.

        Call it once, in one process. The folder loses nothing, and those releases still load it.
        """
        settings = OPTIMIZER_KEYS.get(cls._rule.name, {}) | {"stochastic_rounding": False}
        checkpoints.upgrade(Path(folder), cls._rule.pytorch_state, settings)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self._prepare(param_group)
            require_distinct(self._rule.name, param_group["params"])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    @private.disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each param that has a gradient. A step is either whole or not taken."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        step, work, first = TensorStep(self._rule, self.state, *map(vars(self).get, _FROM_SCALER)), [], 0
        try:
            with torch.no_grad():
                for group in self.param_groups:
                    work.append((self._prepare(group), step.gather(group["params"], first)))
                    first += len(group["params"])
                if self._recount and not step.is_capturing(work):
                    self._settle()
                step.take(work)
        except (
            BaseException
        ):  # the scaler would leave these, and multiply the next step's scale by this one's
            for name in _FROM_SCALER:
                vars(self).pop(name, None)
            raise
        finally:
            self._recount = step.recount or self._recount
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Under PyTorch's names, so that its own optimiser of this name resumes from it."""
        self._settle()
        return super().state_dict()

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        return super().__getstate__()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        for param, state in self.state.items():
            self.state[param] = tensor_state(state, self._rule.pytorch_state)
        for group in self.param_groups:
            group.update(OPTIMIZER_KEYS.get(self._rule.name, {}) | group)

    def _settle(self) -> None:
        if self._recount:
            uninterrupted(self._recount)
            self._recount = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Checks the state that the user's pre-hooks leave, and restores it before their post-hooks run."""
        loaded: dict[str, Any] = {}

        def translate(_: torch.optim.Optimizer, given: dict[str, Any]) -> dict[str, Any]:
            loaded.update(self._translated(given))
            # PyTorch would round the state to each param's dtype, and share what it did not convert.
            return {**loaded, "state": {}}

        with (
            self.register_load_state_dict_pre_hook(translate),
            self.register_load_state_dict_post_hook(lambda _: self._restore(loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _translated(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint of this optimiser or of PyTorch's, checked."""
        rule, groups, states = self._rule, [*state_dict["param_groups"]], {}
        defaults = {name: value for name, value in self.defaults.items() if name not in rule.implied}
        for index, (present, saved) in enumerate(zip(self.param_groups, groups, strict=False)):
            options = {name: present[name] for name in rule.options if name in present}
            groups[index] = group = {**defaults, **options, **saved}
            prepared = self._prepare(group)
            for key in group["params"]:
                states[key] = self._translated_state(state_dict["state"].get(key, {}), prepared)
        return {**state_dict, "param_groups": groups, "state": states}

    def _translated_state(self, saved: Mapping[str, Any], prepared: Prepared) -> dict[str, Any]:
        rule, names = self._rule, self._rule.pytorch_state
        state = {key: value for key, value in tensor_state(saved, names).items() if value is not None}
        if state and not prepared.update.reads_step:  # PyTorch's SGD counts no steps
            state.setdefault("step", 0)
        needed = ["step", *(names.get(name, name) for name in prepared.update.always)]
        if state and not {*needed} <= state.keys() <= {"step", *(names.get(x, x) for x in rule.arrays)}:
            raise ValueError(
                f"{rule.name}: a param's state must hold {', '.join(needed)}, got {', '.join(saved)}"
            )
        return state and state | {"step": int(state["step"])}

    def _restore(self, state_dict: dict[str, Any]) -> None:
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        params = (param for group in self.param_groups for param in group["params"])
        for key, param in zip(keys, params, strict=True):
            for name, value in state_dict["state"][key].items():
                own = value if name == "step" else value.to(param.device, state_dtype(param), copy=True)
                self.state[param][name] = own

    def _has_betas(self) -> bool:
        return "betas" not in self._rule.settings and {*_BETAS} <= {*self._rule.numbers}

    def _prepare(self, group: dict[str, Any]) -> Prepared:
        """Checks a group's settings."""
        rule = self._rule
        settings: dict[str, Any] = {name: group.get(name, rule.implied.get(name)) for name in rule.settings}
        has_betas = self._has_betas()
        if has_betas:
            betas = group["betas"]
            if not isinstance(betas, tuple | list) or len(betas) != 2:
                raise TypeError(f"{rule.name}: betas must be a pair of numbers, got {betas!r}")
            if not group.keys().isdisjoint(_BETAS):
                group["betas"] = tuple(
                    group.pop(name, beta) for name, beta in zip(_BETAS, betas, strict=True)
                )
            settings |= zip(_BETAS, group["betas"], strict=True)
        for name in OPTIMIZER_SWITCHES.keys() & group.keys() - settings.keys():  # a step would ignore these
            is_implied = rule.name in OPTIMIZER_SWITCHES[name] or (name == "betas" and has_betas)
            if bool(group[name]) != is_implied:
                raise ValueError(
                    f"{rule.name}: a param group has {name}={group[name]!r}, which it does not take"
                )
        tensors = {key: v.item() for key, v in settings.items() if type(v) in PLAIN_TENSORS}
        return rule.prepare(settings | tensors)
