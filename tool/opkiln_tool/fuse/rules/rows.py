"""Reductions, norms, losses and gathers, each in its stable form."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..axes import flat, holds, identify, resolved, size_of
from ..nodes import Along, Leaf, Product, Value, row_steps
from ..origins import FuseError
from ..values import along, array_of, filled, fits_float32, leaf, literal, number, spread, step
from .elementwise import cast
from .views import reshaped

_NORMALISED = "(a - mean(a)) * rsqrt(var(a) + b)"
_CORRECTED = "var(a) * (len(a) / maximum(len(a) - b, 0))"
# What a step along a row comes to where the row is one element. Any other gives the element itself.
_OF_ONE_ELEMENT = {
    "softmax(a)": "exp(a - a)",
    "log_softmax(a)": "a - a",
    "var(a)": "(a - a) ** 2",
    _CORRECTED: "(a - a) ** 2 / maximum(1 - b, 0)",
    _NORMALISED: "(a - a) * rsqrt(b)",
    "argmax(a)": "a < a",
    "argmin(a)": "a < a",
}
_NO_REDUCTION, _MEAN = 0, 1  # ATen's codes


def _dims(x: Value, dims: int | Sequence[int] | None) -> list[int]:
    listed = [dims] if isinstance(dims, int) else dims or range(len(x.dims))
    rank = max(len(x.dims), 1)
    for index in listed:
        if not -rank <= index < rank:  # a softmax of fake tensors does not check
            raise IndexError(f"dim must be from {-rank} to {rank - 1}, got {index}")
    return [index % rank for index in listed if x.dims]


def _row_step(
    form: str, x: Value, dims: Sequence[int], *more: Any, keeps: bool = False, **fields: Any
) -> Value:
    if not any(x.dims[index] for index in dims):
        return step(_OF_ONE_ELEMENT.get(form, "a"), x, *more, dtype=fields.get("dtype"))
    if form in ("sum(a)", "mean(a)", "max(a)", "min(a)") and (inner := _inner_row(x, dims)):
        x = _row_step(form, x, inner)
    if form in ("sum(a)", "mean(a)") and len(dims) == len(x.dims) and x.dtype.is_floating_point:
        fields["loss"] = form.removesuffix("(a)")
    if not x.dtype.is_floating_point:
        fields["needs_float64"] = not fits_float32(x) or (form == "sum(a)" and x.node.dtype != torch.bool)
    return along(form, x, dims, *more, keeps=keeps, **fields)


def _inner_row(x: Value, dims: Sequence[int]) -> list[int]:
    """Those of the dims that an earlier step runs along, if there are others too. They are reduced first."""
    rows = {axis for node in row_steps([x.node]) for axis in resolved(node.target)}
    inner = [index for index in dims if x.dims[index] and rows.issuperset(resolved(x.dims[index]))]
    return inner if any(x.dims[index] for index in dims if index not in inner) else []


def _result(like: torch.Tensor, value: Value) -> Value:
    """With or without the dims that were reduced, as `like` has them."""
    return replace(reshaped(value, like.shape), dtype=like.dtype)


def _reduce(form: str, like: torch.Tensor, x: Value, dims: Any = None, *options: Any) -> Value:
    dims = None if isinstance(dims, torch.dtype) else dims
    return _result(like, _row_step(form, cast(like, x), _dims(x, dims)))


def _truth(form: str, like: torch.Tensor, x: Value, dims: Any = None, keepdim: bool = False) -> Value:
    flags = step("a != 0", x, dtype=torch.bool)
    return _result(like, flags if dims == [] else _row_step(form, flags, _dims(x, dims)))


def _position(form: str, like: torch.Tensor, x: Value, dim: int | None, keepdim: bool) -> Value:
    return _result(like, _row_step(form, x, _dims(x, dim), dtype=torch.int64))


def _extreme(name: str, like: Any, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    """With a dim, the first extreme element gets all of the gradient."""
    if dim is None:
        return _reduce(f"{name}(a)", like, x)
    values = _row_step(f"pick(a, arg{name}(a))", x, _dims(x, dim))
    return _result(like[0], values), _position(f"arg{name}(a)", like[1], x, dim, keepdim)


def _variance(x: Value, dims: Sequence[int], correction: Any) -> Value:
    correction = 1 if correction is None else correction
    if type(correction) in (int, float) and correction == 0:
        return _row_step("var(a)", x, dims)
    return _row_step(_CORRECTED, x, dims, number(correction, "correction"))


def _root(squares: Value) -> Value:
    """The square root of a sum of squares, whose gradient PyTorch takes to be 0 at 0."""
    return step("where(a == 0, 0, sqrt(a))", squares)


def _dispersion(is_std: bool, like: Any, x: Value, dims: Any, correction: Any, keepdim: bool) -> Any:
    variance = _variance(x, _dims(x, dims), correction)
    result = _root(variance) if is_std else variance
    if isinstance(like, torch.Tensor):
        return _result(like, result)
    return _result(like[0], result), _reduce("mean(a)", like[1], x, dims)


def _norm(like: torch.Tensor, x: Value, order: Any, dims: Any, *options: Any) -> Value:
    x, order = cast(like, x), float(order)
    if order in (0, 1, 2):
        terms = step(["abs(sign(a))", "abs(a)", "a * a"][int(order)], x)
        total = _reduce("sum(a)", like, terms, dims)
        return _root(total) if order == 2 else total
    if math.isinf(order):
        return _reduce("max(a)" if order > 0 else "min(a)", like, step("abs(a)", x), dims)
    total = _reduce(
        "sum(a)",
        like,
        step("where(a == 0, c, abs(a) ** b)", x, order, literal(0 if order > 0 else math.inf)),
        dims,
    )
    return step("where(a == 0, 0, a ** (1 / b))" if order > 0 else "a ** (1 / b)", total, order)


def _softmax(form: str, like: torch.Tensor, x: Value, dim: int, half_to_float: bool) -> Value:
    return _row_step(form, cast(like, x), _dims(x, dim), keeps=True)


def _normalised(x: Value, dims: Sequence[int], eps: float) -> Value:
    return _row_step(
        _NORMALISED, x, dims, number(eps, "eps"), keeps=True, last_axis_form="layer_norm(a, eps=b)"
    )


def _affine(results: Any, y: Value, weight: Value | None, bias: Value | None, shape: Any = None) -> list[Any]:
    """A norm's results. The statistics after the first are only for PyTorch's own backward."""
    for form, operand in (("a * b", weight), ("a + b", bias)):
        if operand is not None:
            y = step(form, y, operand if shape is None else reshaped(operand, shape))
    return [_result(results[0], y), *[None] * (len(results) - 1)]


def _per_channel(x: Value) -> list[Any]:
    return [x.shape[1], *[1] * (len(x.dims) - 2)]


def _layer_norm(results: Any, x: Value, shape: Any, weight: Any, bias: Any, eps: float) -> list[Any]:
    return _affine(results, _normalised(x, _dims(x, range(-len(shape), 0)), eps), weight, bias)


def _group_norm(results: Any, x: Value, weight: Any, bias: Any, *rest: Any) -> list[Any]:
    batch, channels, _, groups, eps = rest
    grouped = reshaped(x, [batch, groups, channels // groups, *x.shape[2:]])
    y = reshaped(_normalised(grouped, range(2, len(grouped.dims)), eps), x.shape)
    return _affine(results, y, weight, bias, _per_channel(x))


def _batch_norm(results: Any, x: Value, weight: Any, bias: Any, *rest: Any) -> list[Any]:
    """Its overloads have running statistics, a flag for training, or both."""
    running = [reshaped(value, _per_channel(x)) for value in rest if isinstance(value, Value)]
    if not any(value is True for value in rest):
        y = step("(a - b) * rsqrt(c + d)", x, *running, number(rest[-1], "eps"))
    elif running:
        raise FuseError("in training it writes to its running statistics; call it outside")
    else:
        y = _normalised(x, [0, *range(2, len(x.dims))], rest[-1])
    return _affine(results, y, weight, bias, _per_channel(x))


def _gather(like: Any, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    dim = dim % max(len(x.dims), 1)
    if sparse_grad or len(x.dims) != len(index.dims):
        raise FuseError("its gradient is sparse, or an operand has rank 0")
    for at, (ours, theirs) in enumerate(zip(x.dims, index.dims, strict=True)):
        if at != dim:
            if not holds(size_of(ours) == size_of(theirs)):
                raise FuseError("the index is smaller than the input in another dim; slice the input first")
            identify(ours, theirs)
    if not x.dims or not x.dims[dim]:
        return x.viewed(index.dims)
    exact = not x.dtype.is_floating_point and not fits_float32(x)
    if not index.dims[dim]:
        return along("pick(a, b)", x, [dim], index, index_kind="index", needs_float64=exact)
    if len(x.dims) == 1:  # a table, from which each index picks, whatever the op's row is
        rows = x.viewed((*index.dims, *x.dims))
        return _gather(like, rows, 1, index.viewed((*index.dims, ()))).viewed(index.dims)
    is_input = isinstance(index.node, Leaf) and spread(index, [dim]) is index
    indices = index if is_input else leaf(array_of(index), index.dims)
    value = along(
        "gather(a, b)",
        x,
        [dim],
        indices,
        target=index.dims[dim],
        is_part=True,
        index_kind="indices",
        needs_float64=exact,
    )
    return value.viewed(index.dims)


def _nll_loss(results: Any, x: Value, target: Value, weight: Any, reduction: int, ignore_index: Any) -> Any:
    dim = min(1, len(x.dims) - 1)
    target = reshaped(target, [1 if at == dim else size for at, size in enumerate(x.shape)])
    ignored = step("a == b", target, number(ignore_index, "ignore_index"), dtype=torch.bool)
    picked = _gather(None, x, dim, target)
    loss = step("-a", picked)
    if isinstance(x.node, Along) and x.node.form == "log_softmax(a)" and x.node.row == flat([x.dims[dim]]):
        logits, form = replace(x, node=x.node.args[0]), "-pick(log_softmax(a), b)"
        fields: dict[str, Any] = {"last_axis_form": "cross_entropy(a, b, c)", "index_kind": "index"}
        loss = along(form, logits, [dim], target, ignored.node.args[1], **fields)
    every = range(len(x.dims))
    if weight is not None:
        classes = reshaped(weight, [size if at == dim else 1 for at, size in enumerate(x.shape)])
        weights = _gather(None, step("b", filled(x, literal(0)), classes), dim, target)
        loss = step("a * b", loss, weights)
    kept = step("where(b, 0, a)", loss, ignored)
    if reduction != _MEAN:
        total = kept if reduction == _NO_REDUCTION else _row_step("sum(a)", kept, every)
    elif weight is not None or not flat(loss.dims):
        counted = step("where(b, 0, a)", literal(1) if weight is None else weights, ignored, dtype=x.dtype)
        total = step("a / b", *(_row_step("sum(a)", terms, every) for terms in (kept, counted)))
    else:
        form, row = "sum(where(b, 0, a)) / sum(not b)", flat(loss.dims)
        total = along(form, loss, every, ignored, sources=(row, row), loss="mean")
    return _result(results[0], total), None


def _loss(form: str, like: torch.Tensor, x: Value, target: Value, reduction: int, *more: Any) -> Value:
    """One of PyTorch's elementwise losses."""
    terms = step(form, x, target, *more, dtype=like.dtype)
    if reduction == _NO_REDUCTION:
        return terms
    return _reduce("mean(a)" if reduction == _MEAN else "sum(a)", like, terms)


def _weighted(
    form: str, like: Any, x: Value, target: Value, weight: Any, reduction: int, *more: Any
) -> Value:
    terms = step(form, x, target, *more, dtype=like.dtype)
    return _loss("a" if weight is None else "a * b", like, terms, weight or terms, reduction)


def _logits_loss(like: Any, x: Value, target: Value, weight: Any, pos_weight: Any, reduction: int) -> Value:
    if pos_weight is None:
        return _weighted("binary_cross_entropy_with_logits(a, b)", like, x, target, weight, reduction)
    return _weighted(
        "c * b * softplus(-a) + (1 - b) * softplus(a)", like, x, target, weight, reduction, pos_weight
    )


def _product(like: torch.Tensor, left: Value, right: Value) -> Value:
    if not right.dims[1]:  # a dot product for each row
        return _reduce("sum(a)", like, step("a * b", left, right.viewed(right.dims[::-1])), [1])
    factors = [
        x.node if isinstance(x.node, Leaf) and x.node.dtype == x.dtype and spread(x) is x
        else leaf(array_of(x), x.dims).node
        for x in (left, right)
    ]  # fmt: skip
    dims, sources = (left.dims[0], right.dims[1]), (left.dims[1], right.dims[0])
    node = Product(
        dtype=like.dtype, form="linear(a, b)", args=tuple(factors), sources=sources, target=dims[1], dims=dims
    )
    return Value(node, dims, like.dtype, like.device)


def _addmm(like: torch.Tensor, bias: Value, left: Value, right: Value, beta: Any, alpha: Any) -> Value:
    if beta == alpha == 1:
        return step("a + b", _product(like, left, right), bias)
    return step("c * a + where(d == 0, 0, d * b)", _product(like, left, right), bias, alpha, beta)


RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(_reduce, f"{name}(a)") for name in ("sum", "mean", "logsumexp")},
    **{f"a{name}": partial(_reduce, f"{name}(a)") for name in ("max", "min")},
    **{f"arg{name}": partial(_position, f"arg{name}(a)") for name in ("max", "min")},
    **{name: partial(_extreme, name) for name in ("max", "min")},
    "any": partial(_truth, "sum(a) > 0"),
    "all": partial(_truth, "sum(not a) == 0"),
    **dict.fromkeys(["var", "var_mean"], partial(_dispersion, False)),
    **dict.fromkeys(["std", "std_mean"], partial(_dispersion, True)),
    "linalg_vector_norm": _norm,
    "_softmax": partial(_softmax, "softmax(a)"),
    "_log_softmax": partial(_softmax, "log_softmax(a)"),
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    **dict.fromkeys(["native_batch_norm", "cudnn_batch_norm", "_native_batch_norm_legit"], _batch_norm),
    "_native_batch_norm_legit_no_training": _batch_norm,
    "gather": _gather,
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], _nll_loss),
    "mse_loss": partial(_loss, "(a - b) ** 2"),
    "huber_loss": partial(_loss, "huber_loss(a, b, c)"),
    "smooth_l1_loss": partial(_loss, "where(abs(a - b) < c, 0.5 * (a - b) ** 2 / c, abs(a - b) - 0.5 * c)"),
    "soft_margin_loss": partial(_loss, "softplus(-a * b)"),
    "binary_cross_entropy_with_logits": _logits_loss,
    "binary_cross_entropy": partial(_weighted, "bounded_cross_entropy(a, b)"),
    "mm": _product,
    "addmm": _addmm,
}

# Ops that a schema gets beside those that call them.
HELPERS = {
    "bounded_cross_entropy": {
        "doc": "PyTorch's binary_cross_entropy, which bounds its logarithms and the divisor of its gradient.",
        "inputs": ["p", "target"],
        "formula": "-target * maximum(log(p), -100) - (1 - target) * maximum(log1p(-p), -100)",
        "backward": {
            "p": "grad * (p - target) / maximum(p * (1 - p), 1e-12)",
            "target": "grad * (log1p(-p) - log(p))",
        },
    }
}
