"""A package that another version of the generator made is generated again, from the schema in it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("jsonschema")

import opkiln
from opkiln_tool.cli import main
from opkiln_tool.schema.digest import digest
from opkiln_tool.schema.dump import dump
from opkiln_tool.schema.load import builtin, load

TESTS = Path(__file__).parents[1]
SCHEMA = """
schema_version: 1
package: shipped.kernels
ops:
  cube: {formula: x ** 3}
optimizers:
  Halve: {update: [p = p / 2]}
"""
PROGRAM = """
import pickle, sys
import numpy as np
import opkiln as ok
from shipped import kernels
from shipped.kernels import cube, own

p = np.ones(1)
kernels.optim.Halve([p]).step([p.copy()])
assert (cube(2.0), ok.grad(ok.grad(cube))(2.0), p[0], own.ANSWER) == (8, 12, 0.5, 42)
assert pickle.loads(pickle.dumps(cube)) is cube
print("opkiln_tool" in sys.modules)
"""


def outdated(folder, version):
    """Only its `__init__` and its schema are of any use."""
    (folder / "ops.yaml").write_text(SCHEMA.replace("x ** 3", f"x ** 3, doc: '{folder.name} {os.getpid()}'"))
    assert main(["generate", str(folder / "ops.yaml"), "--out", str(folder)]) == 0
    package = folder / "shipped" / "kernels"
    for path in package.rglob("*.*"):
        if path == package / "__init__.py":
            path.write_text(re.sub(r"version=\d+\)", f"version={version})", path.read_text()))
        elif path.name != "_schema.py":
            path.write_text("raise SystemExit('out of date')")
    (package / "own.py").write_text("ANSWER = 42")
    return package


def start(folder, program=PROGRAM):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-B", "-c", program], cwd=folder, text=True, **pipes)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("version", [2, 999], ids=["older", "newer"])
def test_it_runs_in_two_processes_at_once_and_is_never_written_to(tmp_path, version):
    package = outdated(tmp_path, version)
    before = contents(package)
    for path in (package, *package.rglob("*")):
        path.chmod(0o555)
    both = [process.communicate() for process in [start(tmp_path), start(tmp_path)]]
    assert [errors for _, errors in both] == ["", ""]
    assert start(tmp_path).communicate() == ("False\n", "")  # the cache has all that was generated
    assert contents(package) == before


@pytest.mark.parametrize("later", ['"schema_version": 2,', '"schema_version": 1, "unheard": 1,'])
def test_a_schema_that_needs_a_later_opkiln_says_so(tmp_path, later):
    schema = outdated(tmp_path, 999) / "_schema.py"
    schema.write_text(schema.read_text().replace('"schema_version": 1,', later))
    errors = start(tmp_path).communicate()[1]
    assert "ImportError: shipped.kernels has a schema that needs a later opkiln" in errors


@pytest.mark.parametrize("version", [1, 2])
def test_a_package_with_no_schema_says_to_generate_it_again(tmp_path, version):
    (tmp_path / "old").mkdir()
    start_of_init = f"import opkiln_runtime as _rt\n_rt.require_generator(__name__, version={version})\n"
    (tmp_path / "old" / "__init__.py").write_text(start_of_init)
    error = start(tmp_path, "import old").communicate()[1].splitlines()[-1]
    assert re.match(f"ImportError: old was made by version {version} .* run `opkiln generate`", error)


def test_the_schema_that_a_package_carries_is_the_one_that_it_was_made_from():
    files = [*TESTS.glob("formats/v*/*.yaml"), *TESTS.glob("tool/*.yaml"), *TESTS.glob("recurrences/*.yaml")]
    for schema in (builtin(), *map(load, files)):
        assert digest(load(dump(schema))) == digest(schema)


def test_every_release_has_a_generator_version_of_its_own():
    """Otherwise a shipped package would keep its old code, and call a runtime that has changed."""
    releases = re.findall(r"^## (\d\S*)", (TESTS.parent / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)
    count = len({"0.1.0", "0.2.0", *releases})
    assert f"require_generator(__name__, version={count})" in Path(opkiln.__file__).read_text("utf-8")
