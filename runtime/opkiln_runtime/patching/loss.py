"""The loss and the head of a `transformers` model.

Such a model asks its `loss_function` property for a next-token loss, and the subclass overrides that. A fused
head needs no such property: it defers its logits, and they find the cross entropy themselves.
"""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Module

from ..torch.private import forward_mode_is_active, functorch_is_active
from .forms import (
    NOT_PLAIN,
    OTHER_DTYPES,
    Form,
    Op,
    Ops,
    Unrecognised,
    calls,
    count,
    fallbacks,
    form_of,
    is_autocast,
    is_hooked,
    is_plain_float,
    require_own_forward,
)
from .logits import DeferredLogits, defer
from .probing import agree, probing, sample
from .projection import Projection, is_linear

_ARGUMENTS = "logits labels vocab_size num_items_in_batch ignore_index shift_labels kwargs"


@dataclass(frozen=True, eq=False)
class Head(Projection):
    """A linear head. It defers its logits only while the model that owns it is computing a loss."""

    @property
    def op_names(self) -> tuple[str, ...]:
        return (self.op.__name__,)

    def members(self, base: type[Module]) -> dict[str, object]:
        project: Any = super().members(base)["forward"]

        @functools.wraps(base.forward)
        def forward(module: Linear, /, *args: Any, **keywords: Any) -> Any:
            if module._opkiln_defers and len(args) == 1:
                operands = args[0], module.weight, module.bias
                if (reason := _head_fallback_reason(*operands)) is None:
                    return defer(module, self.op, *operands)
                count(fallbacks, module, reason)
            return project(module, *args, **keywords)

        return {"forward": forward, "_opkiln_defers": False}


def _head_fallback_reason(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if functorch_is_active() or forward_mode_is_active():  # the fused loss has only a first backward
        return "it is called under torch.func or in forward mode"
    for operand in [hidden, weight] if bias is None else [hidden, weight, bias]:
        if not is_plain_float(operand):
            return f"the input or a param is {NOT_PLAIN}"
        if operand.dtype == torch.float64 or not (operand.dtype == hidden.dtype or is_autocast(hidden)):
            return OTHER_DTYPES
    return None


@dataclass(frozen=True, eq=False)
class Owner(Form):
    """A model that takes labels. In a call that has them, it lets its fused heads defer their logits."""

    def members(self, base: Any) -> dict[str, object]:
        labels_slot = list(inspect.signature(base.forward).parameters).index("labels") - 1

        @functools.wraps(base.forward)
        def forward(model: Any, /, *args: Any, **keywords: Any) -> Any:
            labels = args[labels_slot] if labels_slot < len(args) else keywords.get("labels")
            heads = [] if labels is None else _heads_that_may_defer(model)
            for head in heads:
                head._opkiln_defers = True
            try:
                return base.forward(model, *args, **keywords)
            finally:
                for head in heads:
                    head._opkiln_defers = False

        return {"forward": forward}


def _heads_that_may_defer(model: Any) -> list[Any]:
    """An adapter's wrapper may hold several. One that defers already belongs to an outer model's call."""
    output = model.get_output_embeddings()
    modules = list(output.modules()) if isinstance(output, Module) else []
    heads = [module for module in modules if isinstance(form_of(module), Head) and not module._opkiln_defers]
    if heads and any(is_hooked(module) for module in modules):
        count(fallbacks, heads[0], "it has hooks, which expect the logits")
        return []
    return heads


@dataclass(frozen=True, eq=False)
class Loss(Owner):
    stock: Callable[..., Tensor]

    def members(self, base: Any) -> dict[str, object]:
        get_loss_function = base.loss_function.fget

        def loss_function(model: Module) -> Callable[..., Tensor]:
            current = get_loss_function(model)
            return functools.partial(self._loss, model) if current is self.stock else current

        return super().members(base) | {"loss_function": property(loss_function, base.loss_function.fset)}

    def _loss(
        self,
        model: Module,
        /,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: object,
    ) -> Tensor:
        arguments = labels, vocab_size, num_items_in_batch, ignore_index, shift_labels
        if isinstance(logits, DeferredLogits):
            if logits.computed is None:
                return self.stock(logits, *arguments, **kwargs)
            logits = logits.computed
        target = _next_tokens(labels, ignore_index) if shift_labels is None else shift_labels
        if reason := _loss_fallback_reason(logits, target, vocab_size):
            count(fallbacks, model, reason)
            return self.stock(logits, *arguments, **kwargs)
        count(calls, model, self.op.__name__)
        loss = self.op(
            logits.reshape(-1, vocab_size),
            target.reshape(-1).to(logits.device),
            ignore_index=ignore_index,
            reduction="mean" if num_items_in_batch is None else "sum",
            dtype=torch.float32,
        )
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(loss.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch


def _next_tokens(labels: Tensor, ignore_index: int) -> Tensor:
    return F.pad(labels, (0, 1), value=ignore_index)[..., 1:]


def _loss_fallback_reason(logits: Tensor, target: Tensor, vocab_size: int) -> str | None:
    if not is_plain_float(logits):
        return f"the logits are {NOT_PLAIN}"
    if logits.dtype == torch.float64 or target.dtype != torch.int64:
        return OTHER_DTYPES
    if logits.shape[-1] != vocab_size or math.prod(logits.shape[:-1]) != target.numel():
        return "the logits have no row for each label"
    return None


def takes_labels(model: Any) -> bool:
    """Whether it is a model of `transformers` with a head, and a loss of its own."""
    cls = type(model)
    return (
        isinstance(getattr(cls, "loss_function", None), property)
        and "labels" in inspect.signature(cls.forward).parameters
        and hasattr(model, "get_output_embeddings")
        and model.get_output_embeddings() is not None
    )


def recognise(model: Any, ops: Ops) -> Loss | None:
    if not takes_labels(model):
        return None
    if "loss_function" not in inspect.unwrap(type(model).forward).__code__.co_names:
        raise Unrecognised("it computes its loss itself")
    return _probe(ops["cross_entropy"], model.loss_function)


@functools.cache
def _probe(op: Op, stock: Callable[..., Tensor]) -> Loss:
    # A probe cannot check another library's function, which may read any of the model's keyword arguments.
    if getattr(stock, "__module__", None) != "transformers.loss.loss_utils":
        raise Unrecognised("it has a loss_function of its own")
    if " ".join(inspect.signature(stock).parameters) == _ARGUMENTS:
        with probing():
            logits, labels = 50 * sample(1, 5, 7), torch.tensor([[0, 3, -100, 6, 1]])
            losses = F.cross_entropy(logits[0], _next_tokens(labels, -100)[0], reduction="none")
            unshifted = F.cross_entropy(logits[0], labels[0].abs() % 7, ignore_index=3)
            found = [stock(logits, labels, 7), stock(logits, labels, 7, 11)]
            found.append(stock(logits, None, 7, None, 3, labels.abs() % 7))
            if agree(torch.stack(found), torch.stack([losses.sum() / 3, losses.sum() / 11, unshifted])):
                return Loss(op, stock)
    raise Unrecognised("its loss is not the cross entropy of the next token")


def heads_of(model: Any) -> list[Module]:
    """The modules that `fuse_head` swaps, in a model that takes labels."""
    output = model.get_output_embeddings()
    # An adapter's wrapper may hold the head, or copies of it. If it adds to the logits, they are made.
    modules = output.modules() if isinstance(output, Module) else []
    shape = getattr(getattr(output, "weight", None), "shape", None)
    heads = [module for module in modules if is_linear(module) and module.weight.shape == shape]
    if not heads:
        raise Unrecognised("its head is not a plain nn.Linear")
    if not all(isinstance(form_of(head), Head) for head in heads):
        require_own_forward(model)  # a wrapper from before `patch` would never call the subclass's
    return heads  # type: ignore[return-value]


@functools.cache
def fused_forms(op: Op) -> tuple[Head, Owner]:
    return Head(op), Owner(op)
