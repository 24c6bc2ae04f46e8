"""Logits that are computed only if something other than the loss reads them.

A fused head returns these. They record the steps that the fused loss can apply itself: a scale, a soft cap,
a cast. Any other use computes them as the model would have, so nothing has to be known about the code
between the head and the loss.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from ..torch.private import map_tensors, without_torch_function
from .forms import note_fallback
from .probing import function_name

# By identity, since Dynamo does not know a function's name.
_METADATA = [getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")]
_METADATA += [Tensor.size, Tensor.dim]
_MULTIPLY = [torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__]
_DIVIDE = [torch.div, Tensor.div, Tensor.__truediv__]


class Expression(NamedTuple):
    """`inner * (hidden @ weight.T + bias)`, through `outer * tanh` if there is an `outer`."""

    head: Module
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    inner: float = 1.0
    outer: float | None = None
    steps: tuple[tuple[Callable[..., Tensor], tuple[float, ...]], ...] = ()  # the calls that the model made

    def after(self, func: Callable[..., Tensor], numbers: tuple[Any, ...]) -> "Expression | None":
        """The expression for `func(logits, *numbers)`, if there is one."""
        inner, outer = self.inner, self.outer
        if func in _MULTIPLY + _DIVIDE and len(numbers) == 1 and _is_factor(numbers[0]):
            factor = 1 / numbers[0] if func in _DIVIDE else numbers[0]
            inner, outer = (inner * factor, None) if outer is None else (inner, outer * factor)
        elif func in (torch.tanh, Tensor.tanh) and outer is None:
            outer = 1.0
        elif func is not Tensor.float or numbers:
            return None
        steps = (*self.steps, (func, numbers))
        return Expression(self.head, self.hidden, self.weight, self.bias, inner, outer, steps)

    def operands(self) -> tuple[Tensor, Tensor, Tensor | None, float]:
        """The hidden state, weight, bias and soft cap of `linear_cross_entropy`."""
        scale, softcap = self.inner * (self.outer or 1.0), self.outer or 0.0
        if abs(scale - 1) < 1e-12:
            return self.hidden, self.weight, self.bias, softcap
        return self.hidden * scale, self.weight, None if self.bias is None else self.bias * scale, softcap

    def compute(self) -> Tensor:
        with torch.enable_grad(), torch.autocast(self.hidden.device.type, enabled=False):
            logits = F.linear(self.hidden, self.weight, self.bias)
            for func, numbers in self.steps:
                logits = func(logits, *numbers)
        return logits


def _is_factor(number: object) -> bool:
    return type(number) in (int, float) and 0 < number < math.inf  # type: ignore[operator]


class DeferredLogits(Tensor):
    expression: Expression
    computed: Tensor | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling():
            with without_torch_function():  # Dynamo is inspecting the input of a graph, after a break
                return func(*args, **(kwargs or {}))
        if args and isinstance(first := args[0], DeferredLogits) and first.computed is None and not kwargs:
            if func in _METADATA:
                with without_torch_function():
                    return func(*args)
            is_identity = func is Tensor.contiguous or (func is Tensor.float and first.dtype == torch.float32)
            if is_identity and len(args) == 1:  # not a copy, so a change in place must reach both names
                return first
            if torch.is_grad_enabled() and (expression := first.expression.after(func, tuple(args[1:]))):
                return defer(expression, torch.float32 if func is Tensor.float else first.dtype)
        reader = "" if torch.compiler.is_compiling() else function_name(func)
        args, kwargs = map_tensors(DeferredLogits, lambda x: compute(x, reader), (args, kwargs or {}))
        return func(*args, **kwargs)


def defer(expression: Expression, dtype: torch.dtype) -> DeferredLogits:
    """Code that bypasses `__torch_function__` reads NaN, and its backward raises."""
    placeholder = torch.full((), math.nan, dtype=dtype, device=expression.hidden.device)
    if not torch.compiler.is_compiling():
        placeholder.requires_grad_().register_hook(_refuse)  # type: ignore[no-untyped-call]
    logits = placeholder.expand(*expression.hidden.shape[:-1], expression.weight.shape[0]).as_subclass(
        DeferredLogits
    )
    logits.expression, logits.computed = expression, None
    return logits


def compute(logits: DeferredLogits, reader: str) -> Tensor:
    if logits.computed is None:
        note_fallback(logits.expression.head, f"the logits are read by {reader}")
        logits.computed = logits.expression.compute()
    return logits.computed


def _refuse(grad: Tensor) -> NoReturn:
    raise RuntimeError(
        "patch: the model gives its logits to an autograd.Function or an extension, which fuse_head=True "
        "cannot follow; patch it without fuse_head"
    )
