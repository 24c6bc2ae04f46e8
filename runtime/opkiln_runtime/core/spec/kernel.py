"""A kernel's table of operands: what it reads and what it writes. Operands are known by slot, reads first."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import sources
from .description import SEED_FOR_ELEMENTS, Entry, InputKind, InputSpec, OpSpec, OutputKind, OutputSpec
from .parts import Parts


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


class Kernel:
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
        self.op, self.entry, self.reads, self.writes, self.parts = op, entry, reads, writes, parts
        self.is_batched = is_batched
        self.differentiated = [write.slot for write in writes if write.kind is OutputKind.GRADIENT]

    def unread(self, is_written: Sequence[bool]) -> set[int]:
        """The slots of the operands that those writes do not depend on."""
        needs = self.entry.needs
        needed = {slot for slots, flag in zip(needs, is_written, strict=False) if flag for slot in slots}
        return {*self.entry.unread, *(slot for slots in needs for slot in slots if slot not in needed)}

    @property
    def source(self) -> Source:
        op, folder = self.op, str(Path(self.op.file).parent.parent)
        is_update = any(write.kind is OutputKind.UPDATE for write in self.writes)
        return Source(folder, op.name, self.entry, len(self.reads), len(op.params), op.schema_hash, is_update)


class Higher(NamedTuple):
    """The kernel of a higher derivative."""

    entry: Entry
    flows: Sequence[Sequence[int]]  # for each write, the indices of the last cotangents that reach it
    parts: Parts | None = None


class OpKernels(NamedTuple):
    """The kernels of one op, for one value of each param that has choices."""

    forward: Kernel
    backward: Kernel
    saving: Kernel  # a forward that also writes per-row values, which save `backward_saved` a pass or two
    backward_saved: Kernel
    counter: Kernel | None  # finds what a loss's mean divides by
    gradients: Sequence[Callable[[Any], Any]]  # the backward again from differentiable ops
    higher: Sequence[Higher] = ()  # from the second derivative on, as far as there are kernels

    @property
    def op(self) -> OpSpec:
        return self.forward.op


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
