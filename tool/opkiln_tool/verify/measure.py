"""Units in the last place, and what one check found."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from importlib import import_module
from typing import Any

import numpy as np

from opkiln_runtime.core.spec import dtypes
from opkiln_runtime.core.spec.dtypes import DType

from .arithmetic import Array

HELD_UP_TO = 1e4  # past this size of input, a user's formula gets a warning and no failure


def named_dtype(name: str) -> DType:
    return np.dtype(dtypes.parse(str(name)))


def finfo(dtype: DType) -> Any:
    return (np if issubclass(dtype.type, np.floating) else import_module("ml_dtypes")).finfo(dtype)


def is_narrower(dtype: DType, real: DType) -> bool:
    """Whether storing a float rounds it. A formula rounds integers and float8 itself."""
    return dtypes.is_float(dtype) and dtype.itemsize < real.itemsize


def stored(values: Array, dtype: DType) -> Array:
    """The nearest values that the dtype holds, as float64."""
    return np.asarray(values, np.float64).astype(dtype).astype(np.float64)


def spacing(values: Array, dtype: DType) -> Array:
    if dtype.kind in "biu":
        return np.ones_like(values, np.float64)
    info = finfo(dtype)
    size = np.fmin(np.fmax(abs(values), float(info.tiny)), float(info.max))
    return np.ldexp(1.0, np.frexp(size)[1] - 1 - info.nmant)


def ulp(values: Array, dtype: DType, grad: Array = 1.0) -> Array:
    """The spacing at each value, which stops shrinking at 2^-96 (2^-960 in float64) times the gradient."""
    floor = 2.0 ** (-960 if dtype.itemsize == 8 else -96) * np.fmax(abs(grad), 1)
    return spacing(np.fmax(abs(values), floor), dtype)


def distance(got: Array, high: Array, low: Array, dtype: DType) -> Array:
    """How far results are from high + low. Infinity lies one step past the largest number."""
    is_short = dtypes.is_float(dtype) and dtype.itemsize < 8
    top = 2.0 ** finfo(dtype).maxexp if is_short else float(np.finfo(np.float64).max)
    gap = abs(np.clip(got, -top, top) - np.clip(high, -top, top) - np.where(abs(high) < top, low, 0))
    return np.where(np.isnan(got) & np.isnan(high), 0, np.where(np.isnan(gap), np.inf, gap))


def number(value: float, dtype: DType) -> str:
    """The shortest text that gives the value back."""
    return str(dtypes.arithmetic(dtype).type(value))


def assignments(values: Mapping[str, float], dtype: DType) -> list[str]:
    return [f"{name}={number(value, dtype)}" for name, value in values.items()]


class Verdict(StrEnum):
    """From best to worst."""

    OK = "ok"
    WARN = "warn"
    FAIL = "FAIL"


def worst_of(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=list(Verdict).index, default=Verdict.OK)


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
    suspect: tuple[str, float] | None = None  # the input that is most extreme in the failures, and a value
    rtol: float = 0.0  # what would have let every result through
    cancels: bool = False  # some results are within the limit only as differences of larger terms

    @property
    def share(self) -> float:
        return self.error / self.limit if np.isfinite(self.error) else np.inf

    @property
    def failed(self) -> bool:
        return self.binding and self.share > 1

    @property
    def warned(self) -> bool:
        return not self.binding and self.share > 1

    @property
    def verdict(self) -> Verdict:
        return Verdict.FAIL if self.failed else Verdict.WARN if self.warned else Verdict.OK
