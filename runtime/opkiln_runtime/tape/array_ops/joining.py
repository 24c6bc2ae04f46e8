"""`concatenate` and `stack`."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.dispatch import plumbing
from ...core.dispatch.arguments import plain_operand
from ...core.dispatch.arrays import (
    common_device,
    device_context,
    device_of,
    full,
    is_array,
    is_cupy,
    namespace,
    to_device,
)
from ...core.spec import dtypes
from ...core.spec.description import InputSpec, kind_of
from ...core.spec.hints import Array, Operand, Shape
from ..autograd import trees
from ..autograd.traced import Traced, any_tensor, data_of, traced
from .indexing import take
from .structure import check_axis, derived


def concatenate(arrays: Sequence[Any], axis: int = 0) -> Any:
    pieces = _pieces("concatenate", arrays)
    first = pieces[0]
    if first.ndim == 0:
        raise ValueError("concatenate: arrays must have at least one axis, got shape (); use stack")
    axis = check_axis("concatenate", axis, first.ndim)
    for piece in pieces:
        if piece.ndim != first.ndim or _without(piece.shape, axis) != _without(first.shape, axis):
            raise ValueError(
                f"concatenate: shapes must agree outside axis {axis}, got {first.shape} and {piece.shape}"
            )
    edges = itertools.accumulate((piece.shape[axis] for piece in pieces), initial=0)
    return _joined("concatenate", arrays, pieces, axis, [slice(*pair) for pair in itertools.pairwise(edges)])


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    pieces = _pieces("stack", arrays)
    axis = check_axis("stack", axis, pieces[0].ndim + 1)
    for piece in pieces:
        if piece.shape != pieces[0].shape:
            raise ValueError(f"stack: shapes must be the same, got {pieces[0].shape} and {piece.shape}")
    return _joined("stack", arrays, pieces, axis, range(len(pieces)))


def to_tensors(*values: Operand) -> list[Any]:
    """The values as Tensors like the first one among them. Numbers and lists go to its device."""
    first = next(leaf for _, leaf in trees.items(values) if isinstance(leaf, Traced))

    def convert(value: Operand) -> Any:
        if isinstance(value, Traced):
            return value
        if isinstance(value, list | tuple) and any_tensor(*trees.present(value)):
            return stack([*map(convert, value)])
        if isinstance(value, np.matrix):
            raise TypeError(
                "an np.matrix means something else than a Tensor here; convert it with np.asarray"
            )
        if type(value) in (int, float):  # as in an op, a Python number widens nothing
            value = full(first._data, (), value, dtypes.promote([first._data.dtype]))
        elif not is_array(value):
            value = to_device(np.asarray(value), device_of(first._data))
        return traced(type(first), plain_operand("NumPy on Tensors", InputSpec("an operand"), value))

    return [*map(convert, values)]


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def _pieces(op: str, arrays: Sequence[Any]) -> list[Array]:
    """The arguments as arrays of the result's dtype."""
    if not isinstance(arrays, list | tuple):
        raise TypeError(f"{op}: arrays must be a list or a tuple, got {kind_of(arrays)}")
    if not arrays:
        raise ValueError(f"{op}: arrays must hold at least one array, got none")
    given = [*map(data_of, arrays)]
    kinds = {type(value) is np.ndarray and value.dtype for value in given}
    if len(kinds) == 1 and kinds <= {dtypes.FLOAT32, dtypes.FLOAT64}:  # the usual case needs no other check
        return given
    on_gpu = any(map(is_cupy, given))
    named = {f"arrays[{index}]": value for index, value in enumerate(given)}
    named = {name: plain_operand(op, InputSpec(name), value, on_gpu) for name, value in named.items()}
    common_device(op, named.items())
    present = list(filter(is_array, named.values()))
    dtype = dtypes.promote(piece.dtype for piece in present)
    reference = present[0] if present else np.empty(0)
    pieces = [piece if is_array(piece) else full(reference, (), piece, dtype) for piece in named.values()]
    return [piece if piece.dtype == dtype else plumbing.convert(piece, dtype) for piece in pieces]


def _joined(op: str, arrays: Sequence[Any], pieces: list[Array], axis: int, indices: Sequence[Any]) -> Any:
    """`indices` has, for each piece, its index along the result's axis."""
    leading = (slice(None),) * axis

    def backward(grad: Any, wanted: Sequence[bool]) -> list[Any]:
        pairs = zip(indices, wanted, strict=True)
        return [take(grad, (*leading, index)) if is_wanted else None for index, is_wanted in pairs]

    with device_context(pieces[0]):
        return derived(op, arrays, getattr(namespace(*pieces), op)(pieces, axis), backward)
