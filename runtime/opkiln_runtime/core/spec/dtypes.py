"""The element types, and how they combine."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
FLOAT_NAMES = "float16, bfloat16, float32 or float64"

# By the scalar type's name, so that ml_dtypes is imported only by those who use bfloat16.
_FLOATS = {"float16": "f16", "bfloat16": "bf16", "float32": "float", "float64": "double"}
_FLOAT8 = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}  # these are read and written, like integers


def is_float(dtype: DType) -> bool:
    return dtype.type.__name__ in _FLOATS


def is_float8(dtype: DType) -> bool:
    return dtype.type.__name__ in _FLOAT8


def is_loadable(dtype: DType) -> bool:
    return dtype.kind in "biu" or is_float(dtype) or is_float8(dtype)


def c_name(dtype: DType) -> str:
    """What kernels call the type."""
    if dtype.kind in "iu":
        return f"{dtype.kind}{8 * dtype.itemsize}"
    return "bool" if dtype.kind == "b" else (_FLOATS | _FLOAT8)[dtype.type.__name__]


def promote(given: Iterable[DType]) -> DType:
    """The type of a result. Integers and float8 widen nothing. Alone they give float64 and float32."""
    dtypes = [*given]
    floats = {np.dtype(dtype.type) for dtype in dtypes if is_float(dtype)}
    if len(floats) == 1:
        return floats.pop()
    has_fractions = floats or any(map(is_float8, dtypes))
    return FLOAT32 if has_fractions and FLOAT64 not in floats else FLOAT64


def arithmetic(*dtypes: DType) -> DType:
    return FLOAT64 if any(dtype.type is np.float64 for dtype in dtypes) else FLOAT32


def parse(value: Any) -> DType | None:
    """The dtype that a user means, if any."""
    if isinstance(value, str) and (value == "bfloat16" or value in _FLOAT8):
        import ml_dtypes

        value = getattr(ml_dtypes, value)
    try:
        return np.dtype(np.dtype(value).type)
    except (TypeError, ValueError):
        return None
