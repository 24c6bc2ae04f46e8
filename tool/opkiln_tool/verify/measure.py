"""Units in the last place, and what one check found."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

from .arithmetic import Array

DType: TypeAlias = np.dtype[Any]

HELD_UP_TO = 1e4  # past this size of input, a user's formula gets a warning and no failure


def float_type(name: str) -> DType:
    """Imports ml_dtypes only for bfloat16."""
    return np.dtype(import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)


def finfo(dtype: DType) -> Any:
    return (import_module("ml_dtypes") if dtype.name == "bfloat16" else np).finfo(dtype)


def arithmetic_of(dtype: DType) -> DType:
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def stored(values: Array, dtype: DType) -> Array:
    """The nearest values that the dtype holds, as float64."""
    return np.asarray(values, np.float64).astype(dtype).astype(np.float64)


def spacing(values: Array, dtype: DType) -> Array:
    info = finfo(dtype)
    size = np.fmin(np.fmax(abs(values), float(info.tiny)), float(info.max))
    return np.ldexp(1.0, np.frexp(size)[1] - 1 - info.nmant)


def ulp(values: Array, dtype: DType, grad: Array = 1.0) -> Array:
    """The spacing at each value, which stops shrinking at 2^-96 (2^-960 in float64) times the gradient."""
    floor = 2.0 ** (-960 if dtype.itemsize == 8 else -96) * np.fmax(abs(grad), 1)
    return spacing(np.fmax(abs(values), floor), dtype)


def distance(got: Array, high: Array, low: Array, dtype: DType) -> Array:
    """How far results are from high + low. Infinity lies one step past the largest number."""
    info = finfo(dtype)
    top = float(info.max) if dtype.itemsize == 8 else 2.0**info.maxexp
    gap = abs(np.clip(got, -top, top) - np.clip(high, -top, top) - np.where(abs(high) < top, low, 0))
    return np.where(np.isnan(got) & np.isnan(high), 0, np.where(np.isnan(gap), np.inf, gap))


def number(value: float, dtype: DType) -> str:
    """The shortest text that gives the value back."""
    return str(arithmetic_of(dtype).type(value))


def assignments(values: Mapping[str, float], dtype: DType) -> list[str]:
    return [f"{name}={number(value, dtype)}" for name, value in values.items()]


@dataclass(frozen=True)
class Finding:
    """The result that comes nearest to its limit, or goes furthest past it, among those of one quantity."""

    quantity: str
    is_gradient: bool
    error: float  # in ULP
    limit: float  # in ULP, at that input
    where: str
    got: float
    expected: float
    binding: bool = True  # False: past the limit is only a warning

    @property
    def share(self) -> float:
        return self.error / self.limit if np.isfinite(self.error) else np.inf

    @property
    def failed(self) -> bool:
        return self.binding and self.share > 1

    @property
    def warned(self) -> bool:
        return not self.binding and self.share > 1
