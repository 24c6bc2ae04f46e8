"""Compiles the kernels that a package's ordinary calls need, or those of one run of a program."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opkiln_runtime.core.backends.cpu import compiler as host_compiler
from opkiln_runtime.core.backends.cpu import native
from opkiln_runtime.core.backends.cpu.launch import copier_library, library, plan, stager_library
from opkiln_runtime.core.backends.cuda import compiler, fingerprints, planning
from opkiln_runtime.core.backends.cuda.steps import Hardware
from opkiln_runtime.core.backends.cuda.structs import Variant
from opkiln_runtime.core.cache import folder as cache_folder
from opkiln_runtime.core.spec import dtypes
from opkiln_runtime.core.spec.dtypes import DType
from opkiln_runtime.core.spec.kernel import Source
from opkiln_runtime.tape.array_ops import gpu_scatter as scatter

from .named_calls import AxisLengths, at_other_lengths
from .observed_calls import ObservedCall, observed_calls
from .ordinary_calls import FLOATS, PlannedCall, PrecompileError, ordinary_calls

Build = Callable[[], Path]  # makes a cache entry, if need be
Call = PlannedCall | ObservedCall

# A GPU's processors and shared memory move the sizes at which the variant changes, and make no new variants.
# So one GPU does for calls of every size, and a given call is planned for GPUs from the least to the most.
_ONE_GPU = [(132, 96 << 10)]
_ANY_GPU = [*itertools.product((4, 24, 64, 132, 256), (kilobytes << 10 for kilobytes in (63, 98, 162, 226)))]


def for_package(
    package: str,
    names: Sequence[str] | None,
    arch: str,
    floats: Sequence[str] | None,
    with_rare: bool,
    lengths: AxisLengths,
    left_out: dict[str, str],
) -> list[Build]:
    """With no `names`, for the whole package and the tape. NVRTC is slow, so a GPU has fewer dtypes."""
    number = _gpu_number(arch)
    chosen = _dtypes(floats or (FLOATS[:2] if number and not with_rare else FLOATS))
    try:
        calls = at_any_length(
            c for dtype in chosen for c in ordinary_calls(package, names, dtype, with_rare, lengths, left_out)
        )
    except ValueError as error:  # an op refuses those lengths
        raise PrecompileError(str(error)) from None
    return (
        _for_gpu(cuda_variants(calls, number), number, [] if names else chosen) if number else _for_cpu(calls)
    )


def for_program(command: Sequence[str], arch: str) -> list[Build]:
    number = _gpu_number(arch)
    calls = observed_calls(command)
    if not number:
        return _for_cpu(at_any_length(calls))
    variants = cuda_variants(at_any_length(call.on_gpu() for call in calls), number, _ANY_GPU)
    return _for_gpu(variants, number, _dtypes(FLOATS))


def at_any_length(calls: Iterable[Call]) -> list[Call]:
    """The calls, and those of recurrences with other numbers of steps."""
    found: list[Call] = []
    for call in calls:
        space = call.space()
        others = (PlannedCall(space.kernel, each, call.options) for each in at_other_lengths(space))
        found += [call, *others]
    return found


def _dtypes(names: Iterable[str]) -> list[DType]:
    return [np.dtype(dtypes.parse(name)) for name in dict.fromkeys(names)]


def _gpu_number(arch: str) -> int | None:
    """None for the CPU. Raises if there is no compiler for it."""
    if arch == "cpu":
        host_compiler.require()
        return None
    compiler.check_arch(number := int(arch.removeprefix("sm_")))
    return number


def _for_cpu(calls: Iterable[Call]) -> list[Build]:
    stagers: set[tuple[str, str]] = set()
    kernels = [partial(library, *pair) for pair in cpu_variants(calls, stagers)]
    return [native.library, copier_library, *kernels, *(partial(stager_library, *pair) for pair in stagers)]


def _for_gpu(
    variants: Iterable[tuple[Source, Variant]], arch: int, tape_dtypes: Sequence[DType]
) -> list[Build]:
    """With the tape's kernels that are no op's, if there are `tape_dtypes`."""
    builds: list[Build] = [partial(compiler.kernel, *pair, arch) for pair in variants]
    builds += [partial(scatter.cubin, dtype, arch) for dtype in tape_dtypes]
    return [*builds, partial(fingerprints.cubin, arch)] if tape_dtypes else builds


def in_parallel(work: Sequence[Build]) -> Iterator[Path]:
    """Each result as it comes. Both compilers let go of the GIL."""
    pool = ThreadPoolExecutor(native.thread_count())
    try:
        for future in as_completed([pool.submit(build) for build in work]):
            # Where the cache cannot be written, entries go to a folder that is deleted at exit.
            if not future.result().is_relative_to(cache_folder.folder()):
                raise PrecompileError(
                    f"cannot write to {cache_folder.folder()}; set OPKILN_CACHE_DIR to a folder of your own"
                )
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def cpu_variants(
    calls: Iterable[Call], stagers: set[tuple[str, str]] | None = None
) -> list[tuple[Source, Any]]:
    """`stagers` gains the pairs of types between which recurrences convert."""

    def note(element: str, real: str, _is_written: bool) -> int:
        if stagers is not None:
            stagers.add((element, real))
        return 0

    steps = (step for call in calls for step in plan(call.job(), note))
    return list(dict.fromkeys((step.source, step.variant) for step in steps))


def cuda_variants(
    calls: Iterable[Call], arch: int = 90, gpus: Iterable[tuple[int, int]] = _ONE_GPU
) -> list[tuple[Source, Variant]]:
    pairs = itertools.product(calls, (Hardware(arch, *sizes) for sizes in gpus))
    steps = (step for call, gpu in pairs for step in planning.steps(call.job(), gpu, call.misaligned))
    return list(dict.fromkeys((step.source, step.variant) for step in steps))
