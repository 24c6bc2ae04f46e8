"""Answers to the CUDA runtime calls that CuPy makes, under CuPy's names for them."""

import ctypes
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .errors import Fault
from .kernel import DEFAULT_SHARED_BYTES, MAX_BLOCK, MAX_GRID, MAX_SHARED_BYTES, MAX_THREADS
from .machine import Graph, Machine, Stream
from .memory import DEVICE_BYTES, DEVICE_COUNT, on_device
from .models import MODEL

CUDA_VERSION = 12090

# cudaDeviceAttr, the name in cudaDeviceProp, and the value: the model's, or else an H100's. Every
# other attribute is 0.
ATTRIBUTES = (
    (1, "maxThreadsPerBlock", MAX_THREADS),
    (8, "sharedMemPerBlock", DEFAULT_SHARED_BYTES),
    (9, "totalConstMem", 65536),
    (10, "warpSize", 32),
    (12, "regsPerBlock", 65536),
    (13, "clockRate", 1_755_000),
    (16, "multiProcessorCount", MODEL.processors),
    (31, "concurrentKernels", 1),
    (36, "memoryClockRate", 2_619_000),
    (37, "memoryBusWidth", 5120),
    (38, "l2CacheSize", 50 * 2**20),
    (39, "maxThreadsPerMultiProcessor", MODEL.threads),
    (41, "unifiedAddressing", 1),
    (75, "major", MODEL.arch // 10),
    (76, "minor", MODEL.arch % 10),
    (81, "sharedMemPerMultiprocessor", MODEL.shared_bytes),
    (82, "regsPerMultiprocessor", 65536),
    (97, "sharedMemPerBlockOptin", MAX_SHARED_BYTES),
    (106, "maxBlocksPerMultiProcessor", MODEL.blocks),
    (111, "reservedSharedMemPerBlock", MODEL.reserved_bytes),
)
_BY_NUMBER = {number: value for number, _, value in ATTRIBUTES} | dict(enumerate((*MAX_BLOCK, *MAX_GRID), 2))

# cudaMemoryType and cudaEventCreate's flag.
_UNREGISTERED, _PINNED, _DEVICE = range(3)
_DISABLE_TIMING = 2


@dataclass
class _Event:
    timed: bool
    time: float | None = None
    capture: Graph | None = None


class RuntimeApi:
    def __init__(self, machine: Machine, pointer_attributes: Callable[..., object]) -> None:
        self._machine, self._memory = machine, machine.memory
        self._pointer_attributes = pointer_attributes
        self._pinned: dict[int, ctypes.Array[ctypes.c_char]] = {}
        self._events: dict[int, _Event] = {}
        self._graphs: dict[int, Graph] = {}

    # Devices

    def _ensure_context(self) -> None:
        pass

    def driverGetVersion(self) -> int:
        return CUDA_VERSION

    def runtimeGetVersion(self) -> int:
        return CUDA_VERSION

    def getDeviceCount(self) -> int:
        return DEVICE_COUNT

    def getDevice(self) -> int:
        return self._machine.device

    def setDevice(self, device: int) -> None:
        self._machine.set_device(device)

    def deviceGetAttribute(self, attribute: int, device: int) -> int:
        return _BY_NUMBER.get(attribute, 0)

    def getDeviceProperties(self, device: int) -> dict[str, Any]:
        return {
            "name": b"stand-in",
            "totalGlobalMem": DEVICE_BYTES,
            "maxThreadsDim": MAX_BLOCK,
            "maxGridSize": MAX_GRID,
            **{name: value for _, name, value in ATTRIBUTES},
        }

    def deviceGetPCIBusId(self, device: int) -> str:
        return f"0000:{device:02x}:00.0"

    def deviceCanAccessPeer(self, device: int, peer: int) -> int:
        return 0

    def deviceSynchronize(self) -> None:
        self._machine.synchronise("deviceSynchronize")

    # Memory

    def memGetInfo(self) -> tuple[int, int]:
        return DEVICE_BYTES - self._memory.used[self._machine.device], DEVICE_BYTES

    def malloc(self, size: int) -> int:
        return self._memory.allocate(size, self._machine.device)

    def free(self, address: int) -> None:
        if address:
            self._machine.free(address)

    def hostAlloc(self, size: int, flags: int) -> int:
        buffer = ctypes.create_string_buffer(size + 1)
        self._pinned[ctypes.addressof(buffer)] = buffer
        return ctypes.addressof(buffer)

    def freeHost(self, address: int) -> None:
        self._pinned.pop(address, None)

    def pointerGetMemoryType(self, address: int) -> int:
        if on_device(address):
            return _DEVICE
        pinned = any(0 <= address - start < len(buffer) for start, buffer in list(self._pinned.items()))
        return _PINNED if pinned else _UNREGISTERED

    def pointerGetAttributes(self, address: int) -> object:
        device, kind = self._memory.device_of(address), self.pointerGetMemoryType(address)
        if device is None:
            return self._pointer_attributes(-2, 0, address, kind)
        return self._pointer_attributes(device, address, 0, kind)

    def memcpy(self, target: int, source: int, size: int, kind: int) -> None:
        if on_device(target) and not on_device(source):
            self._machine.synchronise("a blocking copy from the host")
        self._machine.refuse_in_capture("a blocking copy")
        self.memcpyAsync(target, source, size, kind, 0)

    def memcpyAsync(self, target: int, source: int, size: int, kind: int, stream: int) -> None:
        if not on_device(target):
            self._machine.synchronise("a copy to the host", stream)
        elif not on_device(source):
            self._machine.refuse_in_capture("a copy from the host")
        self._machine.submit("a copy", stream, lambda _: self._memory.copy(target, source, size))

    def memcpyPeer(self, target: int, _to: int, source: int, _from: int, size: int) -> None:
        self.memcpy(target, source, size, 0)

    def memcpyPeerAsync(self, target: int, _to: int, source: int, _from: int, size: int, stream: int) -> None:
        self.memcpyAsync(target, source, size, 0, stream)

    def memset(self, target: int, byte: int, size: int) -> None:
        self._machine.refuse_in_capture("a blocking memset")
        self.memsetAsync(target, byte, size, 0)

    def memsetAsync(self, target: int, byte: int, size: int, stream: int) -> None:
        self._machine.submit("a memset", stream, lambda _: self._memory.fill(target, byte, size))

    # Streams

    def streamCreate(self) -> int:
        return self.streamCreateWithPriority(0, 0)

    def streamCreateWithFlags(self, flags: int) -> int:
        return self.streamCreateWithPriority(flags, 0)

    def streamCreateWithPriority(self, flags: int, priority: int) -> int:
        handle = self._machine.new_handle()
        self._machine.streams[handle] = Stream(self._machine.device, flags, priority)
        return handle

    def streamDestroy(self, stream: int) -> None:
        self._machine.streams.pop(stream, None)
        self._machine.captures.pop(stream, None)

    def streamGetFlags(self, stream: int) -> int:
        return self._machine.streams.get(stream, Stream(0, 0, 0)).flags

    def streamGetPriority(self, stream: int) -> int:
        return self._machine.streams.get(stream, Stream(0, 0, 0)).priority

    def streamSynchronize(self, stream: int) -> None:
        self._machine.synchronise("streamSynchronize", stream)

    def streamQuery(self, stream: int) -> int:
        if stream in self._machine.captures:
            self._machine.refuse_in_capture("streamQuery")
        return 0

    def streamWaitEvent(self, stream: int, event: int, flags: int = 0) -> None:
        graph = self._events[event].capture
        if graph is not None and graph in self._machine.captures.values():
            self._machine.captures[stream] = graph

    # Events

    def eventCreate(self) -> int:
        return self.eventCreateWithFlags(0)

    def eventCreateWithFlags(self, flags: int) -> int:
        handle = self._machine.new_handle()
        self._events[handle] = _Event(timed=not flags & _DISABLE_TIMING)
        return handle

    def eventDestroy(self, event: int) -> None:
        del self._events[event]

    def eventRecord(self, event: int, stream: int) -> None:
        state = self._events[event]
        state.capture = self._machine.captures.get(stream)
        state.time = None if state.capture else time.perf_counter()

    def eventQuery(self, event: int) -> int:
        return 0

    def eventSynchronize(self, event: int) -> None:
        self._machine.synchronise("eventSynchronize")

    def eventElapsedTime(self, start: int, end: int) -> float:
        first, second = self._events[start], self._events[end]
        if first.time is None or second.time is None or not (first.timed and second.timed):
            raise Fault("elapsed time needs two events that have timing and were recorded outside a capture")
        return 1000 * (second.time - first.time)

    # Graphs

    def streamBeginCapture(self, stream: int, mode: int = 0) -> None:
        self._machine.begin_capture(stream)

    def streamIsCapturing(self, stream: int) -> bool:
        return stream in self._machine.captures

    def streamEndCapture(self, stream: int) -> int:
        return self._keep(self._machine.end_capture(stream))

    def graphInstantiate(self, graph: int) -> int:
        return self._keep(self._graphs[graph])

    def graphUpload(self, graph: int, stream: int) -> None:
        pass

    def graphLaunch(self, graph: int, stream: int) -> None:
        self._machine.replay(self._graphs[graph], stream)

    def graphDestroy(self, graph: int) -> None:
        del self._graphs[graph]

    def graphExecDestroy(self, graph: int) -> None:
        del self._graphs[graph]

    def _keep(self, graph: Graph) -> int:
        handle = self._machine.new_handle()
        self._graphs[handle] = graph
        return handle
