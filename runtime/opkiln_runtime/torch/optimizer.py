"""A schema's optimiser as a `torch.optim.Optimizer`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, TypeAlias

import torch

from ..optim.rule import Rule, Update
from ..spec.description import kind_of
from ..spec.dtypes import FLOAT_NAMES
from . import private
from .launch import TensorLauncher
from .layout import ELEMENTWISE, FLOATS, PLAIN_TENSORS
from .memory import in_memory
from .namesakes import OPTIMIZER_SWITCHES

Params: TypeAlias = Iterable[torch.Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, torch.Tensor]]

_BETAS = ("beta1", "beta2")

_launcher = cache(TensorLauncher)


class Optimizer(torch.optim.Optimizer):
    """Each step is one fused kernel for each param. The state of a half-precision param is float32."""

    _rule: ClassVar[Rule]

    def __init__(self, params: Params, settings: Mapping[str, Any], betas: Sequence[float] | None = None):
        defaults = dict(settings)
        if self._has_betas():  # PyTorch's schedulers and param groups know the two as one setting
            pair = tuple(defaults.pop(name) for name in _BETAS)
            defaults["betas"] = pair if betas is None else betas
        self._rule.prepare(self._settings(defaults))
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self._rule.prepare(self._settings(self.param_groups[-1]))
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
        work = []
        is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]
        for group in self.param_groups:
            kernel, scalars = self._rule.prepare(self._settings(group))
            params = [self._checked(param) for param in group["params"] if param.grad is not None]
            if is_captured:
                self._require_replayable(kernel, params)
            work += [(param, _launcher(kernel.kernel), scalars) for param in params]
        names = self._rule.state
        for param, launcher, scalars in work:
            state = self.state[param]
            if not state:
                state["step"] = 0
                state |= {name: torch.zeros_like(param, dtype=_state_dtype(param)) for name in names}
            step = int(state["step"]) + 1
            arrays = [state[name] for name in names]
            out = (param, *arrays) if arrays else param
            launcher.run((param, param.grad, *arrays), scalars(step), out, settings=ELEMENTWISE)
            state["step"] = step
            # So that a backward which saved the param refuses to use its new value.
            torch.autograd.graph.increment_version(param)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Checks the state that the user's pre-hooks leave, and restores it before their post-hooks run."""
        loaded: dict[str, Any] = {}
        with (
            self.register_load_state_dict_pre_hook(
                lambda _, state: loaded.update(self._checked_state(state))
            ),
            self.register_load_state_dict_post_hook(lambda _: self._restore(loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _checked_state(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        names = self._rule.state
        for group in state_dict["param_groups"]:
            self._rule.prepare(self._settings({**self.defaults, **group}))
        for saved in state_dict["state"].values():
            if saved and set(saved) != {"step", *names}:
                raise ValueError(
                    f"{self._rule.name}: a param's state must hold {', '.join(['step', *names])}, "
                    f"got {', '.join(saved)}"
                )
        return state_dict

    def _restore(self, state_dict: dict[str, Any]) -> None:
        """PyTorch has rounded the state to each param's dtype, and shares what it did not convert."""
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        params = (param for group in self.param_groups for param in group["params"])
        for key, param in zip(keys, params, strict=True):
            if saved := state_dict["state"].get(key):
                for name in self._rule.state:
                    self.state[param][name] = saved[name].to(param.device, _state_dtype(param), copy=True)

    def _require_replayable(self, kernel: Update, params: Sequence[torch.Tensor]) -> None:
        name = self._rule.name
        if params and kernel.reads_step:
            raise RuntimeError(
                f"{name}: a step cannot be captured in a CUDA graph, because every replay would repeat its "
                "step number; call step() after replaying the graph"
            )
        if self._rule.state and not all(self.state.get(param) for param in params):
            raise RuntimeError(
                f"{name}: a param's first step cannot be captured in a CUDA graph, because every replay "
                "would reset its state; take one step before the capture"
            )

    def _has_betas(self) -> bool:
        own = (*self._rule.numbers, *self._rule.switches)
        return "betas" not in own and all(name in self._rule.numbers for name in _BETAS)

    def _settings(self, group: dict[str, Any]) -> dict[str, Any]:
        """A group's settings under the schema's names."""
        rule = self._rule
        settings = {name: group.get(name) for name in (*rule.numbers, *rule.switches)}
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
        return {name: v.item() if isinstance(v, torch.Tensor) else v for name, v in settings.items()}

    def _checked(self, param: Any) -> Any:
        name, grad = self._rule.name, param.grad
        if type(param) not in PLAIN_TENSORS or type(grad) not in PLAIN_TENSORS or param.is_neg():
            odd = grad if type(param) in PLAIN_TENSORS else param
            raise TypeError(f"{name}: a param and its gradient must be plain tensors, got {kind_of(odd)}")
        if param.dtype not in FLOATS:
            raise TypeError(f"{name}: a param must be {FLOAT_NAMES}, got dtype {param.dtype}")
        if grad.layout is not torch.strided:
            raise TypeError(f"{name}: a gradient must be a dense tensor, got {grad.layout}")
        if not (param.is_cpu or param.is_cuda):
            raise ValueError(f"{name}: a param must be on the CPU or on CUDA, got one on {param.device}")
        in_memory(name, "a param", param)
        in_memory(name, "a gradient", grad)
        for key, value in self.state.get(param, {}).items():
            if key not in self._rule.state:
                continue
            if value.shape != param.shape or value.device != param.device:
                raise ValueError(
                    f"{name}: the state {key} must have its param's shape {tuple(param.shape)} on "
                    f"{param.device}, got shape {tuple(value.shape)} on {value.device}"
                )
            in_memory(name, f"the state {key}", value)
        return param


def _state_dtype(param: torch.Tensor) -> torch.dtype:
    return torch.float64 if param.dtype is torch.float64 else torch.float32
