"""Launches kernels on PyTorch's tensors, by their addresses, into results from PyTorch's allocator."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..core.backends.cpu import native
from ..core.dispatch.launcher import Launcher
from ..core.dispatch.plan import Allocator
from ..core.jobs.job import Job
from ..core.jobs.space import Options
from ..core.spec.buffers import HOST, AbstractOperand, Buffer, Layout
from ..core.spec.description import as_number
from ..core.spec.dtypes import arithmetic
from . import memory, private
from .layout import (
    NOT_TENSORS,
    PLAIN_TENSORS,
    common_device,
    kernel_options,
    memory_order,
    result_layouts,
    space_of,
    to_numpy,
    to_torch,
)

_scalar_types: dict[torch.dtype, type] = {}  # NumPy's, for the dtypes that have passed a check

native.borrow_threads(private.library_path, torch.get_num_threads)


class TensorLauncher(Launcher):
    """`run` takes the options `settings` and, for a backward, `wanted`."""

    native_reader = (
        private.dlpack_exchange_api,
        *(PLAIN_TENSORS if private.dlpack_exchange_api else (None, None)),
        _scalar_types,
        *("dtype", "is_neg", "storage_offset", "untyped_storage", "nbytes"),
    )

    def describe(self, value: Any) -> Buffer | None:
        scalar_type = _scalar_types.get(value.dtype)
        if not (scalar_type and (value.is_cuda or value.is_cpu)) or value.layout is not torch.strided:
            return None
        if value.is_nested or value.is_neg() or private.is_zero_tensor(value) or memory.missing_bytes(value):
            return None
        size = value.itemsize
        strides = tuple([stride * size for stride in value.stride()])
        return value.data_ptr(), value.get_device(), scalar_type, value.shape, strides

    def address(self, array: torch.Tensor) -> int:
        return array.data_ptr()

    def allocator(self, layout: Layout, device: int, index: int) -> Allocator:
        return memory.allocator(layout, device)

    def stream(self, device: int) -> int | None:
        return None if device == HOST else private.raw_stream(device)

    def assign(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.detach().copy_(source)

    def to_numpy(self, array: torch.Tensor) -> "np.ndarray[Any, Any]":
        wide = to_torch(arithmetic(to_numpy(array.dtype))) if array.is_floating_point() else array.dtype
        return array.detach().to("cpu", wide, copy=True).numpy()

    def job(
        self, operands: Sequence[AbstractOperand], outs: Sequence[Layout | None], options: Options
    ) -> Job:
        space = space_of(self.kernel, operands, kernel_options(self.kernel, **options))
        return Job(space, outs, memory_order(space, [getattr(value, "strides", None) for value in operands]))

    def check_and_run(self, operands: Sequence[Any], params: Sequence[Any], out: Any, **options: Any) -> Any:
        """An operand is a tensor, a float, a `ShapeDtype` or None."""
        kernel = self.kernel
        device = common_device(kernel, operands)
        if device.type == "meta":
            results = tuple(
                layout and layout.empty(device)
                for layout in result_layouts(kernel, operands, kernel_options(kernel, **options))
            )
        else:
            real = [
                self._in_memory(read.name, value) for read, value in zip(kernel.reads, operands, strict=True)
            ]
            numbers = [
                as_number(kernel.op.name, *pair) for pair in zip(kernel.op.params, params, strict=True)
            ]
            outs = self.no_outs if out is None else out if len(self.no_outs) > 1 else (out,)
            outs = [self._in_memory("out", tensor) for tensor in outs]
            results = self.launch(real, numbers, outs, options)
        return results if len(results) > 1 else results[0]

    def _in_memory(self, name: str, value: Any) -> Any:
        if type(value) in NOT_TENSORS:
            return value
        _scalar_types[value.dtype] = to_numpy(value.dtype).type
        return memory.in_memory(self.kernel.op.name, name, value)
