"""The types in generated signatures."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Union

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from opkiln import Tensor

ArrayT = TypeVar("ArrayT", Any, "NDArray[Any]", "Tensor")
"""An op gives a Tensor for Tensors and an array for arrays. Any is for CuPy and for a lone list."""

Mixed: TypeAlias = Union[ArrayT, "NDArray[Any]", "np.generic", float, Sequence[Any]]
"""One of several operands. Only a Tensor needs `ArrayT` to match, so any Tensor makes the result one."""

# CuPy has no type information, so whatever may be a CuPy array is Any.
Array: TypeAlias = Any
Operand: TypeAlias = Any  # an array, a Tensor, a number or a list
Tree: TypeAlias = Any  # those, or lists, tuples and dicts of them
Dynamic: TypeAlias = Any
DTypeLike: TypeAlias = Any
Operands: TypeAlias = Sequence[Operand | None]
RowAxes: TypeAlias = int | tuple[int, ...]
Axes: TypeAlias = int | Sequence[int] | None
Wanted: TypeAlias = Sequence[bool]
Shape: TypeAlias = tuple[int, ...]
