"""Reads a kernel's machine code and resource use from a cubin, with cuobjdump. Needs no GPU."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import metadata
from pathlib import Path

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:(@!?\w+)\s+)?([\w.]+)\s*(.*?)\s*;")


@dataclass(frozen=True)
class Instruction:
    address: int
    guard: str  # such as "@!P0", or ""
    opcode: str  # with its modifiers, such as "LDG.E.128.CONSTANT"
    operands: str

    def matches(self, name: str, *modifiers: str) -> bool:
        """For example `matches("MUFU")`, or `matches("LDG", "128")` for a 16-byte global load."""
        own_name, *own_modifiers = self.opcode.split(".")
        return own_name == name and set(modifiers) <= set(own_modifiers)

    def __str__(self) -> str:
        return f"{self.guard} {self.opcode} {self.operands}".strip()


@dataclass(frozen=True)
class Resources:
    """Per thread, except `shared`. Spills and local arrays count as `stack`."""

    registers: int
    stack: int
    local: int
    shared: int


def instructions(cubin: Path, kernel: str) -> list[Instruction]:
    """The kernel's code, with the subroutines that follow it but without padding."""
    listing = _section(cubin, "-sass", kernel, r"Function : (\S+)")
    code = [Instruction(int(address, 16), *rest) for address, *rest in _INSTRUCTION.findall(listing)]
    while code and (code[-1].matches("NOP") or _branch_target(code[-1]) == code[-1].address):
        code.pop()
    return code


def resources(cubin: Path, kernel: str) -> Resources:
    usage = dict(re.findall(r"(\w+):(\d+)", _section(cubin, "-res-usage", kernel, r"Function (\S+):")))
    return Resources(*(int(usage[key]) for key in ("REG", "STACK", "LOCAL", "SHARED")))


def loops(cubin: Path, kernel: str) -> list[list[Instruction]]:
    """For each place that is branched back to, the code from there to the last such branch. Shortest first.

    A loop holds both sides of each branch in it, but not the subroutines that it calls.
    """
    code = instructions(cubin, kernel)
    jumps = [(target, each.address) for each in code if (target := _branch_target(each)) is not None]
    spans = {start: end for start, end in jumps if start <= end and _reaches(code, start, end)}
    return sorted(
        ([each for each in code if start <= each.address <= end] for start, end in spans.items()), key=len
    )


def vector_loop(cubin: Path, kernel: str) -> list[Instruction]:
    """The innermost loop with a 16-byte global load."""
    for loop in loops(cubin, kernel):
        if count(loop, "LDG", "128"):
            return loop
    raise LookupError(f"{kernel} has no loop with a 16-byte load")


def count(code: Sequence[Instruction], name: str, *modifiers: str) -> int:
    return sum(instruction.matches(name, *modifiers) for instruction in code)


def is_float_arithmetic(instruction: Instruction) -> bool:
    return any(map(instruction.matches, ("FADD", "FMUL", "FFMA", "FMNMX", "MUFU")))


def _branch_target(instruction: Instruction) -> int | None:
    found = instruction.matches("BRA") and re.search(r"0x([0-9a-f]+)$", instruction.operands)
    return int(found[1], 16) if found else None


def _reaches(code: Sequence[Instruction], start: int, end: int) -> bool:
    """False for a rare path that ptxas moved to the end: it branches back, but is no loop."""
    position = {instruction.address: index for index, instruction in enumerate(code)}
    seen, pending = set(), [position[start]]
    while pending:
        index = pending.pop()
        if index in seen or index >= len(code) or not start <= code[index].address <= end:
            continue
        seen.add(index)
        instruction, target = code[index], _branch_target(code[index])
        if target in position:
            pending.append(position[target])
        always_leaves = instruction.opcode in ("BRA", "EXIT") and "," not in instruction.operands
        if instruction.guard or not (always_leaves or instruction.matches("RET")):
            pending.append(index + 1)
    return position[end] in seen


def _section(cubin: Path, option: str, kernel: str, heading: str) -> str:
    status = Path(cubin).stat()
    _, *parts = re.split(heading, _dump(str(cubin), option, (status.st_mtime_ns, status.st_size)))
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    if kernel not in sections:
        raise LookupError(f"{cubin} has no kernel named {kernel}, only {', '.join(sections)}")
    return sections[kernel]


@lru_cache(maxsize=16)
def _dump(cubin: str, option: str, _version: tuple[int, int]) -> str:
    # cuobjdump looks for nvdisasm on the PATH.
    environment = {**os.environ, "PATH": str(_tool("nvdisasm").parent)}
    command = [str(_tool("cuobjdump")), option, cubin]
    result = subprocess.run(command, env=environment, text=True, capture_output=True, check=False)
    if result.returncode:
        raise RuntimeError(f"cuobjdump failed on {cubin}: {result.stderr.strip()}")
    return result.stdout


@cache
def _tool(name: str) -> Path:
    package = f"nvidia-cuda-{name}"
    try:
        files = metadata.files(package) or []
    except metadata.PackageNotFoundError:
        files = []
    found = next((str(file.locate()) for file in files if file.name == name), None) or shutil.which(name)
    if found is None:
        raise RuntimeError(f"{name} is missing; install it with `pip install {package}`")
    return Path(found)
