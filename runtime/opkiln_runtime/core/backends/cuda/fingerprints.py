"""Hashes of CuPy arrays. They stay on the GPU, so taking one waits for nothing."""

from functools import cache
from pathlib import Path

import numpy as np

from ...spec.hints import Array
from . import compiler, devices
from .steps import ceil_div

_SOURCE = Path(__file__).parents[1] / "kernels" / "_cuda" / "fingerprint.cu"
_THREADS, _MOST_BLOCKS, _BYTES_A_THREAD = 256, 1024, 256


@cache
def cubin(arch: int) -> Path:
    return compiler.cubin("fingerprint", _SOURCE, {}, arch)


def take(array: Array) -> Array:
    """The hash, as one uint64 on the array's device."""
    with array.device:
        return _add(devices.load_cupy().zeros(1, np.uint64), array, 1)


def difference(array: Array, before: Array) -> Array:
    with array.device:
        return _add(before.copy(), array, -1)


def _add(total: Array, array: Array, sign: int) -> Array:
    device, (shape, strides) = array.device.id, (array.shape, array.strides)
    if array.data.ptr % 16 or not (array.flags.c_contiguous or array.flags.f_contiguous):
        # The kernel reads aligned, adjacent bytes. A broadcast element is copied once.
        shape = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
        array = (
            devices.load_cupy().ndarray((*shape, array.itemsize), np.uint8, array.data, (*strides, 1)).copy()
        )
    kernel = devices.function(cubin(devices.hardware(device).arch), "opkiln_fingerprint", device)
    blocks = min(ceil_div(array.nbytes, _THREADS * _BYTES_A_THREAD), _MOST_BLOCKS)
    kernel((blocks,), (_THREADS,), (array, total, np.int64(array.nbytes), np.int64(sign)))
    return total
