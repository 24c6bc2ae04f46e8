"""The stages, and what counts as passing each."""

import os
import re
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from .runs import Finished, Runner, TestRun

SANITIZERS = ("memcheck", "racecheck", "synccheck", "initcheck")
_SANITIZER_FLAGS = (
    "--report-api-errors=no",  # CuPy raises those that matter, and makes some calls that are meant to fail
    "--max-connections=1000",  # each process takes a port, and there are 10 by default
    "--launch-timeout=0",  # pytest may take long to reach its first CUDA call
    "--target-processes=application-only",
)
_SANITIZER_SUMMARY = re.compile(r"=+ (?:ERROR|RACECHECK) SUMMARY: (\d+)")
# How each fault's report begins, which may be in the middle of a line of pytest's dots. A process that is
# ended early has printed these, but no summary.
_SANITIZER_FAULT = re.compile(
    r"=+ (?:\w+: )?(?:Race reported|Barrier error|Invalid|Uninitialized|Misaligned|Out-of-range|Illegal"
    r"|Host API memory access error)"
)
_BENCHMARK_INCOMPLETE = 3
_LISTED = 10  # failures, in the verdict. The log has all.


class Verdict(Enum):
    """From best to worst. The value is the exit status."""

    PASSED = 0
    INCOMPLETE = 3
    FAILED = 1


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=list(Verdict).index)


class Outcome(NamedTuple):
    check: str
    verdict: Verdict
    summary: str
    details: str = ""  # Markdown


class Settings(NamedTuple):
    jobs: int
    keyword: str = ""
    stand_in: bool = False


def python(script: Path, settings: Settings) -> list[str]:
    """The command that runs a script on the GPU in use."""
    runner = ["tests/support/cuda_on_host/run.py"] if settings.stand_in else []
    return [sys.executable, *runner, str(script)]


def _table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    return "\n".join([f"| {' | '.join(heading)} |", f"|{'---|' * len(heading)}", *lines]) if lines else ""


def _judge(check: str, run: TestRun) -> Outcome:
    statuses = {process.status for process in run.processes}
    out_of_time = None in statuses
    # A test that never ended, with time to spare, took its process with it.
    failed = run.having("failed") if out_of_time else run.having("failed", "started")
    passed, skipped = len(run.having("passed")), len(run.having("skipped"))
    unfinished = len(run.results) - passed - skipped - len(failed)
    counts = {"passed": passed, "failed": len(failed), "skipped": skipped, "unfinished": unfinished}
    summary = ", ".join(f"{count} {name}" for name, count in counts.items() if count) or "no test ran"
    if out_of_time:
        summary += "; out of time"
    crashes = {status for status in statuses if status} - {1, 5}  # pytest's 5 says that it collected nothing
    if crashes and not failed:
        summary += f"; a process ended with status {min(crashes)}"
    if failed or crashes:
        verdict = Verdict.FAILED
    else:
        verdict = Verdict.PASSED if passed and not unfinished and statuses == {0} else Verdict.INCOMPLETE
    return Outcome(
        check, verdict, summary, "\n".join(f"- {check}: `{each.name}`" for each in failed[:_LISTED])
    )


def tests(runner: Runner, settings: Settings) -> list[Outcome]:
    return [_run_tests("tests", "gpu_verdict", runner, settings)]


def slow(runner: Runner, settings: Settings) -> list[Outcome]:
    return [_run_tests("slow", "cuda and not gpu_verdict", runner, settings)]


def _run_tests(check: str, marker: str, runner: Runner, settings: Settings) -> Outcome:
    marker += " and not slow" if settings.stand_in else ""
    arguments = ["-m", marker, "-k", settings.keyword, "--mentions=cuda|cupy|device|gpu|stand_in"]
    (run,) = runner.run_tests(arguments, settings.jobs, [[]])
    outcome = _judge(check, run)
    skipped = run.having("skipped")
    skips = [(f"all of `{each.name}`", each.detail) for each in skipped if "::" not in each.name]
    reasons = Counter(each.detail for each in skipped if "::" in each.name)
    skips += [(str(count), reason) for reason, count in reasons.most_common()]
    notes = [note for result in run.results for note in result.notes]
    parts = [
        outcome.details,
        _table(["skipped tests", "reason"], skips),
        _table(["measured", "value"], notes),
    ]
    return outcome._replace(details="\n\n".join(filter(None, parts)))


def _count_faults(report: str) -> int:
    return sum(map(int, _SANITIZER_SUMMARY.findall(report))) or len(_SANITIZER_FAULT.findall(report))


def _judge_sanitizer(tool: str, run: TestRun) -> Outcome:
    outcome = _judge(tool, run)
    reports = [done.output + done.errors for done in run.processes]
    if any("Device not supported" in report for report in reports):  # as in some virtual machines
        return Outcome(tool, Verdict.INCOMPLETE, "not run: compute-sanitizer does not support this device")
    if errors := sum(map(_count_faults, reports)):
        return outcome._replace(
            verdict=Verdict.FAILED, summary=f"{errors} errors reported; {outcome.summary}"
        )
    if not all(map(_SANITIZER_SUMMARY.search, reports)):
        verdict = worst([outcome.verdict, Verdict.INCOMPLETE])
        return outcome._replace(verdict=verdict, summary=f"{outcome.summary}; no report from the sanitizer")
    return outcome._replace(summary=f"no errors reported; {outcome.summary}")


def sanitizer(runner: Runner, settings: Settings) -> list[Outcome]:
    toolkit = Path(runner.environment.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    path = f"{runner.environment.get('PATH', '')}{os.pathsep}{toolkit}"
    program = shutil.which("compute-sanitizer", path=path)
    if settings.stand_in or program is None:
        why = "needs a real GPU" if settings.stand_in else f"is neither on the PATH nor in {toolkit}"
        return [Outcome("sanitizer", Verdict.INCOMPLETE, f"not run: compute-sanitizer {why}")]
    wrappers = [[program, "--tool", tool, *_SANITIZER_FLAGS] for tool in SANITIZERS]
    arguments = ["-m", "launch_strategy and not slow", "--mentions=launch_strategy", "--no-pool"]
    runs = runner.run_tests(arguments, max(1, settings.jobs // len(SANITIZERS)), wrappers)
    return list(map(_judge_sanitizer, SANITIZERS, runs))


def _judge_benchmark(check: str, done: Finished) -> Outcome:
    remarks = re.findall(r"^\|.*% \| (.*) \|$", done.output, re.MULTILINE)
    wrong = sum(remark.startswith("WRONG") for remark in remarks)
    ahead = remarks.count("behind no peer")
    summary = f"{len(remarks) - wrong} of {len(remarks)} rows right, {ahead} behind no peer"
    if wrong or done.status not in (None, 0, _BENCHMARK_INCOMPLETE):
        verdict, summary = Verdict.FAILED, f"{summary}; see the log"
    elif done.status == 0 and remarks:
        verdict = Verdict.PASSED
    else:
        verdict = Verdict.INCOMPLETE
        summary += "; out of time" if done.status is None else "; a part could not run"
    return Outcome(check, verdict, summary, done.output.strip())


def benchmark(runner: Runner, settings: Settings) -> list[Outcome]:
    sizes = ["--small", "--calls", "1"] if settings.stand_in else []
    done = runner.run([*python(Path("benchmarks/gpu.py"), settings), "--quick", *sizes])
    return [_judge_benchmark("benchmark", done)]


def training(runner: Runner, settings: Settings) -> list[Outcome]:
    sizes = ["--small", "--calls", "1"] if settings.stand_in else []
    return [_judge_benchmark("training", runner.run([sys.executable, "benchmarks/gpu_training.py", *sizes]))]
