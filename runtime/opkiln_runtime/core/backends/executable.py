"""What a backend makes of a job. `cpu.prepare` and `cuda.prepare` each give one."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol


class Executable(Protocol):
    workspace_bytes: int  # of temporary memory that the caller must allocate on the device
    native: bytes | None  # the job as the C++ launcher runs it, if it can

    @property
    def batch(self) -> "Batch | None":
        """What runs it together with other jobs, if Python has to arrange that."""

    def run(self, values: list[int | float], params: Sequence[float], stream: int | None) -> int | None:
        """Runs the kernels. Gives the slot of an index operand that was found to be out of range, if any.

        `values` has each operand's address or number, then the address of any workspace. It is used up.
        `stream` is a raw CUDA stream, or None for CuPy's current one.
        """


class Batch(Protocol):
    """Runs many calls of one kernel in a launch."""

    device: int

    def run(
        self, members: Sequence[tuple[Any, list[int | float]]], params: Sequence[float], stream: int | None
    ) -> None:
        """Each member is a call's executable and its values."""


class AnyVariant(Hashable, Protocol):
    """What a kernel is compiled for."""

    def defines(self) -> dict[str, object]: ...
