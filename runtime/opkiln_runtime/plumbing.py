"""Sums and conversions that the tape needs. They round as ops do, which NumPy's own would not."""

from collections.abc import Sequence
from typing import Any

from . import dtypes
from .description import Entry, Input, Op, Result
from .dtypes import DType
from .hints import Array, Shape
from .job import COPY, Output, Source, own_kernel
from .kernel import Kernel, Options
from .shapes import Placed, Space


class _Plumbing(Kernel):
    def __init__(self, source: Source, inputs: Sequence[Input]) -> None:
        super().__init__(Op(source.entry.name, __file__, inputs, [Result("result")]), source.entry, inputs, 1)
        self._source = source

    def source(self) -> Source:
        return self._source

    def outputs(self, space: Space, operands: Sequence[Any], options: Options) -> list[Output | None]:
        shape, rank = options.get("shape", space.shape), len(space.shape)
        return [Output(Placed(shape, tuple(range(rank - len(shape), rank))), space.dtype)]

    def visible(self, results: Sequence[Array]) -> Sequence[Array]:
        return ()


_COPY = _Plumbing(COPY, [Input("x")])
_ADD = _Plumbing(
    own_kernel(Entry("add", passes=1, keeps=0, cost=1, terms=0, unread=()), reads=2), [Input("x"), Input("y")]
)
KERNELS = (_COPY, _ADD)


def convert(array: Array, dtype: DType) -> Array:
    """A copy in a float dtype, rounded once."""
    return _COPY.run((array,), (), None, dtype=dtype)


def sum_to(array: Array, shape: Shape) -> Array:
    """Undoes broadcasting from `shape`."""
    return _COPY.run((array,), (), None, shape=shape)


def add(a: Array, b: Array, overwrite: bool = False) -> Array:
    """The sum of two gradients, left in the arithmetic's precision for whatever is added next."""
    dtype = dtypes.arithmetic(a.dtype, b.dtype)
    return _ADD.run((a, b), (), b if overwrite and b.dtype == dtype else None, dtype=dtype)
