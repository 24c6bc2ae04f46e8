"""What a step that is no kernel asks of NumPy, CuPy or PyTorch, beyond operators and indexing."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

from ..spec.dtypes import DType
from ..spec.hints import Array, Shape

Index = tuple[Any, ...]

_BLOCK_BYTES = {True: 4 << 20, False: 256 << 20}  # of a product that is then added: on the host, and on a GPU


class Library(ABC):
    """One library's arrays, on one device. Dtypes are NumPy's."""

    on_host: bool
    module: Any  # has `where`, `multiply` and `broadcast_to`

    @abstractmethod
    def context(self) -> AbstractContextManager[object]:
        """Inside it the library works on this device, in the dtypes that it is given, with no warnings."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType) -> Array: ...

    @abstractmethod
    def full(self, shape: Shape, value: float, dtype: DType) -> Array: ...

    @abstractmethod
    def arange(self, count: int) -> Array: ...

    @abstractmethod
    def cast(self, array: Array, dtype: DType) -> Array:
        """The array itself, if it has that dtype."""

    @abstractmethod
    def blas_dtype(self, dtype: DType) -> DType:
        """The dtype in which matrices of that dtype are best multiplied."""

    @abstractmethod
    def matmul(self, a: Array, b: Array, out: Array | None = None) -> Array:
        """Without `out`, the result may be wider than the operands."""

    @abstractmethod
    def add_at(self, total: Array, index: Index, values: Array) -> None:
        """`total[index] += values`, for an index that repeats itself."""

    def add_product(self, total: Array, a: Array, b: Array) -> None:
        """`total += a @ b`, with no temporary of the total's size."""
        step = max(_BLOCK_BYTES[self.on_host] // max(4 * total.shape[1], 1), 512)
        for start in range(0, total.shape[0], step):
            block = total[start : start + step]
            block += self.matmul(a[start : start + step], b)
