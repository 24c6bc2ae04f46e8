"""A kernel's table of operands: what it reads and what it writes. Operands are known by slot, reads first."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from . import sources
from .description import Entry, Input, Kind, Op, Result


class Source(NamedTuple):
    """A kernel's code: `folder/_cpu/stem.cpp`, or `folder/_cuda/stem.cu`."""

    folder: str
    stem: str
    entry: Entry
    reads: int  # how many of its operands it reads; the rest it writes
    params: int
    schema_hash: bytes = b""

    def read(self, target: str) -> tuple[Path, bytes]:
        path = Path(self.folder, f"_{target}", f"{self.stem}.{'cu' if target == 'cuda' else 'cpp'}")
        return path, sources.read(path, self.schema_hash)


class Writes(Enum):
    """What a kernel writes, which decides its shape and dtype."""

    RESULT = auto()
    STATISTIC = auto()
    COUNT = auto()
    GRADIENT = auto()  # of an input
    UPDATE = auto()  # the new value of an input
    COPY = auto()  # in the `dtype` and summed to the `shape` that the call asks for


class Write(NamedTuple):
    kind: Writes
    per_row: bool = False
    slot: int = -1  # the input that a gradient or an update belongs to


class Kernel:
    def __init__(self, op: Op, entry: Entry, reads: Sequence[Input], writes: Sequence[Write]) -> None:
        self.op, self.entry, self.reads, self.writes = op, entry, reads, writes
        self.differentiated = [write.slot for write in writes if write.kind is Writes.GRADIENT]

    @property
    def source(self) -> Source:
        op, folder = self.op, str(Path(self.op.file).parent.parent)
        return Source(folder, op.name, self.entry, len(self.reads), len(op.params), op.schema_hash)


class OpKernels:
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
        """`gradients` compute the backward again from differentiable ops, for higher derivatives."""
        self.op, self.gradients = op, gradients
        per_row = op.results[0].per_row
        counts = [Input("count", Kind.COUNT, per_row=per_row, optional=True)] if op.loss else []
        results = [Write(Writes.RESULT, result.per_row) for result in op.results]
        self.forward = self.saving = Kernel(op, forward, [*op.inputs, *counts], results)
        self.counter = Kernel(op, count, op.inputs, [Write(Writes.COUNT, per_row)]) if count else None

        reads = [*op.inputs, *_grads(op), *counts]
        floats = (slot for slot, item in enumerate(op.inputs) if item.kind is not Kind.INDEX)
        gradient_writes = [Write(Writes.GRADIENT, slot=slot) for slot in floats]
        self.backward = self.backward_saved = Kernel(op, backward, reads, gradient_writes)
        if backward_saved:  # a forward that saves per-row values spares the backward a pass or two
            saved_writes = [Write(Writes.STATISTIC, per_row=True)] * statistics
            saved_reads = [Input("statistic", Kind.STATISTIC, per_row=True)] * statistics
            self.saving = Kernel(op, forward, self.forward.reads, results + saved_writes)
            self.backward_saved = Kernel(op, backward_saved, reads + saved_reads, gradient_writes)


def _grads(op: Op) -> list[Input]:
    name = "upstream" if "grad" in (*(item.name for item in op.inputs), *op.params) else "grad"
    several = len(op.results) > 1
    return [
        Input(f"{name}[{index}]" if several else name, Kind.GRAD, per_row=result.per_row, optional=several)
        for index, result in enumerate(op.results)
    ]


def update_kernel(name: str, file: str, state: Sequence[str], entry: Entry, scalars: int) -> Kernel:
    """An optimiser's step: reads a param, its gradient and its state, and writes the param and the state."""
    reads = [Input("the param"), *(Input(item, Kind.STATE) for item in ("the gradient", *state))]
    op = Op(name, file, reads, [Result("p")], [f"scalar {index}" for index in range(scalars)])
    return Kernel(op, entry, reads, [Write(Writes.UPDATE, slot=slot) for slot in (0, *range(2, len(reads)))])
