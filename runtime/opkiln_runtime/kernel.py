"""A kernel as Python sees it: the way from a call's arguments to a launcher."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import anomaly, cpu, dtypes, guards
from .arguments import plain_operand, plain_options, plain_outs
from .arrays import HOST, assign, coincide, common_device, is_array, is_cupy, overlap, repeats_elements
from .description import Entry, Input, Op, as_number
from .hints import Array
from .job import Job, Output, Source, allows_in_place
from .shapes import Space
from .traced import data_of, note_overwritten

Options = Mapping[str, Any]


class Kernel:
    """Subclasses say which operands a kernel reads and which results it writes."""

    divides_sums = False  # whether the last operand divides what is summed
    what = "result"

    def __init__(self, op: Op, entry: Entry, reads: Sequence[Input], writes: int) -> None:
        self.op, self.entry, self.reads, self.writes = op, entry, reads, writes
        self.plans: dict[Any, Any] = {}  # the launchers' own
        # A launcher replaces this with a short cut for calls that it has planned before.
        self.run: Callable[..., Any] = self.check_and_run
        self.general = self.run  # where the CPU's short cut sends other calls: CUDA's, once there is one

    def outputs(self, space: Space, operands: Sequence[Any], options: Options) -> list[Output | None]:
        raise NotImplementedError

    def source(self) -> Source:
        op, folder = self.op, Path(self.op.file).parent.parent
        return Source(folder, op.name, self.entry, len(self.reads), len(op.params), op.schema_hash)

    def check_and_run(self, operands: Sequence[Any], params: Sequence[Any], out: Any, **options: Any) -> Any:
        """Runs the kernel on anything that a user may pass. Gives one result, or a tuple of several."""
        name = self.op.name
        operands, params, options = self.plain(operands, params, options)
        outs = (None,) * self.writes if out is None else plain_outs(name, out, self.writes)
        named = [*zip((role.name for role in self.reads), operands, strict=True), *(("out", o) for o in outs)]
        device = common_device(name, named)
        if out is None:
            results = self._launch(device, operands, params, outs, options)
        else:
            in_place = allows_in_place(self.check_outs(operands, outs, options))
            direct = tuple(o if self._can_write_directly(o, operands, in_place) else None for o in outs)
            results = self._launch(device, operands, params, direct, options)
            for array, result in zip(outs, results, strict=True):
                if array is not None and result is not array:
                    assign(array, result)
        if anomaly.is_watching():
            anomaly.check(name, self.what, self.visible(results))
        if out is not None:
            given = out if self.writes > 1 else [out]
            for value in given:
                note_overwritten(value)
            results = tuple(result if o is None else o for o, result in zip(given, results, strict=True))
        return results if self.writes > 1 else results[0]

    def visible(self, results: Sequence[Array]) -> Sequence[Array]:
        return results

    def plain(
        self, operands: Sequence[Any], params: Sequence[Any], options: Options
    ) -> tuple[tuple[Any, ...], tuple[float, ...], dict[str, Any]]:
        name = self.op.name
        on_gpu = any(is_cupy(data_of(value)) for value in operands)
        return (
            tuple([plain_operand(name, *pair, on_gpu) for pair in zip(self.reads, operands, strict=True)]),
            tuple([as_number(name, *pair) for pair in zip(self.op.params, params, strict=True)]),
            plain_options(name, options),
        )

    def job(self, operands: Sequence[Any], outs: Sequence[Any], options: Options) -> Job:
        """Checks shapes and plans the call. Of an array it reads only `shape`, `strides` and `dtype`."""
        space = Space(self.op, self.reads, operands, options)
        presets = {slot: role.default for slot, role in enumerate(self.reads) if role.default is not None}
        results = iter(self.op.results)
        per_row = []
        for slot, role in enumerate(self.reads):
            if role.kind == "count" and space.reduction == "mean":
                presets[slot] = float(math.prod(space.unreduced(self.op.results[0].per_row).shape))
            if role.kind.endswith("grad"):
                per_row.append(next(results).per_row)
            else:
                per_row.append(
                    role.kind in ("index", "statistic")
                    or (role.kind == "count" and self.op.results[0].per_row)
                )
        divisor = len(operands) - 1 if self.divides_sums else None
        outputs = self.outputs(space, operands, options)
        return Job(self.source(), space, operands, presets, per_row, outputs, outs, divisor)

    def check_outs(
        self, operands: Sequence[Any], outs: Sequence[Any], options: Options
    ) -> list[Output | None]:
        name = self.op.name
        outputs = self.outputs(Space(self.op, self.reads, operands, options), operands, options)
        for place, (array, output) in enumerate(zip(outs, outputs, strict=True)):
            label = self.out_name(place)
            if array is None:
                continue
            if output is None:
                raise ValueError(f"{name}: {label} must be None, because that gradient is not computed")
            if array.shape != output.placed.shape:
                raise ValueError(f"{name}: {label} must have shape {output.placed.shape}, got {array.shape}")
            if array.dtype.type is not output.dtype.type:
                raise TypeError(f"{name}: {label} must have dtype {output.dtype}, got {array.dtype}")
            guards.check_writable(name, label, array)
            if repeats_elements(array):
                raise ValueError(f"{name}: {label} must have memory for each element, got a broadcast array")
            if any(other is not None and overlap(array, other) for other in outs[:place]):
                raise ValueError(f"{name}: the arrays in out must not share memory")
        return outputs

    def out_name(self, place: int) -> str:
        return f"out[{place}]" if self.writes > 1 else "out"

    def bad_index(
        self, place: int, operands: Sequence[Any], params: Sequence[float], options: Options
    ) -> ValueError:
        space = Space(self.op, self.reads, operands, options)
        width, indices = space.shape[space.row_axes[0]], operands[place]
        outside = np.unique(indices[(indices < 0) | (indices >= width)]).tolist()
        # An index that equals a param is presumably the one that the loss ignores.
        outside = [index for index in outside if index not in params] or outside
        return ValueError(
            f"{self.op.name}: {self.reads[place].name} must be from 0 to {width - 1}"
            f"{' or be ignored' if self.op.loss else ''}, got {', '.join(map(str, outside[:4]))}"
        )

    def _can_write_directly(self, array: Array | None, operands: Sequence[Any], in_place: bool) -> bool:
        if (
            array is None
            or not array.dtype.isnative
            or (type(array) is not np.ndarray and not is_cupy(array))
        ):
            return False
        if isinstance(array, np.ndarray) and any(role.kind == "index" for role in self.reads):
            return False  # a bad index shows only while the kernel runs, and must leave `out` as it was
        return not any(
            is_array(o) and overlap(array, o) and not (in_place and coincide(array, o)) for o in operands
        )

    def _launch(self, device: int, *call: Any) -> tuple[Any, ...]:
        if device == HOST:
            return cpu.launch(self, *call)
        from . import cuda

        return cuda.launch(self, device, *call)


_COUNT = Input("count", "count")


class Forward(Kernel):
    def __init__(self, op: Op, entry: Entry, statistics: int = 0) -> None:
        super().__init__(op, entry, [*op.inputs, *[_COUNT] * op.loss], len(op.results) + statistics)
        self.divides_sums = op.loss

    def outputs(self, space: Space, operands: Sequence[Any], options: Options) -> list[Output | None]:
        summed = space.reduction != "none"
        results = [Output(space.result(r.per_row), space.dtype, r.per_row, summed) for r in self.op.results]
        return [*results, *[Output(space.rows(), space.real, per_row=True)] * (self.writes - len(results))]

    def visible(self, results: Sequence[Array]) -> Sequence[Array]:
        return results[: len(self.op.results)]


class Count(Kernel):
    """How many of a loss's results are not ignored."""

    def __init__(self, op: Op, entry: Entry) -> None:
        super().__init__(op, entry, op.inputs, 1)

    def outputs(self, space: Space, operands: Sequence[Any], options: Options) -> list[Output | None]:
        per_row = self.op.results[0].per_row
        return [Output(space.result(per_row), space.real, per_row, summed=True)]


class Backward(Kernel):
    what = "gradient"

    def __init__(self, op: Op, entry: Entry, statistics: int = 0) -> None:
        name = "upstream" if "grad" in (*(item.name for item in op.inputs), *op.params) else "grad"
        grads = [Input(f"{name}[{place}]", "optional grad") for place in range(len(op.results))]
        reads = [*op.inputs, *(grads if len(grads) > 1 else [Input(name, "grad")]), *[_COUNT] * op.loss]
        self.floats = [slot for slot, item in enumerate(op.inputs) if item.kind != "index"]
        super().__init__(
            op, entry, [*reads, *[Input("statistic", "statistic")] * statistics], len(self.floats)
        )

    def outputs(self, space: Space, operands: Sequence[Any], options: Options) -> list[Output | None]:
        wanted = options.get("wanted")
        wanted = (True,) * self.writes if wanted is None else wanted
        if len(wanted) != self.writes:
            raise ValueError(f"{self.op.name}: wanted must have {self.writes} entries, got {len(wanted)}")
        outputs: list[Output | None] = []
        for slot, is_wanted in zip(self.floats, wanted, strict=True):
            dtype = getattr(operands[slot], "dtype", None)
            if dtype is None or not dtypes.is_float(dtype):
                # Beside a float array, numbers and integers have no gradient. Alone they are float64.
                dtype = (
                    space.input_dtype if self.reads[slot].kind == "plain" and not space.has_floats else None
                )
            outputs.append(Output(space.places[slot], dtype) if is_wanted and dtype is not None else None)
        return outputs


class Kernels:
    """The kernels of one op, for one value of each param that has choices."""

    def __init__(
        self,
        op: Op,
        forward: Entry,
        backward: Entry,
        gradients: Sequence[Callable[[Any], Any]],
        backward_saved: Entry | None = None,
        count: Entry | None = None,
        statistics: int = 0,
    ) -> None:
        self.op = op
        self.gradients = gradients
        self.forward: Kernel = Forward(op, forward)
        self.backward = Backward(op, backward)
        self.saving = Forward(op, forward, statistics) if statistics else self.forward
        self.backward_saved = Backward(op, backward_saved, statistics) if backward_saved else self.backward
        self.counter = Count(op, count) if count else None

    def count(self, inputs: Sequence[Any], params: Sequence[Any], **options: Any) -> Array | None:
        """What a loss divides by, where only its targets can tell."""
        reduction = options["reduction"]
        if self.counter is None or not (isinstance(reduction, str) and reduction == "mean"):
            return None
        return self.counter.run(tuple(map(data_of, inputs)), params, None, **options)

    def forward_saving(
        self, operands: Sequence[Any], params: Sequence[Any], **options: Any
    ) -> tuple[Any, Any]:
        """The op's result, and the per-row values that spare its backward a pass or two."""
        count = len(self.op.results)
        results = self.saving.run(operands, params, None, **options)
        if self.saving is self.forward:
            return results, ()
        return results[:count] if count > 1 else results[0], results[count:]
