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
from ...spec.kernel import Recurrence, Source
from ..executable import AnyVariant, Batch, Executable
from . import compiler, native, structs
from .processor import instruction_set
from .tiling import TiledLoop, round_up, tile

_SCRATCH_GAP = 4096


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


def plan(job: Job, stager: Callable[[str, str, bool], int]) -> list[TiledLoop]:
    """The job's steps in order. `stager` finds the function that moves a dtype for a recurrence."""
    vector_bytes = instruction_set().vector_bytes
    if isinstance(job.space.kernel, Recurrence):
        from . import recurrence  # so that other ops need not import it

        return recurrence.plan(job, vector_bytes, stager)
    return [step for loop in job.loops for step in tile(job, loop, vector_bytes)]


def _with_gap(step: TiledLoop) -> TiledLoop:
    """A core prefetches past the end of its thread's scratch memory, and would contend for the next one's."""
    gap = _SCRATCH_GAP if step.head.scratch_bytes and step.head.threads > 1 else 0
    return step._replace(head=step.head._replace(scratch_bytes=step.head.scratch_bytes + gap))


def _pack(job: Job) -> bytes:
    """The job as `jobs::Job` in launcher/jobs.h has it."""
    steps = [*map(_with_gap, plan(job, _stager))]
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
def entry_point(source: Source, variant: AnyVariant) -> int:
    return _address(lambda: library(source, variant), "opkiln_kernel")


@cache
def _copier() -> int:
    return _address(copier_library, "opkiln_copy")


@cache
def _stager(element: str, real: str, is_written: bool) -> int:
    return _address(
        lambda: stager_library(element, real), "opkiln_scatter" if is_written else "opkiln_gather"
    )


def _address(find_library: Callable[[], Path], name: str) -> int:
    return ctypes.cast(compiler.open_library(ctypes.CDLL, find_library)[name], ctypes.c_void_p).value or 0


def copier_library() -> Path:
    return compiler.library("copy", Path(__file__).with_name("copy.cpp"), ["-O1", *instruction_set().flags])


def stager_library(element: str, real: str) -> Path:
    flags = ["-O2", *instruction_set().flags, f"-DOK_ELEMENT={element}", f"-DOK_REAL={real}"]
    return compiler.library("staging", Path(__file__).with_name("staging.cpp"), flags)


def library(source: Source, variant: AnyVariant) -> Path:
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
        *(f"-D{macro}={value}" for macro, value in variant.defines().items()),
    ]
    path, text = source.read("cpu")
    return compiler.library(f"{source.stem}-{source.entry.name}", path, flags, text=text)
