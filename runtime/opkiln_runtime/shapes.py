"""Checks the shapes of a call, and finds the space that its kernel runs over."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import dtypes
from .description import Input, Op
from .dtypes import DType
from .hints import Shape


class Placed(NamedTuple):
    """An array's shape, and the axis of the call's space that each of its axes lies along."""

    shape: Shape
    axes: tuple[int, ...]


class Space:
    """The shape that an op's plain inputs broadcast to, with everything that follows from it."""

    def __init__(self, op: Op, reads: Sequence[Input], operands: Sequence[Any], options: Mapping[str, Any]):
        self.op = op
        pairs = list(zip(reads, operands, strict=True))
        plain = {role.name: value for role, value in pairs if role.kind == "plain"}
        self.shape = self._broadcast(plain)
        self.row_axes = self._row_axes(options.get("axis", -1)) if op.axis else ()
        self.keepdims: bool = options.get("keepdims", False)
        self.reduction: str = options.get("reduction", "none")

        given = [value.dtype for value in plain.values() if hasattr(value, "dtype")]
        self.has_floats = any(map(dtypes.is_float, given))
        self.input_dtype = dtypes.promote(given)
        asked = options.get("dtype")
        self.dtype: DType = self.input_dtype if asked is None else np.dtype(dtypes.parse(asked))
        others = [value.dtype for value in operands if hasattr(value, "dtype")]
        self.real = dtypes.arithmetic(self.input_dtype, self.dtype, *others)

        results = iter(op.results)
        self.places = [
            self._place(role, value, role.kind.endswith("grad") and next(results).per_row)
            for role, value in pairs
        ]

    @property
    def whole(self) -> Placed:
        return Placed(self.shape, tuple(range(len(self.shape))))

    def rows(self, keepdims: bool = False) -> Placed:
        """Where an array with one value for each row lies."""
        axes = tuple(axis for axis in range(len(self.shape)) if keepdims or axis not in self.row_axes)
        return Placed(tuple(1 if axis in self.row_axes else self.shape[axis] for axis in axes), axes)

    def unreduced(self, per_row: bool) -> Placed:
        return self.rows(self.keepdims) if per_row else self.whole

    def result(self, per_row: bool) -> Placed:
        return self.unreduced(per_row) if self.reduction == "none" else Placed((), ())

    def _refuse(self, message: str) -> ValueError:
        return ValueError(f"{self.op.name}: {message}")

    def _broadcast(self, plain: Mapping[str, Any]) -> Shape:
        shapes = {name: getattr(value, "shape", ()) for name, value in plain.items()}
        shape = broadcast(*shapes.values())
        if shape is None:
            got = " and ".join(map(str, shapes.values()))
            raise self._refuse(f"{' and '.join(shapes)} must broadcast together, got shapes {got}")
        return shape

    def _row_axes(self, axis: int | tuple[int, ...] | None) -> tuple[int, ...]:
        rank = len(self.shape)
        if self.op.axis != "any":
            if not isinstance(axis, int):
                raise TypeError(f"{self.op.name}: axis must be an integer, got {axis!r}")
            if rank == 0:
                raise self._refuse(f"{self.op.inputs[0].name} must have at least one axis, got shape ()")
        axes = range(rank) if axis is None else [axis] if isinstance(axis, int) else axis
        for one in axes:
            if rank == 0:
                raise self._refuse(f"axis must be None for shape (), which has no axes, got {one}")
            if not -rank <= one < rank:
                raise self._refuse(
                    f"axis must be from {-rank} to {rank - 1} for shape {self.shape}, got {one}"
                )
        distinct = sorted({one % rank for one in axes})
        if len(distinct) < len(axes):
            raise self._refuse(f"axis must name each axis once, got {axis}")
        return tuple(distinct)

    def _place(self, role: Input, value: Any, per_row: bool) -> Placed:
        shape: Shape = getattr(value, "shape", ())
        rank = len(self.shape)
        if value is None or role.kind == "count":
            return Placed((), ())
        if role.kind == "channel":
            return self._place_channel(role.name, shape)
        if not role.broadcast and shape != self.shape:
            raise self._refuse(
                f"{role.name} must have shape {self.shape}, and does not broadcast, got shape {shape}"
            )
        if role.kind in ("plain", "weight"):
            if broadcast(shape, self.shape) != self.shape:
                raise self._refuse(f"{role.name} must broadcast to shape {self.shape}, got shape {shape}")
            return Placed(shape, tuple(range(rank - len(shape), rank)))
        if role.kind.endswith("grad"):
            placed, why = self.result(per_row), "that of the result"
        elif role.kind == "state":
            placed, why = self.whole, "that of the param"
        else:
            placed, why = self.rows(), "one for each row"
        if shape != placed.shape:
            raise self._refuse(f"{role.name} must have shape {placed.shape} ({why}), got shape {shape}")
        return placed

    def _place_channel(self, name: str, shape: Shape) -> Placed:
        x = self.op.inputs[0].name
        if not self.shape:
            raise self._refuse(f"{x} must have at least one axis, got shape ()")
        if len(self.shape) == 1:
            if shape != (1,):
                raise self._refuse(f"{name} must have length 1 when {x} has one axis, got shape {shape}")
            return Placed(shape, (0,))
        if shape not in ((1,), self.shape[1:2]):
            raise self._refuse(
                f"{name} must have length 1 or {self.shape[1]} ({x}.shape[1]), got shape {shape}"
            )
        return Placed(shape, (1,))


def broadcast(*shapes: Shape) -> Shape | None:
    """The shape that these broadcast to, if there is one. NumPy's own function stops at 32 axes."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1 and result[axis] not in (1, size):
                return None
            result[axis] = result[axis] if size == 1 else size
    return tuple(result)
