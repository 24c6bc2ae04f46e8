"""The host's time for a call on a GPU, with the launch itself left out. It needs no GPU:

    python tests/support/cuda_on_host/run.py benchmarks/gpu_host.py

Results come from CuPy's memory pool. Where PyTorch sees no GPU, its tensors are on the CPU and are only
described as CUDA's, so their results come from its CPU allocator.
"""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import cupy as cp
import numpy as np
import torch

import opkiln as ok
import opkiln.torch as ot
from opkiln_runtime.core.backends.cuda import devices
from opkiln_runtime.torch import private
from opkiln_runtime.torch.launch import TensorLauncher

WIDTH, ROUNDS = 64, 7
ROW_COUNTS = range(513, 1013)  # a new set of them would need new launchers, so each round has a part

# A call on a package, for arrays that `make(shape, dtype)` gives.
Case = Callable[[Any, Callable[..., Any], int], Callable[[], object]]
CASES: dict[str, Case] = {
    "gelu": lambda ops, make, rows: partial(ops.gelu, make((rows, WIDTH))),
    "swiglu": lambda ops, make, rows: partial(ops.swiglu, make((rows, WIDTH)), make((rows, WIDTH))),
    "softmax": lambda ops, make, rows: partial(ops.softmax, make((rows, WIDTH)), -1),
    "layer_norm": lambda ops, make, rows: partial(
        ops.layer_norm, make((rows, WIDTH)), make((WIDTH,)), make((WIDTH,))
    ),
    "cross_entropy": lambda ops, make, rows: partial(
        ops.cross_entropy, make((rows, WIDTH)), make((rows,), "int64")
    ),
}


def stubs() -> Iterator[Any]:
    yield mock.patch.object(devices, "function", lambda *_: lambda *_: None)
    yield mock.patch.object(cp.cuda.runtime, "getDevice", int)
    if not torch.cuda.is_available():
        allocator = TensorLauncher.allocator
        yield mock.patch.object(torch.Tensor, "get_device", staticmethod(int))
        yield mock.patch.object(TensorLauncher, "allocator", lambda *given: on_cpu(allocator(*given)))
        yield mock.patch.object(private, "raw_stream", int)


def on_cpu(allocate: Any) -> Any:
    allocate.keywords["device"] = torch.device("cpu")
    return allocate


def cupy_array(shape: tuple[int, ...], dtype: str = "float32") -> Any:
    return cp.empty(shape, np.dtype(dtype))


def tensor(shape: tuple[int, ...], dtype: str = "float32") -> Any:
    return torch.empty(
        shape, dtype=getattr(torch, dtype), device="cuda" if torch.cuda.is_available() else "cpu"
    )


def microseconds(calls: Iterable[Callable[[], object]]) -> float:
    listed = list(calls)
    start = time.thread_time()
    for call in listed:
        call()
    return 1e6 * (time.thread_time() - start) / len(listed)


def measure(call_of: Callable[[int], Callable[[], object]]) -> tuple[float, float]:
    """The medians of a repeated call and of a call with a new number of rows."""
    repeated = call_of(1024)
    repeated()
    rounds = [ROW_COUNTS[first::ROUNDS] for first in range(ROUNDS)]
    times = [(microseconds([repeated] * 200), microseconds(map(call_of, new))) for new in rounds]
    again, new = zip(*times, strict=True)
    return statistics.median(again), statistics.median(new)


def main() -> None:
    cp.cuda.set_allocator(cp.cuda.MemoryPool().malloc)
    print("| op | CuPy, µs | new rows | tensors, µs | new rows | tensors over CuPy |")
    print("|---|---|---|---|---|---|")
    with ExitStack() as stack:
        for stub in stubs():
            stack.enter_context(stub)
        for name, case in CASES.items():
            arrays, new_arrays = measure(partial(case, ok, cupy_array))
            tensors, new_tensors = measure(partial(case, ot, tensor))
            new = new_arrays / arrays, new_tensors / tensors
            print(
                f"| {name} | {arrays:.1f} | {new[0]:.1f}x | {tensors:.1f} | {new[1]:.1f}x "
                f"| {tensors / arrays:.1f}x |"
            )


if __name__ == "__main__":
    main()
