"""The spaces of ops with named axes, and of recurrences."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..spec.description import Axis, InputKind, InputSpec, OutputKind, OutputSpec
from ..spec.hints import Shape
from ..spec.kernel import Recurrence
from ..spec.parts import Measures, Rows
from ..spec.recurrence import CHUNK, LONGEST_ROW, TIME
from .space import AxisMap, Options, Output, Space, broadcast, with_size


class NamedSpace(Space):
    """The batch axes come first, then the named ones as the results have them, and the row's last."""

    def axes(self, names: str | None) -> tuple[int, ...]:
        """Those of an array that has all the batch axes, and these named ones."""
        return (*range(self._batch), *(self._named[name] for name in (names or "").split()))

    def filling(self, axes: tuple[int, ...]) -> AxisMap:
        return AxisMap(tuple(self.shape[axis] for axis in axes), axes)

    def unreduced(self, index: int = 0) -> AxisMap:
        shape = self.full(None if self.op.results[index].per_row else index).shape
        axes = self.axes(self.op.results[index].axes)
        return AxisMap(tuple(shape[axis] for axis in axes), axes)

    def result_order(self, placed: AxisMap, operand_strides: Sequence[Sequence[Any] | None]) -> list[int]:
        """A gradient follows its input, and a result the first operand with the same axes."""
        own = [strides if place is placed else None for strides, place in zip(operand_strides, self.places)]  # noqa: B905
        order = self.memory_order(own if any(own) else operand_strides, placed)
        return [*map(placed.axes.index, order)]

    def missing_axes(self, slot: int) -> int:
        read = self.kernel.reads[slot]
        read = self.op.inputs[read.result] if read.kind is InputKind.COTANGENT else read
        return len(self.axes(read.axes)) - len(self.places[slot].shape) if read in self.op.inputs else 0

    def batched_options(self) -> Options:
        return {}

    def _layout(self, plain: Mapping[str, Any]) -> tuple[AxisMap, Shape, tuple[int, ...]]:
        found: dict[str, tuple[Any, str]] = {}  # each axis's length, and the input that it is taken from
        batches: dict[str, Shape] = {}
        for read, value in zip(self.op.inputs, self.operands, strict=False):
            shape, names = getattr(value, "shape", ()), (read.axes or "").split()
            if 0 < len(shape) < len(names) and read.kind is not InputKind.FIRST:
                raise self._refuse(
                    f"{read.name} must end in the axes ({', '.join(names)}), got shape {shape}"
                )
            batches[read.name] = shape[: max(len(shape) - len(names), 0)]
            for name, length in zip(reversed(names), reversed(shape), strict=False):
                known, owner = found.get(name, (1, ""))
                if known == 1:
                    found[name] = length, read.name
                elif length != 1 and length != known:
                    raise self._refuse(
                        f'the axis "{name}" must have one length, or 1, got {known} in {owner} '
                        f"and {length} in {read.name}"
                    )
        batch = broadcast(*batches.values())
        if batch is None:
            got = " and ".join(f"{shape} in {name}" for name, shape in batches.items() if shape)
            raise self._refuse(f"the axes before the named ones must broadcast together, got {got}")
        texts = [*(write.axes for write in self.op.results), *(read.axes for read in self.op.inputs)]
        named = " ".join(filter(None, texts)).split()
        order = sorted(dict.fromkeys(named), key=lambda name: name == self.op.row)
        self._batch, self._named = len(batch), {name: axis for axis, name in enumerate(order, len(batch))}
        shape = (*batch, *(found.get(name, (1,))[0] for name in order))
        return AxisMap(shape, tuple(range(len(shape)))), shape, (len(shape) - 1,) if self.op.row else ()

    def _place(self, read: InputSpec, value: Any) -> AxisMap:
        if read not in self.op.inputs:
            return super()._place(read, value)
        shape, full = getattr(value, "shape", ()), self.filling(self.axes(read.axes))
        if not read.broadcast and shape != full.shape:
            raise self._refuse(
                f"{read.name} must have shape {full.shape}, and does not broadcast, got shape {shape}"
            )
        if broadcast(shape, full.shape) != full.shape:
            raise self._refuse(f"{read.name} must broadcast to shape {full.shape}, got shape {shape}")
        return AxisMap(shape, full.axes[len(full.axes) - len(shape) :])


class RecurrenceSpace(NamedSpace):
    """Without named axes it is the plain inputs' broadcast shape, and a state lacks the call's `axis`."""

    kernel: Recurrence

    def __init__(
        self, kernel: Recurrence, operands: Sequence[Any], options: Options, as_pytorch: bool = False
    ):
        super().__init__(kernel, operands, options, as_pytorch)
        self.reverse: bool = options.get("reverse", False)
        if self.width > LONGEST_ROW:
            raise self._refuse(
                f'the axis "{self.op.row}" may be at most {LONGEST_ROW} long, got {self.width}'
            )
        self.measures = self._measure_rows()
        # No shard may cut a sequence or a row, or give a result that every other shard gives too.
        lacked = {a for y in self.op.results for a in range(len(self.shape)) if a not in self.axes(y.axes)}
        self.row_axes = tuple(sorted({*self.row_axes, *lacked}))

    @property
    def width(self) -> int:
        return 1 if self.row is None else self.shape[self.row]

    def axes(self, names: str | None) -> tuple[int, ...]:
        if self.op.axis is not Axis.TIME:
            return super().axes(names)
        return tuple(axis for axis in range(len(self.shape)) if names or axis != self.time)

    def axes_of(self, array: str) -> tuple[int, ...]:
        """Those of an input, a state, a result or a temporary."""
        op = self.kernel.op
        named = {read.name: read.axes for read in op.inputs} | {**self.kernel.stages.temporaries}
        named |= {name: write.axes for name, write in zip(op.outputs, op.results, strict=False)}
        return self.axes(named[array])

    def batched_options(self) -> Options:
        return {"axis": self.time + 1} if self.op.axis is Axis.TIME and self.time is not None else {}

    def _layout(self, plain: Mapping[str, Any]) -> tuple[AxisMap, Shape, tuple[int, ...]]:
        self.row: int | None = None
        self.time: int | None = None
        if self.op.axis is Axis.TIME:
            whole, shape, [self.time] = Space._layout(self, plain)
            return whole, shape, (self.time,)
        whole, shape, rows = super()._layout(plain)
        self.row, self.time = self._named.get(self.op.row or ""), self._named.get(TIME)
        return whole, shape, rows

    def _row_axes(self, axis: int | tuple[int, ...] | None, shape: Shape) -> tuple[int, ...]:
        if isinstance(axis, tuple) or (axis is None and len(shape) > 1):
            raise self._refuse(f"axis must say which axis of shape {shape} is time, got {axis}")
        return super()._row_axes(axis or 0, shape)

    def _measure_rows(self) -> Measures:
        measure = self.kernel.stages.measure
        if measure is None:
            return [], []
        try:
            lengths, windows = measure(Rows(self.op.name), self.width, *self._options.get("sizes", ()))
        except ZeroDivisionError:
            raise self._refuse(f"a bound of a slice divides by 0, for rows of length {self.width}") from None
        for name, length in zip((*self.kernel.op.outputs, *self.kernel.op.states), lengths, strict=False):
            if length != 1 and length != self.width:
                raise self._refuse(
                    f'{name} must keep the length {self.width} of the axis "{self.op.row}", got {length}'
                )
        return lengths, windows

    def _checkpoints(self, result: int) -> AxisMap:
        """A state at the end of each whole chunk. The lanes mostly run along its last axis but the row's."""
        assert self.time is not None
        axes = sorted({self.time, *self.axes(self.op.results[result].axes)})
        if self.row in axes and len(axes) > self._batch + 2:
            axes[-2:] = axes[-1], axes[-2]
        shape = with_size(self.shape, self.time, self.shape[self.time] // CHUNK)
        return AxisMap(tuple(shape[axis] for axis in axes), tuple(axes))

    def _place(self, read: InputSpec, value: Any) -> AxisMap:
        return (
            self._checkpoints(read.result)
            if read.kind is InputKind.STATISTIC
            else super()._place(read, value)
        )

    def _output(self, write: OutputSpec) -> Output | None:
        if write.kind is OutputKind.STATISTIC:
            return Output(self._checkpoints(write.slot), self.real)
        return super()._output(write)
