"""NumPy's and SciPy's functions that are not built-in ops, by name. Each has the original's signature."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from ...core.spec.hints import Axes, DTypeLike, Operand
from ..array_ops import joining, products, structure
from ..array_ops.joining import to_tensors
from ..array_ops.rearranging import rearranged
from ..autograd import trees
from ..autograd.traced import Traced
from . import numpy_maths as maths
from .numpy_maths import Tensor, cast, valued, widened
from .numpy_products import convolve, cross, dot, einsum, kron, tensordot

Function = Callable[..., Any]


def _rearranges(function: Function) -> Function:
    def run(a: Operand, *args: Any, out: None = None, **options: Any) -> Tensor:
        if out is not None:
            raise TypeError(f"np.{function.__name__} takes a Tensor, but not with out=")
        args, options = trees.map_leaves(_index, (args, options))
        return rearranged(function.__name__, a, lambda data: function(data, *args, **options))

    return run


def _index(value: Any) -> Any:
    return value._data if isinstance(value, Traced) and value._data.dtype.kind in "biu" else value


def _reshapes(function: Function) -> Function:
    return lambda a, *args, **options: a.reshape(function(a._data, *args, **options).shape)


def _at_least(function: Function) -> Function:
    def run(*arrays: Operand) -> Any:
        results = tuple(map(_reshapes(function), to_tensors(*arrays)))
        return results if len(results) > 1 else results[0]

    return run


def _joins(shaped: Function, axis: int) -> Function:
    def run(tup: Sequence[Operand]) -> Tensor:
        parts = [shaped(part) for part in to_tensors(*tup)]
        return joining.concatenate(parts, min(axis, parts[0].ndim - 1))

    return run


def _splits(function: Function) -> Function:
    def run(ary: Tensor, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
        leading = [slice(None)] * structure.check_axis(function.__name__, axis, ary.ndim)
        parts = function(np.arange(ary.shape[axis]), indices_or_sections)
        return [ary[*leading, slice(part[0], part[-1] + 1) if part.size else slice(0)] for part in parts]

    return run


# NumPy's fourth argument is `out`, which these do not take.
def _reduction(function: Function, default: int | None = None) -> Function:
    def run(a: Tensor, axis: Axes = default, dtype: DTypeLike = None, *, keepdims: bool = False) -> Tensor:
        return cast(function(cast(a, dtype), axis, keepdims=keepdims), dtype)

    return run


def _spread(function: Function) -> Function:
    return lambda a, axis=None, dtype=None, *, ddof=0, keepdims=False: function(
        cast(a, dtype), axis, ddof, keepdims
    )


def _scan(function: Function, default: int | None = 0) -> Function:
    def run(a: Tensor, axis: int | None = default, dtype: DTypeLike = None) -> Tensor:
        return cast(function(cast(a, dtype), axis), dtype)

    return run


def _parts(arrays: Sequence[Operand]) -> list[Operand]:
    """A list among them may hold Tensors."""
    return to_tensors(*arrays) if any(isinstance(part, list | tuple) for part in arrays) else [*arrays]


def _concatenate(arrays: Sequence[Operand], axis: int | None = 0) -> Tensor:
    if axis is None:
        return joining.concatenate([part.ravel() for part in to_tensors(*arrays)])
    return joining.concatenate(_parts(arrays), axis)


def _block(arrays: Any) -> Tensor:
    """The innermost lists join along the last axis, and each outer one along the axis before."""
    depth = np.block(trees.map_leaves(lambda _: np.empty(0), arrays)).ndim  # NumPy checks the nesting
    blocks = to_tensors(*trees.present(arrays))
    rank = max(depth, *(x.ndim for x in blocks))

    def join(part: Any, axis: int) -> Tensor:
        if not isinstance(part, list):
            return part.reshape((1,) * (rank - part.ndim) + part.shape)
        return joining.concatenate([join(inner, axis + 1) for inner in part], axis)

    return join(trees.refill(arrays, blocks), -depth) if isinstance(arrays, list) else +arrays


def _meshgrid(*xi: Operand, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    lines = np.meshgrid(*(np.empty(np.size(x)) for x in xi), indexing=indexing, sparse=True)
    return tuple(+grid for grid in _broadcast_arrays(*map(np.reshape, to_tensors(*xi), map(np.shape, lines))))


def _moveaxis(a: Tensor, source: Axes, destination: Axes) -> Tensor:
    """The shape of an empty array whose axis i has length i shows the new order."""
    return a.transpose(np.moveaxis(np.empty(range(a.ndim)), source, destination).shape)  # type: ignore[arg-type]


def _pad(array: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = None) -> Tensor:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise TypeError(f"np.pad takes a Tensor only with a mode that copies elements, got {mode!r}")
    padded = _rearranges(np.pad)(array, pad_width, mode)  # the constant is added afterwards
    if constant_values is None:
        return padded
    return padded + np.pad(np.zeros_like(array), pad_width, "constant", constant_values=constant_values)


def _clip(a: Operand, a_min: Any = ..., a_max: Any = ..., *, min: Any = None, max: Any = None) -> Tensor:
    if (a_min is ...) != (a_max is ...) or (a_min is not ... and not (min is None and max is None)):
        raise TypeError("np.clip takes either both of a_min and a_max, or min and max")
    low, high = (min, max) if a_min is ... else (a_min, a_max)
    return next(value for value in (a, low, high) if hasattr(value, "_ops"))._ops.clip(a, low, high)


def _broadcast_arrays(*args: Operand) -> tuple[Tensor, ...]:
    shape = np.broadcast_shapes(*map(np.shape, args))
    return tuple(structure.broadcast_to(x, shape) for x in to_tensors(*args))


def _outer(function: Function) -> Function:
    def run(a: Operand, b: Operand) -> Tensor:
        a, b = to_tensors(a, b)
        return function(a.reshape(*a.shape, *[1] * b.ndim), b)

    return run


def _polyval(p: Operand, x: Operand) -> Tensor:
    p, x = to_tensors(p, x)
    return functools.reduce(lambda total, coefficient: total * x + coefficient, p, np.zeros_like(x))


def _full_like(a: Tensor, fill_value: Operand, dtype: DTypeLike = None) -> Operand:
    if isinstance(fill_value, Traced):
        return structure.broadcast_to(fill_value, a.shape).astype(dtype or a.dtype)
    return np.full_like(a._data, fill_value, dtype)


def _nansum(a: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return _sum(np.where(np.isnan(a), 0, a), axis, keepdims)


def _nanmean(a: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return _nansum(a, axis, keepdims) / (~np.isnan(a)).sum(axis, keepdims)


def _sum(a: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return a.sum(axis, keepdims)


def _average(a: Operand, axis: Axes = None, weights: Operand = None, *, keepdims: bool = False) -> Tensor:
    if weights is None:
        return a.mean(axis, keepdims)
    return widened(maths.average, operands=2)(a, weights, axis, keepdims)


def _round(a: Tensor, decimals: int = 0) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return (a * scale).round() / scale if decimals > 0 else (a / scale).round() * scale


_quantile, _prod = widened(maths.quantile), valued(np.prod, maths.prod)
_cumsum = widened(maths.cumsum)
_cumprod = valued(np.cumprod, functools.partial(maths.accumulate, np.multiply))
_COPYING: list[Function] = [np.tile, np.repeat, np.roll, np.flip, np.fliplr, np.flipud, np.rot90, np.take]
_COPYING += [np.take_along_axis, np.diag, np.diagflat, np.diagonal, np.tril, np.triu, np.delete, np.resize]

FUNCTIONS: dict[str, Function] = {
    # Shapes
    **{function.__name__: _rearranges(function) for function in _COPYING},
    **{function.__name__: _reshapes(function) for function in (np.expand_dims, np.squeeze)},
    **{function.__name__: _at_least(function) for function in (np.atleast_1d, np.atleast_2d, np.atleast_3d)},
    "lib.stride_tricks.sliding_window_view": _rearranges(np.lib.stride_tricks.sliding_window_view),
    "pad": _pad,
    "reshape": lambda a, shape, order="C": a.reshape(shape, order=order),
    "ravel": lambda a, order="C": a.ravel(order),
    "transpose": lambda a, axes=None: a.transpose(axes),
    "swapaxes": lambda a, axis1, axis2: a.swapaxes(axis1, axis2),
    "matrix_transpose": lambda x: x.mT,
    "moveaxis": _moveaxis,
    "broadcast_to": lambda array, shape: structure.broadcast_to(array, np.broadcast_shapes(shape)),
    "broadcast_arrays": _broadcast_arrays,
    "astype": lambda x, dtype, copy=True: x.astype(dtype, copy=copy),
    "copy": lambda a, order="K": a.copy(order),
    "full_like": _full_like,
    # Joining and splitting
    "concatenate": _concatenate,
    "stack": lambda arrays, axis=0: joining.stack(_parts(arrays), axis),
    "append": lambda arr, values, axis=None: _concatenate(to_tensors(arr, values), axis),
    "vstack": _joins(np.atleast_2d, 0),
    "hstack": _joins(np.atleast_1d, 1),
    "dstack": _joins(np.atleast_3d, 2),
    "column_stack": _joins(lambda a: a if a.ndim > 1 else a.reshape(a.size, 1), 1),
    "block": _block,
    "meshgrid": _meshgrid,
    "split": _splits(np.split),
    "array_split": _splits(np.array_split),
    "vsplit": lambda ary, indices_or_sections: np.split(ary, indices_or_sections),
    "hsplit": lambda ary, indices_or_sections: np.split(ary, indices_or_sections, min(1, ary.ndim - 1)),
    "unstack": lambda x, axis=0: tuple(np.moveaxis(x, axis, 0)),
    # Products
    "matmul": products.matmul,
    "dot": dot,
    "tensordot": tensordot,
    "einsum": einsum,
    "inner": lambda a, b: tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0),
    "outer": lambda a, b: np.multiply.outer(*map(np.ravel, to_tensors(a, b))),
    "vdot": lambda a, b: dot(*map(np.ravel, to_tensors(a, b))),
    "kron": kron,
    "cross": cross,
    "convolve": convolve,
    "vecdot": lambda a, b: einsum("...i,...i", a, b),
    "linalg.multi_dot": lambda arrays: functools.reduce(np.dot, arrays),
    "trace": lambda a, offset=0, axis1=0, axis2=1, dtype=None: np.sum(
        a.diagonal(offset, axis1, axis2), -1, dtype
    ),
    **{
        f"{f.__name__}.outer": _outer(f)
        for f in (np.add, np.subtract, np.multiply, np.divide, np.power, np.minimum, np.maximum)
    },
    # Reductions and scans
    "sum": _reduction(_sum),
    "mean": _reduction(lambda a, axis, keepdims: a.mean(axis, keepdims)),
    "max": functools.partial(maths.extreme, "max"),
    "min": functools.partial(maths.extreme, "min"),
    "ptp": lambda a, axis=None, *, keepdims=False: np.max(a, axis, keepdims=keepdims) - a.min(axis, keepdims),
    "prod": _reduction(_prod),
    "var": _spread(widened(maths.var)),
    "std": _spread(widened(maths.std)),
    "average": _average,
    "cov": maths.cov,
    "trapezoid": maths.trapezoid,
    "nansum": _reduction(_nansum),
    "nanmean": _reduction(widened(_nanmean)),
    "linalg.norm": widened(maths.norm),
    "linalg.vector_norm": widened(maths.vector_norm),
    "sort": maths.sort,
    "quantile": _quantile,
    "percentile": lambda a, q, axis=None, *, keepdims=False: _quantile(
        a, np.divide(q, 100), axis, keepdims=keepdims
    ),
    "median": lambda a, axis=None, *, keepdims=False: _quantile(a, 0.5, axis, keepdims=keepdims),
    "cumsum": _scan(_cumsum, None),
    "cumprod": _scan(_cumprod, None),
    "diff": maths.diff,
    "add.reduce": _reduction(_sum, 0),
    "multiply.reduce": _reduction(_prod, 0),
    "maximum.reduce": lambda a, axis=0, keepdims=False: np.max(a, axis, keepdims=keepdims),
    "minimum.reduce": lambda a, axis=0, keepdims=False: np.min(a, axis, keepdims=keepdims),
    "logaddexp.reduce": lambda a, axis=0: a.ravel().logsumexp() if axis is None else a.logsumexp(axis),
    "add.accumulate": _scan(_cumsum),
    "multiply.accumulate": _scan(_cumprod),
    **{
        f"{f.__name__}.accumulate": _scan(widened(functools.partial(maths.accumulate, f)))
        for f in (np.maximum, np.minimum, np.logaddexp)
    },
    # Elementwise
    "clip": _clip,
    "round": widened(_round),
    "trunc": lambda x: np.copysign(np.floor(abs(x)), x),
    "copysign": widened(lambda x, y: np.where(np.signbit(x) == np.signbit(y), x, -x), operands=2),
    "positive": lambda x: +x,
    "conjugate": lambda x: +x,
    "real": lambda val: val,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "cbrt": valued(np.cbrt, lambda x: np.copysign(np.copysign(x, 1) ** (1 / 3), x)),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "hypot": widened(maths.hypot, operands=2),
    "logit": widened(maths.logit),
    "xlog1py": widened(
        lambda x, y: x * np.log1p(np.where((x == 0) & ((y <= -1) | np.isinf(y)), 0, y)), operands=2
    ),
    "betaln": widened(maths.betaln, operands=2),
    "entr": lambda x: np.where(x < 0, -np.inf, -x._ops.xlogy(x, x)),
    "polyval": _polyval,
}
