"""Keeps an input's samples inside its `domain`."""

import ast
import itertools
import math
from dataclasses import dataclass

import numpy as np

from opkiln_runtime.core.spec.dtypes import DType

from ..schema.model import Input
from .arithmetic import Array
from .measure import finfo, stored


@dataclass(frozen=True)
class Domain:
    """The values of one dtype from `low` to `high`, but for some."""

    dtype: DType
    low: float = -math.inf
    high: float = math.inf
    excluded: tuple[float, ...] = ()

    @property
    def is_empty(self) -> bool:
        return self.low > self.high or (self.low == self.high and self.low in self.excluded)

    def fitted(self, values: Array) -> Array:
        """Values inside stay. The others are reflected at the bounds, and infinities go to them."""
        low, high = self.low, self.high
        beyond = np.fmax(low - values, values - high)
        inward = beyond % (high - low) if 0 < high - low < math.inf else beyond
        reflected = np.where(values < low, low + inward, high - inward)
        values = np.where(
            (beyond > 0) & np.isfinite(values), reflected, np.where(np.isnan(values), 1, values)
        )
        values = np.clip(stored(values, self.dtype), low, high)
        for value in sorted(self.excluded):
            values[values == value] = _next(value, self.dtype, up=value < high)
        return values


def domain_of(item: Input, dtype: DType) -> Domain | None:
    if item.domain is None:
        return None
    low, high, excluded = -math.inf, math.inf, []
    for tree in ast.walk(item.domain.tree):
        if not isinstance(tree, ast.Compare):
            continue
        for operator, (left, right) in zip(
            tree.ops, itertools.pairwise([tree.left, *tree.comparators]), strict=True
        ):
            is_left = isinstance(left, ast.Name)
            bound = float(ast.literal_eval(right if is_left else left))
            is_strict = isinstance(operator, ast.Lt | ast.Gt)
            is_upper = isinstance(operator, ast.Lt | ast.LtE) == is_left
            if isinstance(operator, ast.NotEq):
                excluded.append(float(stored(bound, dtype)))
            elif isinstance(operator, ast.Eq):
                low, high = max(low, float(stored(bound, dtype))), min(high, float(stored(bound, dtype)))
            elif is_upper:
                high = min(high, _inside(bound, dtype, is_strict, up=False))
            else:
                low = max(low, _inside(bound, dtype, is_strict, up=True))
    return Domain(dtype, low, high, tuple(excluded))


def _inside(bound: float, dtype: DType, is_strict: bool, up: bool) -> float:
    """The dtype's nearest value on the allowed side of a bound."""
    nearest = float(stored(bound, dtype))
    is_outside = nearest < bound if up else nearest > bound
    return _next(nearest, dtype, up) if is_outside or (is_strict and nearest == bound) else nearest


def _next(value: float, dtype: DType, up: bool) -> float:
    if dtype.kind == "i":
        return value + (1 if up else -1)
    largest = finfo(dtype).max
    return float(np.nextafter(np.asarray(value).astype(dtype), largest if up else -largest))
