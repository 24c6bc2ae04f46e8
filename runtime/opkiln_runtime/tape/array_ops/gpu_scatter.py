"""Adds rows at an integer-array index, in a fixed order. kernels/_cuda/scatter.cu has the method."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ...core.backends.cuda import compiler, devices
from ...core.backends.cuda.steps import ceil_div
from ...core.dispatch.arrays import aligned, is_array
from ...core.spec import dtypes
from ...core.spec.dtypes import DType
from ...core.spec.hints import Array, Shape

_SOURCE = Path(__file__).parents[2] / "core" / "backends" / "kernels" / "_cuda" / "scatter.cu"
_THREADS = 256
_GROUP = 64  # as in the source
_FIRST_WAYS, _WAYS = 64, 4  # runs that one launch merges


def cubin(dtype: DType, arch: int) -> Path:
    defines = {"OK_ELEMENT": dtypes.c_name(dtype), "OK_REAL": dtypes.c_name(dtypes.arithmetic(dtype))}
    return compiler.cubin("scatter", _SOURCE, defines, arch)


def scatter_add(data: Array, shape: Shape, parts: Sequence[Any]) -> Array:
    """Zeros of `shape` in the arithmetic's precision, with `data` added at the index `parts`."""
    cupy = devices.load_cupy()
    with data.device:
        result = cupy.zeros(shape, dtypes.arithmetic(data.dtype))
        if not data.size:
            return result
        basic, indices, start = _separate(parts, len(shape), cupy)
        # Both arrays with the indexed axes first.
        target = cupy.moveaxis(result[basic], list(indices), range(len(indices)))
        index_rank = data.ndim - (target.ndim - len(indices))
        rows = cupy.moveaxis(aligned(data), range(start, start + index_rank), range(index_rank))

        # An index that is out of range wraps, as it did when CuPy read the array.
        destinations = None
        for index, size in zip(indices.values(), target.shape, strict=False):
            wrapped = index % size if isinstance(index, int) else index.astype(np.int64, copy=False) % size
            destinations = wrapped if destinations is None else destinations * size + wrapped
        items = _sorted(cupy.ascontiguousarray(destinations), cupy)
        dense = target if target.flags.c_contiguous else cupy.zeros(target.shape, result.dtype)
        _add(items, cupy.ascontiguousarray(rows), dense, math.prod(target.shape[len(indices) :]), cupy)
        if dense is not target:
            target[...] = dense
        return result


def _separate(parts: Sequence[Any], rank: int, cupy: Any) -> tuple[tuple[Any, ...], dict[int, Any], int]:
    """Splits an index into a basic index, the advanced indices by their axis in its view, and the axis of the
    result at which NumPy puts their broadcast shape."""
    plain: list[Any] = []
    for part in parts:
        if is_array(part) and part.dtype.kind == "b":
            plain += cupy.asarray(part).nonzero() if part.ndim else [bool(part)]  # a mask makes the host wait
        else:
            plain.append(cupy.asarray(part) if is_array(part) else part)
    adds_axis = [part is None or isinstance(part, bool | np.bool_) for part in plain]
    skipped = rank - sum(not adds and part is not ... for part, adds in zip(plain, adds_axis, strict=True))
    basic: list[Any] = []
    indices: dict[int, Any] = {}
    positions = []
    for position, (part, adds) in enumerate(zip(plain, adds_axis, strict=True)):
        if part is ...:
            basic += [slice(None)] * skipped
        elif part is None or isinstance(part, slice):
            basic.append(part)
        else:
            indices[len(basic)] = 0 if adds else part if is_array(part) else int(part)
            basic.append(None if adds else slice(None))
            positions.append(position)
    are_adjacent = positions[-1] - positions[0] < len(positions)
    return tuple(basic), indices, min(indices) if are_adjacent else 0


def _sorted(destinations: Array, cupy: Any) -> Array:
    """Pairs of a destination and its position, in order of both."""
    count, run, ways = destinations.size, 1, _FIRST_WAYS
    items, spare = cupy.empty((count, 2), np.int64), cupy.empty((count, 2), np.int64)
    while run == 1 or run < count:
        _launch("opkiln_merge", dtypes.FLOAT32, count, (destinations, items, spare), (count, run, ways))
        items, spare, run, ways = spare, items, run * ways, _WAYS
    return items


def _add(items: Array, rows: Array, result: Array, width: int, cupy: Any) -> None:
    count, shift = len(items), (min(width, _THREADS) - 1).bit_length()
    groups = cupy.empty((count // _GROUP, width), result.dtype)
    sizes = (count, width, shift)
    if groups.size:
        _launch("opkiln_add_groups", rows.dtype, len(groups) << shift, (items, rows, groups), sizes)
    _launch("opkiln_add_rows", rows.dtype, count << shift, (items, rows, groups, result), sizes)


def _launch(name: str, dtype: DType, threads: int, arrays: Sequence[Array], sizes: Sequence[int]) -> None:
    function = _function(name, dtype, arrays[0].device.id)
    function((ceil_div(threads, _THREADS),), (_THREADS,), (*arrays, *map(np.int64, sizes)))


@cache
def _function(name: str, dtype: DType, device: int) -> Any:
    return devices.function(cubin(dtype, devices.hardware(device).arch), name, device)
