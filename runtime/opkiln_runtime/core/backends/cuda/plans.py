"""A job compiled for one GPU. All that is left for each call is to pack its arguments and launch."""

import operator
import struct
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ...jobs.job import Job
from ...spec.kernel import Source
from ..executable import Batch
from . import compiler, devices, resizing
from .steps import Step, ceil_div
from .structs import Launch, Variant

_ALIGNMENT = 256


class RawStream(NamedTuple):
    ptr: int  # all that CuPy reads of the stream that it launches on


class _LoadedStep(NamedTuple):
    function: Callable[..., None]
    pick: Callable[[list[Any]], tuple[Any, ...]]  # its arguments, from a call's values
    pack: Callable[..., bytes]
    block: tuple[int]
    shared_bytes: int


def workspace_layout(job: Job) -> tuple[list[int], int]:
    """The offset of each temporary, and the bytes of them all."""
    sizes = (ceil_div(layout.bytes, _ALIGNMENT) * _ALIGNMENT for layout in job.temporaries)
    *offsets, total = accumulate(sizes, initial=0)
    return offsets, total


class Launches:
    native: bytes | None = None
    batch: Batch | None = None

    def __init__(self, job: Job, steps: Sequence[Step], device: int) -> None:
        cupy = devices.load_cupy()
        self._device, self._runtime = device, cupy.cuda.runtime
        self._offsets, self.workspace_bytes = workspace_layout(job)
        zero = len(job.defaults) + len(job.results) + len(job.temporaries)
        with cupy.cuda.Device(device):
            self._steps = [_prepare(step, device, zero) for step in steps]
        self._planned = job.loops, steps
        self._launches = [_packed(step.launches) for step in steps]

    def resized(self, rows: int, most: int) -> "Launches":
        """For fewer rows than the `most` that it was planned for. Its operands must be contiguous."""
        other = object.__new__(Launches)  # `copy.copy` takes as long as a call
        other.__dict__.update(self.__dict__)
        loops, steps = self._planned
        other._launches = [*map(_packed, resizing.resized(loops[0], steps, rows, most))]
        return other

    def run(self, values: list[Any], params: Sequence[float], stream: int | None) -> None:
        current = self._runtime.getDevice()
        if current != self._device:
            self._runtime.setDevice(self._device)
            try:
                return self.run(values, params, stream)
            finally:
                self._runtime.setDevice(current)

        if self._offsets:
            start = values.pop() if self.workspace_bytes else 0
            values += [start + offset for offset in self._offsets]
        values.append(0)
        values += params
        raw = None if stream is None else RawStream(stream)
        for (function, pick, pack, block, shared_bytes), launches in zip(self._steps, self._launches):  # noqa: B905
            call = np.void(pack(*pick(values)))  # which CuPy passes by value, faster than any array
            for grid, shape in launches:
                function(grid, block, (shape, call), shared_bytes, raw)
        return None


@cache
def load_function(source: Source, variant: Variant, device: int) -> Any:
    cubin = compiler.kernel(source, variant, devices.hardware(device).arch)
    return devices.function(cubin, compiler.kernel_name(source), device)


def _prepare(step: Step, device: int, zero: int) -> _LoadedStep:
    """`zero` is the index of a 0 among a call's values. The params follow it."""
    slots = [view.slot if view and not view.is_numbering else zero for view in step.views]
    slots += [zero if step.partials is None else step.partials]
    slots += range(zero + 1, zero + 1 + step.source.params)
    kinds = "".join("d" if view and view.number else "Q" for view in step.views)
    call = struct.Struct(f"{kinds}Q{step.source.params}d8x")  # `Call` in include/cuda/launch.h
    return _LoadedStep(
        load_function(step.source, step.variant, device),
        operator.itemgetter(*slots),
        call.pack,
        (step.threads,),
        step.shared_bytes,
    )


def _packed(launches: list[Launch]) -> list[tuple[tuple[int], np.void]]:
    """The grid and the first argument of each."""
    return [((launch.blocks,), np.void(launch.pack())) for launch in launches]
