"""Jobs of one row each that share their launches, as an optimiser's do. See include/cuda/batch.h."""

import operator
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...jobs.job import Job
from ...spec.kernel import Source
from ..modes import Mode
from . import devices
from .plans import RawStream, load_function, workspace_layout
from .steps import Step
from .structs import Variant, without_sizes


class _Kernel(NamedTuple):
    """What the members of a batch have in common at one step."""

    source: Source
    variant: Variant
    launch: bytes
    threads: int
    shared_bytes: int


def _common_part(step: Step) -> _Kernel:
    [launch] = step.launches
    return _Kernel(step.source, step.variant, without_sizes(launch).pack(), step.threads, step.shared_bytes)


def _picker(step: Step) -> Callable[[list[Any]], tuple[Any, ...]]:
    """A numbering starts from address 0, which is the last of a call's values."""
    return operator.itemgetter(*(-1 if view.is_numbering else view.slot for view in step.views if view))


class Member:
    """A job as an executable. Alone, it is a batch of one."""

    native: bytes | None = None

    def __init__(self, job: Job, steps: Sequence[Step], device: int) -> None:
        self.offsets, self.workspace_bytes = workspace_layout(job)
        self.batch = _batch(tuple(map(_common_part, steps)), device)
        # For each step: its blocks, its width, and what picks its operands from a call's values.
        self.rows = [
            (launch.blocks, launch.width, _picker(step)) for step in steps for launch in step.launches
        ]

    def run(self, values: list[Any], params: Sequence[float], stream: int | None) -> None:
        self.batch.run([(self, values)], params, stream)


class _Batch:
    def __init__(self, kernels: Sequence[_Kernel], device: int) -> None:
        self.device, self._kernels, self._cuda = device, kernels, devices.load_cupy().cuda
        with self._cuda.Device(device):
            self._functions = [load_function(kernel.source, kernel.variant, device) for kernel in kernels]

    def run(
        self, members: Sequence[tuple[Member, list[Any]]], params: Sequence[float], stream: int | None
    ) -> None:
        for member, values in members:
            start = values.pop() if member.workspace_bytes else 0
            values += [*(start + offset for offset in member.offsets), 0]
        raw = None if stream is None else RawStream(stream)
        with self._cuda.Device(self.device):
            for index, (kernel, function) in enumerate(zip(self._kernels, self._functions, strict=True)):
                launch, call, room = (
                    np.void(kernel.launch),
                    _shared_call(kernel, params),
                    kernel.variant.batch,
                )
                for first in range(0, len(members), room):
                    blocks, table = _table(kernel.variant, index, members[first : first + room])
                    function((blocks,), (kernel.threads,), (launch, call, table), kernel.shared_bytes, raw)


_batch = cache(_Batch)


def _shared_call(kernel: _Kernel, params: Sequence[float]) -> np.void:
    """A `Call` of include/cuda/launch.h that holds only the params."""
    count, skipped = kernel.source.params, 8 * (len(kernel.variant.operands) + 1)
    return np.void(struct.pack(f"{skipped}x{count}d8x", *params[:count]))


def _table(variant: Variant, step: int, members: Sequence[tuple[Member, list[Any]]]) -> tuple[int, np.void]:
    """The blocks of one launch, and its `Batch`."""
    codes = {
        Mode.ABSENT: "",
        Mode.NUMBER: "d",
        Mode.NUMBERING: "d",
    }  # a numbering comes as 0.0, whose bits are all 0
    kinds = "".join(codes.get(mode, "Q") for _, mode in variant.operands)
    row, rows, total = struct.Struct(f"2q{kinds}"), [], 0
    for member, values in members:
        blocks, width, pick = member.rows[step]
        rows.append(row.pack(total, width, *pick(values)))
        total += blocks
    return total, np.void(struct.pack(f"q{variant.batch * row.size}s", len(rows), b"".join(rows)))
