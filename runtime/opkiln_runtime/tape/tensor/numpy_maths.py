"""NumPy's statistics, norms and special functions, written on Tensors."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.dispatch.arrays import device_context, namespace
from ...core.spec import dtypes
from ...core.spec.hints import Axes, DTypeLike, Operand
from ..array_ops import rearranging
from ..array_ops.joining import to_tensors
from ..array_ops.structure import check_axis, derived
from ..autograd.traced import Traced, data_of, is_recorded

Tensor = Any  # the generated class, which the runtime cannot import

_STIRLING = (1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)  # from 16 on, the next term is below 2^-53


def widened(function: Callable[..., Tensor], operands: int = 1) -> Callable[..., Tensor]:
    """Gives `function` its first arguments as float32 or float64 Tensors, and rounds its result once."""

    @functools.wraps(function)
    def run(*args: Any, **options: Any) -> Tensor:
        if operands == 1 and isinstance(x := args[0], Traced) and x._data.dtype in (np.float32, np.float64):
            return function(*args, **options)
        tensors = to_tensors(*args[:operands])
        dtype = dtypes.promote(x.dtype for x in tensors)
        wide = [cast(x, dtypes.arithmetic(dtype)) for x in tensors]
        return cast(function(*wide, *args[operands:], **options), dtype)

    return run


def valued(original: Callable[..., Any], equivalent: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """NumPy's own value, with the derivatives of an equivalent whose steps round or overflow elsewhere."""

    def run(a: Tensor, *args: Any, **options: Any) -> Tensor:
        with device_context(data := data_of(a)), np.errstate(all="ignore"):
            value = namespace(data).asarray(original(data, *args, **options))
        source = equivalent(a, *args, **options) if is_recorded(a) else a
        return derived(original.__name__, [source], value, lambda grad, _: grad)

    return widened(run)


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


def extreme(name: str, a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`name` is "max" or "min". Of no elements those ops give an infinity, where NumPy raises."""
    if not a.size and not all(a.shape[each] for each in _axes(a, axis)):
        raise ValueError(f"np.{name}: the reduced axes must not be empty, got shape {a.shape}")
    return getattr(a, name)(axis, keepdims)


def _along(op: str, a: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """No axis means the flattened array."""
    return (a.ravel(), 0) if axis is None else (a, check_axis(op, axis, a.ndim))


def _root(x: Tensor, axis: Axes, keepdims: bool, order: float = 2) -> Tensor:
    """A norm. Where it is 0 its gradient is 0, as in PyTorch, and it has no second derivative."""

    def summed(x: Tensor, keepdims: bool) -> Tensor:
        return (x * x if order == 2 else abs(x) ** order).sum(axis, keepdims)

    def root(total: Tensor) -> Tensor:
        return total.sqrt() if order == 2 else total ** (1 / order)

    if x.device == "cpu" and data_of(total := summed(x, keepdims)).all():  # on a GPU, asking would wait
        return root(total)

    def backward(grad: Any, _: object, saved: Any) -> Any:
        return derived("norm", [grad, saved], data_of(grad), second_backward, [None, data_of(saved)])

    def second_backward(grad: Any, _: object, __: None, saved: Any) -> list[Any]:
        # A direction that leaves x as it is, such as that of a point's distance from itself, stays finite.
        undefined = saved * np.where(is_zero & (grad != 0), np.nan, 0)
        return [grad, undefined if isinstance(grad, Traced) else data_of(undefined)]

    total = summed(derived("norm", [x], data_of(x), backward, [data_of(x)]), True)
    is_zero = total == 0
    result = np.where(is_zero, 0 if order > 0 else np.inf, root(np.where(is_zero, 1, total)))
    return result if keepdims else result.squeeze(_axes(x, axis))


def _freedom(a: Tensor, axis: Axes, ddof: float) -> float:
    return max(math.prod(a.shape[i] for i in _axes(a, axis)) - ddof, 0)


def var(a: Tensor, axis: Axes, ddof: float, keepdims: bool) -> Tensor:
    return np.square(a - a.mean(axis, True)).sum(axis, keepdims) / _freedom(a, axis, ddof)


def std(a: Tensor, axis: Axes, ddof: float, keepdims: bool) -> Tensor:
    return _root(a - a.mean(axis, True), axis, keepdims) / math.sqrt(_freedom(a, axis, ddof))


def prod(a: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    def in_pairs(rows: Tensor) -> Tensor:  # with no division, so derivatives are right at a zero
        while len(rows) > 1:
            pairs = rows[:-1:2] * rows[1::2]
            rows = np.concatenate([pairs, rows[-1:]]) if len(rows) % 2 else pairs
        return rows.sum(0) if len(rows) else rows.sum(0) + 1

    return _reduce(in_pairs, a, axis, keepdims)


def cumsum(a: Tensor, axis: int | None) -> Tensor:
    return rearranging.cumsum(*_along("cumsum", a, axis))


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
    keys = cast(a, dtypes.arithmetic(a.dtype))
    return np.take_along_axis(a, np.argsort(keys, axis, kind="stable"), axis)


def quantile(a: Tensor, q: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    if np.ndim(q):
        return np.stack([quantile(a, each, axis, keepdims=keepdims) for each in q])
    if isinstance(q, Traced) or not 0 <= q <= 1:
        raise ValueError(f"quantile: q must be a plain number from 0 to 1, got {q}")

    def interpolate(rows: Tensor) -> Tensor:
        rows, (index, weight) = sort(rows, 0), divmod(float(q) * (len(rows) - 1), 1)
        value = rows[int(index)]
        if weight:  # a step from the nearer end is exact between equal values
            near, far = rows[int(index) : int(index) + 2][:: 1 if weight < 0.5 else -1]
            step = near + min(weight, 1 - weight) * (far - near)
            value = np.where(np.isfinite(step), step, (1 - weight) * value + weight * rows[int(index) + 1])
        return np.where(np.isnan(rows[-1]), np.nan, value)

    return _reduce(interpolate, a, axis, keepdims)


def average(a: Tensor, weights: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = _axes(a, axis)
    if weights.shape != a.shape:
        if axis is None or weights.shape != tuple(a.shape[i] for i in axes):
            raise ValueError(
                f"average: weights must have shape {a.shape} or lie along axis, got {weights.shape}"
            )
        weights = np.moveaxis(weights[..., *[None] * (a.ndim - len(axes))], range(len(axes)), axes)
    total = weights.sum(axes, keepdims)
    if (total == 0).any():
        raise ZeroDivisionError("average: weights must not sum to zero")
    return (a * weights).sum(axes, keepdims) / total


def cov(m: Tensor, *, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Tensor:
    rows = cast(np.atleast_2d(m if rowvar else m.T), dtypes.FLOAT64)  # NumPy's is float64 for any dtype
    rows = rows - rows.mean(1, keepdims=True)
    return (rows @ rows.T / _freedom(rows, 1, int(not bias) if ddof is None else ddof)).squeeze()


def trapezoid(y: Operand, x: Operand = None, dx: Operand = 1.0, axis: int = -1) -> Tensor:
    y, steps = to_tensors(y, dx if x is None else x)
    leading = [slice(None)] * check_axis("trapezoid", axis, y.ndim)
    if x is not None and steps.ndim == 1:
        steps = np.diff(steps)[:, *[None] * (y.ndim - len(leading) - 1)]
    elif x is not None:
        steps = np.diff(steps, axis=axis)
    return (steps * (y[*leading, 1:] + y[*leading, :-1]) / 2.0).sum(axis)


def norm(x: Tensor, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    axes = _axes(x, axis)
    if ord is None or (ord == "fro" and len(axes) == 2):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1 and not isinstance(ord, str):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) == 2 and ord in (1, -1, np.inf, -np.inf):
        sums = abs(x).sum(axes[0] if ord in (1, -1) else axes[1], True)
        return vector_norm(sums, axis=axes, keepdims=keepdims, ord=ord * np.inf)
    if len(axes) == 2 and ord in (2, -2, "nuc"):
        raise TypeError(f"np.linalg.norm: ord={ord!r} needs an SVD; wrap it with opkiln.custom_gradient")
    raise ValueError(f"np.linalg.norm: there is no norm with ord={ord!r} over {len(axes)} axes")


def vector_norm(x: Tensor, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    if ord == -np.inf or (ord == np.inf and x.size):
        return extreme("max" if ord > 0 else "min", abs(x), axis, keepdims=keepdims)
    if ord in (0, 1, np.inf):  # the last, of no elements, is 0
        return (abs(x) if ord else cast(x != 0, x.dtype)).sum(axis, keepdims)
    return _root(x, axis, keepdims, ord)


def hypot(a: Tensor, b: Tensor) -> Tensor:
    pair: Tensor = np.stack(np.broadcast_arrays(a, b))
    larger = abs(pair.stop_gradient()).max(0)
    scale = np.where(larger > 0, larger, 1)  # so that the squares do not overflow
    return np.where(np.isinf(pair).any(0), np.inf, scale * _root(pair / scale, 0, False))


def logit(p: Tensor) -> Tensor:
    is_central = abs(p - 0.5) < 0.25  # where the two logarithms would cancel
    return np.where(is_central, 2 * np.arctanh(np.where(is_central, 2 * p - 1, 0)), np.log(p) - np.log1p(-p))


def betaln(a: Tensor, b: Tensor) -> Tensor:
    dtype, (a, b) = a.dtype, _ordered(cast(a, dtypes.FLOAT64), cast(b, dtypes.FLOAT64))
    # At whole numbers with a <= -b < 0 two poles cancel, and a reflection gives their limit.
    a, b = _ordered(np.where(_is_pole(a) & _is_pole(a + b) & _is_pole(1 - b), 1 - a - b, a), b)
    # lgamma(b) - lgamma(a + b) cancels for a large b. In Stirling's series the large terms can be left out.
    is_large = (b >= 16) & (a + b >= 16)
    s, x = np.where(is_large, a, 1), np.where(is_large, b, 16)
    tail, shifted_tail = (np.polyval(_STIRLING, z**-2) / z for z in (x, x + s))
    series = s * (1 - np.log(x + s)) - (x - 0.5) * np.log1p(s / x) + (tail - shifted_tail)
    series = np.where(np.isinf(x) & np.isfinite(s), np.copysign(np.inf, -s), series)
    result = a.lgamma() + np.where(is_large, series, b.lgamma() - (a + b).lgamma())
    return cast(np.where((_is_pole(a) | _is_pole(b)) & (a <= b), np.inf, result), dtype)


def _ordered(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """At a tie `minimum` would share the gradient, which makes second derivatives wrong."""
    return np.where(a < b, a, b), np.where(a < b, b, a)


def _is_pole(x: Tensor) -> Tensor:
    return (x <= 0) & (np.floor(x) == x)
