"""NumPy's functions that only copy elements, such as `tile` and `tril`, and cumulative sums."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.backends.cpu import native
from ...core.dispatch.arrays import device_context, namespace
from ...core.spec import dtypes
from ...core.spec.hints import Array
from ..autograd.traced import data_of, is_recorded
from .indexing import scatter
from .structure import check_anomaly, derived, reshape, viewed


def rearranged(name: str, x: Any, function: Callable[[Array], Array]) -> Any:
    """`function(x)`, each element of which is an element of `x` or zero.

    Running `function` on the elements' indices shows where each came from. They count from 1, so that 0
    stands for a zero.
    """
    data = data_of(x)
    shape, size, xp = data.shape, data.size, namespace(data)
    with device_context(data):
        result, index = xp.asarray(_pooled(data, function, data)), None
        if is_recorded(x):
            index = xp.asarray(_pooled(data, lambda: function(xp.arange(1, size + 1).reshape(shape))))

    def backward(grad: Any, _: object) -> Any:
        return reshape(scatter((size + 1,), [(grad, (index,))])[1:], shape)

    return viewed(name, x, result, backward)


def cumsum(x: Any, axis: int) -> Any:
    """The sums are left in the arithmetic's precision."""
    data, reverse = data_of(x), (*[slice(None)] * axis, slice(None, None, -1))
    with device_context(data), np.errstate(all="ignore"):
        result = _pooled(data, data.cumsum, axis, dtypes.arithmetic(data.dtype))
    check_anomaly("cumsum", result)
    return derived("cumsum", [x], result, lambda grad, _: cumsum(grad[reverse], axis)[reverse])


def _pooled(data: Array, function: Callable[..., Array], *arguments: Any) -> Array:
    """Fresh pages would cost more than the work on them."""
    return native.pooled(function, *arguments) if data.nbytes >= native.POOLED_BYTES else function(*arguments)
