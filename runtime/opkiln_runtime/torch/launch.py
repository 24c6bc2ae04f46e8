"""Launches kernels on PyTorch's tensors, by their addresses, into results from PyTorch's allocator."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.backends.cpu import native
from ..core.dispatch.launcher import Launcher
from ..core.dispatch.library import Index, Library
from ..core.dispatch.plan import Allocator
from ..core.jobs.space import Options, Space
from ..core.spec.buffers import HOST, AbstractOperand, Buffer, Layout
from ..core.spec.description import as_number
from ..core.spec.dtypes import DType, arithmetic
from ..core.spec.hints import Shape
from . import memory, private, products
from .layout import NOT_TENSORS, PLAIN_TENSORS, common_device, empty_results, space_of, to_numpy, to_torch

_scalar_types: dict[torch.dtype, type] = {}  # NumPy's, for each dtype so far

native.borrow_threads(private.library_path, torch.get_num_threads)


class TensorLauncher(Launcher):
    native_reader = (
        private.dlpack_exchange_api,
        *(PLAIN_TENSORS if private.dlpack_exchange_api else (None, None)),
        _scalar_types,
        *("dtype", "is_neg", "storage_offset", "untyped_storage", "nbytes"),
    )

    def describe(self, value: Any) -> Buffer | None:
        scalar_type = _scalar_types.setdefault(value.dtype, to_numpy(value.dtype).type)
        if not (value.is_cuda or value.is_cpu) or value.layout is not torch.strided:
            return None
        if value.is_nested or value.is_neg() or private.is_zero_tensor(value) or memory.missing_bytes(value):
            return None
        size = value.itemsize
        strides = tuple([stride * size for stride in value.stride()])
        return value.data_ptr(), value.get_device(), scalar_type, value.shape, strides

    def address(self, array: Tensor) -> int:
        return array.data_ptr()

    def allocator(self, layout: Layout, device: int, index: int) -> Allocator:
        return memory.allocator(layout, device)

    def stream(self, device: int) -> int | None:
        return None if device == HOST else private.raw_stream(device)

    def assign(self, target: Tensor, source: Tensor) -> None:
        target.detach().copy_(source)

    def to_numpy(self, array: Tensor) -> "np.ndarray[Any, Any]":
        wide = to_torch(arithmetic(to_numpy(array.dtype))) if array.is_floating_point() else array.dtype
        return array.detach().to("cpu", wide, copy=True).numpy()

    def library(self, operands: Sequence[Any]) -> Library:
        return _Tensors(next(value.device for value in operands if type(value) not in NOT_TENSORS))

    def space(self, operands: Sequence[AbstractOperand], options: Options) -> Space:
        return space_of(self.kernel, operands, options)

    def check_and_run(self, operands: Sequence[Any], params: Sequence[Any], out: Any, **options: Any) -> Any:
        """An operand is a tensor, a float, a `ShapeDtype` or None."""
        kernel = self.kernel
        if common_device(kernel.op.name, kernel.reads, operands).type == "meta":
            return empty_results(kernel, operands, options)
        real = [self._in_memory(read.name, value) for read, value in zip(kernel.reads, operands, strict=True)]
        numbers = [as_number(kernel.op.name, *pair) for pair in zip(kernel.op.params, params, strict=True)]
        outs = self.no_outs if out is None else out if len(self.no_outs) > 1 else (out,)
        results = self.launch(real, numbers, [self._in_memory("out", tensor) for tensor in outs], options)
        return results if len(results) > 1 else results[0]

    def _in_memory(self, name: str, value: Any) -> Any:
        return value if type(value) in NOT_TENSORS else memory.in_memory(self.kernel.op.name, name, value)


class _Tensors(Library):
    def __init__(self, device: torch.device) -> None:
        self._device, self.on_host, self.module = device, device.type == "cpu", torch

    def context(self) -> torch.autocast:
        return torch.autocast(self._device.type, enabled=False)

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        return memory.empty(shape, dtype, self._device)

    def full(self, shape: Shape, value: float, dtype: DType) -> Tensor:
        return self.empty(shape, dtype).fill_(value)

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self._device)

    def cast(self, array: Tensor, dtype: DType) -> Tensor:
        return array.to(to_torch(dtype))

    def blas_dtype(self, dtype: DType) -> DType:
        is_fast = not self.on_host or (
            to_torch(dtype) is torch.bfloat16 and private.cpu_multiplies_bfloat16()
        )
        return dtype if is_fast else arithmetic(dtype)

    def matmul(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None and not self.on_host:
            return torch.mm(a, b, out_dtype=torch.float32) if a.itemsize < 4 else a @ b
        if not products.suits_onednn(a, b.T):
            return torch.mm(a, b, out=out)
        if out is None:
            return products.linear(a, b.T)
        for start in range(0, b.shape[1], products.BLOCK):
            out[:, start : start + products.BLOCK] = products.linear(a, b.T[start : start + products.BLOCK])
        return out

    def add_product(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        if total.dtype == a.dtype and not products.suits_onednn(a, b.T):
            total.addmm_(a, b)
        else:
            super().add_product(total, a, b)

    def add_at(self, total: Tensor, index: Index, values: Tensor) -> None:
        total.index_put_(index, values, accumulate=True)
