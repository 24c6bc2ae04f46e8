"""What a call of a recurrence has to do: a scan for each stage, and a fold for each shared gradient.

The backward first computes the temporaries again, and then takes the stages in reverse. Each task that adds
to a gradient writes a copy of its own, so that the copies are summed in a fixed order.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import numpy as np

from ..spec.buffers import Layout, dense_strides
from ..spec.description import OutputKind
from ..spec.dtypes import FLOAT64
from ..spec.hints import Shape
from ..spec.recurrence import Stage
from .axes import RecurrenceSpace
from .job import FOLD, Job, Loop, View, make_loop
from .scans import Mode, Operand, Scan, ScanAxes, Slots, StridedArray, lay_out
from .space import AxisMap, Output, broadcast, with_size

Arrays = Mapping[str, StridedArray | None]
SlabOf = Callable[[Scan], int]

_SEED = Mode.SCALAR, Mode.SCALAR, Mode.NUMBERING


class RecurrenceJob(Job):
    space: RecurrenceSpace

    def _plan(self, outputs: Sequence[Output | None], outs: Sequence[Layout | None]) -> None:
        self.allows_in_place = False
        self._op, self._stages = self.space.kernel.op, self.space.kernel.stages.stages
        self._is_backward = bool(self.space.kernel.differentiated)
        self._reads = [*map(self._operand_at, range(len(self.space.operands)))]
        layouts = map(self._add_result, outputs, outs)
        self._writes = [
            self._placed(slot, output.placed, layout) if output and layout else None
            for slot, (output, layout) in enumerate(zip(outputs, layouts, strict=True), len(self._reads))
        ]
        reads = iter(self._reads)
        self._arrays = {read.name: next(reads) for read in self._op.inputs}  # and the temporaries, in time
        self._seed = [next(reads), next(reads), self._numbering()] if self._op.seed else []

    def schedule(self, slab_of: SlabOf) -> list[Loop | Scan]:
        """What to run in order, for a target whose tasks take that many lanes."""
        op = self._op
        # In a backward these are the gradients of the results and of the last states.
        given = iter(self._reads[len(op.inputs) + len(op.seed) :] if self._is_backward else self._writes)
        has_ends = self.space.kernel.writes[0].kind is not OutputKind.STATISTIC
        ends: Arrays = {name: next(given) if has_ends else None for name in (*op.outputs, *op.states)}
        checkpoints: Arrays = {name: next(given, None) for name in op.states}
        scans = []
        for stage in self._stages:
            temporaries = self._temporaries(stage)
            self._arrays |= temporaries
            written = (temporaries, {}) if self._is_backward else ({**temporaries, **ends}, checkpoints)
            scans.append(self._scan(stage, slab_of, *written))
        backward = self._backward(slab_of, ends, checkpoints) if self._is_backward else []
        return [*(scan for scan in scans if scan.writes), *backward]

    def _backward(self, slab_of: SlabOf, ends: Arrays, checkpoints: Arrays) -> list[Loop | Scan]:
        names = [self._op.inputs[slot].name for slot in self.space.kernel.differentiated]
        grads = {name: grad for name, grad in zip(names, self._writes, strict=True) if grad}
        stages: list[Stage] = []
        for stage in self._stages:
            if not grads.keys().isdisjoint([*stage.inputs, *stage.states]):
                stages.insert(0, stage)
                grads |= self._temporaries(stage)
        scans = [self._scan(stage, slab_of, {**grads, **ends}, checkpoints, grads) for stage in stages]
        folds = {name: self._fold(name, grad, scans) for name, grad in grads.items()}
        loops: list[Loop | Scan | None] = []
        for scan in scans:  # a temporary's gradient is whole before the stage that wrote it reads that
            loops += [*(folds.pop(name, None) for name in scan.stage.results), scan]
        return [loop for loop in (*loops, *folds.values()) if loop]

    def _fold(self, name: str, grad: StridedArray, scans: Sequence[Scan]) -> Loop | None:
        """Unless one task writes a gradient, points the scans at copies and gives the loop to sum them."""
        writers = [scan for scan in scans if name in scan.slots.grads]
        counts, real = [math.prod(scan.copies(name)) for scan in writers], self.space.real
        if (total := sum(counts)) == 1:
            return None
        order = sorted(range(len(grad.shape)), key=lambda axis: -abs(grad.strides[axis]))
        dense, pitch = dense_strides(grad.shape, real.itemsize, order), math.prod(grad.shape) * real.itemsize
        slot = self.temporary(Layout((total, *grad.shape), (pitch, *dense), real))
        copy = StridedArray(slot, real, grad.shape, _broadcasting(grad.shape, dense))
        for scan, first in zip(writers, accumulate(counts, initial=0), strict=False):
            scan.write_copies(name, copy, first, pitch)
        views = [
            View(slot, real, (*copy.strides, pitch)) if total else None,
            None,
            View(grad.slot, grad.dtype, (*grad.strides, 0), per_row=True),
        ]
        return make_loop(FOLD, real, (*grad.shape, total), views, order, [len(order)])

    def _scan(
        self, stage: Stage, slab_of: SlabOf, ends: Arrays, checkpoints: Arrays, grads: Arrays | None = None
    ) -> Scan:
        """With `grads` it is a backward, and `ends` are the gradients of the results and the last states."""
        space, source, states = self.space, self.space.kernel.source, stage.states
        own = [*stage.inputs, *states]
        arrays = [*map(self._arrays.get, own), *map(ends.get, [*stage.results, *states])]
        arrays += [*map(checkpoints.get, states), *map((grads or {}).get, own), *self._seed[2:]]
        time, apart = (space.time, None) if states else (None, space.time)
        rows = lay_out(self._shape(stage), time, space.row, apart, [*filter(None, arrays)])

        def operands(names: Sequence[str], found: Arrays, mode: Mode = Mode.FIXED) -> list[Operand]:
            is_written = grads is None and found is not self._arrays
            return [
                self._operand(rows, name, found.get(name), mode)._replace(is_written=is_written)
                for name in names
            ]

        inputs = [self._input(rows, name) for name in stage.inputs]
        seed = [
            Operand(mode, array=array) for mode, array in zip(_SEED, self._seed, strict=False) if stage.draws
        ]
        firsts, results = operands(states, self._arrays), operands(stage.results, ends, Mode.EACH)
        slots = Slots(
            inputs + seed, firsts, results, operands(states, ends), operands(states, checkpoints), {}
        )
        if grads is not None:
            reads = dict(zip(own, inputs + firsts, strict=True))
            slots = slots._replace(
                results=[grad if grad.array else Operand() for grad in results],
                grads={
                    name: read._replace(array=grads[name], is_written=True)
                    for name, read in reads.items()
                    if name in grads
                },
            )
        lengths, windows = space.measures
        cost = stage.cost if grads is None else 3 * stage.cost  # the replay, and a step of twice the work
        scan = Scan(
            source._replace(entry=source.entry._replace(name=stage.entry, cost=cost)),
            stage,
            space.real,
            rows,
            (lengths, windows) if stage.spans_row else ([rows.width] * len(lengths), []),
            space.reverse,
            slots,
        )
        return scan._replace(slab=slab_of(scan))

    def _input(self, rows: ScanAxes, name: str) -> Operand:
        array, time = self._arrays[name], rows.time
        if array is None:
            return Operand(default=self._default_of(name))
        is_timeless = time is not None and not (
            time in self.space.axes_of(name) and rows.fills(array, [time])
        )
        if array.is_number or is_timeless:
            return self._operand(rows, name, array, Mode.FIXED)
        mode = Mode.EACH if rows.fills(array, rows.lane_axes) else Mode.SHARED
        operand = self._operand(rows, name, array, mode)
        return operand if rows.fills(array, [rows.row]) else operand._replace(width=1)

    def _operand(self, rows: ScanAxes, name: str, array: StridedArray | None, mode: Mode) -> Operand:
        has_row = rows.row in self.space.axes_of(name)
        return Operand(mode, rows.width if has_row else 1, has_row, array, default=self._default_of(name))

    def _default_of(self, name: str) -> float:
        return next((read.default or 0.0 for read in self._op.inputs if read.name == name), 0.0)

    def _shape(self, stage: Stage) -> Shape:
        """A stage that writes only temporaries is no larger than its inputs make it."""
        space, row = self.space, self.space.row
        if stage.states or any(name in self._op.outputs for name in stage.results):
            axes = {row, *(axis for name in (*stage.results, *stage.states) for axis in space.axes_of(name))}
            axes |= {space.time} if stage.states else set()
            return tuple(size if axis in axes else 1 for axis, size in enumerate(space.shape))
        given = [array.shape for name in stage.inputs if (array := self._arrays[name])]
        shape = broadcast((1,) * len(space.shape), *given) or ()
        return with_size(shape, row, space.shape[row]) if row is not None and stage.spans_row else shape

    def _temporaries(self, stage: Stage) -> dict[str, StridedArray]:
        """New memory for those that a stage writes, or for their gradients."""
        shape, real, found = self._shape(stage), self.space.real, {}
        for name in (name for name in stage.results if name not in self._op.outputs):
            axes = tuple(sorted(self.space.axes_of(name)))
            own = tuple(shape[axis] for axis in axes)
            layout = Layout(own, dense_strides(own, real.itemsize), real)
            found[name] = self._placed(self.temporary(layout), AxisMap(own, axes), layout)
        return found

    def _numbering(self) -> StridedArray:
        row, shape = self.space.row, self.space.shape
        shape = shape if row is None else with_size(shape, row, 1)
        return StridedArray(-1, np.dtype(np.uint8), shape, _broadcasting(shape, dense_strides(shape, 1)))

    def _operand_at(self, slot: int) -> StridedArray | None:
        value, rank = self.space.operands[slot], len(self.space.shape)
        if isinstance(value, Layout):
            return self._placed(slot, self.space.places[slot], value)
        return (
            None if value is None else StridedArray(slot, FLOAT64, (1,) * rank, (0,) * rank, is_number=True)
        )

    def _placed(self, slot: int, placed: AxisMap, layout: Layout) -> StridedArray:
        space = self.space
        return StridedArray(slot, layout.dtype, space.aligned(placed), space.spread(placed, layout.strides))


def _broadcasting(shape: Shape, strides: Shape) -> Shape:
    return tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
