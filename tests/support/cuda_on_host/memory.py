"""The host's side of device memory. The allocations themselves are in `c/global_memory.c`."""

import ctypes
from ctypes import c_char_p, c_int, c_uint64

from .errors import Fault

DEVICE_COUNT = 2
DEVICE_BYTES = 16 * 2**30

_FIRST_DEVICE_ADDRESS = 2**48


def on_device(address: int) -> bool:
    return address >= _FIRST_DEVICE_ADDRESS


class Memory:
    def __init__(self, core: ctypes.CDLL) -> None:
        self._core = core
        self.used = [0] * DEVICE_COUNT
        core.gpu_allocate.restype, core.gpu_allocate.argtypes = c_uint64, [c_uint64, c_int]
        core.gpu_free.restype, core.gpu_free.argtypes = c_uint64, [c_uint64]
        core.gpu_device_of.argtypes = [c_uint64]
        core.gpu_host_view.restype, core.gpu_host_view.argtypes = c_uint64, [c_uint64, c_uint64, c_int]
        core.gpu_problem.restype = c_char_p

    def allocate(self, size: int, device: int) -> int:
        address: int = (
            self._core.gpu_allocate(size, device) if self.used[device] + size <= DEVICE_BYTES else 0
        )
        if not address:
            raise MemoryError(f"device {device} has no room for {size} bytes")
        self.used[device] += size
        return address

    def free(self, address: int) -> None:
        device = self.device_of(address)
        if device is None:
            raise Fault(f"free of {address:#x}, which is not allocated")
        self.used[device] -= self._core.gpu_free(address)

    def device_of(self, address: int) -> int | None:
        device: int = self._core.gpu_device_of(address)
        return None if device < 0 else device

    def host_address(self, address: int, size: int, *, write: bool) -> int:
        """Where the host finds `size` bytes that it is about to read or write, after checking them."""
        if not size or not on_device(address):
            return address
        host: int = self._core.gpu_host_view(address, size, write)
        if not host:
            raise Fault(f"copy or library call: {self._core.gpu_problem().decode()}")
        return host

    def copy(self, target: int, source: int, size: int) -> None:
        source = self.host_address(source, size, write=False)
        ctypes.memmove(self.host_address(target, size, write=True), source, size)

    def fill(self, target: int, byte: int, size: int) -> None:
        ctypes.memset(self.host_address(target, size, write=True), byte, size)

    def read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(self.host_address(address, size, write=False), size)

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(self.host_address(address, len(data), write=True), data, len(data))
