"""Checks the shapes of a call, and finds the space that its kernel runs over."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, assert_never

import numpy as np

from ..spec import dtypes
from ..spec.description import Axis, Input, Kind, Reduction
from ..spec.dtypes import DType
from ..spec.hints import Shape
from ..spec.kernel import Kernel, Write, Writes

Options: TypeAlias = Mapping[str, Any]  # a call's axis, keepdims, dtype, reduction and wanted


class Placed(NamedTuple):
    """An array's shape, and the axis of the call's space that each of its axes lies along."""

    shape: Shape
    axes: tuple[int, ...]


class Output(NamedTuple):
    """One result of a kernel. It is summed over the axes of the space that it lacks."""

    placed: Placed
    dtype: DType
    per_row: bool = False  # the kernel gives one value for each row
    summed: bool = False  # even over no axes, it must pass through a fold, because it has a divisor


class Space:
    """The shape that an op's plain inputs broadcast to, with everything that follows from it.

    Of an operand it reads only `shape` and `dtype`.
    """

    def __init__(self, kernel: Kernel, operands: Sequence[Any], options: Options):
        self.kernel, self.op, self.operands, self._options = kernel, kernel.op, operands, options
        pairs = list(zip(kernel.reads, operands, strict=True))
        plain = {read.name: value for read, value in pairs if read.kind is Kind.PLAIN}
        self.shape = self._broadcast(plain)
        self.row_axes = self._row_axes(options.get("axis", -1)) if self.op.axis else ()
        self.keepdims: bool = options.get("keepdims", False)
        self.reduction = Reduction(options.get("reduction", Reduction.NONE))

        given = [value.dtype for value in plain.values() if hasattr(value, "dtype")]
        self.has_floats = any(map(dtypes.is_float, given))
        self.input_dtype = dtypes.promote(given)
        asked = options.get("dtype")
        self.dtype: DType = self.input_dtype if asked is None else np.dtype(dtypes.parse(asked))
        others = [value.dtype for value in operands if hasattr(value, "dtype")]
        self.real = dtypes.arithmetic(self.input_dtype, self.dtype, *others)
        self.places = [self._place(read, value) for read, value in pairs]

    @property
    def width(self) -> int:
        return math.prod(self.shape[axis] for axis in self.row_axes)

    def outputs(self) -> list[Output | None]:
        """One for each of the kernel's writes. None for a gradient that is not computed."""
        writes, wanted = self.kernel.writes, self._options.get("wanted")
        if wanted is None:
            return [self._output(write) for write in writes]
        if len(wanted) != len(writes):
            raise self._refuse(f"wanted must have {len(writes)} entries, got {len(wanted)}")
        return [self._output(write) if flag else None for write, flag in zip(writes, wanted, strict=True)]

    def _output(self, write: Write) -> Output | None:
        match write.kind:
            case Writes.RESULT:
                summed = self.reduction is not Reduction.NONE
                return Output(self.result(write.per_row), self.dtype, write.per_row, summed)
            case Writes.STATISTIC:
                return Output(self.rows(), self.real, per_row=True)
            case Writes.COUNT:
                return Output(self.result(write.per_row), self.real, write.per_row, summed=True)
            case Writes.UPDATE:
                return Output(self.whole, self.operands[write.slot].dtype)
            case Writes.COPY:
                return Output(self._trailing(self._options.get("shape", self.shape)), self.dtype)
            case Writes.GRADIENT:
                dtype = getattr(self.operands[write.slot], "dtype", None)
                if dtype is not None and dtypes.is_float(dtype):
                    return Output(self.places[write.slot], dtype)
                # Beside a float array, numbers and integers have no gradient. Alone they are float64.
                is_alone = self.kernel.reads[write.slot].kind is Kind.PLAIN and not self.has_floats
                return Output(self.places[write.slot], self.input_dtype) if is_alone else None
        assert_never(write.kind)

    def _trailing(self, shape: Shape) -> Placed:
        return Placed(shape, tuple(range(len(self.shape) - len(shape), len(self.shape))))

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
        return self.unreduced(per_row) if self.reduction is Reduction.NONE else Placed((), ())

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
        if self.op.axis is not Axis.ANY:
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

    def _place(self, read: Input, value: Any) -> Placed:
        shape: Shape = getattr(value, "shape", ())
        if value is None or read.kind is Kind.COUNT:
            return Placed((), ())
        if not read.broadcast and read.kind is not Kind.CHANNEL and shape != self.shape:
            raise self._refuse(
                f"{read.name} must have shape {self.shape}, and does not broadcast, got shape {shape}"
            )
        match read.kind:
            case Kind.CHANNEL:
                return self._place_channel(read.name, shape)
            case Kind.PLAIN | Kind.WEIGHT:
                if broadcast(shape, self.shape) != self.shape:
                    raise self._refuse(f"{read.name} must broadcast to shape {self.shape}, got shape {shape}")
                return self._trailing(shape)
            case Kind.GRAD:
                placed, why = self.result(read.per_row), "that of the result"
            case Kind.STATE:
                placed, why = self.whole, "that of the param"
            case Kind.INDEX | Kind.STATISTIC:
                placed, why = self.rows(), "one for each row"
        if shape != placed.shape:
            raise self._refuse(f"{read.name} must have shape {placed.shape} ({why}), got shape {shape}")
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
