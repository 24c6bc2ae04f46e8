"""Launches kernels on NumPy's and CuPy's arrays."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ..backends.cpu import native
from ..jobs.space import Options
from ..spec.buffers import HOST, Buffer, Layout, ShapeDtype, dense_strides, is_broadcast
from ..spec.description import as_number
from ..spec.dtypes import is_float8
from ..spec.hints import Array
from . import guards
from .arguments import plain_operand, plain_options, plain_outs
from .arrays import address_of, aligned, assign, common_device, is_cupy, is_unaligned, overlap, to_host
from .launcher import Launcher
from .plan import Allocator


class ArrayLauncher(Launcher):
    address, assign, to_numpy = staticmethod(address_of), staticmethod(assign), staticmethod(to_host)

    def describe(self, value: Any) -> Buffer | None:
        if type(value) is np.ndarray:
            dtype = value.dtype
            return (
                (address_of(value), HOST, dtype.type, value.shape, value.strides) if dtype.isnative else None
            )
        cupy = sys.modules.get("cupy")
        if cupy is None or type(value) is not cupy.ndarray:
            return None
        data = value.data
        return data.ptr, data.device_id, value.dtype.type, value.shape, value.strides

    def allocator(self, layout: Layout, device: int, index: int) -> Allocator:
        if device == HOST:
            return native.array_allocator(layout, index)
        cupy, (shape, strides, dtype), size = sys.modules["cupy"], layout, layout.bytes
        if is_float8(dtype):  # CuPy makes no such array, but views bytes as one
            allocate_bytes = self.allocator(layout._replace(dtype=np.dtype(np.uint8)), device, index)
            return lambda: allocate_bytes().view(dtype)
        current_device = cupy.cuda.runtime.getDevice
        make: Allocator = partial(cupy.ndarray, shape, dtype)
        if size and strides != dense_strides(shape, dtype.itemsize):
            make = lambda: cupy.ndarray(shape, dtype, cupy.cuda.alloc(size), strides)  # noqa: E731

        def allocate() -> Array:
            if current_device() == device:
                return make()
            with cupy.cuda.Device(device):
                return make()

        return allocate

    def may_overwrite(self, device: int) -> bool:
        return device != HOST and not guards.any_on_device()

    def check_and_run(self, operands: Sequence[Any], params: Sequence[Any], out: Any, **options: Any) -> Any:
        kernel = self.kernel
        operands, params, options = self.plain(operands, params, options)
        outs = self.no_outs if out is None else plain_outs(kernel.op.name, out, len(kernel.writes))
        names = [*(read.name for read in kernel.reads), *["out"] * len(outs)]
        common_device(kernel.op.name, zip(names, (*operands, *outs), strict=True))
        if out is not None:
            outputs = self.space(operands, options).outputs()
            check_outs(kernel.op.name, outs, [o and ShapeDtype(o.placed.shape, o.dtype) for o in outputs])
        direct = [array if self._can_write_directly(array) else None for array in outs]
        results = self.fill(outs, self.launch(tuple(map(_readable, operands)), params, direct, options))
        return results if len(results) > 1 else results[0]

    def plain(
        self, operands: Sequence[Any], params: Sequence[Any], options: Options
    ) -> tuple[tuple[Any, ...], tuple[float, ...], dict[str, Any]]:
        name, reads = self.kernel.op.name, self.kernel.reads
        on_gpu = any(map(is_cupy, operands))
        return (
            tuple([plain_operand(name, *pair, on_gpu) for pair in zip(reads, operands, strict=True)]),
            tuple([as_number(name, *pair) for pair in zip(self.kernel.op.params, params, strict=True)]),
            plain_options(self.kernel.op, options),
        )

    def _can_write_directly(self, array: Array | None) -> bool:
        if isinstance(array, np.ndarray) and self.kernel.op.checks_indices:
            return False  # a bad index shows only while the kernel runs, and must leave `out` as it was
        return self.describe(array) is not None and not is_unaligned(array)


def check_outs(op: str, outs: Sequence[Any], results: Sequence[Any]) -> None:
    """Of a result this reads the shape and the dtype. It is None if it is not computed."""
    for index, (array, result) in enumerate(zip(outs, results, strict=True)):
        label = f"out[{index}]" if len(outs) > 1 else "out"
        if array is None:
            continue
        if result is None:
            raise ValueError(f"{op}: {label} must be None, because that gradient is not computed")
        if array.shape != result.shape:
            raise ValueError(f"{op}: {label} must have shape {result.shape}, got {array.shape}")
        if array.dtype.type is not result.dtype.type:
            raise TypeError(f"{op}: {label} must have dtype {result.dtype}, got {array.dtype}")
        guards.check_writable(op, label, array)
        if is_broadcast(array.shape, array.strides):
            raise ValueError(f"{op}: {label} must have memory for each element, got a broadcast array")
        if any(other is not None and overlap(array, other) for other in outs[:index]):
            raise ValueError(f"{op}: the arrays in out must not share memory")


def _readable(value: Any) -> Any:
    """A CuPy array as an aligned one of CuPy's own class."""
    return aligned(value).view(type=sys.modules["cupy"].ndarray) if is_cupy(value) else value
