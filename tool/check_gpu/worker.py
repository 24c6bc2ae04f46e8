"""A pytest plugin by which several processes share a test run, with no package but pytest.

Each collects the same tests, and runs those for which it is the first to create a file in the shared folder.
The file then holds the test's outcome, so that a crash or a time-out loses none.
"""

import hashlib
import json
import re
import sys
from collections.abc import Generator, Iterator, Sequence
from importlib.util import find_spec
from itertools import chain, pairwise
from pathlib import Path
from typing import TypeVar

import pytest

# A test that imports one of these where it is not installed is skipped, by the package's name.
OPTIONAL = {"hypothesis", "jinja2", "ml_dtypes", "mpmath", "scipy", "yaml"}
CONTEXT_LOST = 70  # the exit status that asks for a new process

Report = TypeVar("Report", pytest.CollectReport, pytest.TestReport)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--share", type=Path, help="the folder that the workers share")
    parser.addoption("--mentions", default="", help="import only test modules whose text matches this")
    parser.addoption("--no-pool", action="store_true", help="give each CuPy array an allocation of its own")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Worker(config.option.share, config.option.mentions))


@pytest.fixture(scope="session", autouse=True)
def _memory_pool(request: pytest.FixtureRequest) -> None:
    if request.config.option.no_pool:
        request.getfixturevalue("cuda").xp.cuda.set_allocator(None)


def _skip_for_absent_package(report: Report) -> Report:
    missing = report.failed and re.search(r"ModuleNotFoundError: No module named '(\w+)", report.longreprtext)
    if missing and missing[1] in OPTIONAL and find_spec(missing[1]) is None:
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs {missing[1]}")
    return report


def _context_is_lost() -> bool:
    """After an illegal access, every CUDA call of the process fails."""
    if cupy := sys.modules.get("cupy"):
        try:
            cupy.cuda.runtime.deviceSynchronize()
        except cupy.cuda.runtime.CUDARuntimeError:
            return True
    return False


class Worker:
    def __init__(self, folder: Path, mentions: str) -> None:
        self._folder, self._mentions = folder, re.compile(mentions)
        self._reports: list[pytest.TestReport] = []

    def _file(self, name: str) -> Path:
        return self._folder / f"{hashlib.sha256(name.encode()).hexdigest()}.json"

    def _write(self, name: str, outcome: str, detail: str = "", notes: Sequence[object] = ()) -> None:
        record = {"name": name, "outcome": outcome, "detail": detail, "notes": notes}
        self._file(name).write_text(json.dumps(record, default=str))

    def _record(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if report.skipped and isinstance(report.longrepr, tuple):
            reason = report.longrepr[2].removeprefix("Skipped: ")
            detail = re.sub(r"could not import '(\w+).*", r"needs \1", reason)
        else:
            detail = "is expected to fail" if report.skipped else report.longreprtext
        self._write(report.nodeid, report.outcome, detail, getattr(report, "user_properties", ()))

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        if collection_path.suffix != ".py":
            return None
        return None if self._mentions.search(collection_path.read_text(encoding="utf-8")) else True

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = _skip_for_absent_package((yield))
        if not report.passed:
            self._record(report)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        self._reports.append(_skip_for_absent_package((yield)))
        return self._reports[-1]

    def _claim(self, items: Sequence[pytest.Item]) -> Iterator[pytest.Item]:
        for item in items:
            try:
                self._file(item.nodeid).touch(exist_ok=False)
            except FileExistsError:
                continue
            yield item

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        (self._folder / "collected").write_text("".join(f"{item.nodeid}\n" for item in session.items))
        items = sorted(session.items, key=lambda item: item.get_closest_marker("slow") is not None)
        # pytest keeps the fixtures that the following test needs, so that one is claimed in advance.
        for item, following in pairwise(chain(self._claim(items), [None])):
            assert item is not None
            self._write(item.nodeid, "started")
            self._reports.clear()
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            worst = max(self._reports, key=lambda each: (each.failed, each.skipped, each.when == "call"))
            self._record(worst)
            if worst.failed and following and _context_is_lost():
                self._file(following.nodeid).unlink()
                pytest.exit("the CUDA context is lost", CONTEXT_LOST)
        return True
