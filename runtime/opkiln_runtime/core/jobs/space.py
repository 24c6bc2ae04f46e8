"""Checks the shapes of a call, and finds the space that its kernel runs over."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, assert_never

import numpy as np

from ..spec import dtypes
from ..spec.description import Axis, InputKind, InputSpec, OutputKind, OutputSpec, Reduction
from ..spec.dtypes import DType
from ..spec.hints import Shape
from ..spec.kernel import Step
from ..spec.parts import Measures, Parts, Rows, Size, Window

Options: TypeAlias = Mapping[str, Any]  # a call's axis, keepdims, dtype, reduction, sizes and wanted


class AxisMap(NamedTuple):
    """An array's shape, and the axis of the call's space that each of its axes lies along."""

    shape: Shape
    axes: tuple[int, ...]


class Output(NamedTuple):
    """One result of a kernel. It is summed over the axes of the space that it lacks."""

    placed: AxisMap
    dtype: DType
    per_row: bool = False  # the kernel gives one value for each row
    unreduced: AxisMap | None = None  # of a reduced loss, which is divided even if no axis is summed


class Space:
    """The shape that an op's plain inputs broadcast to, with everything that follows from it.

    With groups, axis 1 counts the groups and axis 2 the channels in one; an array's channels lie along axis
    2. With parts, the row's axis has the first plain input's length, and every array has a length of its own
    there.

    Of an operand it reads only `shape` and `dtype`.
    """

    def __init__(self, kernel: Step, operands: Sequence[Any], options: Options, as_pytorch: bool = False):
        """`as_pytorch` chooses PyTorch's rules for promotion and for memory order over NumPy's."""
        self._as_pytorch = as_pytorch
        self.kernel, self.op, self.operands, self._options = kernel, kernel.op, operands, options
        pairs = list(zip(kernel.reads, operands, strict=True))
        plain = {read.name: value for read, value in pairs if read.kind is InputKind.PLAIN}
        self.lengths: list[Size] = []  # with parts: the results' lengths, and then all others
        self.windows: list[Window] = []
        indices = {read.name: value for read, value in pairs if read.kind is InputKind.INDICES}
        self.whole, self.shape, self.row_axes = self._layout(plain | indices)
        self.keepdims: bool = options.get("keepdims", False)
        self.reduction = Reduction(options.get("reduction", Reduction.NONE))

        given = [value.dtype for value in plain.values() if hasattr(value, "dtype")]
        self.has_floats = any(map(dtypes.is_float, given))
        with_axes = [value.dtype for value in plain.values() if getattr(value, "shape", ())]
        if as_pytorch and any(map(dtypes.is_float, with_axes)):  # then a tensor of rank 0 widens nothing
            given = with_axes
        self.input_dtype = dtypes.promote(given)
        asked = self.op.default_dtype if options.get("dtype") is None else options["dtype"]
        self.dtype: DType = self.input_dtype if asked is None else np.dtype(dtypes.parse(asked))

        self.places = [self._place(read, value) for read, value in pairs[: len(self.op.inputs)]]
        if kernel.parts:
            self.lengths, self.windows = self._measure(kernel.parts)
        elif self.op.has_argmax:
            Rows(self.op.name).nonempty(self.width)
        if self.op.spreading:
            self._check_spreading()
        for read, value in pairs[len(self.op.inputs) :]:
            self.places.append(self._place(read, value))

        others = [value.dtype for value in operands if hasattr(value, "dtype")]
        others += [self.result_dtype(result) for result in self.op.results]
        longest = self.op.longest_float32_row
        if longest is not None and any(length > longest for length in (self.width, *self.lengths)):
            others.append(dtypes.FLOAT64)
        self.real = dtypes.arithmetic(self.input_dtype, self.dtype, *others)

    @property
    def width(self) -> int:
        return math.prod(self.shape[axis] for axis in self.row_axes)

    def classes(self, slot: int) -> int:
        """The length of the row that the index input in that slot indexes."""
        return self.lengths[self.kernel.parts.classes[slot]] if self.kernel.parts else self.width

    def length(self, placed: AxisMap) -> Size:
        """The length of an array's rows, in an op with parts."""
        return self.aligned(placed)[self.row_axes[0]]

    def aligned(self, placed: AxisMap) -> Shape:
        """The array's shape, with all of the space's axes."""
        shape = [1] * len(self.shape)
        for size, axis in zip(placed.shape, placed.axes, strict=True):
            shape[axis] = size
        if self.op.axis is Axis.GROUPS and shape[2] != 1:
            shape[1:3] = self.shape[1:3]
        return tuple(shape)

    def spread(self, placed: AxisMap, strides: Sequence[int]) -> Shape:
        """The array's strides along the space's axes."""
        spread = [0] * len(self.shape)
        for size, axis, stride in zip(placed.shape, placed.axes, strides, strict=True):
            spread[axis] = 0 if size == 1 else stride
        if self.op.axis is Axis.GROUPS and 2 in placed.axes:
            spread[1] += spread[2] * self.shape[2]
        return tuple(spread)

    def memory_order(
        self, operand_strides: Sequence[Sequence[Any] | None], of: AxisMap | None = None
    ) -> list[int]:
        """An array's axes from slowest to fastest, as in the first operand like it that is not broadcast."""
        of = of or self.whole
        axes = range(len(self.shape)) if of is self.whole else of.axes
        moving = [axis for axis in axes if self.shape[axis] != 1]
        for given, placed in zip(operand_strides, self.places, strict=False):
            if given is not None and placed == of:
                strides = [*map(abs, self.spread(placed, given))]
                if not any(strides[axis] < 1 for axis in moving):
                    ranked = iter(sorted(moving, key=strides.__getitem__, reverse=True))
                    return [next(ranked) if axis in moving else axis for axis in axes]
        return [*axes]

    def result_order(self, placed: AxisMap, operand_strides: Sequence[Sequence[Any] | None]) -> list[int]:
        """A new array's own axes, slowest first. In PyTorch a reduction's results are contiguous."""
        own = range(len(placed.axes))
        if self._as_pytorch and self.op.axis not in (None, Axis.GROUPS) and not self.kernel.parts:
            return [*own]
        order = self.memory_order(operand_strides)
        return sorted(own, key=lambda axis: order.index(placed.axes[axis]))

    @property
    def takes_batch(self) -> bool:
        """Whether a new first axis, as `vmap` adds, leaves the channels and the draws alone."""
        has_channels = any(read.kind is InputKind.CHANNEL for read in self.op.inputs)
        return not (has_channels or self.op.seed or self.op.axis is Axis.GROUPS)

    def missing_axes(self, slot: int) -> int:
        """How many axes of length 1 an operand needs between such an axis and its own."""
        read = self.kernel.reads[slot]
        kind = self.op.inputs[read.result].kind if read.kind is InputKind.COTANGENT else read.kind
        is_broadcast = kind in (InputKind.PLAIN, InputKind.WEIGHT, InputKind.INDICES)
        return len(self.shape) - len(self.places[slot].shape) if is_broadcast else 0

    def batched_options(self) -> Options:
        """The options that change with such an axis."""
        return {"axis": tuple(axis + 1 for axis in self.row_axes)} if self.op.axis else {}

    def outputs(self) -> list[Output | None]:
        """One for each of the kernel's writes. None for a gradient that is not computed."""
        writes, wanted = self.kernel.writes, self._options.get("wanted")
        if wanted is None:
            return [self._output(write) for write in writes]
        if len(wanted) != len(writes):
            raise self._refuse(f"wanted must have {len(writes)} entries, got {len(wanted)}")
        return [self._output(write) if flag else None for write, flag in zip(writes, wanted, strict=True)]

    def _output(self, write: OutputSpec) -> Output | None:
        match write.kind:
            case OutputKind.RESULT:
                unreduced = None if self.reduction is Reduction.NONE else self.unreduced(write.slot)
                return Output(self.result(write.slot), self.result_dtype(write), write.per_row, unreduced)
            case OutputKind.LAST:
                return Output(self.unreduced(write.slot), self.real)
            case OutputKind.STATISTIC:
                return Output(self.rows(), self.real, per_row=True)
            case OutputKind.TEMPORARY:
                return Output(self.full(write.slot), self.real)
            case OutputKind.COUNT:
                return Output(self.result(0), self.real, write.per_row, self.unreduced())
            case OutputKind.UPDATE:
                updated = self.operands[write.slot]
                return None if updated is None else Output(self.whole, updated.dtype)
            case OutputKind.COPY:
                return Output(self._trailing(self._options.get("shape", self.shape)), self.dtype)
            case OutputKind.GRADIENT:
                dtype = getattr(self.operands[write.slot], "dtype", None)
                if dtype is not None and dtypes.is_float(dtype):
                    read = self.kernel.reads[write.slot]
                    is_total = read.kind is InputKind.GRAD and self.reduction is not Reduction.NONE
                    unreduced = self.unreduced(read.result) if is_total else None
                    return Output(self.places[write.slot], dtype, write.per_row, unreduced)
                # Numbers and integers have a gradient, in float64, only if no plain input is a float array.
                is_alone = self.kernel.reads[write.slot].kind is InputKind.PLAIN and not self.has_floats
                return Output(self.places[write.slot], self.input_dtype) if is_alone else None
        assert_never(write.kind)

    def result_dtype(self, write: OutputSpec) -> DType:
        return np.dtype(dtypes.parse(write.dtype)) if write.dtype else self.dtype

    def _trailing(self, shape: Shape) -> AxisMap:
        return AxisMap(shape, self.whole.axes[len(self.whole.axes) - len(shape) :])

    def rows(self, keepdims: bool = False) -> AxisMap:
        """Where an array with one value for each row lies."""
        axes = tuple(axis for axis in range(len(self.shape)) if keepdims or axis not in self.row_axes)
        return AxisMap(tuple(1 if axis in self.row_axes else self.shape[axis] for axis in axes), axes)

    def full(self, length: int | None) -> AxisMap:
        """Where an array of whole rows lies. With parts, its rows have the length at that index."""
        if length is None or not self.kernel.parts:
            return self.whole
        return AxisMap(with_size(self.shape, self.row_axes[0], self.lengths[length]), self.whole.axes)

    def unreduced(self, index: int = 0) -> AxisMap:
        return self.rows(self.keepdims) if self.op.results[index].per_row else self.full(index)

    def result(self, index: int) -> AxisMap:
        return self.unreduced(index) if self.reduction is Reduction.NONE else AxisMap((), ())

    def _refuse(self, message: str) -> ValueError:
        return ValueError(f"{self.op.name}: {message}")

    def _layout(self, plain: Mapping[str, Any]) -> tuple[AxisMap, Shape, tuple[int, ...]]:
        """Where an array that fills the space lies, the space's shape, and the axes of a row."""
        given = {name: getattr(value, "shape", ()) for name, value in plain.items()}
        shapes, rank = [*given.values()], max(map(len, given.values()))
        row_axes = self._row_axes(self._options.get("axis", -1), max(shapes, key=len)) if self.op.axis else ()
        if self.kernel.parts:
            shapes = [(1,) * (rank - len(shape)) + shape for shape in shapes]
            shapes = [with_size(shape, row_axes[0], shapes[0][row_axes[0]]) for shape in shapes]
        shape = broadcast(*shapes)
        if shape is None:
            got = " and ".join(map(str, given.values()))
            raise self._refuse(f"{' and '.join(given)} must broadcast together, got shapes {got}")
        if self.op.axis is not Axis.GROUPS:
            return AxisMap(shape, tuple(range(rank))), shape, row_axes
        name, [groups] = self.op.size_params[0], self._options["sizes"]
        if rank < 2:
            raise self._refuse(f"{next(iter(given))} must have channels on axis 1, got shape {shape}")
        if groups < 1 or shape[1] % groups != 0:
            raise self._refuse(f"{name} must be positive and divide the {shape[1]} channels, got {groups}")
        row_axes = tuple(range(2, rank + 1))
        return AxisMap(shape, (0, *row_axes)), (shape[0], groups, shape[1] // groups, *shape[2:]), row_axes

    def _row_axes(self, axis: int | tuple[int, ...] | None, shape: Shape) -> tuple[int, ...]:
        rank = len(shape)
        if self.op.axis is not Axis.ANY:
            if self.kernel.parts and isinstance(axis, tuple) and len(axis) != 1:
                raise self._refuse(f"axis must be one axis, because the op takes parts of a row, got {axis}")
            if axis is None or axis == ():
                raise TypeError(f"{self.op.name}: axis must be an integer or a tuple of them, got {axis!r}")
            if rank == 0:
                raise self._refuse(f"{self.op.inputs[0].name} must have at least one axis, got shape ()")
        axes = range(rank) if axis is None else [axis] if isinstance(axis, int) else axis
        for one in axes:
            if rank == 0:
                raise self._refuse(f"axis must be None for shape (), which has no axes, got {one}")
            if not -rank <= one < rank:
                raise self._refuse(f"axis must be from {-rank} to {rank - 1} for shape {shape}, got {one}")
        distinct = sorted({one % rank for one in axes})
        if len(distinct) < len(axes):
            raise self._refuse(f"axis must name each axis once, got {axis}")
        return tuple(distinct)

    def _measure(self, parts: Parts) -> Measures:
        pairs = zip(self.op.inputs, self.places, strict=True)
        lengths = [self.length(placed) for read, placed in pairs if not read.per_row]
        rows = Rows(self.op.name, math.prod(self.shape[self.row_axes[0] + 1 :]))
        try:
            return parts.measure(rows, *lengths, *self._options.get("sizes", ()))
        except ZeroDivisionError:
            raise self._refuse(f"a bound of a slice divides by 0, for rows of lengths {lengths}") from None

    def _check_spreading(self) -> None:
        """Refuses a call that would count a row's loss once for each of its elements."""
        full = self.unreduced()
        whole, is_flat = self.aligned(full), True
        row = [whole[axis] for axis in self.row_axes]
        for slot in self.op.spreading:
            shape = self.aligned(self.places[slot])
            own = [shape[axis] for axis in self.row_axes]
            if shape == whole or (own == row and self.op.inputs[slot].kind is InputKind.PLAIN):
                return
            is_flat = is_flat and math.prod(own) == 1
        if math.prod(row) != 1 and not (is_flat and self.reduction is Reduction.MEAN):
            raise self._refuse(
                f"{self.op.inputs[slot].name} spreads each row's loss over the row, so it must have shape "
                f"{full.shape}, got {self.places[slot].shape}; for one number for each row, give it kind: row"
            )

    def _place(self, read: InputSpec, value: Any) -> AxisMap:
        shape: Shape = getattr(value, "shape", ())
        is_number = read.kind is InputKind.ROW and not hasattr(value, "shape")
        if value is None or is_number or read.kind in (InputKind.COUNT, InputKind.SEED):
            return AxisMap((), ())
        full = self.whole.shape
        if self.kernel.parts and len(shape) >= (behind := len(full) - self.row_axes[0]):
            full = with_size(full, self.row_axes[0], shape[-behind])
        if not read.broadcast and read.kind in (InputKind.PLAIN, InputKind.WEIGHT) and shape != full:
            raise self._refuse(
                f"{read.name} must have shape {full}, and does not broadcast, got shape {shape}"
            )
        match read.kind:
            case InputKind.CHANNEL:
                return self._place_channel(read.name, shape)
            case InputKind.PLAIN | InputKind.WEIGHT | InputKind.INDICES:
                if broadcast(shape, full) != full:
                    raise self._refuse(f"{read.name} must broadcast to shape {full}, got shape {shape}")
                return self._trailing(shape)
            case InputKind.GRAD:
                placed, why = self.result(read.result), "that of the result"
            case InputKind.COTANGENT:
                placed, why = self.places[read.result], "that of the gradient"
            case InputKind.TEMPORARY:
                placed, why = self.full(read.result), "that of its rows"
            case InputKind.STATE:
                placed, why = self.whole, "that of the param"
            case _:
                placed, why = self.rows(), "one for each row"
        if shape != placed.shape:
            raise self._refuse(f"{read.name} must have shape {placed.shape} ({why}), got shape {shape}")
        return placed

    def _place_channel(self, name: str, shape: Shape) -> AxisMap:
        x = self.op.inputs[0].name
        if not self.shape:
            raise self._refuse(f"{x} must have at least one axis, got shape ()")
        if len(self.shape) == 1:
            if shape != (1,):
                raise self._refuse(f"{name} must have length 1 when {x} has one axis, got shape {shape}")
            return AxisMap(shape, (0,))
        if shape not in ((1,), self.whole.shape[1:2]):
            raise self._refuse(
                f"{name} must have length 1 or {self.whole.shape[1]} ({x}.shape[1]), got shape {shape}"
            )
        return AxisMap(shape, self.whole.axes[1:2])


def make_space(step: Step, operands: Sequence[Any], options: Options, as_pytorch: bool = False) -> Space:
    return (step.space_type or step.op.space_type or Space)(step, operands, options, as_pytorch)


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis:][1:])


def broadcast(*shapes: Shape) -> Shape | None:
    """The shape that these broadcast to, if there is one. NumPy's own function stops at 32 axes."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1 and result[axis] not in (1, size):
                return None
            result[axis] = result[axis] if size == 1 else size
    return tuple(result)
