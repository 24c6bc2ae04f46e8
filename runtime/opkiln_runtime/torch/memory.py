"""A tensor's storage: whether its values are really there, and how results get theirs.

Launchers read tensors by address. `Tensor.numpy` is slower, lacks bfloat16, and forbids resizing the storage
for ever after, which FSDP does to its weights.
"""

import ctypes
import mmap
from functools import partial

import torch

from ..core.dispatch.plan import Allocator
from ..core.spec.buffers import HOST, Layout, dense_strides
from ..core.spec.dtypes import DType
from ..core.spec.hints import Shape
from . import private
from .layout import to_torch

_HUGE_PAGE = 2 << 20
_HUGE_PAGE_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)


def missing_bytes(tensor: torch.Tensor) -> tuple[int, int] | None:
    """The bytes that its storage holds and those that it needs, if the storage has been freed or shrunk."""
    needed = tensor.nbytes
    if not needed:
        return None
    if not tensor.is_contiguous():
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        needed = (1 + sum((size - 1) * stride for size, stride in axes)) * tensor.itemsize
    if offset := tensor.storage_offset():
        needed += int(offset) * tensor.itemsize
    storage = tensor.untyped_storage()
    held = storage.nbytes() if storage.data_ptr() else 0
    return (held, needed) if held < needed else None


def in_memory(op: str, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with its values in memory. PyTorch keeps some negatives and zeros only as a flag."""
    if private.is_zero_tensor(tensor):
        return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    if missing := missing_bytes(tensor):
        got = "holds {} bytes of the {} that it needs".format(*missing) if missing[0] else "is freed"
        raise ValueError(f"{op}: {name} must have memory, got a tensor whose storage {got}")
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def allocator(layout: Layout, device: int) -> Allocator:
    shape, dtype = layout.shape, to_torch(layout.dtype)
    strides = tuple(stride // dtype.itemsize for stride in layout.strides)
    if device != HOST:
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=torch.device("cuda", device))
    allocate = partial(private.empty_strided_cpu, shape, strides, dtype)
    is_large = layout.bytes >= 2 * _HUGE_PAGE and _HUGE_PAGE_ADVICE
    return (lambda: with_huge_pages(allocate())) if is_large else allocate


def empty(shape: Shape, dtype: DType, device: torch.device) -> torch.Tensor:
    layout = Layout(tuple(shape), dense_strides(shape, dtype.itemsize), dtype)
    return allocator(layout, HOST if device.type == "cpu" else device.index)()


_libc = ctypes.CDLL(None)


def with_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """A large result is fresh memory, and with small pages its faults take longer than most kernels."""
    start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
    length = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
    if length > 0 and _HUGE_PAGE_ADVICE:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _HUGE_PAGE_ADVICE)
    return tensor
