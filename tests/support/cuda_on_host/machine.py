"""The two devices, their streams and graphs, and the record of what they were asked to do."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from .errors import Fault
from .kernel import Kernel, Shape
from .memory import DEVICE_COUNT, Memory
from .toolchain import Toolchain

# The null stream and its other name. Work on them waits for every blocking stream.
LEGACY_STREAMS = (0, 1)


@dataclass(frozen=True, slots=True)
class Launch:
    kernel: str
    device: int
    stream: int
    grid: Shape
    block: Shape
    shared_bytes: int  # the dynamic part


@dataclass(frozen=True, slots=True)
class Sync:
    """A call at which the host waits for a device, or copies from it."""

    call: str
    device: int
    stream: int | None


@dataclass
class Record:
    """A captured launch is recorded when its graph runs, with the stream that the graph runs on."""

    launches: list[Launch] = field(default_factory=list)
    syncs: list[Sync] = field(default_factory=list)
    # Of global memory, by the launches' threads. What a cache would answer counts too.
    bytes_read: int = 0
    bytes_written: int = 0


@dataclass(frozen=True)
class Stream:
    device: int
    flags: int
    priority: int

    @property
    def blocking(self) -> bool:
        return not self.flags & 1


@dataclass(eq=False)
class Graph:
    origin: int
    work: list[Callable[[int], None]] = field(default_factory=list)  # each takes the stream to run on
    failure: str = ""


class Machine:
    """Work that is not captured is done before the call that asks for it returns, whatever its stream."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.toolchain = Toolchain(folder / "host")
        self.memory = Memory(self.toolchain.core)
        self.streams: dict[int, Stream] = {}
        self.captures: dict[int, Graph] = {}  # by stream
        self._everything = Record()
        self._records = [self._everything]
        self._thread = threading.local()
        self._handles = count(0x1000, 16)

    @property
    def launches(self) -> list[Launch]:
        return self._everything.launches

    @property
    def syncs(self) -> list[Sync]:
        return self._everything.syncs

    @contextmanager
    def record(self) -> Iterator[Record]:
        """The launches and synchronisations of a `with` block."""
        record = Record()
        self._records.append(record)
        try:
            yield record
        finally:
            self._records = [other for other in self._records if other is not record]

    @property
    def device(self) -> int:
        """The calling thread's current device."""
        return getattr(self._thread, "device", 0)

    def set_device(self, device: int) -> None:
        if not 0 <= device < DEVICE_COUNT:
            raise Fault(f"there is no device {device}, only {DEVICE_COUNT} devices")
        self._thread.device = device

    def new_handle(self) -> int:
        return next(self._handles)

    def submit(self, what: str, stream: int, work: Callable[[int], None]) -> None:
        """Run `work` now, or add it to the graph that `stream` is capturing."""
        if stream in self.captures:
            self.captures[stream].work.append(work)
            return
        if stream in LEGACY_STREAMS and any(self._waits_for(other) for other in self.captures):
            self.refuse_in_capture(f"{what} on the null stream")
        work(stream)

    def _waits_for(self, stream: int) -> bool:
        known = self.streams.get(stream)
        return known is not None and known.blocking and known.device == self.device

    def launch(
        self, kernel: Kernel, grid: Shape, block: Shape, shared: int, stream: int, arguments: int
    ) -> None:
        device = self.device
        if kernel.module.device != device:
            raise Fault(
                f"{kernel.name}: wrong device: loaded on {kernel.module.device}, launched on {device}"
            )
        if stream in self.streams and self.streams[stream].device != device:
            raise Fault(f"{kernel.name}: wrong device: the stream is not on device {device}")
        kernel.check_launch(grid, block, shared)
        params = kernel.copy_arguments(arguments)

        def run(on_stream: int) -> None:
            launch = Launch(kernel.name, device, on_stream, grid, block, shared)
            for record in self._records:
                record.launches.append(launch)
            read, written = kernel.run(grid, block, shared, params)
            for record in self._records:
                record.bytes_read += read
                record.bytes_written += written

        self.submit(kernel.name, stream, run)

    def synchronise(self, call: str, stream: int | None = None) -> None:
        self.refuse_in_capture(call)
        for record in self._records:
            record.syncs.append(Sync(call, self.device, stream))

    def refuse_in_capture(self, what: str) -> None:
        if self.captures:
            for graph in self.captures.values():
                graph.failure = what
            raise Fault(f"{what} during stream capture")

    def begin_capture(self, stream: int) -> None:
        if stream in LEGACY_STREAMS or stream in self.captures:
            raise Fault("cannot capture the null stream, or one that is being captured")
        self.captures[stream] = Graph(stream)

    def end_capture(self, stream: int) -> Graph:
        graph = self.captures.get(stream)
        if graph is None or graph.origin != stream:
            raise Fault("no capture began on this stream")
        self.captures = {other: joined for other, joined in self.captures.items() if joined is not graph}
        if graph.failure:
            raise Fault(f"the capture was invalidated by {graph.failure}")
        return graph

    def replay(self, graph: Graph, stream: int) -> None:
        for work in graph.work:
            self.submit("a graph launch", stream, work)

    def free(self, address: int) -> None:
        """A temporary that dies during capture outlives the graph, as it would in CuPy's memory pool."""
        if self.captures:
            weakref.finalize(next(iter(self.captures.values())), self.memory.free, address).atexit = False
        else:
            self.memory.free(address)
