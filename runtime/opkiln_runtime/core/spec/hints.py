"""The types in generated signatures."""

from collections.abc import Sequence
from typing import Any, TypeAlias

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
