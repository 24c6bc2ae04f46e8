"""The cuBLAS calls behind `cupy.matmul`, done by NumPy. Matrices are column-major, as in cuBLAS."""

import contextlib
import ctypes
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from .errors import Fault
from .machine import Machine

# By cudaDataType.
_FLOAT32, _FLOAT64 = 0, 1
_DTYPES: dict[int, np.dtype[Any]] = {
    _FLOAT32: np.dtype("f4"),
    _FLOAT64: np.dtype("f8"),
    2: np.dtype("f2"),
    3: np.dtype("i1"),
    10: np.dtype("i4"),
}
with contextlib.suppress(ImportError):  # a machine with a real GPU imports this package too, and may lack it
    import ml_dtypes

    _DTYPES[14] = np.dtype(ml_dtypes.bfloat16)


class _Operand(NamedTuple):
    address: int
    kind: int
    leading: int  # elements from one column to the next
    stride: int | None = 0  # elements from one matrix to the next; None if `address` holds their addresses


class Blas:
    """Takes the place of the module `cupy_backends.cuda.libs.cublas`. CuPy passes alpha 1 and beta 0."""

    CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
    CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_PEDANTIC, CUBLAS_COMPUTE_32F_FAST_TF32 = 68, 69, 77
    CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_64F_PEDANTIC, CUBLAS_COMPUTE_32I = 70, 71, 72
    CUBLAS_GEMM_DEFAULT, CUBLAS_GEMM_DEFAULT_TENSOR_OP = -1, 99
    CUBLASError = Fault

    def __init__(self, machine: Machine, current_stream: Callable[[], int]) -> None:
        self._machine, self._current_stream = machine, current_stream

    def create(self) -> int:
        return self._machine.new_handle()

    def destroy(self, handle: int) -> None:
        pass

    def getVersion(self, handle: int) -> int:
        return 120901

    # Each call starts with the handle, two transposition flags, m, n, k and alpha.

    def gemmEx(self, *args: int) -> None:
        self._submit(args, [_Operand(*args[at : at + 3]) for at in (7, 10, 14)], 1)

    def gemmStridedBatchedEx(self, *args: int) -> None:
        self._submit(args, [_Operand(*args[at : at + 4]) for at in (7, 11, 16)], args[20])

    def gemmBatchedEx(self, *args: int) -> None:
        self._submit(
            args, [_Operand(args[at], args[at + 1], args[at + 2], None) for at in (7, 10, 14)], args[17]
        )

    def sgemmBatched(self, *args: int) -> None:
        self._submit(args, [_Operand(args[at], _FLOAT32, args[at + 1], None) for at in (7, 9, 12)], args[14])

    def dgemmBatched(self, *args: int) -> None:
        self._submit(args, [_Operand(args[at], _FLOAT64, args[at + 1], None) for at in (7, 9, 12)], args[14])

    def _submit(self, args: tuple[int, ...], operands: list[_Operand], batch: int) -> None:
        if self._current_stream() in self._machine.captures:
            raise NotImplementedError("CuPy does not call cuBLAS during stream capture")
        transpose_a, transpose_b, m, n, k = args[1:6]
        a, b, c = operands
        for operand in operands:
            if operand.kind not in _DTYPES:
                raise NotImplementedError(f"the stand-in GPU has no matmul for cudaDataType {operand.kind}")
            if self._machine.memory.device_of(operand.address) != self._machine.device:
                raise Fault(f"matmul: wrong device: an operand is not on device {self._machine.device}")

        def multiply(_stream: int) -> None:
            for at_a, at_b, at_c in zip(*(self._addresses(each, batch) for each in operands), strict=True):
                left = self._matrix(at_a, a, k, m).T if transpose_a else self._matrix(at_a, a, m, k)
                right = self._matrix(at_b, b, n, k).T if transpose_b else self._matrix(at_b, b, k, n)
                with np.errstate(all="ignore"):
                    product = left.astype(np.float64) @ right.astype(np.float64)
                    self._matrix(at_c, c, m, n, write=True)[...] = product

        self._machine.submit("matmul", self._current_stream(), multiply)

    def _addresses(self, operand: _Operand, batch: int) -> Iterable[int]:
        if operand.stride is None:
            return map(int, np.frombuffer(self._machine.memory.read(operand.address, 8 * batch), np.uint64))
        step = operand.stride * _DTYPES[operand.kind].itemsize
        return (operand.address + index * step for index in range(batch))

    def _matrix(self, address: int, operand: _Operand, rows: int, columns: int, write: bool = False) -> Any:
        dtype, memory = _DTYPES[operand.kind], self._machine.memory
        pitch, column_bytes = operand.leading * dtype.itemsize, rows * dtype.itemsize
        size = pitch * (columns - 1) + column_bytes
        # The gaps between columns are not touched, so they may be uninitialised.
        starts, length = ([0], size) if pitch <= column_bytes else (range(0, size, pitch), column_bytes)
        hosts = [memory.host_address(address + start, length, write=write) for start in starts]
        buffer = memoryview((ctypes.c_char * size).from_address(hosts[0]))
        return np.ndarray((rows, columns), dtype, buffer, strides=(dtype.itemsize, pitch))
