"""Logits that are computed only if something other than a cross entropy reads them.

A fused head returns these. A step that the fused loss can apply itself, such as a scale, a soft cap or a
slice of the tokens, gives new deferred logits. Any other use computes them, so nothing has to be known about
the code between the head and the loss, or about the caller.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from ..torch import products
from ..torch.memory import missing_bytes
from ..torch.private import map_tensors, version_of, without_torch_function
from .forms import Op, calls, count, fallbacks, is_autocast, is_plain_float
from .probing import function_name

READ = "read"  # in a head's counts: the logits that a caller computed after the loss

# By identity, since Dynamo does not know a function's name.
_PROPERTIES = "shape", "ndim", "dtype", "device", "layout", "is_cpu", "is_cuda", "requires_grad", "grad_fn"
_METADATA = [getattr(Tensor, name).__get__ for name in _PROPERTIES]
_METADATA += [Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.register_hook]
_METADATA += [Tensor.is_floating_point, torch.is_floating_point]
_MULTIPLY = [torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__]
_DIVIDE = [torch.div, Tensor.div, Tensor.__truediv__]
_ADD = [torch.add, Tensor.add, Tensor.__add__]
_RESHAPE = [Tensor.view, Tensor.reshape]
_LOSS_OPTIONS = "ignore_index", "reduction", "label_smoothing"


class Source(NamedTuple):
    """A call of a head."""

    head: Module
    op: Op
    hidden: Tensor
    weight: Tensor
    dtype: torch.dtype  # of the product
    versions: tuple[int, ...]
    column: Tensor  # a copy of the weight's first, since a change through `.data` leaves the version

    def require_unchanged(self) -> None:
        if torch.compiler.is_compiling():
            return
        if (
            missing_bytes(self.weight)
            or self.versions not in ((), _versions(self.hidden, self.weight))
            or not torch.allclose(self.weight[:, 0], self.column, 0, 0, equal_nan=True)
        ):
            raise RuntimeError(
                "patch: with fuse_head=True the logits are computed when they are first read, and the head's "
                "weight or input has changed or been freed since the forward; read them before the backward"
            )


def _versions(*tensors: Tensor) -> tuple[int, ...]:
    if torch.compiler.is_compiling():
        return ()
    return tuple(version_of(tensor) for tensor in tensors if not tensor.is_inference())


class Expression(NamedTuple):
    """`inner * (hidden @ weight.T + bias)`, through `outer * tanh` if there is an `outer`."""

    source: Source
    hidden: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    has_grad: bool
    inner: float = 1.0
    outer: float | None = None

    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        dtype = self.source.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return self.hidden.to(dtype), self.source.weight.to(dtype), bias

    def values(self) -> Tensor:
        with torch.autocast(self.hidden.device.type, enabled=False):
            logits = products.linear(*self.operands()).to(self.dtype)
        logits = logits if self.inner == 1 else logits * self.inner
        return logits if self.outer is None else logits.tanh() * self.outer

    def loss(self, target: Tensor, **options: Any) -> Tensor:
        count(calls, self.source.head, self.source.op.__name__)
        with torch.set_grad_enabled(self.has_grad and torch.is_grad_enabled()):
            hidden, weight, bias = self.operands()
            if abs((scale := self.inner * (self.outer or 1.0)) - 1) > 1e-12:
                hidden, bias = hidden * scale, None if bias is None else bias * scale
            loss = self.source.op(hidden, weight, target, bias, softcap=self.outer or 0.0, **options)
        return loss.to(torch.float32 if is_autocast(hidden) else self.dtype)


class DeferredLogits(Tensor):
    expression: Expression
    base: "tuple[DeferredLogits, Any, tuple[Any, ...]] | None"  # of a view, and the call that made it
    computed: Tensor | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, is_compiling = kwargs or {}, torch.compiler.is_compiling()
        # Dynamo looks at the inputs of a graph from outside its own trace. That reads no values either.
        is_inspected = is_compiling and not torch.compiler.is_dynamo_compiling()
        first = args[0] if args and isinstance(args[0], DeferredLogits) else None
        if is_inspected or (first is not None and first.computed is None and func in _METADATA):
            with without_torch_function():
                return func(*args, **kwargs)
        if first is not None and _is_pending(first):
            result = _without_reading(first, func, tuple(args[1:]), kwargs)
            if result is not None:
                return result
        reader = "" if is_compiling else function_name(func)
        args, kwargs = map_tensors(DeferredLogits, lambda x: compute(x, reader), (args, kwargs))
        return func(*args, **kwargs)


def _is_pending(logits: DeferredLogits) -> bool:
    """Whether its expression is still the whole truth.

    Computed logits may have been changed in place. And if a `Function` returns logits, as DDP's does, they
    gain a gradient that their expression lacks.
    """
    if logits.computed is not None or (logits.requires_grad and not logits.expression.has_grad):
        return False
    return logits.base is None or _is_pending(logits.base[0])


def _without_reading(logits: DeferredLogits, func: Any, args: tuple[Any, ...], kwargs: Any) -> Tensor | None:
    """`func(logits, *args, **kwargs)`, if that needs no values."""
    old = logits.expression
    if func is F.cross_entropy:
        return _cross_entropy(old, *args, **kwargs)
    if func is Tensor.clone:
        return _defer(old._replace(has_grad=old.has_grad and torch.is_grad_enabled()))
    if kwargs or (old.has_grad and not torch.is_grad_enabled()):
        return None
    if func is Tensor.contiguous:
        return logits if old.hidden.is_contiguous() else _defer(old._replace(hidden=old.hidden.contiguous()))
    if func in (Tensor.float, Tensor.to):
        like = func(old.hidden.new_empty(0, dtype=old.dtype), *args)
        if like.device != old.hidden.device or like.dtype not in (old.dtype, torch.float32):
            return None
        return logits if like.dtype == old.dtype else _defer(old._replace(dtype=like.dtype))
    with torch.set_grad_enabled(old.has_grad):
        if (hidden := _viewed_hidden(old, func, args)) is not None:
            return _defer(old._replace(hidden=hidden), (logits, func, args))
        new = _after_arithmetic(old, func, args[0] if len(args) == 1 else None)
    return None if new is None else _defer(new)


def _cross_entropy(
    expression: Expression, target: Any = None, *others: Any, **keywords: Any
) -> Tensor | None:
    options = {name: keywords[name] for name in _LOSS_OPTIONS if name in keywords}
    hidden, head = expression.hidden, expression.source.head
    is_by_class = type(target) is Tensor and target.dtype == torch.int64 and target.device == hidden.device
    is_plain = not others and all(keywords[name] is None for name in keywords if name not in options)
    if not (is_by_class and is_plain and hidden.ndim == 2 and target.shape == hidden.shape[:1]):
        return None
    if not head._opkiln_defers:  # within the forward nothing has changed, and the check waits for a GPU
        expression.source.require_unchanged()
    return expression.loss(target, **options)


def _viewed_hidden(expression: Expression, func: Any, args: tuple[Any, ...]) -> Tensor | None:
    """The hidden states of a view that keeps each row of logits whole."""
    hidden = expression.hidden
    items = tuple(args[0]) if len(args) == 1 and isinstance(args[0], tuple) else args
    if func in _RESHAPE and len(items) > 1:
        leading, width, classes = items[:-1], items[-1], len(expression.source.weight)
        if width == classes or (width == -1 and math.prod(leading) == math.prod(hidden.shape[:-1])):
            return hidden.reshape(*leading, hidden.shape[-1])
    if func is Tensor.__getitem__ and all(item is ... or isinstance(item, slice) for item in items):
        reaches_rows = len(items) >= hidden.ndim or any(item is ... for item in items)
        if not reaches_rows or items[-1] == slice(None):
            return hidden[items]
    return None


def _after_arithmetic(old: Expression, func: Any, operand: Any) -> Expression | None:
    if func in _MULTIPLY + _DIVIDE and type(operand) in (int, float) and 0 < operand < math.inf:
        factor = 1 / operand if func in _DIVIDE else operand
        if old.outer is None:
            return old._replace(inner=old.inner * factor)
        return old._replace(outer=old.outer * factor)
    if func in (torch.tanh, Tensor.tanh) and old.outer is None:
        return old._replace(outer=1.0)
    if func in _ADD and old.outer is None and is_plain_float(operand) and operand.dtype != torch.float64:
        classes = len(old.source.weight)
        if 0 < operand.ndim <= old.hidden.ndim and operand.shape[-1] == operand.numel() == classes:
            bias = operand.reshape(classes) / old.inner + (0 if old.bias is None else old.bias)
            return old._replace(bias=bias, dtype=torch.promote_types(old.dtype, operand.dtype))
    return None


def defer(head: Module, op: Op, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> DeferredLogits:
    """What a linear head would return."""
    dtype = torch.get_autocast_dtype(hidden.device.type) if is_autocast(hidden) else hidden.dtype
    if getattr(head, "_is_fsdp_managed_module", False):
        weight = weight.clone()  # FSDP may free it as soon as the forward ends
    source = Source(head, op, hidden, weight, dtype, _versions(hidden, weight), weight.detach()[:, 0].clone())
    bias = None if bias is None else bias.clone()  # it may change before the logits are read
    return _defer(Expression(source, hidden, bias, dtype, torch.is_grad_enabled()))


def _defer(expression: Expression, base: Any = None) -> DeferredLogits:
    if expression.has_grad and not torch.compiler.is_compiling():
        operands = expression.hidden, expression.source.weight, expression.bias
        placeholder = _Placeholder.apply(expression, *operands)  # type: ignore[no-untyped-call]
    else:  # a compiled backward would make zeros for a placeholder's gradient
        placeholder = _not_a_number(expression)
    logits: DeferredLogits = placeholder.as_subclass(DeferredLogits)
    logits.expression, logits.base, logits.computed = expression, base, None
    return logits


def _not_a_number(expression: Expression) -> Tensor:
    """What code that bypasses `__torch_function__` reads."""
    hidden = expression.hidden
    value = hidden.new_full((), math.nan, dtype=expression.dtype)
    return value.expand(*hidden.shape[:-1], len(expression.source.weight))


def compute(logits: DeferredLogits, reader: str) -> Tensor:
    """The values, with the gradient that they would have had, whatever the reader's mode."""
    if logits.computed is None:
        expression, head = logits.expression, logits.expression.source.head
        is_linked = logits.requires_grad
        with torch.inference_mode(False), torch.set_grad_enabled(is_linked or expression.has_grad):
            if logits.base is not None:
                base, func, args = logits.base
                logits.computed = func(compute(base, reader), *args)
                return logits.computed
            if head._opkiln_defers:
                count(fallbacks, head, f"the model reads the logits with {reader}")
            else:
                expression.source.require_unchanged()
                count(calls, head, READ)
            logits.computed = _Read.apply(logits) if is_linked else expression.values()  # type: ignore[no-untyped-call]
    return logits.computed


class _Placeholder(torch.autograd.Function):
    """Gives deferred logits their gradient. DDP, FSDP and other `Function`s use that without a read."""

    @staticmethod
    def forward(ctx: Any, expression: Expression, *operands: Tensor | None) -> Tensor:
        ctx.expression = expression
        ctx.set_materialize_grads(False)
        return _not_a_number(expression)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        expression: Expression = ctx.expression
        expression.source.require_unchanged()
        if (outer := expression.outer) is not None:
            grad = grad * (outer - expression.values().square() / outer)
        hidden, weight, _ = expression.operands()
        grad = (grad if expression.inner == 1 else grad * expression.inner).to(weight.dtype)
        rows, (_, wants_hidden, wants_weight, wants_bias) = (
            grad.reshape(-1, len(weight)),
            ctx.needs_input_grad,
        )
        return (
            None,
            products.linear(grad, weight.T) if wants_hidden else None,
            products.linear(rows.T, hidden.reshape(len(rows), weight.shape[1]).T) if wants_weight else None,
            rows.sum(0) if wants_bias else None,
        )


class _Read(torch.autograd.Function):
    """The values of deferred logits. Their gradient goes to the placeholder."""

    @staticmethod
    def forward(ctx: Any, logits: DeferredLogits) -> Tensor:
        return logits.expression.values().detach()  # autograd forbids changing a returned view in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
