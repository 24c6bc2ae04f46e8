"""Compiles a job for the CPU, and packs it for the C++ launcher."""

import contextlib
import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path

from ...jobs.job import Job
from ...spec.kernel import Source
from ..executable import Batch, Executable
from . import compiler, native, structs
from .processor import instruction_set
from .tiling import Variant, round_up, tile


def prepare(job: Job, on_tensors: bool = False) -> Executable:
    if native.loaded is None:  # with an empty cache, the launcher and the first kernel compile side by side
        threading.Thread(target=_load_early).start()
    try:
        return _Packed(_pack(job), on_tensors)
    except struct.error:
        raise MemoryError("the result is too large for any machine") from None


def _load_early() -> None:
    with contextlib.suppress(Exception):  # the caller's own try reports it
        native.load()


class _Packed:
    workspace_bytes = 0  # the launcher takes its own from the pool
    batch: Batch | None = None  # and makes its own batches

    def __init__(self, packed: bytes, on_tensors: bool) -> None:
        self.native: bytes | None = packed
        self._on_tensors = on_tensors  # and so on PyTorch's threads

    def run(self, values: list[int | float], params: Sequence[float], stream: int | None) -> int | None:
        return native.loaded.execute(self.native, tuple(values), tuple(params), self._on_tensors)


def _pack(job: Job) -> bytes:
    """The job as `jobs::Job` in launcher/jobs.h has it."""
    steps = [step for loop in job.loops for step in tile(job, loop, instruction_set().vector_bytes)]
    offsets = list(accumulate((round_up(layout.bytes, 64) for layout in job.temporaries), initial=0))
    head = structs.Job(
        reads=len(job.defaults),
        writes=len(job.results),
        temporaries=len(job.temporaries),
        steps=len(steps),
        temporary_bytes=offsets.pop(),
        scratch_bytes=max((step.head.scratch_bytes for step in steps), default=0),
        threads=max((step.head.threads for step in steps), default=1),
        is_long=any(step.is_long for step in steps),
    )
    packed = structs.pack(head) + struct.pack(f"{len(job.defaults)}d", *job.defaults) + structs.pack(offsets)
    for step in steps:
        is_staged = any(operand.stage >= 0 for operand in step.operands)
        kernel, copy = entry_point(step.source, step.variant), _copier() if is_staged else 0
        packed += structs.pack(
            step.head._replace(kernel=kernel, copy=copy), *step.operands, *step.grids, step.numbers
        )
    return packed


@cache
def entry_point(source: Source, variant: Variant) -> int:
    return _address(lambda: library(source, variant), "opkiln_kernel")


@cache
def _copier() -> int:
    return _address(copier_library, "opkiln_copy")


def _address(find_library: Callable[[], Path], name: str) -> int:
    return ctypes.cast(compiler.open_library(ctypes.CDLL, find_library)[name], ctypes.c_void_p).value or 0


def copier_library() -> Path:
    return compiler.library("copy", Path(__file__).with_name("copy.cpp"), ["-O1", *instruction_set().flags])


def library(source: Source, variant: Variant) -> Path:
    """A kernel in the cache, which is compiled if it is not there."""
    flags = [
        "-O2",
        *instruction_set().flags,
        f"-DOK_ENTRY_{source.entry.name}",
        f"-DOK_READS={source.reads}",
        f"-DOK_PASSES={source.entry.passes}",
        f"-DOK_TERMS={source.entry.terms}",
        f"-DOK_KEEPS={source.entry.keeps}",
        f"-DOK_PARAMS={source.params}",
        f"-DOK_COST={source.entry.cost}",
        f"-DOK_UPDATE={source.is_update:d}",
        *variant.defines(),
    ]
    path, text = source.read("cpu")
    return compiler.library(f"{source.stem}-{source.entry.name}", path, flags, text=text)
