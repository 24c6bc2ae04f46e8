"""Makes up the calls of ordinary training, from a package's tables of operands. They are planned, not run."""

import difflib
import importlib
import inspect
import itertools
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from opkiln_runtime.core.dispatch import plumbing
from opkiln_runtime.core.jobs.job import Job
from opkiln_runtime.core.jobs.space import Options, Space, make_space
from opkiln_runtime.core.ops.linear import LinearStep
from opkiln_runtime.core.ops.op import Op
from opkiln_runtime.core.spec import dtypes
from opkiln_runtime.core.spec.buffers import AbstractOperand, Layout, dense_strides
from opkiln_runtime.core.spec.description import (
    Axis,
    Choices,
    InputKind,
    InputSpec,
    OpSpec,
    OutputKind,
    Reduction,
)
from opkiln_runtime.core.spec.dtypes import DType
from opkiln_runtime.core.spec.hints import Shape
from opkiln_runtime.core.spec.kernel import Step
from opkiln_runtime.core.spec.parts import Rows
from opkiln_runtime.optim.rule import Rule, Update

from .named_calls import AxisLengths, axis_names, named_inputs
from .row_lengths import accepted_lengths

FLOATS = ("float32", "bfloat16", "float16", "float64")

# Common sizes, and then odd ones: one row, and rows that are short, very long or end inside a vector. Any
# other size uses the kernels of one of these.
_Shapes = tuple[list[Shape], list[Shape]]
_SHAPES: _Shapes = [(2048, 1024), (64, 64), (3, 4100)], [(67, 7), (67, 131), (3, 50257), (1, 64), (1, 1)]
_ROW_SHAPES: _Shapes = (
    [*_SHAPES[0], (2048, 4100)],
    [*_SHAPES[1], (4, 8), (2048, 20000), (2048, 50257), (2048, 131072), (1, 1 << 20)],
)
_SHAPES_WITH_PARTS: _Shapes = [(3, 67, 64), (2048, 1024)], [(3, 8192), (1, 64)]
_IMAGES: _Shapes = [(4, 8, 16, 16), (4, 64, 64, 64)], [(4, 8, 7, 7), (4, 1, 16, 16)]
# For a param with no default. The bounds cut those rows unevenly, in half, or not at all.
_GROUPS, _BOUNDS = [2], [2, 16, 32, 64, 512, 1024]


class PrecompileError(Exception):
    """A package or an op that is not there, a program that fails, or a cache that cannot be filled."""


class PlannedCall(NamedTuple):
    kernel: Step
    operands: Sequence[AbstractOperand]
    options: Options
    misaligned: frozenset[int] = frozenset()

    def space(self) -> Space:
        return make_space(self.kernel, self.operands, self.options)

    def job(self) -> Job:
        return (self.kernel.job_type or Job)(self.space(), [None] * len(self.kernel.writes))


class _Reach(NamedTuple):
    """Which backwards to plan."""

    is_odd_size: bool
    with_rare: bool
    recomputes: bool  # also the one that reads no saved statistics


def ordinary_calls(
    package: str,
    names: Sequence[str] | None,
    dtype: DType,
    with_rare: bool = False,
    lengths: AxisLengths | None = None,
    left_out: dict[str, str] | None = None,
) -> Iterator[PlannedCall]:
    """Calls on contiguous operands of one dtype. With no `names`, the tape's own calls are among them.

    Variants multiply, so rare calls are left out unless `with_rare`: see `_step_calls`. An op with a named
    row is left out unless `lengths` has that axis, and `left_out` then gains its name and the axis.
    """
    lengths, unused = lengths or {}, {*(lengths or ())}
    for name in _chosen(package, names):
        module = importlib.import_module(f"{package}._ops.{name}")
        for value in vars(module).values():
            if isinstance(value, Rule):
                for update in value.variants.table.values():
                    yield from _update_calls(update, dtype)
        built = vars(module).get("_OP")  # an optimiser has none
        for op in built.table.values() if isinstance(built, Choices) else filter(None, [built]):
            options, step, row = _options(module, op.spec), op.steps[-1], op.spec.row
            unused -= {*axis_names(op.spec)}
            if row and row not in lengths:
                if names:
                    raise PrecompileError(
                        f"{name} is compiled for the length of its row; give --length {row}=N"
                    )
                if left_out is not None:
                    left_out[name] = row
                continue
            if op.spec.inputs[0].axes is not None:
                reach = _Reach(True, with_rare, recomputes=with_rare)
                for each, inputs in itertools.product(options, named_inputs(op.spec, dtype, lengths)):
                    yield from _step_calls(op, inputs, each, reach)
                continue
            if isinstance(step, LinearStep):
                # A chunk's rows are not reduced, and its results are at least float32.
                each_row = {"reduction": Reduction.NONE, "dtype": dtypes.arithmetic(dtype)}
                op, options = step.rows, [each | each_row for each in options]
            for each, is_odd in itertools.product(options, (False, True)):
                # A chunk of logits is made again for its backward, with no statistics.
                reach = _Reach(is_odd, with_rare, recomputes=with_rare or isinstance(step, LinearStep))
                for inputs in _inputs(op.steps[-1], dtype, each, is_odd):
                    yield from _step_calls(op, inputs, each, reach)
    if unused:
        raise PrecompileError(f'--length: no chosen op has the axis "{min(unused)}"')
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


def _array(shape: Shape, dtype: Any) -> Layout:
    return Layout(shape, dense_strides(shape, np.dtype(dtype).itemsize), np.dtype(dtype))


def _update_calls(update: Update, dtype: DType) -> Iterator[PlannedCall]:
    """With the default options: no master weights, no scale, and a seed for half precision."""
    seed = [0.0 if dtype.itemsize == 2 else None] * 2
    idle = update.idle.keys()
    for size, absent in itertools.product((64, 1), [(), idle] if idle else [()]):
        param, held = _array((size,), dtype), _array((size,), dtypes.arithmetic(dtype))
        state = [None if name in absent else held for name in update.state]
        yield PlannedCall(update.kernel, [param, param, *state, None, None, *seed, None], {})


def _plumbing_calls(dtype: DType) -> Iterator[PlannedCall]:
    """The tape's conversions, its sums over broadcast axes, its sums of gradients, and their norm."""
    copy, add, square = plumbing.KERNELS
    real = dtypes.arithmetic(dtype)
    yield PlannedCall(square, [_array((64,), dtype)], {"shape": (), "dtype": real})
    for shape in itertools.chain(*_ROW_SHAPES):
        x = _array(shape, dtype)
        yield from (PlannedCall(copy, [x], {"dtype": to}) for to in FLOATS)
        yield from (PlannedCall(copy, [x], {"shape": to}) for to in ((), shape[1:]))
        yield from (PlannedCall(add, [first, x], {"dtype": real}) for first in (x, _array(shape, real)))


def _options(module: ModuleType, op: OpSpec) -> list[dict[str, Any]]:
    parameters = inspect.signature(getattr(module, op.name)).parameters
    defaults = [parameters[name].default for name in op.size_params]
    all_sizes = dict.fromkeys(
        tuple(size if default is inspect.Parameter.empty else int(default) for default in defaults)
        for size in (_GROUPS if op.axis is Axis.GROUPS else _BOUNDS)
    )
    axes: list[int | None] = [-1, None] if op.axis is Axis.ANY else [-2 if op.axis is Axis.TIME else -1]
    reductions = list(Reduction) if op.loss else [Reduction.NONE]
    choices = itertools.product(axes, reductions, all_sizes)
    return [{"axis": axis, "reduction": reduction, "sizes": sizes} for axis, reduction, sizes in choices]


def _planned(
    op: Op, operands: Sequence[Any], options: Options
) -> tuple[list[PlannedCall], list[Layout | None]]:
    """The calls of an op's steps, and what each of those writes, the last step's first."""
    calls, written = [], list[Layout | None]()
    for step in op.steps:
        is_last = step is op.steps[-1]
        own = {key: value for key, value in options.items() if is_last or key != "wanted"}
        calls.append(PlannedCall(step, [*operands, *written][: len(step.reads)], own))
        found = [
            output and _array(output.placed.shape, output.dtype) for output in calls[-1].space().outputs()
        ]
        if step.writes[0].kind is OutputKind.COUNT and options["reduction"] is not Reduction.MEAN:
            found = [None]
        written = [*found, *written] if is_last else [*written, *found]
    return calls, written


def _step_calls(
    op: Op, inputs: Sequence[AbstractOperand], options: Options, reach: _Reach
) -> Iterator[PlannedCall]:
    """The forwards and backwards on those inputs.

    A broadcast gradient is rare with an odd size or a constant input. So is a constant input of an odd size
    to an op along rows, unless that is a loss.
    """
    operands = [*inputs, *(0.0 if read.kind is InputKind.SEED else None for read in op.reads[len(inputs) :])]
    yield from _planned(op, operands, options)[0]
    calls, written = _planned(op.saving, operands, options)
    yield from calls
    grads = [y if write.has_gradient else None for write, y in zip(op.writes, written, strict=False)]
    if not (any(grads) and op.backward and op.saving.backward):
        return
    # The gradient of a sum is one number, which PyTorch hands on with strides of 0.
    spread = [grad and grad._replace(strides=(0,) * len(grad.shape)) for grad in grads]
    first_alone = [grads[0], *[None] * (len(grads) - 1)]
    residuals = written[len(op.writes) : len(op.saving.writes)]
    everything, *subsets = _wanted(op.backward.steps[-1])
    for upstream in dict.fromkeys(map(tuple, (grads, spread, first_alone))):
        is_broadcast = upstream not in (tuple(grads), tuple(first_alone))
        if is_broadcast and reach.is_odd_size and not reach.with_rare:
            continue
        are_subsets_rare = is_broadcast or (reach.is_odd_size and op.spec.axis and not op.spec.loss)
        if reach.recomputes:
            yield from _planned(op.backward, [*operands, *upstream], options)[0]
        for wanted in [everything] if are_subsets_rare and not reach.with_rare else [everything, *subsets]:
            given = [*operands, *upstream, *residuals]
            yield from _planned(op.saving.backward, given, {**options, "wanted": wanted})[0]


def _wanted(backward: Step) -> list[tuple[bool, ...]]:
    """All gradients, and those that are left when a target, the weights or the first input is constant."""
    reads = [backward.reads[slot] for slot in backward.differentiated]
    first = tuple(read is reads[0] for read in reads)
    plain = tuple(read.kind is InputKind.PLAIN for read in reads)
    trained = tuple(read is reads[0] or read.kind in (InputKind.WEIGHT, InputKind.CHANNEL) for read in reads)
    choices = [(True,) * len(reads), first, plain, trained, tuple(not flag for flag in first)]
    return [choice for choice in dict.fromkeys(choices) if any(choice)]


def _inputs(forward: Step, dtype: DType, options: Options, is_odd: bool) -> Iterator[list[AbstractOperand]]:
    op = forward.op
    optional = [slot for slot, read in enumerate(op.inputs) if read.default is not None]
    is_binary = [read.kind for read in op.inputs] == [InputKind.PLAIN] * 2 and not (op.axis or op.loss)
    for shapes in _input_shapes(forward, options, is_odd):
        full: list[AbstractOperand] = [
            _array(shape, np.int64 if read.kind.is_integer else dtype)
            for read, shape in zip(op.inputs, shapes, strict=True)
        ]
        yield full
        for first in range(len(optional)):  # optional inputs are left out from the last
            yield [None if slot in optional[first:] else value for slot, value in enumerate(full)]
        if is_binary and op.inputs[0].broadcast:
            yield [1.0, full[1]]
        if is_binary and op.inputs[1].broadcast:
            yield from ([full[0], 1.0], [full[0], _array(shapes[0][-1:], dtype)])


def _input_shapes(forward: Step, options: Options, is_odd: bool) -> Iterator[list[Shape]]:
    op, parts = forward.op, forward.parts

    def shape_of(read: InputSpec, shape: Shape, weight_axes: int = 1) -> Shape:
        if read.per_row:
            return (shape[0], *options["sizes"]) if op.axis is Axis.GROUPS else shape[:-1]
        if read.kind is InputKind.WEIGHT and read.broadcast:
            return shape[-weight_axes:]
        return shape[1:2] if read.kind is InputKind.CHANNEL else shape

    if parts is None:
        shapes: list[Shape] = [*(_ROW_SHAPES if op.axis else _SHAPES)[is_odd]]
        if op.axis is Axis.GROUPS:
            shapes = [(n, channels * options["sizes"][0], *rest) for n, channels, *rest in _IMAGES[is_odd]]
        elif any(read.kind is InputKind.CHANNEL for read in op.inputs):
            shapes += _IMAGES[is_odd]
        yield from ([shape_of(read, shape) for read in op.inputs] for shape in shapes)
        return

    def measure(rows: Rows, lengths: Sequence[int]) -> list[int]:
        return parts.measure(rows, *lengths, *options["sizes"])[0][: len(op.results)]

    with_rows = [read for read in op.inputs if not read.per_row]
    # A weight has one axis, or two as the tables of a rotation do.
    for shape, is_partial, axes in itertools.product(_SHAPES_WITH_PARTS[is_odd], (False, True), (1, 2)):
        if axes < len(shape) and (found := accepted_lengths(measure, len(with_rows), shape[-1], is_partial)):
            lengths = dict(zip(with_rows, found, strict=True))
            yield [shape_of(read, (*shape[:-1], lengths.get(read, 1)), axes) for read in op.inputs]
