"""Which vector instructions this machine has."""

import os
import sys
from functools import cache
from typing import NamedTuple

from ...cache.store import CompileError


class InstructionSet(NamedTuple):
    name: str
    machine: str
    vector_bytes: int
    features: tuple[str, ...]  # by NumPy's names

    @property
    def flags(self) -> list[str]:
        return [f"-m{feature.lower().removesuffix('3')}" for feature in self.features]


_AVX2 = ("AVX2", "FMA3", "F16C")
_AVX512 = (*_AVX2, "AVX512F", "AVX512DQ", "AVX512BW", "AVX512VL")
INSTRUCTION_SETS = (
    InstructionSet("avx512bf16", "x86_64", 64, (*_AVX512, "AVX512BF16")),
    InstructionSet("avx512", "x86_64", 64, _AVX512),
    InstructionSet("avx2", "x86_64", 32, _AVX2),
    InstructionSet("sse2", "x86_64", 16, ()),
    InstructionSet("neon", "aarch64", 16, ()),
)


def supported() -> list[InstructionSet]:
    """The widest first."""
    from numpy._core._multiarray_umath import __cpu_features__ as features  # type: ignore[import-not-found]

    machine = (
        os.uname().machine.replace("arm64", "aarch64") if hasattr(os, "uname") else "an unknown processor"
    )
    found = [s for s in INSTRUCTION_SETS if s.machine == machine and all(map(features.get, s.features))]
    if not found or sys.platform not in ("linux", "darwin") or sys.maxsize < 2**32:
        raise CompileError(
            f"opkiln's CPU kernels need Linux or macOS on x86-64 or aarch64, got {sys.platform} on {machine}"
            + ("; use WSL" if sys.platform == "win32" else "")
        )
    return found


@cache
def instruction_set() -> InstructionSet:
    available = {option.name: option for option in supported()}
    name = os.environ.get("OPKILN_CPU_ISA") or next(iter(available))
    if name not in available:
        raise ValueError(f"OPKILN_CPU_ISA must be {' or '.join(available)} on this machine, got {name!r}")
    return available[name]
