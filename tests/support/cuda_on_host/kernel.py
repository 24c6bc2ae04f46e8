"""Loaded modules and their kernels: linking, launch limits, and running a grid."""

import ctypes
import re
from math import prod
from typing import TypeAlias

import numpy as np

from . import ptx
from .errors import Fault, UnknownPTX
from .memory import Memory
from .models import MODEL
from .program import MAX_SLOTS, SPACE_CODES, Program, Target
from .registers import assign_slots
from .toolchain import Toolchain

Shape: TypeAlias = tuple[int, int, int]

MAX_THREADS = 1024
MAX_CLUSTER = 8
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
DEFAULT_SHARED_BYTES = 48 * 1024
MAX_SHARED_BYTES = MODEL.block_shared_bytes

STEP = np.dtype([("run", "u8"), ("immediate", "i8"), ("slot", "u4", MAX_SLOTS)])


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_char_p) for name in ("steps", "variables", "constants", "params")),
        *((name, ctypes.c_uint32) for name in ("variable_count", "constant_bytes", "register_bytes")),
        *((name, ctypes.c_uint32) for name in ("local_bytes", "shared_bytes", "dynamic_bytes")),
        *((name, ctypes.c_uint32) for name in ("shared_grain", "has_barrier", "strict", "device", "cluster")),
        *((name, ctypes.c_uint32 * 3) for name in ("nctaid", "ntid", "ctaid")),
        *((name, ctypes.c_uint32) for name in ("fault_thread", "fault_step")),
        *((name, ctypes.c_uint64) for name in ("bytes_read", "bytes_written")),
        ("message", ctypes.c_char * 256),
    )


def _round_up(size: int) -> int:
    return -(-size // 16) * 16


class Module:
    """An image that is loaded on one device, with its global and constant variables."""

    def __init__(self, image: bytes, device: int, memory: Memory) -> None:
        self.device = device
        # CuPy's own kernels arrive as text. Some race on purpose, as `x[indices] = 1` does with a repeated
        # index, so only cubins answer for races in global memory and for barriers in a partly exited warp.
        self.strict = image.startswith(ptx.ELF_MAGIC)
        try:
            self.source = ptx.parse(ptx.ptx_of(image))
            self._check_target()
            variables = [
                variable for variable in self.source.variables.values() if variable.space != "shared"
            ]
            self.addresses = {item.name: memory.allocate(item.size or 1, device) for item in variables}
            for variable in variables:
                memory.write(self.addresses[variable.name], self._initial_bytes(variable))
        except UnknownPTX as error:
            raise Fault(f"the module has an unknown {error}") from None

    def _check_target(self) -> None:
        """PTX runs on any later GPU, and machine code only on those of its own major version."""
        target = self.source.target
        if target > MODEL.arch or (self.strict and target // 10 != MODEL.arch // 10):
            raise Fault(f"a module for sm_{target} does not run on sm_{MODEL.arch}")

    def _initial_bytes(self, variable: ptx.Variable) -> bytes:
        width = int(variable.type.lstrip("bsuf")) // 8
        values = (self._initial_value(text, variable.type) % 256**width for text in variable.values)
        return b"".join(value.to_bytes(width, "little") for value in values).ljust(variable.size or 1, b"\0")

    def _initial_value(self, text: str, kind: str) -> int:
        if found := re.fullmatch(r"(0[xX][fF]{2}0*)\((.*)\)", text):  # one byte of an address
            return self._initial_value(found[2], kind) >> int(found[1], 16).bit_length() - 8
        if found := re.fullmatch(r"(?:generic\()?([A-Za-z_$][\w$]*)\)?(?:\+(\d+))?", text):
            # A function has no address here. Calling through the null that it gets is a fault.
            return self.addresses.get(found[1], 0) + int(found[2] or 0)
        return ptx.literal(text, kind)


class Kernel:
    def __init__(self, module: Module, name: str, toolchain: Toolchain) -> None:
        function = module.source.functions.get(name)
        if function is None or not function.is_kernel:
            raise Fault(f"the module has no kernel named {name}")
        program = Program(module.source, function, module.addresses)
        self.name, self.module = name, module
        self.max_threads = min(prod(function.directive("maxntid") or [MAX_THREADS]), MAX_THREADS)
        self.static_shared_bytes = sum(item.size or 0 for item in program.variables if item.space == "shared")
        self.max_dynamic_bytes = DEFAULT_SHARED_BYTES - self.static_shared_bytes
        self.local_bytes = _round_up(program.space_bytes["local"])
        self._required_block = function.directive("reqntid")
        self.cluster = prod(function.directive("reqnctapercluster"))
        self._params, self._param_bytes = program.params, program.space_bytes["param"]
        self._texts = [step.text for step in program.steps]
        self._core = toolchain.core
        self._template = self._link(program, toolchain)

    def _link(self, program: Program, toolchain: Toolchain) -> _Launch:
        constants, register_bytes = assign_slots(program.steps, program.block_starts)
        functions = toolchain.steps(step.body for step in program.steps)
        steps = [
            (
                functions[step.body],
                step.immediate.index - index if isinstance(step.immediate, Target) else step.immediate,
                [register.slot for register in step.registers] + [0] * (MAX_SLOTS - len(step.registers)),
            )
            for index, step in enumerate(program.steps)
        ]
        dynamic_start = _round_up(program.space_bytes["shared"])
        variables = [
            (
                SPACE_CODES[item.space],
                *((dynamic_start, -1) if item.size is None else (item.offset, item.size)),
            )
            for item in program.variables
        ]
        return _Launch(
            steps=np.array(steps, STEP).tobytes(),
            variables=np.array(variables, "i4").tobytes(),
            variable_count=len(variables),
            constants=constants,
            constant_bytes=len(constants),
            register_bytes=register_bytes,
            local_bytes=self.local_bytes,
            shared_bytes=dynamic_start,
            shared_grain=program.narrowest_shared_access.bit_length() - 1,
            has_barrier=program.has_barrier,
            strict=self.module.strict,
            device=self.module.device,
            cluster=self.cluster,
        )

    def allow_dynamic_shared(self, size: int) -> None:
        if not 0 <= size <= MAX_SHARED_BYTES - self.static_shared_bytes:
            raise Fault(
                f"{self.name}: {size} dynamic and {self.static_shared_bytes} static bytes of shared memory "
                f"are over the device's {MAX_SHARED_BYTES}"
            )
        self.max_dynamic_bytes = size

    def check_launch(self, grid: Shape, block: Shape, dynamic_bytes: int) -> None:
        if not all(1 <= size <= limit for size, limit in zip(grid, MAX_GRID, strict=True)):
            problem = f"grid {grid} must be from (1, 1, 1) to {MAX_GRID}"
        elif not all(1 <= size <= limit for size, limit in zip(block, MAX_BLOCK, strict=True)):
            problem = f"block {block} must be from (1, 1, 1) to {MAX_BLOCK}"
        elif prod(block) > self.max_threads:
            problem = f"block {block} has more than {self.max_threads} threads"
        elif self._required_block and block != (*self._required_block, 1, 1)[:3]:
            problem = f"block {block} must be {self._required_block}"
        elif self.cluster > MAX_CLUSTER or grid[0] % self.cluster:
            problem = f"grid {grid} must be made of clusters of at most {MAX_CLUSTER}, got {self.cluster}"
        elif dynamic_bytes > self.max_dynamic_bytes:
            problem = f"{dynamic_bytes} bytes of dynamic shared memory are more than {self.max_dynamic_bytes}"
        else:
            return
        raise Fault(f"{self.name}: invalid launch: {problem}")

    def copy_arguments(self, pointers: int) -> bytes:
        """The parameter bytes, from the address of an array that points at each argument."""
        params = bytearray(self._param_bytes)
        if self._params and not pointers:
            raise Fault(f"{self.name}: invalid launch: no arguments for {len(self._params)} parameters")
        for index, param in enumerate(self._params):
            address, size = ctypes.c_uint64.from_address(pointers + 8 * index).value, param.size or 0
            params[param.offset : param.offset + size] = ctypes.string_at(address, size)
        return bytes(params)

    def run(self, grid: Shape, block: Shape, dynamic_bytes: int, params: bytes) -> tuple[int, int]:
        """Gives the bytes of global memory that its threads read, and those that they wrote."""
        launch = _Launch.from_buffer_copy(self._template)
        launch.nctaid[:], launch.ntid[:], launch.params = grid, block, params
        launch.dynamic_bytes = dynamic_bytes
        launch.shared_bytes += dynamic_bytes
        status = self._core.gpu_run(ctypes.byref(launch))
        if status == 2:
            raise MemoryError(f"{self.name}: no host memory for the registers")
        if status:
            raise Fault(
                f"{self.name}: {launch.message.decode()}, in block {tuple(launch.ctaid)}, "
                f"thread {launch.fault_thread}, at `{self._texts[launch.fault_step]}`"
            )
        return launch.bytes_read, launch.bytes_written
