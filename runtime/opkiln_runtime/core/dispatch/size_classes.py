"""Lets calls on a GPU that differ only in their number of rows share the work of planning.

Batches change length at every step. A call's rows are all its axes but the last, and its size class is their
number rounded up to a power of two. The class is planned once, and that plan is resized for each call. So a
call's plan, and with it the order of its sums, never depends on the calls before it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..backends.executable import Executable
from ..jobs.job import Job
from ..jobs.space import Space
from ..spec.buffers import AbstractOperand, Layout, ShapeDtype, dense_strides
from ..spec.description import Axis, InputKind, InputSpec, OutputKind
from ..spec.hints import Shape
from .plan import Allocator, Plan

_FEWEST_ROUNDED = 16  # up to here, each number of rows is a class of its own


class SizeClass(NamedTuple):
    lead: Shape  # the call's own axes of rows
    rows: int
    most: int
    # For each operand with those axes: its other axes, and whether it is contiguous rather than one value.
    rests: tuple[tuple[Shape, bool] | None, ...]
    key: object  # what the layouts of all the calls in the class have in common

    def largest(self, outlines: Sequence[AbstractOperand]) -> list[AbstractOperand]:
        """The operands of the call that is planned for the class."""
        lead, largest = (*[1] * (len(self.lead) - 1), self.most), list(outlines)
        for slot, (value, rest) in enumerate(zip(outlines, self.rests, strict=True)):
            if rest and isinstance(value, ShapeDtype):
                largest[slot] = ShapeDtype(lead + rest[0], value.dtype)
            elif rest and isinstance(value, Layout):
                shape, size = lead + rest[0], value.dtype.itemsize * rest[1]
                largest[slot] = Layout(shape, dense_strides(shape, size), value.dtype)
        return largest


def classify(reads: Sequence[InputSpec], outlines: Sequence[Any]) -> SizeClass | None:
    """None unless every operand is contiguous, or has no axes of rows."""
    lead = max([value.shape for value in outlines if type(value) in (Layout, ShapeDtype)], key=len)[:-1]
    rows, rank = math.prod(lead), len(lead)
    if rows < 2:
        return None
    rests: list[tuple[Shape, bool] | None] = []
    common: list[object] = []
    for read, value in zip(reads, outlines, strict=True):
        shape, rest = getattr(value, "shape", ()), None
        if len(shape) > (not read.per_row):
            strides = value.strides if type(value) is Layout else ()
            rest = shape[rank:], any(strides)
            if shape[:rank] != lead or len(shape) < rank + (not read.per_row):
                return None
            if rest[1] and strides != dense_strides(shape, value.dtype.itemsize):
                return None
        rests.append(rest)
        common.append((type(value), value.dtype, rest) if rest else type(value) is float or value)
    most = rows if rows <= _FEWEST_ROUNDED else 1 << (rows - 1).bit_length()
    return SizeClass(lead, rows, most, tuple(rests), (rank, most, *common))


def has_free_rows(job: Job, size_class: SizeClass) -> bool:
    """Whether the call treats all its rows alike, so that their number matters and their shape does not."""
    space, kernel, rank = job.space, job.space.kernel, len(size_class.lead)
    return (
        type(space) is Space
        and space.shape[:-1] == size_class.lead
        and space.shape[-1] > 0
        and space.row_axes == ((rank,) if kernel.op.axis else ())
        and not (kernel.parts or kernel.op.axis is Axis.GROUPS or job.loops[0].is_empty)
        and not any(read.kind is InputKind.CHANNEL for read in kernel.reads)
        and not any(write.kind in (OutputKind.COPY, OutputKind.UPDATE) for write in kernel.writes)
    )


def resizer(
    plan: Plan,
    job: Job,
    largest: SizeClass,
    resized: Callable[[int, int], Executable],
    allocator: Callable[[Layout, int, int], Allocator],
) -> Callable[[SizeClass], Plan]:
    """From the plan of a class's largest call, the function that gives the plan of any call in it."""
    kernel, rank = job.space.kernel, len(largest.lead)
    with_rows = [
        (index, layout.shape[rank:], layout.dtype)
        for index, (write, layout) in enumerate(zip(kernel.writes, job.results, strict=True))
        if layout and (largest.rests[write.slot] if write.kind is OutputKind.GRADIENT else layout.shape)
    ]
    counts = [slot for slot, read in enumerate(kernel.reads) if read.kind is InputKind.COUNT]

    def resize(call: SizeClass) -> Plan:
        lead, rows, most, *_ = call
        allocators = list(plan.allocators)
        for index, rest, dtype in with_rows:
            layout = Layout(lead + rest, dense_strides(lead + rest, dtype.itemsize), dtype)
            allocators[index] = allocator(layout, plan.device, index)
        defaults = [(slot, value / most * rows if slot in counts else value) for slot, value in plan.defaults]
        return plan._replace(allocators=tuple(allocators), executable=resized(rows, most), defaults=defaults)

    return resize
