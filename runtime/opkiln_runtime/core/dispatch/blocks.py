"""A `with` block that is closed even if Ctrl-C interrupts its `__enter__` or `__exit__`.

Python may raise KeyboardInterrupt before the first line of `__exit__`, where no `try` can catch it. But a
`with` statement holds the bound `__exit__` until it ends, so a weak reference to that reports the end.
"""

import contextlib
import weakref
from collections.abc import Callable
from types import MethodType, TracebackType
from typing import TYPE_CHECKING


class _WatchedExit:
    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __get__(self, block: "Block | None", owner: type) -> Callable[..., None]:
        if block is None:
            return self._function
        bound = MethodType(self._function, block)
        if not block._is_open:
            block._statement = weakref.ref(bound, block._abandon)
        return bound


class Block:
    """A subclass sets `_is_open` before any other state, and its `_close` may run twice."""

    __slots__ = ("_is_open", "_statement")

    _is_open: bool
    _statement: object

    def _close(self, failed: bool) -> None:
        raise NotImplementedError

    def __exit__(
        self, error: type[BaseException] | None, value: object, traceback: TracebackType | None
    ) -> None:
        self._close(error is not None)
        self._statement = None
        if traceback:
            clear_runtime_frames(traceback)

    if not TYPE_CHECKING:
        __exit__ = _WatchedExit(__exit__)

    def _abandon(self, _: object) -> None:
        if self._is_open:
            self._close(failed=True)


def clear_runtime_frames(traceback: TracebackType | None) -> None:
    """A notebook keeps the last traceback, whose frames would keep saved values read-only."""
    # Skips the first frame, which is still running.
    while traceback and (traceback := traceback.tb_next):
        if traceback.tb_frame.f_globals.get("__name__", "").startswith("opkiln_runtime."):
            with contextlib.suppress(RuntimeError):  # a frame still running, after a re-raise
                traceback.tb_frame.clear()
