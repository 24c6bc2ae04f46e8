"""The next-token loss of a `transformers` model, alone or fused with its head.

Such a model asks its `loss_function` property for its loss, and the subclass overrides that.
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
    form_of,
    is_autocast,
    is_hooked,
    is_plain_float,
    note_fallback,
    require_own_forward,
)
from .logits import DeferredLogits, Expression, compute, defer
from .probing import agree, probing, sample

_ARGUMENTS = [
    "logits",
    "labels",
    "vocab_size",
    "num_items_in_batch",
    "ignore_index",
    "shift_labels",
    "kwargs",
]


@dataclass(frozen=True, eq=False)
class Head(Form):
    """A linear head. It defers its logits only while the model that owns it is computing a loss."""

    def members(self, base: type[Module]) -> dict[str, object]:
        @functools.wraps(base.forward)
        def forward(module: Linear, /, *args: Any, **keywords: Any) -> Any:
            if module._opkiln_defers and len(args) == 1 and torch.is_grad_enabled():
                operands = args[0], module.weight, module.bias
                if (reason := _head_fallback_reason(*operands)) is None:
                    return _deferred(module, *operands)
                note_fallback(module, reason)
            return base.forward(module, *args, **keywords)

        return {"forward": forward, "_opkiln_defers": False}


def _deferred(head: Module, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> DeferredLogits:
    dtype = torch.get_autocast_dtype(hidden.device.type) if is_autocast(hidden) else hidden.dtype
    return defer(
        Expression(head, hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)), dtype
    )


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
class Loss(Form):
    stock: Callable[..., Tensor]

    def members(self, base: Any) -> dict[str, object]:
        names = list(inspect.signature(base.forward).parameters)
        labels_slot = names.index("labels") - 1
        get_loss_function = base.loss_function.fget

        @functools.wraps(base.forward)
        def forward(model: Any, /, *args: Any, **keywords: Any) -> Any:
            labels = args[labels_slot] if labels_slot < len(args) else keywords.get("labels")
            heads = self._fused_heads(model) if model.training and labels is not None else []
            if not heads:
                return base.forward(model, *args, **keywords)
            for head in heads:
                head._opkiln_defers = True  # type: ignore[assignment]
            try:
                return _without_deferred(base.forward(model, *args, **keywords))
            finally:
                for head in heads:
                    head._opkiln_defers = False  # type: ignore[assignment]

        def loss_function(model: Module) -> Callable[..., Tensor]:
            current = get_loss_function(model)
            return functools.partial(self._loss, model) if current is self.stock else current

        return {"forward": forward, "loss_function": property(loss_function, base.loss_function.fset)}

    def _fused_heads(self, model: Any) -> list[Module]:
        """The heads that may defer their logits in this call. An adapter's wrapper may hold several."""
        output = model.get_output_embeddings()
        modules = list(output.modules()) if isinstance(output, Module) else []
        heads = [module for module in modules if isinstance(form_of(module), Head)]
        if not heads:
            return []
        if any(is_hooked(module) for module in modules):
            reason = "it has hooks, which expect the logits"
        elif hasattr(model, "_loss_function") and model._loss_function is not self.stock:
            reason = "the model has a loss_function of its own"
        else:
            return heads
        note_fallback(heads[0], reason)
        return []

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
        if isinstance(logits, DeferredLogits) and logits.computed is not None:
            logits = logits.computed
        target = _next_tokens(labels, ignore_index) if shift_labels is None else shift_labels
        if reason := _loss_fallback_reason(logits, target, vocab_size):
            note_fallback(model, reason)
            return self.stock(
                logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs
            )
        target = target.reshape(-1).to(logits.device)
        options = {"ignore_index": ignore_index, "reduction": "mean" if num_items_in_batch is None else "sum"}
        if isinstance(logits, DeferredLogits):
            head = form_of(logits.expression.head)
            assert head is not None
            hidden, weight, bias, softcap = logits.expression.operands()
            loss = head.op(
                hidden.reshape(-1, hidden.shape[-1]), weight, target, bias, softcap=softcap, **options
            )
        else:
            loss = self.op(logits.reshape(-1, vocab_size), target, dtype=torch.float32, **options)
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(loss.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch


def _next_tokens(labels: Tensor, ignore_index: int) -> Tensor:
    return F.pad(labels, (0, 1), value=ignore_index)[..., 1:]


def _loss_fallback_reason(logits: Tensor, target: Tensor, vocab_size: int) -> str | None:
    if not (isinstance(logits, DeferredLogits) or is_plain_float(logits)):
        return f"the logits are {NOT_PLAIN}"
    if logits.dtype == torch.float64 or target.dtype != torch.int64:
        return OTHER_DTYPES
    if logits.shape[-1] != vocab_size or math.prod(logits.shape[:-1]) != target.numel():
        return "the logits have no row for each label"
    return None


def _without_deferred(output: Any) -> Any:
    """The model's output, with None for logits that were never computed."""
    if isinstance(output, DeferredLogits):
        return compute(output, "the caller")
    if type(output) is tuple:
        return tuple([item.computed if isinstance(item, DeferredLogits) else item for item in output])
    if isinstance(output, dict) and any(isinstance(item, DeferredLogits) for item in output.values()):
        return type(output)(
            **dict(zip(output.keys(), _without_deferred(tuple(output.values())), strict=True))
        )
    return output


def recognise(model: Any, ops: Ops) -> Loss | None:
    cls = type(model)
    if not isinstance(getattr(cls, "loss_function", None), property) or not hasattr(model, "generate"):
        return None
    if "labels" not in inspect.signature(cls.forward).parameters:
        return None
    if "loss_function" not in inspect.unwrap(cls.forward).__code__.co_names:
        raise Unrecognised("its forward does not call loss_function")
    return _probe(ops["cross_entropy"], model.loss_function)


@functools.cache
def _probe(op: Op, stock: Callable[..., Tensor]) -> Loss:
    # A probe cannot check another library's function, which may read any of the model's keyword arguments.
    if getattr(stock, "__module__", None) != "transformers.loss.loss_utils":
        raise Unrecognised("it has a loss_function of its own")
    if list(inspect.signature(stock).parameters) == _ARGUMENTS:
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
    """The modules that `fuse_head` swaps, in a model whose loss is swapped."""
    output = model.get_output_embeddings()
    # An adapter's wrapper may hold the head, or copies of it. If it adds to the logits, they are made.
    modules = output.modules() if isinstance(output, Module) else []
    heads = [module for module in modules if _is_head(module, getattr(output, "weight", None))]
    if not heads:
        raise Unrecognised("its head is not a plain nn.Linear")
    if not all(map(form_of, heads)):
        require_own_forward(model)  # a wrapper from before `patch` would never call the subclass's
    return heads


def _is_head(module: Module, weight: Tensor | None) -> bool:
    is_linear = type(module).forward is Linear.forward or isinstance(form_of(module), Head)
    return is_linear and isinstance(weight, Tensor) and module.weight.shape == weight.shape


@functools.cache
def head_form(op: Op) -> Head:
    return Head(op)
