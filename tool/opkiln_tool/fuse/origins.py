"""Where in the user's function a node came from, and the error that says so."""

import contextlib
import contextvars
import linecache
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

# The folders of a generated package's functions for PyTorch, and of opkiln.
_OPKILNS = ("/torch/_ops/", "/opkiln_runtime/", "/opkiln_tool/")


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f'\n  File "{self.file}", line {self.line}, in {self.function}' + (text and f"\n    {text}")


@dataclass(frozen=True)
class Origin:
    """One call in the user's function."""

    operation: str = "it"
    frame: Frame | None = None
    numbers: Sequence[float] = ()  # among its arguments
    # Those of them that are not literals of the source, each with a name or "".
    variables: Mapping[float, str] = field(default_factory=dict)
    is_compiled: bool = False  # the op will be part of a graph of `torch.compile`'s


current = contextvars.ContextVar("origin", default=Origin())  # noqa: B039 (it is frozen)


@contextlib.contextmanager
def at(origin: Origin) -> Iterator[None]:
    token = current.set(origin)
    try:
        yield
    finally:
        current.reset(token)


class FuseError(Exception):
    """No formula can say this. The caller gets it as a NotImplementedError that names the function."""

    def __init__(self, reason: str, origin: Origin | None = None) -> None:
        origin = origin or current.get()
        super().__init__(f"cannot fuse {origin.operation}: {reason}{origin.frame or ''}")


def users_frame(stack: Iterable[Frame]) -> Frame | None:
    """The user's innermost frame, or for a module of PyTorch's own PyTorch's innermost."""
    frames = [frame for frame in stack if not any(folder in frame.file for folder in _OPKILNS)]
    own = [frame for frame in frames if not frame.file.startswith(f"{torch.__path__[0]}/")]
    return next(reversed(own or frames), None)
