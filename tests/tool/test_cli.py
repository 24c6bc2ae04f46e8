"""The `opkiln` command, run on the real generator."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from opkiln_tool.cli import main

SCHEMA = "schema_version: 1\npackage: mine\nops:\n  twice: {formula: 2 * x}\n"
SECOND_OP = "  thrice: {formula: 3 * x}\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ops.yaml").write_text(SCHEMA)


def snapshot():
    return {path: path.read_bytes() for path in Path("generated").rglob("*") if path.is_file()}


def test_generate_then_check(capsys):
    assert main(["generate", "ops.yaml", "--out", "src"]) == 0
    assert Path("src/mine/__init__.py").is_file()
    assert main(["generate", "ops.yaml", "--out", "src", "--check"]) == 0
    assert "is up to date" in capsys.readouterr().out


def test_the_default_schema_and_folder():
    Path("schema").mkdir()
    Path("schema/ml_training.json").write_text(
        '{"schema_version": 1, "package": "mine", "ops": {"f": {"formula": "2 * x"}}}'
    )
    assert main(["generate"]) == 0
    assert Path("generated/mine/__init__.py").is_file()


def test_check_lists_each_difference_and_writes_nothing(capsys):
    main(["generate", "ops.yaml"])
    Path("ops.yaml").write_text(SCHEMA.replace("twice", "thrice"))
    before = snapshot()
    assert main(["generate", "ops.yaml", "--check"]) == 1
    printed = capsys.readouterr().out
    for line in ("missing: .*thrice", r"stale: .*__init__\.py", "orphaned: .*twice"):
        assert re.search(line, printed)
    assert "run: opkiln generate ops.yaml --out generated" in printed
    assert snapshot() == before


def test_a_bad_schema_exits_2_and_leaves_the_folder(capsys):
    main(["generate", "ops.yaml"])
    before = snapshot()
    Path("ops.yaml").write_text(SCHEMA.replace("2 * x", "x ^ 2") + SECOND_OP)
    assert main(["generate", "ops.yaml"]) == 2
    assert capsys.readouterr().err.startswith('ops.yaml:4:22: op "twice": ')
    assert snapshot() == before


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "required: COMMAND"),
        (["generat"], "invalid choice"),
        (["generate", "--chekc"], "unrecognized arguments"),
        (["generate", "ops.yml"], 'no such file; did you mean "ops.yaml"?'),
        (["generate", "ops.yaml", "--out", "ops.yaml"], "cannot write"),
    ],
)
def test_a_bad_call_exits_2(capsys, arguments, expected):
    assert main(arguments) == 2
    assert expected in capsys.readouterr().err


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.startswith("opkiln ")


def test_generate_works_while_the_built_in_package_is_broken():
    Path("opkiln.py").write_text("raise SystemExit('imported')")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path.cwd()), *sys.path])}
    command = [sys.executable, "-m", "opkiln_tool", "generate", "ops.yaml"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert Path("generated/mine/__init__.py").is_file()
