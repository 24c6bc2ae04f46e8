"""A job made ready for one device: all that is left for each call is to allocate, pack and launch."""

import operator
import struct
from collections.abc import Callable, Container, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np

from ..description import Input
from ..hints import Array
from ..job import Buffer, Job, Source, dense_strides
from . import compiler, devices, geometry

_ALIGNMENT = 256


class Plan:
    def __init__(self, job: Job, reads: Sequence[Input], device: int, misaligned: Container[int]) -> None:
        cupy = devices.load_cupy()
        steps = geometry.steps(job, reads, devices.hardware(device), misaligned)
        self.device, self.presets = device, job.presets
        self._runtime, self._alloc = cupy.cuda.runtime, cupy.cuda.alloc
        self._makers = [buffer and _maker(cupy, buffer) for buffer in job.results]
        sizes = (geometry.ceil_div(buffer.bytes, _ALIGNMENT) * _ALIGNMENT for buffer in job.temporaries)
        *self._offsets, self._temporary_bytes = accumulate(sizes, initial=0)
        zero = len(job.presets) + len(job.results) + len(job.temporaries)
        with cupy.cuda.Device(device):
            self._steps = [_prepare(step, device, zero) for step in steps]

    def execute(self, values: list[Any], params: Sequence[float], outs: Sequence[Any]) -> list[Any]:
        """`values` has each operand's address or number, and is used up. Gives the results."""
        current = self._runtime.getDevice()
        if current != self.device:
            self._runtime.setDevice(self.device)
            try:
                return self.execute(values, params, outs)
            finally:
                self._runtime.setDevice(current)

        results = []
        for place, make in enumerate(self._makers):
            result = outs[place]
            if result is None and make:
                result = make()
            results.append(result)
            values.append(0 if result is None else result.data.ptr)
        if self._offsets:
            start, _owner = self._workspace()
            values += [start + offset for offset in self._offsets]
        values.append(0)
        values += params
        for function, pick, pack, block, shared_bytes, launches in self._steps:
            call = np.void(pack(*pick(values)))  # which CuPy passes by value, faster than any array
            for grid, plan in launches:
                function(grid, block, (plan, call), shared_bytes)
        return results

    def _workspace(self) -> tuple[int, object]:
        if not self._temporary_bytes:
            return 0, None
        if allocate := devices.allocator.get():
            return allocate(self._temporary_bytes, self.device)
        memory = self._alloc(self._temporary_bytes)
        return memory.ptr, memory


def _maker(cupy: Any, buffer: Buffer) -> Callable[[], Array]:
    shape, strides, dtype = buffer
    if not buffer.bytes or strides == dense_strides(shape, dtype.itemsize):
        return partial(cupy.ndarray, shape, dtype)
    size = buffer.bytes
    return lambda: cupy.ndarray(shape, dtype, cupy.cuda.alloc(size), strides)


@cache
def _function(source: Source, variant: geometry.Variant, device: int) -> Any:
    cubin = compiler.kernel(source, variant, devices.hardware(device).arch)
    return devices.function(cubin, compiler.kernel_name(source), device)


def _prepare(step: geometry.Step, device: int, zero: int) -> tuple[Any, ...]:
    """`zero` is the place of a 0 among a call's values. The params follow it."""
    slots = [view.slot if view else zero for view in step.views]
    slots += [zero if step.partials is None else step.partials]
    slots += range(zero + 1, zero + 1 + step.source.params)
    kinds = "".join("d" if view and view.number else "Q" for view in step.views)
    call = struct.Struct(f"{kinds}Q{step.source.params}d8x")  # `Call` in include/cuda/launch.h
    return (
        _function(step.source, step.variant, device),
        operator.itemgetter(*slots),
        call.pack,
        (step.threads,),
        step.shared_bytes,
        [((blocks,), np.void(plan)) for blocks, plan in step.launches],
    )
