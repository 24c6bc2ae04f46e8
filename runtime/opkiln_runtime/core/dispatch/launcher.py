"""The one way to launch a kernel, for NumPy, CuPy and PyTorch.

A call's arrays are described as buffers. Their layouts and the call's options make a key, under which its
plan is kept. Only a call with a new key is checked and planned, and on a GPU only one in a new size class.
For buffers on the host, launcher/calls.h does the steps of `_run` in C++, with the same keys and plans.
"""

from abc import ABC, abstractmethod
from array import array as _words
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from ..backends import cpu
from ..backends.cpu import native, structs
from ..backends.executable import Executable
from ..jobs.job import Job
from ..jobs.space import Options, Space, make_space
from ..spec.buffers import HOST, AbstractOperand, Buffer, Layout, ShapeDtype
from ..spec.description import OutputKind
from ..spec.hints import Array
from ..spec.kernel import Kernel, Step
from . import anomaly
from .library import Library
from .plan import Allocator, Plan, find_hazards, overlaps
from .size_classes import classify, has_free_rows, resizer

_MOST_PLANS = 512  # for each launcher
_ABSENT, _NUMBER, _LIKE, _BUFFER = range(4)  # `Tag` in launcher/calls.h
_NUMBERS = (float, int)
_UNWATCHED = (OutputKind.STATISTIC, OutputKind.TEMPORARY, OutputKind.COPY)  # by `detect_anomaly`
_BYTE = np.dtype(np.uint8)

Values = list[Any]  # an address or a number for each operand


class Launcher(ABC):
    """Launches one step. A subclass adapts it to a library's arrays."""

    # How launcher/buffers.h reads arrays that are not NumPy's.
    native_reader: ClassVar[tuple[object, ...] | None] = None

    # `opkiln precompile` hears here of each new layout: its launcher, operands, outs, options and arrays.
    on_plan: ClassVar[Callable[..., None] | None] = None

    def __init__(self, kernel: Step) -> None:
        self.kernel = kernel
        self.plans: dict[object, Plan] = {}
        self.no_outs = (None,) * len(kernel.writes)
        # run(operands, params, out, **options) gives a result, or a tuple if the kernel writes several.
        self.run: Callable[..., Any] = self._run

    @abstractmethod
    def describe(self, value: Any) -> Buffer | None:
        """None for anything but an array that a kernel can use as it is."""

    @abstractmethod
    def allocator(self, layout: Layout, device: int, index: int) -> Allocator:
        """What makes a new array for the result with that index."""

    @abstractmethod
    def check_and_run(self, operands: Sequence[Any], params: Sequence[Any], out: Any, **options: Any) -> Any:
        """Checks whatever a user may pass, converts it for `launch`, and calls that."""

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def assign(self, target: Array, source: Array) -> None: ...

    @abstractmethod
    def to_numpy(self, array: Array) -> "np.ndarray[Any, Any]": ...

    def may_overwrite(self, device: int) -> bool:
        """Whether `out` arrays on that device are writeable without a check of each."""
        return True

    def stream(self, device: int) -> int | None:
        return None

    def library(self, operands: Sequence[Any]) -> Library:
        """The operands' library and device."""
        raise NotImplementedError

    def space(self, operands: Sequence[AbstractOperand], options: Options) -> Space:
        return make_space(self.kernel, operands, options)

    def job(
        self, operands: Sequence[AbstractOperand], outs: Sequence[Layout | None], options: Options
    ) -> Job:
        return (self.kernel.job_type or Job)(self.space(operands, options), outs)

    def launch(
        self, operands: Sequence[Any], params: Sequence[float], outs: Sequence[Any], options: Options
    ) -> tuple[Any, ...]:
        """Runs the kernel on checked arguments. Gives a result or None for each of `outs`."""
        if not isinstance(self.kernel, Kernel):
            return self.fill(outs, self.kernel.compute(self, operands, params, options))  # type: ignore[attr-defined]
        key, values = self._describe((*operands, *outs), options)
        plan = self.plans.get(key) or self._plan(key, operands, outs, options)
        if overlaps(plan.hazards, values):
            results = self.launch(operands, params, self.no_outs, options)
            return self.fill(outs, results)
        results = self._execute(plan, values, operands, params, outs)
        if anomaly.is_watching():
            self._check_finite(results)
        return results

    def fill(self, outs: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        """Copies the results that are not yet in their `out`."""
        for out, result in zip(outs, results, strict=True):
            if out is not None and out is not result:
                self.assign(out, result)
        return tuple(result if out is None else out for out, result in zip(outs, results, strict=True))

    def _run(self, operands: Sequence[Any], params: Sequence[Any], out: Any, **options: Any) -> Any:
        single = len(self.no_outs) == 1
        outs = self.no_outs if out is None else (out,) if single else out
        if type(outs) is tuple and len(outs) == len(self.no_outs) and not anomaly.open_blocks:
            try:
                key, values = self._describe((*operands, *outs), options)
                plan = self.plans.get(key)
                if key and not plan and out is None:
                    plan = self._from_size_class(key, operands, options)
                numbers = [float(param) for param in params if type(param) in _NUMBERS] if params else params
            except (TypeError, OverflowError):  # an option that cannot be hashed, or a huge integer
                plan = None
            if (
                plan
                and len(numbers) == len(params)
                and (out is None or (self.may_overwrite(plan.device) and not overlaps(plan.hazards, values)))
            ):
                results = self._execute(plan, values, operands, numbers, outs)
                return results[0] if single else results
        return self.check_and_run(operands, params, out, **options)

    def _describe(self, arguments: Sequence[Any], options: Options) -> tuple[object, Values]:
        """A call's key, which is None if an argument must first be converted, and its values."""
        words: list[int] = []
        values: Values = []
        for value in arguments:
            kind = type(value)
            if value is None:
                words.append(_ABSENT)
                values.append(0)
            elif kind is float or kind is int:
                words.append(_NUMBER)
                values.append(float(value))
            elif kind is ShapeDtype:
                words += _LIKE, id(value.dtype.type), len(value.shape), *value.shape
                values.append(0)
            elif buffer := self.describe(value):
                address, device, scalar_type, shape, strides = buffer
                alignment = 0 if device == HOST else address & 15
                words += _BUFFER, id(scalar_type), len(shape), *shape, *strides, device, alignment
                values.append(address)
            else:
                return None, values
        if not options:
            return _words("q", words).tobytes(), values
        for value in options.values():  # 1, 1.0 and True are equal, but only one of them is an axis
            words += map(id, map(type, value if type(value) is tuple else (value,)))
        return (_words("q", words).tobytes(), tuple(options), *options.values()), values

    def outline(self, arguments: Sequence[Any]) -> tuple[list[Any], int, tuple[tuple[int, int, int], ...]]:
        """The arguments as planning sees them, their device, and each array's slot, device and alignment."""
        outlines, device, arrays = list(arguments), HOST, []
        for slot, value in enumerate(arguments):
            if value is not None and type(value) not in (float, int, ShapeDtype):
                buffer = self.describe(value)
                assert buffer, "check_and_run converts every argument"
                address, device, scalar_type, shape, strides = buffer
                outlines[slot] = Layout(tuple(shape), strides, np.dtype(scalar_type))
                arrays.append((slot, device, address & 15))
            elif type(value) is int:
                outlines[slot] = float(value)
        return outlines, device, tuple(arrays)

    def _plan(self, key: object, operands: Sequence[Any], outs: Sequence[Any], options: Options) -> Plan:
        outlines, device, arrays = self.outline((*operands, *outs))
        reads, given = outlines[: len(operands)], outlines[len(operands) :]
        job = self.job(reads, given, options)
        if Launcher.on_plan:
            Launcher.on_plan(self, reads, given, options, arrays)
        if device == HOST:
            executable = cpu.prepare(job, on_tensors=self.native_reader is not None)
            parts = self.plans, self._run, self.native_reader, self.no_outs
            self.run = native.load().bind(parts)
            return self._keep(key, self._assemble(job, executable, device, given))

        from ..backends import cuda

        misaligned = {slot for slot, _, offset in arrays if offset}
        size_class = None if any(given) else classify(self.kernel.reads, reads)
        if not (size_class and has_free_rows(job, size_class)):
            return self._keep(key, self._assemble(job, cuda.prepare(job, device, misaligned), device, given))
        class_key = size_class.key, arrays, self._describe((), options)[0]
        if not (plan := self.plans.get(class_key)):
            job = self.job(size_class.largest(reads), given, options)
            launches = cuda.prepare_resizable(job, device, misaligned)
            plan = self._assemble(job, launches, device, given)
            plan = plan._replace(resize=resizer(plan, job, size_class, launches.resized, self.allocator))
            self._keep(class_key, plan)
        assert plan.resize
        return self._keep(key, plan.resize(size_class))

    def _from_size_class(self, key: object, operands: Sequence[Any], options: Options) -> Plan | None:
        """The plan of a call with no `out`, if another call in its size class has passed the checks."""
        reads, device, arrays = self.outline(operands)
        if device == HOST or not (size_class := classify(self.kernel.reads, reads)):
            return None
        plan = self.plans.get((size_class.key, arrays, self._describe((), options)[0]))
        return self._keep(key, plan.resize(size_class)) if plan and plan.resize else None

    def _assemble(
        self, job: Job, executable: Executable, device: int, outs: Sequence[AbstractOperand]
    ) -> Plan:
        operands, size = job.space.operands, executable.workspace_bytes
        hazards = find_hazards(operands, outs, job.allows_in_place)
        return Plan(
            executable.native,
            tuple(layout and self.allocator(layout, device, i) for i, layout in enumerate(job.results)),
            structs.pack(*hazards),
            hazards,
            executable,
            device,
            job.space.classes,
            [(slot, job.defaults[slot]) for slot, value in enumerate(operands) if value is None],
            self.allocator(Layout((size,), (1,), _BYTE), device, 0) if size else None,
        )

    def _keep(self, key: object, plan: Plan) -> Plan:
        if len(self.plans) >= _MOST_PLANS:
            self.plans.pop(next(iter(self.plans)), None)  # the oldest
        self.plans[key] = plan
        return plan

    def _execute(
        self,
        plan: Plan,
        values: Values,
        operands: Sequence[Any],
        params: Sequence[float],
        outs: Sequence[Any],
    ) -> tuple[Any, ...]:
        results = list(outs)
        for index, allocate in enumerate(plan.allocators):
            if allocate and results[index] is None:
                results[index] = allocate()
                values[len(operands) + index] = self.address(results[index])
        _workspace = self._complete(plan, values)
        bad_slot = plan.executable.run(values, params, self.stream(plan.device))
        if bad_slot is not None:
            if not self.kernel.reads[bad_slot].kind.is_integer:
                raise ValueError(
                    f"{self.kernel.op.name}: an index that its formula computes is outside the row"
                )
            raise self._bad_index(bad_slot, self.to_numpy(operands[bad_slot]), plan.classes(bad_slot), params)
        return tuple(results)

    def _complete(self, plan: Plan, values: Values) -> Array | None:
        """Adds the defaults, and a workspace that the caller must hold until the kernels are queued."""
        for slot, number in plan.defaults:
            values[slot] = number
        workspace = plan.workspace() if plan.workspace else None
        if workspace is not None:
            values.append(self.address(workspace))
        return workspace

    def _check_finite(self, results: Sequence[Array]) -> None:
        for write, result in zip(self.kernel.writes, results, strict=True):
            if result is not None and write.kind not in _UNWATCHED:
                what = "gradient" if write.kind is OutputKind.GRADIENT else "result"
                anomaly.check(self.kernel.op.name, what, [self.to_numpy(result)])

    def _bad_index(self, slot: int, indices: Array, width: int, params: Sequence[float]) -> ValueError:
        op = self.kernel.op
        outside = np.unique(indices[(indices < 0) | (indices >= width)]).tolist()
        # An index that equals a param is presumably the one that the loss ignores.
        outside = [index for index in outside if index not in params] or outside
        return ValueError(
            f"{op.name}: {self.kernel.reads[slot].name} must be from 0 to {width - 1}"
            f"{' or be ignored' if op.loss else ''}, got {', '.join(map(str, outside[:4]))}"
        )
