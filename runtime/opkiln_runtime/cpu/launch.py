"""Plans a call on NumPy arrays and has the launcher carry it out."""

from __future__ import annotations

import contextlib
import ctypes
import struct
import threading
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..dtypes import DType
from ..job import Job, Source, keep_plan
from . import compiler, native
from .processor import instruction_set
from .tiling import Variant, round_up, tile

if TYPE_CHECKING:
    from ..kernel import Kernel


def launch(
    kernel: Kernel,
    operands: tuple[Any, ...],
    params: tuple[float, ...],
    outs: tuple[Any, ...],
    options: Mapping[str, Any],
) -> tuple[Any, ...]:
    """Runs a kernel on plain arguments. Gives a result or None for each of `outs`."""
    out = None if all(array is None for array in outs) else outs if kernel.writes > 1 else outs[0]
    plan = None
    if native.loaded is None:
        plan = _plan_while_loading(kernel.job(operands, outs, options), options)
    launcher = native.loaded
    key = launcher.key(operands, out, **options)
    plan = plan or kernel.plans.get(key) or make_plan(kernel.job(operands, outs, options), options)
    if key is not None and key not in kernel.plans:
        keep_plan(kernel.plans, key, plan)
        kernel.run = launcher.bind((kernel.plans, kernel.general))
    results = launcher.execute(plan, operands, params, out)
    if type(results) is int:
        raise kernel.bad_index(results, operands, params, options)
    return results if kernel.writes > 1 else (results,)


def kept_plan(
    kernel: Kernel, operands: tuple[Any, ...], out: Any, options: Mapping[str, Any]
) -> bytes | None:
    """The plan of a call that has just been made, for another way in than `kernel.run`."""
    entry = native.loaded and kernel.plans.get(native.loaded.key(operands, out, **options))
    return entry[0] if entry else None


def _plan_while_loading(job: Job, options: Mapping[str, Any]) -> tuple[Any, ...]:
    """With an empty cache, the launcher and the first kernel compile side by side."""

    def load_early() -> None:
        with contextlib.suppress(Exception):  # the second try reports it
            native.load()

    threading.Thread(target=load_early).start()
    plan = make_plan(job, options)
    native.load()
    return plan


def make_plan(job: Job, options: Mapping[str, Any]) -> tuple[bytes, tuple[DType | None, ...], object]:
    """A job as `plans::Plan` in launcher/plans.h has it, with the kernels that it needs compiled."""
    steps = [step for loop in job.loops if (step := tile(job, loop, instruction_set().vector_bytes))]
    words: list[int] = []
    for buffer in job.results:
        words += [buffer.bytes, len(buffer.shape), *buffer.shape, *buffer.strides] if buffer else [-1, 0]
    temporary_bytes = 0
    for buffer in job.temporaries:
        words.append(temporary_bytes)
        temporary_bytes += round_up(buffer.bytes, 64)
    for step in steps:
        words += [entry_point(step.source, step.variant), _copier() if step.stages else 0, *step.words]
    head = [len(job.presets), len(job.results), len(job.temporaries), len(steps), temporary_bytes]
    head.append(max((step.scratch_bytes for step in steps), default=0))
    head.append(max((step.threads for step in steps), default=1))
    head += [any(step.is_long for step in steps), job.allows_in_place]
    try:
        packed = struct.pack(f"{len(head)}q{len(job.presets)}d{len(words)}q", *head, *job.presets, *words)
    except struct.error:
        raise MemoryError("the result is too large for any machine") from None
    return packed, tuple(buffer and buffer.dtype for buffer in job.results), options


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
        f"-DOK_PARAMS={source.params}",
        *variant.defines(),
    ]
    path, text = source.read("cpu")
    return compiler.library(f"{source.stem}-{source.entry.name}", path, flags, text=text)
