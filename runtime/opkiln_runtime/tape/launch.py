"""Runs an op's steps on NumPy's and CuPy's arrays, bare or in Tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..core.dispatch import plumbing
from ..core.dispatch.array_launcher import ArrayLauncher
from ..core.dispatch.arrays import device_context, full, is_array, is_cupy, namespace
from ..core.dispatch.library import Index, Library
from ..core.spec import dtypes
from ..core.spec.dtypes import DType
from ..core.spec.hints import Array, Shape
from .array_ops.indexing import sum_at
from .autograd.traced import data_of, is_recorded, note_overwritten


class TapeLauncher(ArrayLauncher):
    """It takes Tensors too, among the operands and in `out`."""

    def check_and_run(self, operands: Sequence[Any], params: Sequence[Any], out: Any, **options: Any) -> Any:
        arrays, run = tuple(map(data_of, operands)), super().check_and_run
        if out is None:
            return run(arrays, params, None, **options)
        several = len(self.no_outs) > 1 and isinstance(out, tuple | list)
        given = out if several else [out]
        if any(map(is_recorded, given)):
            raise ValueError(f"{self.kernel.op.name}: out must not be a Tensor that a tape is recording")
        found = run(arrays, params, tuple(map(data_of, out)) if several else data_of(out), **options)
        for value in given:
            note_overwritten(value)
        return tuple(r if o is None else o for o, r in zip(out, found, strict=True)) if several else out

    def library(self, operands: Sequence[Any]) -> Library:
        return _Arrays(next(filter(is_array, operands)))


class _Arrays(Library):
    def __init__(self, neighbour: Array) -> None:
        self._neighbour, self.module, self.on_host = neighbour, namespace(neighbour), not is_cupy(neighbour)

    @contextmanager
    def context(self) -> Iterator[None]:
        with device_context(self._neighbour), np.errstate(all="ignore"):
            yield

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return self.module.empty(shape, dtype)

    def full(self, shape: Shape, value: float, dtype: DType) -> Array:
        return full(self._neighbour, shape, value, dtype)

    def arange(self, count: int) -> Array:
        return self.module.arange(count)

    def cast(self, array: Array, dtype: DType) -> Array:
        return array if array.dtype == dtype else plumbing.convert(array, dtype)

    def blas_dtype(self, dtype: DType) -> DType:
        return dtypes.arithmetic(dtype) if self.on_host else dtype  # NumPy has no BLAS for half types

    def matmul(self, a: Array, b: Array, out: Array | None = None) -> Array:
        return self.module.matmul(a, b, out=out)

    def add_at(self, total: Array, index: Index, values: Array) -> None:
        total += sum_at(total.shape, [values], [index])
