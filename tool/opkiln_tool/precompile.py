"""Finds the kernels that a package's ordinary calls need, by planning such calls, and compiles them."""

import difflib
import importlib
import itertools
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from opkiln_runtime.array_ops import gpu_scatter as scatter
from opkiln_runtime.autograd.op_launchers import Kernels
from opkiln_runtime.backends.cpu import compiler as host_compiler
from opkiln_runtime.backends.cpu import native
from opkiln_runtime.backends.cpu.launch import copier_library, library
from opkiln_runtime.backends.cpu.processor import instruction_set
from opkiln_runtime.backends.cpu.tiling import tile
from opkiln_runtime.backends.cuda import compiler, geometry, planning
from opkiln_runtime.cache import folder as cache_folder
from opkiln_runtime.dispatch import plumbing
from opkiln_runtime.dispatch.arrays import like
from opkiln_runtime.jobs.job import Job
from opkiln_runtime.jobs.space import Space
from opkiln_runtime.optim.rule import Rule
from opkiln_runtime.spec import dtypes
from opkiln_runtime.spec.buffers import Layout
from opkiln_runtime.spec.description import Choices, Input, Op
from opkiln_runtime.spec.dtypes import DType
from opkiln_runtime.spec.hints import Shape
from opkiln_runtime.spec.kernel import Kernel, OpKernels, Source

FLOATS: list[DType] = [np.dtype(kind) for kind in (np.float32, ml_dtypes.bfloat16, np.float16, np.float64)]

# One row and many, short and long, of whole vectors and not. Any other size uses the kernels of one of these.
_SHAPES = [(4, 8), (67, 7), (64, 64), (2048, 1024), (67, 131), (3, 50257), (1, 64)]
_IMAGES = [(4, 8, 16, 16), (4, 8, 7, 7)]  # for an op with a channel weight
_ANY_GPU = geometry.Hardware(arch=0, processors=132, shared_bytes=48 << 10)  # no variant depends on these


class PrecompileError(Exception):
    """A package or an op that is not there, or a cache that cannot be filled."""


class Call(NamedTuple):
    kernel: Kernel
    operands: Sequence[Any]
    options: dict[str, Any]

    def job(self) -> Job:
        outlines = [
            Layout(o.shape, o.strides, o.dtype) if isinstance(o, np.ndarray) else o for o in self.operands
        ]
        return Job(Space(self.kernel, outlines, self.options), [None] * len(self.kernel.writes))


def builds(package: str, names: Sequence[str] | None, arch: str) -> list[Callable[[], Path]]:
    """A function for each cache entry, which makes it if need be. With no `names`, for the whole package."""
    calls = [call for dtype in FLOATS for call in ordinary_calls(package, names, dtype)]
    if arch == "cpu":
        host_compiler.require()
        return [native.library, copier_library, *(partial(library, *pair) for pair in cpu_variants(calls))]
    number = int(arch.removeprefix("sm_"))
    compiler.check_arch(number)
    kernels = [partial(compiler.kernel, *pair, number) for pair in cuda_variants(calls)]
    return [*kernels, *(partial(scatter.cubin, dtype, number) for dtype in FLOATS if not names)]


def in_parallel(work: Sequence[Callable[[], Path]]) -> Iterator[Path]:
    """Each result as it comes. Both compilers let go of the GIL."""
    pool = ThreadPoolExecutor(native.thread_count())
    try:
        for future in as_completed([pool.submit(build) for build in work]):
            if not future.result().is_relative_to(
                cache_folder.folder()
            ):  # but in one that is deleted at exit
                raise PrecompileError(
                    f"cannot write to {cache_folder.folder()}; set OPKILN_CACHE_DIR to a folder of your own"
                )
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def cpu_variants(calls: Iterable[Call]) -> list[tuple[Source, Any]]:
    vector_bytes = instruction_set().vector_bytes
    jobs = (call.job() for call in calls)
    steps = (step for job in jobs for loop in job.loops for step in tile(job, loop, vector_bytes))
    return list(dict.fromkeys((step.source, step.variant) for step in steps))


def cuda_variants(calls: Iterable[Call]) -> list[tuple[Source, geometry.Variant]]:
    steps = (step for call in calls for step in planning.steps(call.job(), _ANY_GPU))
    return list(dict.fromkeys((step.source, step.variant) for step in steps))


def ordinary_calls(package: str, names: Sequence[str] | None, dtype: DType) -> Iterator[Call]:
    """Calls on operands of one dtype, with every gradient wanted."""
    for name in _chosen(package, names):
        module = importlib.import_module(f"{package}._ops.{name}")
        for value in vars(module).values():
            if isinstance(value, Rule):
                for launcher in value.variants.table.values():
                    yield _update_call(launcher.kernel, dtype)
            for kernels in value.table.values() if isinstance(value, Choices) else [value]:
                if isinstance(kernels, Kernels):
                    yield from _op_calls(kernels.spec, dtype)
    if not names:
        yield from _plumbing_calls(dtype)


def _chosen(package: str, names: Sequence[str] | None) -> Sequence[str]:
    if "" not in sys.path:  # as under `python -m`
        sys.path.append("")
    try:
        ops = importlib.import_module(f"{package}._ops")
    except (ImportError, TypeError) as error:  # the second is for a name that starts with a dot
        raise PrecompileError(
            f"--package must name a generated package that can be imported, got {package!r} ({error}); "
            "is its folder on PYTHONPATH?"
        ) from None
    known = [module.name for module in pkgutil.iter_modules(ops.__path__)]
    for name in names or ():
        if name not in known:
            hint = "".join(f'; did you mean "{near}"?' for near in difflib.get_close_matches(name, known, 1))
            raise PrecompileError(f'{package} has no op "{name}"{hint}')
    return names or known


def _update_call(kernel: Kernel, dtype: DType) -> Call:
    kinds = [dtype, dtype, *[dtypes.arithmetic(dtype)] * (len(kernel.op.inputs) - 2)]
    options = [None] * (len(kernel.reads) - len(kinds))
    return Call(kernel, [*(np.empty(64, kind) for kind in kinds), *options], {})


def _plumbing_calls(dtype: DType) -> Iterator[Call]:
    """The tape's conversions, its sums over broadcast axes, its sums of gradients, and their norm."""
    copy, add, square = plumbing.KERNELS
    real = dtypes.arithmetic(dtype)
    yield Call(square, [np.empty(64, dtype)], {"shape": (), "dtype": real})
    for rows, width in _SHAPES:
        x = np.empty((rows, width), dtype)
        yield from (Call(copy, [x], {"dtype": to}) for to in FLOATS)
        yield from (Call(copy, [x], {"shape": to}) for to in ((), (width,)))
        for first in (x, np.empty(x.shape, real)):
            yield Call(add, [first, x], {"dtype": real})


def _op_calls(kernels: OpKernels, dtype: DType) -> Iterator[Call]:
    op, real = kernels.op, dtypes.arithmetic(dtype)
    shapes = _SHAPES + _IMAGES * any(role.kind == "channel" for role in op.inputs)
    for shape, options in itertools.product(shapes, _options(op)):
        for inputs in _inputs(op, shape, dtype):
            space = Space(kernels.forward, [*inputs, *[None] * op.loss], options)
            counted = kernels.counter if space.reduction == "mean" else None
            count = [np.empty((), real) if counted else None] * op.loss
            grads = [np.empty(space.result(result.per_row).shape, dtype) for result in op.results]
            if counted:
                yield Call(counted, inputs, options)
            for kernel in (kernels.forward, kernels.saving):
                yield Call(kernel, [*inputs, *count], options)
            # The gradient of a sum is one number, which PyTorch hands on with strides of 0.
            spread = [np.broadcast_to(np.empty((), dtype), grad.shape) for grad in grads]
            backwards = (kernels.backward, kernels.backward_saved)
            for kernel, upstream in itertools.product(backwards, (grads, spread)):
                operands = [*inputs, *upstream, *count]
                operands += [np.empty(space.rows().shape, real)] * (len(kernel.reads) - len(operands))
                if kernel is kernels.backward:
                    yield Call(kernel, operands, options)
                if kernel is kernels.backward_saved:  # a tape keeps no input that the backward ignores
                    unread = [slot for slot in kernel.entry.unread if slot < len(inputs)]
                    yield Call(
                        kernel, [like(v) if n in unread else v for n, v in enumerate(operands)], options
                    )


def _options(op: Op) -> list[dict[str, Any]]:
    axes: list[dict[str, Any]] = [{"axis": -1}, {"axis": None}] if op.axis == "any" else [{}]
    reductions = [{"reduction": name} for name in ("mean", "sum", "none")] if op.loss else [{}]
    return [axis | reduction for axis in axes for reduction in reductions]


def _inputs(op: Op, shape: Shape, dtype: DType) -> Iterator[list[Any]]:
    def array(role: Input) -> Any:
        if role.kind == "index":
            return np.empty(shape[:-1], np.int64)
        return np.empty({"weight": shape[-1:], "channel": shape[1:2]}.get(role.kind, shape), dtype)

    full = [array(role) for role in op.inputs]
    yield full
    # Optional inputs are left out from the last.
    optional = [slot for slot, role in enumerate(op.inputs) if role.default is not None]
    for first in range(len(optional)):
        yield [None if slot in optional[first:] else value for slot, value in enumerate(full)]
    if [role.kind for role in op.inputs] == ["plain", "plain"] and not (op.axis or op.loss):
        x = full[0]
        yield from ([x, 1.0], [1.0, x], [x, np.empty(shape[-1:], dtype)])
