"""Brings a call's arguments to their plainest form, or says what is wrong with them."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..spec import dtypes
from ..spec.buffers import ShapeDtype
from ..spec.description import InputKind, InputSpec, OpSpec, as_number, kind_of, whole_number
from ..spec.dtypes import DType
from ..spec.hints import Array
from .arrays import is_array, is_cupy


def plain_operand(op: str, read: InputSpec, value: Any, on_gpu: bool = False) -> Any:
    """An exact `ndarray` in native byte order, a CuPy array, a `ShapeDtype`, a float or None."""
    if value is None and (read.default is not None or read.optional):
        return None
    if type(value) is ShapeDtype:
        return ShapeDtype(value.shape, np.dtype(value.dtype.type))
    if type(value) in (float, int, bool) or (on_gpu and isinstance(value, np.generic)):
        if not read.kind.is_integer:
            return as_number(op, read.name, value)
        value = np.asarray(value)
    elif (
        isinstance(value, tuple)
        and read.kind is InputKind.WEIGHT
        and all(type(item) is int for item in value)
    ):
        raise TypeError(f"{op}: {read.name} must be an array, got {value}, which looks like a shape")
    elif isinstance(value, list | tuple):
        value = _from_list(op, read, value)
    elif isinstance(value, np.generic | np.ndarray) and not _is_masked(value):
        value = np.asarray(value)
    elif isinstance(value, int | float) and not read.kind.is_integer:
        return as_number(op, read.name, value)
    elif not is_cupy(value):
        raise TypeError(
            f"{op}: {read.name} must be a NumPy or CuPy array, a Tensor or a number, got {kind_of(value)}"
        )
    check_dtype(op, read, value.dtype, value.dtype)
    return value if value.dtype.isnative else value.astype(value.dtype.type)


def check_dtype(op: str, read: InputSpec, dtype: DType, shown: object) -> None:
    """`shown` is the dtype as the caller's library has it."""
    if read.kind.is_integer and dtype.kind not in "iu":
        raise TypeError(f"{op}: {read.name} must hold integer indices, got dtype {shown}")
    if not dtypes.is_loadable(dtype):
        raise TypeError(
            f"{op}: {read.name} must be {dtypes.FLOAT_NAMES}, integer or boolean, got dtype {shown}"
        )


def _is_masked(value: Any) -> bool:
    """A masked array's mask would be lost without a word."""
    return type(value) is not np.ndarray and hasattr(type(value), "mask")


def _from_list(op: str, read: InputSpec, values: Sequence[Any]) -> Array:
    try:
        array = np.array(values)
    except ValueError:
        raise ValueError(f"{op}: {read.name} must be rectangular, got lists of different lengths") from None
    if read.kind.is_integer:
        return array if array.size else array.astype(np.int64)
    return array.astype(np.float64) if dtypes.is_loadable(array.dtype) else array


def plain_outs(op: str, out: Any, count: int) -> tuple[Any, ...]:
    """An array or None for each of a kernel's results."""
    if count > 1 and not (isinstance(out, tuple | list) and len(out) == count):
        got = f"{len(out)} of them" if isinstance(out, tuple | list) else kind_of(out)
        raise TypeError(f"{op}: out must be a tuple of {count} arrays, got {got}")
    given = out if count > 1 else [out]
    outs = tuple(given)
    for array in outs:
        if array is not None and (not is_array(array) or _is_masked(array)):
            raise TypeError(f"{op}: out must be a NumPy or CuPy array or a Tensor, got {kind_of(array)}")
    return outs


def plain_options(op: OpSpec, options: Mapping[str, Any]) -> dict[str, Any]:
    """Options as Python's own ints, bools, strings and tuples, and dtypes. Plain ones do not change."""
    plain = dict(options)
    for name, value in options.items():
        if name == "axis" and value is not None:
            plain[name] = plain_axes(op.name, name, value)
        elif name == "sizes":
            plain[name] = tuple(
                whole_number(op.name, *pair) for pair in zip(op.size_params, value, strict=True)
            )
        elif name == "keepdims":
            if isinstance(value, type | np.dtype | str):  # what NumPy's methods take in that position
                raise TypeError(
                    f"{op.name}: keepdims must be a bool, got {value!r}; convert with astype instead"
                )
            plain[name] = bool(value)
        elif name == "reverse":
            plain[name] = check_flag(op.name, name, value)
        elif name == "wanted" and value is not None:
            if not isinstance(value, tuple | list):
                raise TypeError(f"{op.name}: wanted must be a tuple of bools, got {kind_of(value)}")
            plain[name] = tuple(map(bool, value))
        elif name == "reduction":
            check_reduction(op.name, value)
        elif name == "dtype" and value is not None:
            dtype = dtypes.parse(value)
            if dtype is None or not dtypes.is_float(dtype):
                raise TypeError(f"{op.name}: dtype must be {dtypes.FLOAT_NAMES}, got {value!r}")
            plain[name] = value if type(value) in (str, type) else dtype
    return plain


# Dynamo traces these, so they have tuples of types and no unions.


def check_flag(op: str, name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{op}: {name} must be True or False, got {value!r}")
    return bool(value)


def check_reduction(op: str, value: Any) -> None:
    if not (isinstance(value, str) and value in ("mean", "sum", "none")):
        raise ValueError(f"{op}: reduction must be 'mean', 'sum' or 'none', got {value!r}")


def plain_axes(op: str, name: str, value: Any, may_be_several: bool = True) -> int | tuple[int, ...]:
    several = may_be_several and isinstance(value, (tuple, list))
    axes = value if several else [value]
    if any(isinstance(a, bool) or not hasattr(a, "__index__") or getattr(a, "ndim", 0) for a in axes):
        raise TypeError(f"{op}: {name} must be an integer, got {value!r}")
    return tuple([operator.index(axis) for axis in axes]) if several else operator.index(value)
