"""Runs a user's program, and notes its calls, so that they can be planned again for any device."""

import runpy
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opkiln_runtime.core.dispatch.launcher import Launcher
from opkiln_runtime.core.dispatch.size_classes import classify, has_free_rows
from opkiln_runtime.core.jobs.job import Job
from opkiln_runtime.core.jobs.space import Space

from .ordinary_calls import PrecompileError


class ObservedCall(NamedTuple):
    launcher: Launcher
    operands: Sequence[Any]
    outs: Sequence[Any]
    options: Mapping[str, Any]
    misaligned: frozenset[int]  # the slots whose address was no multiple of 16

    def space(self) -> Space:
        return self.launcher.space(self.operands, self.options)

    def job(self) -> Job:
        return self.launcher.job(self.operands, self.outs, self.options)

    def on_gpu(self) -> "ObservedCall":
        """What a GPU plans in its place: the largest call of its size class."""
        size_class = None if any(self.outs) else classify(self.launcher.kernel.reads, self.operands)
        is_resized = size_class and has_free_rows(self.job(), size_class)
        return (
            self._replace(operands=size_class.largest(self.operands)) if size_class and is_resized else self
        )


def observed_calls(command: Sequence[str]) -> list[ObservedCall]:
    """The calls that `python *command` makes. It runs in this process."""
    calls: list[ObservedCall] = []

    def note(launcher: Launcher, operands: Any, outs: Any, options: Mapping[str, Any], arrays: Any) -> None:
        misaligned = frozenset(slot for slot, _, offset in arrays if offset)
        calls.append(ObservedCall(launcher, operands, outs, dict(options), misaligned))

    before = sys.argv, list(sys.path)
    Launcher.on_plan = note
    try:
        _run(command)
    except SystemExit as stop:
        if stop.code:
            raise PrecompileError(f"{' '.join(command)} exited with {stop.code!r}") from None
    finally:
        Launcher.on_plan, (sys.argv, sys.path[:]) = None, before
    if not calls:
        raise PrecompileError(
            f"{' '.join(command)} called no op in its own process; if it starts workers, run one"
        )
    return calls


def _run(command: Sequence[str]) -> None:
    is_module = len(command) > 1 and command[0] == "-m"
    if not (is_module or (command and Path(command[0]).is_file())):
        raise PrecompileError(f"--run takes a Python file, or -m and a module, got {' '.join(command)!r}")
    sys.argv = list(command[is_module:])
    sys.path.insert(0, "" if is_module else str(Path(command[0]).resolve().parent))
    try:
        if is_module:
            runpy.run_module(command[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(command[0], run_name="__main__")
    except Exception:
        traceback.print_exc()
        raise SystemExit(1) from None
