"""A schema's optimiser as a `torch.optim.Optimizer`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import torch

from ..core.spec.buffers import is_broadcast
from ..core.spec.description import kind_of
from ..core.spec.dtypes import FLOAT_NAMES
from ..optim.options import OPTIONS, add_keywords
from ..optim.rule import Prepared, Rule
from . import private, sharding
from .layout import FLOATS, PLAIN_TENSORS
from .memory import in_memory
from .namesakes import OPTIMIZER_SWITCHES
from .updates import ParamStep, state_dtype, take_step

Params: TypeAlias = Iterable[torch.Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, torch.Tensor]]

_BETAS = ("beta1", "beta2")
_IGNORED = ("foreach", "fused")  # they choose among PyTorch's implementations


class Optimizer(torch.optim.Optimizer):
    """Each step is one fused kernel over all the params. The state of a half-precision param is float32."""

    _rule: ClassVar[Rule]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "_rule" in vars(cls) and cls._rule.is_version_1:
            defaults = {
                name: OPTIONS.get(name) for name in (*OPTIONS, *_IGNORED) if name not in cls._rule.names
            }
            add_keywords(cls, defaults, lambda self, options: vars(self).update(_options=options))

    def __init__(self, params: Params, settings: Mapping[str, Any], betas: Sequence[float] | None = None):
        defaults = dict(settings)
        if given := vars(self).pop("_options", None):
            defaults |= {name: given[name] for name in self._rule.options}
        if self._has_betas():  # PyTorch's schedulers and param groups know the two as one setting
            pair = tuple(defaults.pop(name) for name in _BETAS)
            defaults["betas"] = pair if betas is None else betas
        self._prepare(defaults)
        # torch.distributed.checkpoint looks for every key of a group, and older checkpoints lack these.
        super().__init__(params, self._rule.stated(defaults))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self._prepare(self.param_groups[-1])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    @private.disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each param that has a gradient. A step that is refused changes nothing."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            take_step(self._gather_work(), self.state)
        return loss

    def _gather_work(self) -> list[ParamStep]:
        work, first = [], 0
        for group in self.param_groups:
            prepared, numbered = self._prepare(group), enumerate(group["params"], first)
            work += [self._checked(p, number, prepared) for number, p in numbered if p.grad is not None]
            first += len(group["params"])
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
            self._require_replayable(work)
        return work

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
        """A checkpoint of this optimiser or of PyTorch's, checked, and under the schema's names."""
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
        rule, update = self._rule, prepared.update
        ours = {theirs: name for name, theirs in rule.pytorch_state.items() if theirs not in rule.arrays}
        state = {ours.get(key, key): value for key, value in saved.items() if value is not None}
        if state and not update.reads_step:  # PyTorch's SGD counts no steps
            state.setdefault("step", 0)
        if state and not {"step", *update.state} <= state.keys() <= {"step", *rule.arrays}:
            raise ValueError(
                f"{rule.name}: a param's state must hold {', '.join(['step', *update.state])}, "
                f"got {', '.join(saved)}"
            )
        return state and state | {"step": int(state["step"])}

    def _restore(self, state_dict: dict[str, Any]) -> None:
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        params = (param for group in self.param_groups for param in group["params"])
        for key, param in zip(keys, params, strict=True):
            for name, value in state_dict["state"][key].items():
                own = value if name == "step" else value.to(param.device, state_dtype(param), copy=True)
                self.state[param][name] = own

    def _require_replayable(self, work: Sequence[ParamStep]) -> None:
        name = self._rule.name
        if any(item.prepared.reads_step(item.local) for item in work):
            raise RuntimeError(
                f"{name}: a step cannot be captured in a CUDA graph, because every replay would repeat its "
                "step number; call step() after replaying the graph"
            )
        if any(
            set(item.prepared.state(item.local)).difference(self.state.get(item.param, ())) for item in work
        ):
            raise RuntimeError(
                f"{name}: a param's first step cannot be captured in a CUDA graph, because every replay "
                "would reset its state; take one step before the capture"
            )

    def _has_betas(self) -> bool:
        return "betas" not in self._rule.settings and all(name in self._rule.numbers for name in _BETAS)

    def _prepare(self, group: dict[str, Any]) -> Prepared:
        """Checks a group's settings."""
        rule = self._rule
        settings = {name: group.get(name, rule.implied.get(name)) for name in rule.settings}
        known = set(settings)
        if self._has_betas():
            betas = group["betas"]
            if not isinstance(betas, tuple | list) or len(betas) != 2:
                raise TypeError(f"{rule.name}: betas must be a pair of numbers, got {betas!r}")
            if not group.keys().isdisjoint(_BETAS):
                group["betas"] = tuple(
                    group.pop(name, beta) for name, beta in zip(_BETAS, betas, strict=True)
                )
            settings |= zip(_BETAS, group["betas"], strict=True)
            known.add("betas")
        for name, implied_by in OPTIMIZER_SWITCHES.items():  # these would be silently ignored
            if name in group and name not in known and bool(group[name]) != (rule.name in implied_by):
                raise ValueError(
                    f"{rule.name}: a param group has {name}={group[name]!r}, which it does not take"
                )
        return rule.prepare(
            {key: v.item() if isinstance(v, torch.Tensor) else v for key, v in settings.items()}
        )

    def _checked(self, param: Any, number: int, prepared: Prepared) -> ParamStep:
        name, local, grad = self._rule.name, param, param.grad
        if type(param) not in PLAIN_TENSORS:
            local, grad = sharding.local(param), sharding.local(grad, like=param)
        if type(local) not in PLAIN_TENSORS or type(grad) not in PLAIN_TENSORS or local.is_neg():
            odd = grad if type(local) in PLAIN_TENSORS else local
            raise TypeError(f"{name}: a param and its gradient must be plain tensors, got {kind_of(odd)}")
        if local.dtype not in FLOATS:
            raise TypeError(f"{name}: a param must be {FLOAT_NAMES}, got dtype {local.dtype}")
        if grad.layout is not torch.strided:
            raise TypeError(f"{name}: a gradient must be a dense tensor, got {grad.layout}")
        if not (local.is_cpu or local.is_cuda):
            raise ValueError(f"{name}: a param must be on the CPU or on CUDA, got one on {local.device}")
        if _is_expanded(local):
            raise ValueError(f"{name}: a param must have memory for each element, got an expanded tensor")
        in_memory(name, "a param", local)
        grad = in_memory(name, "a gradient", grad)
        shape, device, arrays = local.shape, local.device, self._rule.arrays
        for key, held in self.state.get(param, {}).items():
            if key not in arrays:
                continue
            value = held if local is param else sharding.local(held)
            if value.shape != shape or value.device != device:
                raise ValueError(
                    f"{name}: the state {key} must have its param's shape {tuple(shape)} on "
                    f"{device}, got shape {tuple(value.shape)} on {value.device}"
                )
            if _is_expanded(value):
                raise ValueError(
                    f"{name}: the state {key} must have memory for each element, got an expanded tensor"
                )
            in_memory(name, f"the state {key}", value)
        return ParamStep(param, number, prepared, local, grad)


def _is_expanded(tensor: torch.Tensor) -> bool:
    return not tensor.is_contiguous() and is_broadcast(tensor.shape, tensor.stride())
