"""Compiles the kernels that a package's ordinary calls need."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opkiln_runtime.core.backends.cpu import compiler as host_compiler
from opkiln_runtime.core.backends.cpu import native
from opkiln_runtime.core.backends.cpu.launch import copier_library, library
from opkiln_runtime.core.backends.cpu.processor import instruction_set
from opkiln_runtime.core.backends.cpu.tiling import tile
from opkiln_runtime.core.backends.cuda import compiler, fingerprints, planning
from opkiln_runtime.core.backends.cuda.steps import Hardware
from opkiln_runtime.core.backends.cuda.structs import Variant
from opkiln_runtime.core.cache import folder as cache_folder
from opkiln_runtime.core.spec import dtypes
from opkiln_runtime.core.spec.kernel import Source
from opkiln_runtime.tape.array_ops import gpu_scatter as scatter

from .ordinary_calls import FLOATS, PlannedCall, PrecompileError, ordinary_calls


def builds(package: str, names: Sequence[str] | None, arch: str) -> list[Callable[[], Path]]:
    """A function for each cache entry, which makes it if need be. With no `names`, for the whole package."""
    floats = [np.dtype(dtypes.parse(name)) for name in FLOATS]
    calls = [call for dtype in floats for call in ordinary_calls(package, names, dtype)]
    if arch == "cpu":
        host_compiler.require()
        return [native.library, copier_library, *(partial(library, *pair) for pair in cpu_variants(calls))]
    number = int(arch.removeprefix("sm_"))
    compiler.check_arch(number)
    kernels = [partial(compiler.kernel, *pair, number) for pair in cuda_variants(calls, number)]
    for_the_tape = [partial(fingerprints.cubin, number), *(partial(scatter.cubin, t, number) for t in floats)]
    return [*kernels, *([] if names else for_the_tape)]


def in_parallel(work: Sequence[Callable[[], Path]]) -> Iterator[Path]:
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


def cpu_variants(calls: Iterable[PlannedCall]) -> list[tuple[Source, Any]]:
    vector_bytes = instruction_set().vector_bytes
    jobs = (call.job() for call in calls)
    steps = (step for job in jobs for loop in job.loops for step in tile(job, loop, vector_bytes))
    return list(dict.fromkeys((step.source, step.variant) for step in steps))


def cuda_variants(calls: Iterable[PlannedCall], arch: int = 90) -> list[tuple[Source, Variant]]:
    # The other two numbers move the sizes at which the variant changes, and make no new variants.
    hardware = Hardware(arch, processors=132, shared_bytes=96 << 10)
    steps = (step for call in calls for step in planning.steps(call.job(), hardware))
    return list(dict.fromkeys((step.source, step.variant) for step in steps))
