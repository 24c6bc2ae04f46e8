"""A tensor's memory as a NumPy or CuPy array, and PyTorch's stream and allocator under the CUDA launcher.

Views are made from addresses. `Tensor.numpy` is slower, lacks bfloat16, and forbids resizing the storage for
ever after, which FSDP does to its weights. A view does not own its memory, so it must not outlive the launch.
"""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..dtypes import DType
from ..hints import Array, Shape

# NumPy takes a buffer and an offset but no address, so this buffer spans them all. It cannot start at 0.
_FIRST_ADDRESS = 1
_ALL_MEMORY = memoryview((ctypes.c_char * (sys.maxsize // 2)).from_address(_FIRST_ADDRESS))

HUGE_PAGE = 2 << 20
_HUGE_PAGE_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
_madvise = ctypes.CDLL(None).madvise if _HUGE_PAGE_ADVICE else None

_MOST_STREAMS = 1024
_streams: dict[tuple[int, int], Any] = {}  # CuPy's for PyTorch's, by device and address


def reach_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last."""
    if 0 in shape:
        return 0
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1


def require_memory(op: str, name: str, tensor: torch.Tensor) -> None:
    """A storage can be freed or shrunk under its tensors, which keep their shapes and offsets."""
    reach = tensor.numel() if tensor.is_contiguous() else reach_of(tensor.shape, tensor.stride())
    if reach:
        storage = tensor.untyped_storage()
        needed = (tensor.storage_offset() + reach) * tensor.itemsize
        held = storage.nbytes() if storage.data_ptr() else 0
        if held < needed:
            got = f"holds {held} bytes of the {needed} that it needs" if held else "is freed"
            raise ValueError(f"{op}: {name} must have memory, got a tensor whose storage {got}")


def with_zeros_in_memory(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch gives some gradients of 0 no memory at all."""
    if tensor._is_zerotensor():
        return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    return tensor


def host_view(tensor: Any, shape: Shape, strides: Shape, dtype: DType) -> Array:
    if 0 in shape:  # it may have no address
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, _ALL_MEMORY, tensor.data_ptr() - _FIRST_ADDRESS, strides)


def device_view(tensor: Any, shape: Shape, strides: Shape, dtype: DType) -> Array:
    import cupy

    size = reach_of(shape, tensor.stride()) * dtype.itemsize
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), size, tensor, tensor.device.index)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)


def ask_for_huge_pages(tensor: torch.Tensor) -> None:
    """A large result is fresh memory, and with small pages its faults take longer than most kernels."""
    if _madvise is not None:
        start = -(-tensor.data_ptr() // HUGE_PAGE) * HUGE_PAGE
        length = (tensor.data_ptr() + tensor.nbytes - start) // HUGE_PAGE * HUGE_PAGE
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _HUGE_PAGE_ADVICE)


@contextlib.contextmanager
def on_current_stream(name: str, device: torch.device) -> Iterator[None]:
    """Launches go to PyTorch's stream, which is also the one that its allocator reuses temporaries on."""
    try:
        import cupy
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            f"{name}: tensors on {device} need CuPy; install opkiln's extra for your CUDA, such as cuda12",
            name="cupy",
        ) from None
    from .. import cuda

    token = cuda.allocator.set(_allocate)
    try:
        with cupy.cuda.Device(device.index), _current_stream(cupy, device):
            yield
    finally:
        cuda.allocator.reset(token)


def _current_stream(cupy: Any, device: torch.device) -> Any:
    theirs = torch.cuda.current_stream(device)
    key = device.index, theirs.cuda_stream
    stream = _streams.get(key)
    if stream is None:
        if len(_streams) >= _MOST_STREAMS:
            _streams.clear()
        stream = _streams[key] = cupy.cuda.Stream.from_external(theirs)
    return stream


def _allocate(size: int, device: int) -> tuple[int, object]:
    owner = torch.empty_strided((size,), (1,), dtype=torch.uint8, device=torch.device("cuda", device))
    return owner.data_ptr(), owner
