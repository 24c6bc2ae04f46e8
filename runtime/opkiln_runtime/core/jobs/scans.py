"""Lays one stage of a recurrence out over its rows, for any device.

Rows are independent, so a target gives each a lane: of a vector on the CPU, of a block of threads on a GPU.
The lanes run along one axis, and a task takes a slab of them. Every other axis of the rows is an outer one.
"""

import math
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from ..spec.buffers import dense_strides
from ..spec.dtypes import DType, c_name
from ..spec.hints import Shape
from ..spec.kernel import Source
from ..spec.parts import Measures
from ..spec.recurrence import CHUNK, Stage

_LANES = 16  # in choosing their axis, whatever the target
_FEWEST_AXES = 3  # so that few ranks of input need a variant of their own


class Mode(StrEnum):
    """As include/stage.h explains them."""

    ABSENT = "ABSENT"
    FIXED = "FIXED"
    EACH = "EACH"
    SHARED = "SHARED"
    SCALAR = "SCALAR"
    NUMBERING = "NUMBERING"


class StridedArray(NamedTuple):
    """An array along all the axes of a call's space. Its stride is 0 wherever its length is 1."""

    slot: int
    dtype: DType
    shape: Shape
    strides: Shape
    is_number: bool = False


class Strides(NamedTuple):
    start: int  # from the array's address
    time: int
    row: int
    lane: int
    slab: int
    outer: Shape


class Operand(NamedTuple):
    """What a kernel is compiled to find in a slot. A call with no array there skips it."""

    mode: Mode = Mode.ABSENT
    width: int = 1
    has_row: bool = False
    array: StridedArray | None = None
    strides: Strides | None = None  # if they are not the array's own
    default: float = 0.0  # of an input or a first state
    is_written: bool = False


class ScanAxes(NamedTuple):
    """The axes of a stage. Neighbours that all its arrays step through evenly count as one."""

    shape: Shape  # along the space's axes
    time: int | None
    row: int | None
    lane_axes: Sequence[int]
    outer_axes: Sequence[Sequence[int]]

    @property
    def steps(self) -> int:
        return 1 if self.time is None else self.shape[self.time]

    @property
    def width(self) -> int:
        return 1 if self.row is None else self.shape[self.row]

    @property
    def lanes(self) -> int:
        return self.length(self.lane_axes)

    @property
    def outer(self) -> Shape:
        return tuple(map(self.length, self.outer_axes))

    def length(self, axes: Sequence[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def fills(self, array: StridedArray, axes: Sequence[int | None]) -> bool:
        """Whether the array is not broadcast along those axes."""
        return all(axis is None or array.shape[axis] == self.shape[axis] for axis in axes)

    def strides(self, array: StridedArray, slab: int) -> Strides:
        def along(axes: Sequence[int | None]) -> int:
            return array.strides[axes[-1]] if axes and axes[-1] is not None else 0

        lane, outer = along(self.lane_axes), tuple(map(along, self.outer_axes))
        return Strides(0, along([self.time]), along([self.row]), lane, lane * slab, outer)


def lay_out(
    shape: Shape, time: int | None, row: int | None, apart: int | None, arrays: Sequence[StridedArray]
) -> ScanAxes:
    """The axis `apart` is never the lanes', so that its length does not change what is compiled."""

    def continues(before: int, axis: int) -> bool:
        return apart not in (before, axis) and all(
            (array.shape[before] == 1) == (array.shape[axis] == 1)
            and array.strides[before] == array.strides[axis] * shape[axis]
            for array in arrays
        )

    groups: list[list[int]] = []
    for axis in (axis for axis, size in enumerate(shape) if size != 1 and axis not in (time, row)):
        if groups and continues(groups[-1][-1], axis):
            groups[-1].append(axis)
        else:
            groups.append([axis])

    def cost(group: Sequence[int]) -> float:
        """Idle lanes cost a share of everything. Rows that differ from lane to lane cost most to stage."""
        count, last = math.prod(shape[axis] for axis in group), group[-1]
        work = 1.0
        for array in (a for a in arrays if a.shape[last] != 1 and (time is None or a.shape[time] != 1)):
            is_whole = row is None or array.shape[row] == shape[row]
            work += (1 if is_whole else 0.05) * (1 if array.strides[last] == array.dtype.itemsize else 2)
        return work * -(-count // _LANES) / max(count, 1)

    lanes = min((group for group in reversed(groups) if apart not in group), key=cost, default=[])
    return ScanAxes(shape, time, row, lanes, [group for group in groups if group is not lanes])


class Slots(NamedTuple):
    """A kernel's operands, in order. A backward has the gradients of the results and the last states."""

    inputs: Sequence[Operand]
    firsts: Sequence[Operand]
    results: Sequence[Operand]
    lasts: Sequence[Operand]
    checkpoints: Sequence[Operand]
    grads: dict[str, Operand]  # those that a backward writes, of inputs and of first states


class Scan(NamedTuple):
    """A stage's kernel, forward or backward."""

    source: Source
    stage: Stage
    real: DType
    rows: ScanAxes
    measures: Measures
    reverse: bool
    slots: Slots
    slab: int = 0  # lanes for each task; the target chooses

    @property
    def slabs(self) -> int:
        return -(-self.rows.lanes // self.slab)

    @property
    def tasks(self) -> int:
        return self.slabs * math.prod(self.rows.outer)

    @property
    def is_backward(self) -> bool:
        return bool(self.slots.grads)

    @property
    def input_grads(self) -> list[Operand]:
        grads = [self.slots.grads.get(name, Operand()) for name in self.stage.inputs]
        of_seed = [Operand()] * (len(self.slots.inputs) - len(grads))
        return grads + of_seed if self.is_backward else []

    @property
    def operands(self) -> list[Operand]:
        inputs, firsts, results, lasts, checkpoints, grads = self.slots
        pairs = zip(self.stage.states, firsts, strict=True)
        # A state's gradient is carried whether or not it is wanted.
        first_grads = [grads.get(name, first._replace(array=None)) for name, first in pairs if grads]
        return [*inputs, *firsts, *results, *lasts, *checkpoints, *self.input_grads, *first_grads]

    def copies(self, name: str) -> Shape:
        """How many copies of a gradient it writes: along each outer axis, the lanes and the row."""
        rows, (mode, width, _, array, *_) = self.rows, self.slots.grads[name]
        assert array
        along: list[tuple[Sequence[int | None], int]] = [*zip(rows.outer_axes, rows.outer, strict=True)]
        along += (rows.lane_axes, rows.lanes if mode is Mode.FIXED else self.slabs), ([rows.row], width)
        return tuple(1 if rows.fills(array, axes) else count for axes, count in along)

    def write_copies(self, name: str, copy: StridedArray, first: int, pitch: int) -> None:
        """Has it write those copies `pitch` bytes apart, from the one numbered `first` on."""
        grad, counts = self.slots.grads[name], self.copies(name)
        *outer, lane, row = (
            step * (count > 1) for count, step in zip(counts, dense_strides(counts, pitch), strict=True)
        )
        lane, slab = (lane, lane * self.slab) if grad.mode is Mode.FIXED else (0, lane)
        own = self.rows.strides(copy, self.slab)
        outer = [a + b for a, b in zip(own.outer, outer, strict=True)]
        strides = Strides(
            first * pitch, own.time, own.row + row, own.lane + lane, own.slab + slab, tuple(outer)
        )
        self.slots.grads[name] = grad._replace(array=copy, strides=strides)

    @property
    def writes(self) -> bool:
        return any(operand.array and operand.is_written for operand in self.operands)

    def macros(self) -> dict[str, object]:
        """What the kernel is compiled for. No length of the sequence is among it."""
        lengths, windows = self.measures
        return {
            "REAL": c_name(self.real),
            "BACKWARD": int(self.is_backward),
            "INPUTS": len(self.slots.inputs),
            "STATES": len(self.stage.states),
            "RESULTS": len(self.stage.results),
            "KEPT": self.stage.kept,
            "OPERANDS": [f"{{{o.mode},{o.width},{o.has_row:d}}}" for o in self.operands],
            "DEFAULTS": [
                repr(o.default).replace("inf", "INF") for o in (*self.slots.inputs, *self.slots.firsts)
            ],
            "WIDTH": self.rows.width,
            "LENGTHS": lengths,
            "WINDOWS": ["{{{},{},{},{}}}".format(*window) for window in windows],
            "AXES": max(len(self.rows.outer_axes), _FEWEST_AXES),
            "CHUNK": CHUNK,
        }

    def numbers(self) -> list[int]:
        """The `Launch` of include/stage.h."""
        padding = max(_FEWEST_AXES - len(self.rows.outer_axes), 0)
        numbers = [self.rows.steps, self.reverse, self.rows.lanes, self.slab, self.slabs]
        numbers += [*reversed(self.rows.outer), *[1] * padding]
        nowhere = StridedArray(-1, self.real, self.rows.shape, (0,) * len(self.rows.shape))
        for operand in self.operands:
            *inner, outer = operand.strides or self.rows.strides(operand.array or nowhere, self.slab)
            numbers += [*inner, *reversed(outer), *[0] * padding]
        return numbers


class Variant(NamedTuple):
    macros: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, macros: Mapping[str, object]) -> "Variant":
        """A list ends in a comma, so that a header can add to it whether or not it is empty."""
        texts = (
            "".join(f"{item}," for item in v) if isinstance(v, list) else str(v) for v in macros.values()
        )
        return cls(tuple(zip(macros, texts, strict=True)))

    def defines(self) -> dict[str, object]:
        return {f"OK_{name}": text for name, text in self.macros}
