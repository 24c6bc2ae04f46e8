"""One step of an op: what it reads and what it writes. Operands are known by slot, reads first."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from . import sources
from .description import SEED_FOR_ELEMENTS, Entry, InputKind, InputSpec, OpSpec, OutputKind, OutputSpec
from .parts import Parts
from .recurrence import RecurrenceSpec, Stages


class Source(NamedTuple):
    """A kernel's code: `folder/_cpu/stem.cpp`, or `folder/_cuda/stem.cu`."""

    folder: str
    stem: str
    entry: Entry
    reads: int  # how many of its operands it reads; the rest it writes
    params: int
    schema_hash: bytes = b""
    is_update: bool = False  # an optimiser's, which include/updates.h wraps

    def read(self, target: str) -> tuple[Path, bytes]:
        path = Path(self.folder, f"_{target}", f"{self.stem}.{'cu' if target == 'cuda' else 'cpp'}")
        return path, sources.read(path, self.schema_hash)


class Step:
    """A `Kernel`, or a step that the array library computes, with a method `compute`."""

    parts: Parts | None = None
    # What checks a call's shapes and what plans its loops, if not `Space` and `Job`.
    space_type: Any = None
    job_type: Any = None
    has_whole_rows = True  # its inputs' rows have one length
    multiplies_matrices = is_batched = False
    why_no_derivative = "this op has first derivatives in reverse mode, and no others"

    def __init__(self, op: OpSpec, reads: Sequence[InputSpec], writes: Sequence[OutputSpec]) -> None:
        self.op, self.reads, self.writes = op, reads, writes
        self.differentiated = [write.slot for write in writes if write.kind is OutputKind.GRADIENT]

    def unneeded(self, is_written: Sequence[bool]) -> set[int]:
        """The slots of the inputs whose values those writes do not need."""
        return set()


class Kernel(Step):
    def __init__(
        self,
        op: OpSpec,
        entry: Entry,
        reads: Sequence[InputSpec],
        writes: Sequence[OutputSpec],
        parts: Parts | None = None,
        *,
        is_batched: bool = False,
    ) -> None:
        """A kernel that `is_batched` is called on many arrays at a time, through a `Batcher`."""
        super().__init__(op, reads, writes)
        self.entry, self.parts, self.is_batched, self.has_whole_rows = entry, parts, is_batched, not parts

    def with_writes(self, more: Sequence[OutputSpec]) -> "Kernel":
        """The same code, with operands for the values that it can write after its results."""
        return Kernel(self.op, self.entry, self.reads, [*self.writes, *more], self.parts)

    def unneeded(self, is_written: Sequence[bool]) -> set[int]:
        if not self.entry.needs:
            return set()
        needed = compress(self.entry.needs, is_written)
        return set(range(len(self.op.inputs))).difference(*needed)

    @property
    def source(self) -> Source:
        op, folder = self.op, str(Path(self.op.file).parent.parent)
        is_update = any(write.kind is OutputKind.UPDATE for write in self.writes)
        return Source(folder, op.name, self.entry, len(self.reads), len(op.params), op.schema_hash, is_update)


class Recurrence(Kernel):
    """Runs a kernel for each stage. It writes results and states, checkpoints, both, or else gradients."""

    op: RecurrenceSpec
    why_no_derivative = (
        "a recurrence, or an op whose results lack some of its axes, has first derivatives in reverse mode, "
        "and no others"
    )

    def __init__(
        self, op: RecurrenceSpec, stages: Stages, reads: Sequence[InputSpec], writes: Sequence[OutputSpec]
    ) -> None:
        super().__init__(op, Entry("", passes=0, keeps=0, cost=0, terms=0, unread=()), reads, writes)
        self.stages, self.has_whole_rows = stages, False


# What include/updates.h reads after the formula's own operands. Each is None while its option is off.
_OPTION_READS = [
    InputSpec("the master weights", InputKind.STATE, optional=True),
    InputSpec("the gradient's scale", InputKind.WEIGHT, optional=True),
    *(read._replace(optional=True) for read in SEED_FOR_ELEMENTS),
]


def update_kernel(name: str, file: str, state: Sequence[str], entry: Entry, scalars: int) -> Kernel:
    """An optimiser's step. It writes the param, the state and the master weights."""
    reads = [InputSpec("the param"), *(InputSpec(item, InputKind.STATE) for item in ("the gradient", *state))]
    op = OpSpec(name, file, reads, [], [f"scalar {index}" for index in range(scalars)])
    writes = [OutputSpec(OutputKind.UPDATE, slot) for slot in (0, *range(2, len(reads) + 1))]
    return Kernel(op, entry, [*reads, *_OPTION_READS], writes, is_batched=True)
