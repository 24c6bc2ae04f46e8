"""An optimiser's step on tensors."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from ..core.dispatch.batches import Batcher
from ..core.dispatch.launcher import Launcher
from ..core.spec import dtypes
from ..core.spec.description import kind_of
from ..optim.rule import Rule
from ..optim.step import Item, Place, State, Step, Work
from . import memory, sharding
from .launch import TensorLauncher
from .layout import FLOATS, PLAIN_TENSORS

_PARAM_BITS = 20  # of a 32-bit rounding stream id, for the param's index; the rest are for its shard


class _InPlaceLauncher(TensorLauncher):
    """Every result has an `out`, so PyTorch's rules for new tensors do not apply."""

    job = Launcher.job


def state_dtype(param: torch.Tensor) -> torch.dtype:
    return torch.float64 if param.dtype is torch.float64 else torch.float32


class TensorStep(Step):
    """An item's owner is the param, which may be a DTensor. The scaler's tensors are `GradScaler`'s."""

    batcher = staticmethod(cache(lambda kernel: Batcher(_InPlaceLauncher(kernel))))

    def __init__(self, rule: Rule, states: dict[Any, State], grad_scale: Any, found_inf: Any) -> None:
        super().__init__(rule, rule.pytorch_state, is_scaled=found_inf is not None)
        self._states, self._grad_scale, self._found_inf = states, grad_scale, found_inf
        # Set by a step that a GPU may have skipped. It takes that step's count back if so.
        self.recount: Callable[[], None] | None = None

    def gather(self, params: Sequence[Any], first: int) -> list[Item]:
        items, states, new = [], self._states, tuple.__new__
        for number, param in enumerate(params, first):
            if (grad := param.grad) is not None:
                state = states.get(param) or {}
                item = new(Item, (param, state, number, param, grad, state))
                is_plain = type(param) in PLAIN_TENSORS and type(grad) in PLAIN_TENSORS
                items.append(item if is_plain else self._on_this_rank(item))
        return items

    def _on_this_rank(self, item: Item) -> Item:
        owner, state, number, _, grad, _ = item
        param, grad = sharding.local(owner), sharding.local(grad, like=owner)
        if odd := [tensor for tensor in (param, grad) if type(tensor) not in PLAIN_TENSORS]:
            raise TypeError(
                f"{self.rule.name}: a param and its gradient must be plain tensors, got {kind_of(odd[0])}"
            )
        # Shards draw their own roundings, and replicas the same.
        shard = 0 if param is owner else sharding.shard_number(owner)
        stream = (number + (shard << _PARAM_BITS)) % 2**32
        return Item(owner, state, stream, param, grad, {key: sharding.local(x) for key, x in state.items()})

    def label(self, item: Item) -> str:
        return str(item.stream % (1 << _PARAM_BITS))

    def plain(self, item: Item) -> Item:
        op, param, grad = self.rule.name, item.param, item.grad
        if param.dtype not in FLOATS:
            raise TypeError(f"{op}: a param must be {dtypes.FLOAT_NAMES}, got dtype {param.dtype}")
        if grad.layout is not torch.strided or grad.is_nested:
            raise TypeError(f"{op}: a gradient must be a dense tensor, got {grad.layout}")
        written = {"a param": param} | {f"the state {key}": x for key, x in self.held(item).items()}
        for name, tensor in (*written.items(), ("a gradient", grad)):
            if not (tensor.is_cpu or tensor.is_cuda):
                raise ValueError(f"{op}: {name} must be on the CPU or on CUDA, got one on {tensor.device}")
            grad = memory.in_memory(op, name, tensor)
            if name in written and (grad is not tensor or tensor.layout is not torch.strided):
                raise TypeError(f"{op}: {name} must be a plain tensor, whose values are all in its memory")
        return item._replace(grad=grad)

    def allocate(self, item: Item, keys: Sequence[str]) -> None:
        for key in keys:  # the kernel replaces master weights that do not match their param
            array = torch.empty_like(item.owner, dtype=state_dtype(item.owner))
            if array.is_cpu:
                memory.with_huge_pages(sharding.local(array))
            item.state[key], item.arrays[key] = array.zero_(), sharding.local(array)
        item.arrays["step"] = item.state.setdefault("step", 0)
        self._states[item.owner] = item.state

    def place(self, array: torch.Tensor) -> Place:
        return array.get_device(), dtypes.FLOAT64 if array.dtype is torch.float64 else dtypes.FLOAT32

    def empty(self, like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(shape, dtype=state_dtype(like), device=like.device)

    def copy(self, array: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return array.to(like.device, copy=True)

    def total(self, sums: torch.Tensor, item: Item) -> torch.Tensor:
        return sharding.sum_over_shards(sums.sum(dtype=torch.float64), item.owner)

    def sharding(self, item: Item) -> object:
        return sharding.layout(item.owner)

    def is_capturing(self, work: Work) -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]

    def factor(self, limit: float | None, norm: Any) -> Any:
        if not self.is_scaled:
            return super().factor(limit, norm)
        # The scale is None if the user has unscaled the gradients.
        factor = torch.ones_like(self._found_inf) if self._grad_scale is None else self._grad_scale
        factor = factor.double().reciprocal().reshape(())
        if limit:
            factor = factor * super().factor(limit, norm.to(factor.device) * factor)
        return factor.where(self._found_inf.reshape(()) == 0, -1)

    def finish(self, items: Sequence[Item]) -> None:
        super().finish(items)
        # So that a backward which saved a param refuses to use its new value.
        shards = [item.param for item in items if item.param is not item.owner]
        torch.autograd.graph.increment_version([item.owner for item in items] + shards)
        if self.is_scaled and items and not self.is_capturing([]):
            self.recount = _Recount([item.state for item in items], self._found_inf)


class _Recount:
    """Only the device knows whether it skipped a step. The host asks when it next needs the count.

    A GPU then has a whole forward and backward in its queue, so it does not stand idle.
    """

    def __init__(self, states: list[State], found_inf: torch.Tensor) -> None:
        self._states, self._found_inf = states, found_inf.to("cpu", non_blocking=True)
        self._copied = (
            torch.cuda.current_stream(found_inf.device).record_event() if found_inf.is_cuda else None
        )
        if not self._copied:
            self()

    def __call__(self) -> None:
        if self._copied:
            self._copied.synchronize()
        states, self._states = self._states, []
        for state in states if states and self._found_inf else []:
            state["step"] -= 1
