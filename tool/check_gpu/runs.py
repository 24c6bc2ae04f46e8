"""Runs commands and shared test runs against a deadline."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Finished(NamedTuple):
    status: int | None  # None if the time ran out
    output: str
    errors: str


class Result(NamedTuple):
    """Of a test, or of a module that could not be collected."""

    name: str
    outcome: str  # passed, failed, skipped, started or waiting
    detail: str = ""
    notes: Sequence[tuple[str, str]] = ()


class TestRun(NamedTuple):
    results: list[Result]
    processes: list[Finished]

    def having(self, *outcomes: str) -> list[Result]:
        return [result for result in self.results if result.outcome in outcomes]


@dataclass
class Runner:
    """For one stage. Every command's output goes to the log."""

    root: Path
    environment: Mapping[str, str]
    log: Path
    seconds: float
    start: float = field(default_factory=time.monotonic)

    def elapsed(self) -> float:
        return time.monotonic() - self.start

    def write(self, text: str) -> None:
        with self.log.open("a", encoding="utf-8") as log:
            log.write(f"{text}\n")

    def run(self, command: Sequence[str]) -> Finished:
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            process = subprocess.Popen(
                command,
                cwd=self.root,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                process_group=0,
            )
            try:
                while process.poll() is None and self.elapsed() < self.seconds:
                    time.sleep(0.05)
                status = process.returncode
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # its compilers too
                process.wait()
            output.seek(0)
            errors.seek(0)
            done = Finished(status, *(file.read().decode(errors="replace") for file in (output, errors)))
        ending = "out of time" if status is None else f"exit status {status}"
        self.write(f"$ {' '.join(command)}\n{done.output}{done.errors}[{ending}]\n")
        return done

    def run_tests(
        self, arguments: Sequence[str], jobs: int, wrappers: Sequence[Sequence[str]]
    ) -> list[TestRun]:
        """Runs the tests once under each wrapper, all at the same time, with `jobs` processes for each."""
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(jobs * len(wrappers)) as pool:
            folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in wrappers]
            workers = [
                [pool.submit(self._work, wrapper, arguments, folder) for _ in range(jobs)]
                for wrapper, folder in zip(wrappers, folders, strict=True)
            ]
            try:
                processes = [[done for worker in team for done in worker.result()] for team in workers]
            except BaseException:  # Ctrl-C, which only this thread sees
                self.seconds = 0
                raise
            runs = [TestRun(_results(folder), done) for folder, done in zip(folders, processes, strict=True)]
        for run in runs:
            for result in run.having("failed", "skipped", "started"):
                self.write(f"{result.outcome}: {result.name}: {result.detail}")
        return runs

    def _work(self, wrapper: Sequence[str], arguments: Sequence[str], folder: Path) -> list[Finished]:
        """A new process takes over from one that a test has broken."""
        pytest = [sys.executable, "-m", "pytest", "-p", "check_gpu.worker", f"--share={folder}"]
        processes = []
        while True:
            before = len(list(folder.glob("*.json")))
            processes.append(self.run([*wrapper, *pytest, "-q", "--tb=short", "-rN", *arguments]))
            after = len(list(folder.glob("*.json")))
            if processes[-1].status in (None, 0) or after == before or not _unclaimed(folder):
                return processes


def _unclaimed(folder: Path) -> bool:
    return any(result.outcome == "waiting" for result in _results(folder))


def _results(folder: Path) -> list[Result]:
    collected = folder / "collected"
    names = collected.read_text().splitlines() if collected.exists() else []
    results = {name: Result(name, "waiting") for name in names}
    for path in folder.glob("*.json"):
        with contextlib.suppress(FileNotFoundError, ValueError):  # claimed, and given up or not yet begun
            result = Result(**json.loads(path.read_text()))
            results[result.name] = result
    return list(results.values())
