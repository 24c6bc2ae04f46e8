"""`h += x` while a tape records it: each Tensor over h's memory gets the new values and their history."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from ...core.dispatch import guards
from ...core.dispatch.arrays import (
    address_of,
    assign,
    device_context,
    device_of,
    extent,
    is_array,
    namespace,
    overlap,
)
from ...core.spec.buffers import is_broadcast
from ...core.spec.hints import Array
from ..array_ops.joining import concatenate
from ..array_ops.structure import reshape
from ..autograd import aliases, trees
from ..autograd.traced import Leaf, Traced, data_of, stands_for_numpy


class _Ambiguous:
    """The data of a Tensor whose value depends on whether NumPy would have had a scalar. Any use raises."""

    def __getattribute__(self, name: str) -> NoReturn:
        raise ValueError(
            "grad: this number was updated in place under another name, which changes an array but not a "
            "NumPy or Python scalar; write t = t + ... instead of t += ..."
        )


def check(op: str, tensor: Traced) -> None:
    """Refuses an update that cannot be recorded."""
    data, is_source, uses = tensor._data, type(tensor._key) is Leaf, 0
    if hasattr(tensor, "_views"):
        is_source |= any(type(t._key) is Leaf and overlap(t._data, data) for t in aliases.others(tensor))
        uses = sum(_overlap(data_of(leaf), data) for _, leaf in trees.items(tensor._views.memory.arguments))
    if is_source:
        problem = "a source of gradients, or a view of one"
    elif is_broadcast(data.shape, data.strides):
        problem = "a broadcast view"
    elif uses > 1:
        problem = "an argument that shares memory with another"
    else:
        return
    instead = f"t {op[:-1]} ..." if op.endswith("=") else f"np.{op}(t)"
    raise TypeError(f"{op}: a tape cannot record this on {problem}; write t = {instead} instead")


def update(tensor: Traced, result: Traced) -> Traced:
    """Gives `tensor` the values and the history of `result`. Returns what the updated name is bound to."""
    if may_be_scalar(tensor):
        tensor._data = _Ambiguous()
        return result
    others, is_argument = [], False
    if hasattr(tensor, "_views") or not tensor._data.ndim:  # rank 0 here is an array, and _views marks that
        memory, others = aliases.views_of(tensor).memory, aliases.others(tensor)
        is_argument, memory.arguments = memory.arguments is not None, None
        _update_histories(tensor, others, result)
    if not (is_argument or guards.may_be_saved(tensor._data)):
        assign(tensor._data, result._data)
    elif others:
        _move([tensor, *others])
        assign(tensor._data, result._data)
    else:
        tensor._data = result._data
    tensor._key = result._key
    return tensor


def may_be_scalar(tensor: Traced) -> bool:
    """Whether, without `grad`, the function may have an immutable scalar here, such as `x.sum()`."""
    if tensor._data.ndim or tensor._key is None or hasattr(tensor, "_views"):
        return False
    return isinstance(tensor._data, np.ndarray) and stands_for_numpy()


def _overlap(value: Any, array: Array) -> bool:
    return is_array(value) and device_of(value) == device_of(array) and overlap(value, array)


def _update_histories(tensor: Traced, others: Sequence[Traced], result: Traced) -> None:
    """Records each of the others as taking the elements of `result` where it overlaps `tensor`."""
    written, xp = tensor._data, namespace(tensor._data)
    changed = [
        alias
        for alias in others
        if (alias._key is not None or alias._views is tensor._views)  # a detached Tensor stays a constant
        and alias._data.dtype == written.dtype
        and overlap(alias._data, written)
    ]
    if not changed:
        return
    flat = reshape(result, (-1,))
    *indices, written_index = _same_layout([*(alias._data for alias in changed), written], np.dtype(np.int64))
    with device_context(written):
        for index in indices:
            index[...] = -1
        written_index[...] = xp.arange(flat.size).reshape(written.shape)
        for alias, index in zip(changed, indices, strict=True):
            source = flat
            if (index < 0).any():
                source = concatenate([flat, reshape(alias, (-1,))])
                index = xp.where(index < 0, xp.arange(flat.size, source.size).reshape(index.shape), index)
            alias._key = source[index]._key


def _move(tensors: Sequence[Traced]) -> None:
    """Gives the Tensors a copy of the memory that they share."""
    for tensor, copy in zip(tensors, _same_layout([tensor._data for tensor in tensors]), strict=True):
        assign(copy, tensor._data)
        tensor._data = copy


def _same_layout(arrays: Sequence[Array], dtype: np.dtype[Any] | None = None) -> list[Array]:
    """Empty arrays that overlap each other as these do. With `dtype`, these must have one itemsize."""
    xp, scale = namespace(*arrays), dtype.itemsize // arrays[0].itemsize if dtype else 1
    bounds = [bound for array in arrays if array.size for bound in extent(array)]
    low, high = min(bounds, default=0), max(bounds, default=0)
    with device_context(arrays[0]):
        memory = xp.empty((high - low) * scale, np.uint8)

    def relocated(array: Array) -> Array:
        offset = (address_of(array) - low) * scale if array.size else 0
        start = (memory, offset) if xp is np else (memory.data + offset,)
        return xp.ndarray(array.shape, dtype or array.dtype, *start, tuple(scale * s for s in array.strides))

    return list(map(relocated, arrays))
