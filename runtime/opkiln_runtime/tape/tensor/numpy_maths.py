"""NumPy's statistics, norms and special functions, written on Tensors."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.spec import dtypes
from ...core.spec.hints import Axes, DTypeLike, Operand
from ..array_ops import rearranging
from ..array_ops.joining import to_tensors
from ..array_ops.structure import check_axis
from ..autograd.traced import Traced

Tensor = Any  # the generated class, which the runtime cannot import


def widened(function: Callable[..., Tensor], operands: int = 1) -> Callable[..., Tensor]:
    """Gives `function` its first arguments as float32 or float64 Tensors, and rounds its result once."""

    @functools.wraps(function)
    def run(*args: Any, **options: Any) -> Tensor:
        tensors = to_tensors(*args[:operands])
        dtype = dtypes.promote(x.dtype for x in tensors)
        wide = [cast(x, dtypes.arithmetic(dtype)) for x in tensors]
        return cast(function(*wide, *args[operands:], **options), dtype)

    return run


def cast(a: Tensor, dtype: DTypeLike) -> Tensor:
    return a if dtype is None or a.dtype == dtype else a.astype(dtype)


def _axes(a: Tensor, axis: Axes) -> tuple[int, ...]:
    return np.lib.array_utils.normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)


def _reduce(function: Callable[[Tensor], Tensor], a: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """`function` reduces the first axis, into which all the reduced ones are merged."""
    axes = _axes(a, axis)
    moved = np.moveaxis(a, axes, range(len(axes)))
    result = function(moved.reshape(math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :]))
    return np.expand_dims(result, axes) if keepdims else result


def _along(op: str, a: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """No axis means the flattened array."""
    return (a.ravel(), 0) if axis is None else (a, check_axis(op, axis, a.ndim))


def _root(total: Tensor, order: float = 2) -> Tensor:
    """At 0, the derivative is 0, as in PyTorch."""
    is_zero = total == 0
    safe = np.where(is_zero, 1, total)
    return np.where(is_zero, 0 if order > 0 else np.inf, np.sqrt(safe) if order == 2 else safe ** (1 / order))


def var(a: Tensor, axis: Axes, ddof: float, keepdims: bool) -> Tensor:
    deviations, count = a - a.mean(axis, True), math.prod(a.shape[i] for i in _axes(a, axis))
    return (deviations * deviations).sum(axis, keepdims) / max(count - ddof, 0)


def std(a: Tensor, axis: Axes, ddof: float, keepdims: bool) -> Tensor:
    return _root(var(a, axis, ddof, keepdims))


def prod(a: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    def in_pairs(rows: Tensor) -> Tensor:  # with no division, so derivatives are right at a zero
        while len(rows) > 1:
            pairs = rows[:-1:2] * rows[1::2]
            rows = np.concatenate([pairs, rows[-1:]]) if len(rows) % 2 else pairs
        return rows.sum(0) if len(rows) else rows.sum(0) + 1

    return _reduce(in_pairs, a, axis, keepdims)


def cumsum(a: Tensor, axis: int | None) -> Tensor:
    total = rearranging.cumsum(*_along("cumsum", a, axis))
    return cast(total, a.dtype) if dtypes.is_float(a.dtype) else total


def accumulate(function: Callable[[Tensor, Tensor], Tensor], a: Tensor, axis: int | None) -> Tensor:
    """The running results of an associative function, in a logarithmic number of steps."""
    a, axis = _along("accumulate", a, axis)
    rows, step = +a.swapaxes(0, axis), 1
    while step < len(rows):
        rows, step = np.concatenate([rows[:step], function(rows[:-step], rows[step:])]), 2 * step
    return rows.swapaxes(0, axis)


def diff(a: Tensor, n: int = 1, axis: int = -1, prepend: Operand = None, append: Operand = None) -> Tensor:
    if n < 0:
        raise ValueError(f"diff: n must be at least 0, got {n}")
    axis = check_axis("diff", axis, a.ndim)
    if n and not (prepend is None and append is None):
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = to_tensors(*(part for part in (prepend, a, append) if part is not None))
        a = np.concatenate([part if part.ndim else np.broadcast_to(part, edge) for part in parts], axis)
    leading = [slice(None)] * axis
    for _ in range(n):
        a = a[*leading, 1:] - a[*leading, :-1]
    return a


def sort(a: Tensor, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
    """Always stable, so that ties get the same gradients on every device."""
    a, axis = _along("sort", a, axis)
    keys = cast(a.detach(), dtypes.arithmetic(a.dtype)) if dtypes.is_float(a.dtype) else a
    return np.take_along_axis(a, np.argsort(keys, axis, kind="stable"), axis)


def quantile(a: Tensor, q: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    if np.ndim(q):
        return np.stack([quantile(a, each, axis, keepdims=keepdims) for each in q])
    if isinstance(q, Traced) or not 0 <= q <= 1:
        raise ValueError(f"quantile: q must be a plain number from 0 to 1, got {q}")

    def interpolate(rows: Tensor) -> Tensor:
        rows, (index, weight) = sort(rows, 0), divmod(float(q) * (len(rows) - 1), 1)
        low = rows[int(index)]
        value = (1 - weight) * low + weight * rows[int(index) + 1] if weight else low
        return np.where(np.isnan(rows[-1]), np.nan, value)

    return _reduce(interpolate, a, axis, keepdims)


def average(a: Operand, axis: Axes = None, weights: Operand = None, *, keepdims: bool = False) -> Tensor:
    if weights is None:
        return a.mean(axis, keepdims)
    a, weights = to_tensors(a, weights)
    if weights.shape != a.shape:
        if not isinstance(axis, int) or weights.shape != (a.shape[axis],):
            raise ValueError(
                f"average: weights must have shape {a.shape} or lie along axis, got {weights.shape}"
            )
        weights = np.moveaxis(weights.reshape(-1, *[1] * (a.ndim - 1)), 0, axis)
    return (a * weights).sum(axis, keepdims) / weights.sum(axis, keepdims)


def cov(m: Tensor, *, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Tensor:
    rows = np.atleast_2d(m if rowvar else m.T)
    rows = rows - rows.mean(1, keepdims=True)
    return (rows @ rows.T / (rows.shape[1] - (int(not bias) if ddof is None else ddof))).squeeze()


def trapezoid(y: Operand, x: Operand = None, dx: Operand = 1.0, axis: int = -1) -> Tensor:
    y, dx = to_tensors(y, dx if x is None else np.diff(np.moveaxis(x, axis, -1) if np.ndim(x) > 1 else x))
    y = np.moveaxis(y, axis, -1)
    return (dx * (y[..., 1:] + y[..., :-1])).sum(-1) / 2


def norm(x: Tensor, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    axes = _axes(x, axis)
    if ord is None or (ord == "fro" and len(axes) == 2):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1 and not isinstance(ord, str):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) == 2 and ord in (1, -1, np.inf, -np.inf):
        sums = abs(x).sum(axes[0] if ord in (1, -1) else axes[1], True)
        return sums.max(axes, keepdims) if ord in (1, np.inf) else sums.min(axes, keepdims)
    if len(axes) == 2 and ord in (2, -2, "nuc"):
        raise TypeError(f"np.linalg.norm: ord={ord!r} needs an SVD; wrap it with opkiln.custom_gradient")
    raise ValueError(f"np.linalg.norm: there is no norm with ord={ord!r} over {len(axes)} axes")


def vector_norm(x: Tensor, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    if ord in (np.inf, -np.inf):
        return abs(x).max(axis, keepdims) if ord > 0 else abs(x).min(axis, keepdims)
    if ord in (0, 1):
        return (abs(x) if ord else abs(np.sign(x))).sum(axis, keepdims)
    return _root((x * x if ord == 2 else abs(x) ** ord).sum(axis, keepdims), ord)


def hypot(a: Tensor, b: Tensor) -> Tensor:
    larger = np.maximum(abs(a), abs(b)).detach()
    scale = np.where(larger > 0, larger, 1)  # so that the squares do not overflow
    return np.where(
        np.isinf(a) | np.isinf(b), np.inf, scale * _root(np.square(a / scale) + np.square(b / scale))
    )


def logit(p: Tensor) -> Tensor:
    is_central = abs(p - 0.5) < 0.25  # where the two logarithms would cancel
    return np.where(is_central, 2 * np.arctanh(np.where(is_central, 2 * p - 1, 0)), np.log(p) - np.log1p(-p))
