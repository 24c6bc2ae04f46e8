"""Answers to the CUDA driver calls that CuPy makes, under CuPy's names for them."""

from pathlib import Path

from .errors import Fault
from .kernel import Kernel, Module
from .machine import Machine
from .models import MODEL

# CUfunction_attribute
_MAX_THREADS, _STATIC_SHARED, _CONST, _LOCAL, _REGISTERS, _PTX_VERSION, _BINARY_VERSION = range(7)
_MAX_DYNAMIC_SHARED, _CARVEOUT = 8, 9


class DriverApi:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._modules: dict[int, Module] = {}
        self._kernels: dict[int, Kernel] = {}
        self._handles: dict[int, dict[str, int]] = {}  # of each module's kernels, by name

    def ctxGetCurrent(self) -> int:
        return self._machine.device + 1

    def ctxGetDevice(self) -> int:
        return self._machine.device

    def moduleLoad(self, path: str) -> int:
        return self.moduleLoadData(Path(path).read_bytes())

    def moduleLoadData(self, image: bytes) -> int:
        handle = self._machine.new_handle()
        self._modules[handle] = Module(image, self._machine.device, self._machine.memory)
        self._handles[handle] = {}
        return handle

    def moduleUnload(self, module: int) -> None:
        for handle in self._handles.pop(module).values():
            del self._kernels[handle]
        for address in self._modules.pop(module).addresses.values():
            self._machine.free(address)

    def moduleGetFunction(self, module: int, name: str) -> int:
        handles = self._handles[module]
        if name not in handles:
            handle = self._machine.new_handle()
            self._kernels[handle] = Kernel(self._modules[module], name, self._machine.toolchain)
            handles[name] = handle
        return handles[name]

    def moduleGetGlobal(self, module: int, name: str) -> int:
        if name not in self._modules[module].addresses:
            raise Fault(f"the module has no variable named {name}")
        return self._modules[module].addresses[name]

    def funcGetAttribute(self, attribute: int, function: int) -> int:
        kernel = self._kernels[function]
        return {
            _MAX_THREADS: kernel.max_threads,
            _STATIC_SHARED: kernel.static_shared_bytes,
            _LOCAL: kernel.local_bytes,
            _REGISTERS: 32,  # PTX does not say; sass.resources does
            _PTX_VERSION: MODEL.arch,
            _BINARY_VERSION: MODEL.arch,
            _MAX_DYNAMIC_SHARED: kernel.max_dynamic_bytes,
        }.get(attribute, 0)

    def funcSetAttribute(self, function: int, attribute: int, value: int) -> None:
        if attribute == _MAX_DYNAMIC_SHARED:
            self._kernels[function].allow_dynamic_shared(value)
        elif attribute != _CARVEOUT:
            raise Fault(f"function attribute {attribute} cannot be set")

    def occupancyMaxActiveBlocksPerMultiprocessor(
        self, function: int, threads: int, dynamic_bytes: int
    ) -> int:
        shared_bytes = self._kernels[function].static_shared_bytes + dynamic_bytes + MODEL.reserved_bytes
        warps = -(-threads // 32)
        return min(MODEL.blocks, MODEL.threads // 32 // warps, MODEL.shared_bytes // max(shared_bytes, 1))

    def launchKernel(self, function: int, *rest: int) -> None:
        grid, block = (rest[0], rest[1], rest[2]), (rest[3], rest[4], rest[5])
        shared_bytes, stream, arguments = rest[6:9]
        self._machine.launch(self._kernels[function], grid, block, shared_bytes, stream, arguments)
