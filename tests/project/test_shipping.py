"""A library with a generated package inside, built as docs/shipping.md says."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from opkiln_tool.cli import main

PAGE = (Path(__file__).parents[2] / "docs/shipping.md").read_text()


@pytest.fixture(autouse=True)
def library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in re.findall(r"<!-- file: (\S+) -->\n```\w+\n(.*?)```", PAGE, re.S):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert main(["generate", "ops.yaml", "--out", "src"]) == 0


@pytest.mark.parametrize("backend", ["setuptools.build_meta", "hatchling.build"])
def test_the_wheel_has_the_whole_package_and_runs(backend):
    pytest.importorskip(backend.partition(".")[0])
    files = {path.relative_to("src").as_posix() for path in Path("src").rglob("*") if path.is_file()}
    (settings,) = (block for block in re.findall(r"```toml\n(.*?)```", PAGE, re.S) if backend in block)
    with Path("pyproject.toml").open("a") as file:
        file.write(settings)
    Path(".gitignore").write_text("kernels/\n")
    subprocess.run([sys.executable, "-c", f"import {backend}; {backend}.build_wheel('dist')"], check=True)

    with zipfile.ZipFile(next(Path("dist").glob("*-py3-none-any.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("mylib/")} == files
        wheel.extractall("installed")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(["installed", os.environ["PYTHONPATH"]])}
    subprocess.run([sys.executable, "check_wheel.py"], env=environment, check=True)


def test_explain_finds_the_sources_and_does_not_run_the_library(capsys, monkeypatch):
    Path("src/mylib/__init__.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend("src")
    assert main(["explain", "squareplus", "--schema", "ops.yaml"]) == 0
    assert Path(capsys.readouterr().out.split()[-1]).samefile("src/mylib/kernels/_cuda/squareplus.cu")


def test_generating_a_package_leaves_alone_a_generated_one_inside_it():
    Path("inner.yaml").write_text("schema_version: 1\npackage: mylib.kernels._more\nops: {f: {formula: x}}")
    assert main(["generate", "inner.yaml", "--out", "src"]) == 0
    assert main(["generate", "ops.yaml", "--out", "src"]) == 0
    assert main(["generate", "inner.yaml", "--out", "src", "--check"]) == 0
