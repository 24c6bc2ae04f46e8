"""Matrix products, which go to NumPy's and CuPy's BLAS."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...core.backends.cpu import native
from ...core.dispatch import plumbing
from ...core.dispatch.arguments import plain_operand
from ...core.dispatch.arrays import common_device, device_context, like, namespace
from ...core.jobs.space import broadcast
from ...core.spec import dtypes
from ...core.spec.description import InputSpec
from ...core.spec.hints import Array, Shape
from ..autograd.tape import record, unwrap
from ..autograd.traced import Traced, data_of, traced
from .structure import check_anomaly, reshape, sum_to

_LEFT, _RIGHT = InputSpec("a"), InputSpec("b")


def matmul(a: Any, b: Any) -> Any:
    left, right = data_of(a), data_of(b)
    if not _suit_blas(left, right):
        left, right = plain_operand("matmul", _LEFT, left), plain_operand("matmul", _RIGHT, right)
        common_device("matmul", [("a", left), ("b", right)])
        _check_shapes(np.shape(left), np.shape(right))
    result = _product(left, right)
    check_anomaly("matmul", result)
    if not (isinstance(a, Traced) or isinstance(b, Traced)):
        return result
    backward = _AS_THEY_ARE if left.ndim == right.ndim == 2 else _backward
    return _recorded(a, b, left, right, result, backward)


def _recorded(a: Any, b: Any, left: Array, right: Array, result: Array, backward: Callable[..., Any]) -> Any:
    """The result as a Tensor. `left` and `right` are the arrays of `a` and `b`."""
    cls = type(a if isinstance(a, Traced) else b)
    keys = unwrap("matmul", (a, b))[1]
    if keys is None:
        return traced(cls, result)
    # Each operand's gradient reads only the other.
    saved = [left if keys[1] else like(left), right if keys[0] else like(right)]
    backward = functools.partial(backward, _is_transposed(left), _is_transposed(right))
    return record(cls, "matmul", keys, result, saved, backward)


def _suit_blas(a: Any, b: Any) -> bool:
    """The usual case, of matrices and vectors, which needs no other check and no conversion."""
    if not (type(a) is type(b) is np.ndarray and {a.ndim, b.ndim} <= {1, 2} and a.shape[-1] == len(b)):
        return False
    return a.dtype is b.dtype and (a.dtype is dtypes.FLOAT32 or a.dtype is dtypes.FLOAT64)


def _is_transposed(array: Array) -> bool:
    return array.ndim > 1 and array.strides[-2] == array.itemsize != array.strides[-1]


def _check_shapes(a: Shape, b: Shape) -> None:
    if not (a and b):
        raise ValueError(f"matmul: a and b must have at least one axis, got shapes {a} and {b}")
    if a[-1] != b[-min(2, len(b))]:
        raise ValueError(f"matmul: a must have as many columns as b has rows, got shapes {a} and {b}")
    if broadcast(a[:-2], b[:-2]) is None:
        raise ValueError(f"matmul: the batches of a and b must broadcast together, got shapes {a} and {b}")


def _product(a: Array, b: Array) -> Array:
    if _suit_blas(a, b):
        return _blas(a, b)
    dtype = dtypes.promote([a.dtype, b.dtype])
    working = dtype if _multiplies_directly(a, b, dtype) else dtypes.arithmetic(dtype)
    a, b = (value if value.dtype == working else plumbing.convert(value, working) for value in (a, b))
    with device_context(a):
        if a.ndim > 2 and b.ndim == 2:  # one large product is faster than a batch of small ones
            rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
            result = _blas(rows, b).reshape(*a.shape[:-1], b.shape[1])
        else:
            result = _blas(a, b)
    return result if working == dtype else plumbing.convert(result, dtype)


def _multiplies_directly(a: Array, b: Array, dtype: dtypes.DType) -> bool:
    """cuBLAS multiplies half types in float32 by itself. NumPy has no BLAS for them."""
    if isinstance(a, np.ndarray):
        return False
    is_batched = b.ndim > 2 or (a.ndim > 2 and b.ndim == 1)
    if is_batched and dtype.type.__name__ == "bfloat16":  # which older versions of CuPy refuse
        return tuple(map(int, namespace(a).__version__.split(".")[:2])) >= (14, 3)
    return True


# Like every other op, a product reports an overflow or a NaN in its result and not with a warning.
@np.errstate(all="ignore")
def _blas(a: Array, b: Array) -> Array:
    if not isinstance(a, np.ndarray):
        return namespace(a).matmul(a, b)
    if b.ndim > 1 and a.nbytes * b.shape[-1] > native.POOLED_BYTES * a.shape[-1]:
        return native.pooled(np.matmul, a, b)
    if a.ndim == b.ndim == 2 and min(a.size, b.size) > 1:  # dot is faster, but skips a lone 0 * inf
        return a.dot(b)
    return np.asarray(np.matmul(a, b))


def _backward(
    a_is_transposed: bool, b_is_transposed: bool, grad: Any, wanted: Sequence[bool], a: Any, b: Any
) -> tuple[Any, Any]:
    if len(a.shape) + len(b.shape) == 3 and not wanted[len(b.shape) - 1]:  # a vector and a constant matrix
        return (None, matmul(grad, a)) if wanted[1] else (matmul(b, grad), None)
    # A vector counts as a row on the left and as a column on the right.
    a_shape = a.shape if len(a.shape) > 1 else (1, *a.shape)
    b_shape = b.shape if len(b.shape) > 1 else (*b.shape, 1)
    if len(b_shape) == 2:  # b is shared by the whole batch, so the batch folds into a's rows
        a_shape = (math.prod(a_shape[:-1]), a_shape[-1])
    batch = broadcast(a_shape[:-2], b_shape[:-2]) or ()
    grad = _shaped(grad, (*batch, a_shape[-2], b_shape[-1]))
    da = db = None
    if wanted[0]:
        da = _transposing(grad, False, _shaped(b, b_shape), True, a_is_transposed and a_shape == a.shape)
        da = _shaped(sum_to(da, a_shape), a.shape)
    if wanted[1]:
        db = _transposing(_shaped(a, a_shape), True, grad, False, b_is_transposed)
        db = _shaped(sum_to(db, b_shape), b.shape)
    return da, db


def _transposing(a: Any, swap_a: bool, b: Any, swap_b: bool, by_columns: bool) -> Any:
    """The product of matrices or their transposes, as one step on a tape.

    It is column-major if `by_columns`, so that the gradient of `x @ w.T` in w has w's layout.
    """
    left, right = data_of(a), data_of(b)
    first = left.swapaxes(-1, -2) if swap_a != by_columns else left
    second = right.swapaxes(-1, -2) if swap_b != by_columns else right
    result = _product(second, first).swapaxes(-1, -2) if by_columns else _product(first, second)
    if left is a and right is b:
        return result
    return _recorded(a, b, left, right, result, functools.partial(_matrix_backward, swap_a, swap_b))


def _matrix_backward(
    swap_a: bool,
    swap_b: bool,
    a_is_transposed: bool,
    b_is_transposed: bool,
    grad: Any,
    wanted: Sequence[bool],
    a: Any,
    b: Any,
) -> tuple[Any, Any]:
    da = db = None
    if wanted[0]:
        factors = (b, swap_b, grad, True) if swap_a else (grad, False, b, not swap_b)
        da = sum_to(_transposing(*factors, a_is_transposed), a.shape)
    if wanted[1]:
        factors = (grad, True, a, swap_a) if swap_b else (a, not swap_a, grad, False)
        db = sum_to(_transposing(*factors, b_is_transposed), b.shape)
    return da, db


_AS_THEY_ARE = functools.partial(_matrix_backward, False, False)


def _shaped(value: Any, shape: Shape) -> Any:
    return value if value.shape == shape else reshape(value, shape)
