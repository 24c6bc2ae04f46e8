"""The code in the README and the manual runs as written, and their links lead somewhere."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import cuda_on_host

ROOT = Path(__file__).parent.parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- (not run|file: \S+) -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)


def steps(page):
    """Each block of a page as a line of Python. Later ones see the names that earlier ones made."""
    for note, language, text in BLOCK.findall(page.read_text()):
        if note.startswith("file: "):
            yield f"write({note.removeprefix('file: ')!r}, {text!r})"
        elif language == "python" and not note:
            yield f"exec(compile({text!r}, {page.name!r}, 'exec'), names)"
        elif language == "console" and not note:
            yield from (
                f"command({shlex.split(line, True)[2:]!r})" for line in re.findall(r"(?m)^\$ opkiln .*", text)
            )


RUNNER = """
import importlib, pathlib, sys
from opkiln_tool.cli import main

names = {"__name__": "__main__"}

def write(name, text):
    pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(name).write_text(text)

def command(arguments):
    assert main(arguments) == 0, arguments
    importlib.invalidate_caches()
"""


@pytest.mark.parametrize("page", [page for page in PAGES if any(steps(page))], ids=lambda page: page.name)
def test_a_page_runs_in_an_empty_folder(page, tmp_path, request):
    script, runner = "\n".join(steps(page)), []
    if "torch" in script:
        pytest.importorskip("torch")
    if "import cupy" in script and not cuda_on_host.has_real_gpu():
        request.getfixturevalue("stand_in")
        runner = [str(ROOT / "tests/support/cuda_on_host/run.py")]
    (tmp_path / "page.py").write_text(RUNNER + script)
    environment = os.environ | {"CUDA_ON_HOST_CACHE": str(request.config.cache.mkdir("cuda_on_host"))}
    done = subprocess.run(
        [sys.executable, *runner, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_architecture_names_only_files_that_exist():
    folders = ("tool", "runtime", "schema", "generated", "tests")
    paths = [f"/{path}/" for folder in folders for path in (ROOT / folder).rglob("*")]
    paths += [f"/{folder}/" for folder in folders]
    page = (ROOT / "docs/architecture.md").read_text()
    named = re.findall(r"`([\w/]+(?:/|\.(?:py|h|cpp|json)))`", page)
    assert len(named) > 50
    assert [name for name in named if not any(p.endswith(f"/{name.rstrip('/')}/") for p in paths)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_op_reference_says_what_the_schema_says():
    """An op that is not in it yet is no failure: a new op needs no edit but the schema's."""
    fresh = "\n".join(runpy.run_path(str(ROOT / "tool/write_op_reference.py"))["sections"]())
    entries = re.split(r"\n(?=##)", (ROOT / "docs/ops.md").read_text())
    assert len(entries) > 50
    assert [entry for entry in entries if entry not in fresh] == [], "run `nox -s generate`"
