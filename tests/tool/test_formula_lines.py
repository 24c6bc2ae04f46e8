"""No line of a formula is lost: each is read as meant, refused with its place, or warned of."""

import json
import re
import textwrap

import numpy as np
import pytest

import opkiln_tool
from opkiln_tool.cli import main
from opkiln_tool.schema.load import builtin, load
from opkiln_tool.schema.unused import unused_locals


def yaml(formula):
    """The formula's first line is line 5."""
    head = "schema_version: 1\npackage: mine\nops:\n  f:\n    formula: "
    return head + textwrap.indent(formula, " " * 6).lstrip() + "\n"


def schema(**fields):
    return {"schema_version": 1, "package": "mine", **fields}


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("|\ny = 2 * x\n    - 3 * x", ["y = 2 * x - 3 * x"]),
        ("|\ny = 2 * x  # first\n\n  -3 * x  # second\n  + 1\ny * y", ["y = 2 * x - 3 * x + 1", "y * y"]),
        ("|\nx = 2 * x\n  - x", ["x = 2 * x - x"]),
        ("|\ny = 2 * x +\n1\ny\n/ 3", ["y = 2 * x + 1", "y / 3"]),
        ("|\ny =\n  x\n  if x > 0\n  else 0", ["y = x if x > 0 else 0"]),
        ("|\n2 * x\n+ 1", ["2 * x + 1"]),
        ("|\ny = x \\ \n- 1", ["y = x - 1"]),
        ('"h = x # note\\rh * h"', ["h = x", "h * h"]),
        # A result that starts with a negation.
        ("|\nh = exp(x)\n-h * x", ["h = exp(x)", "-h * x"]),
        ("|\nh = exp(x)\n- h * x", ["h = exp(x)", "-h * x"]),
        ("|\nh = exp(x)\n    - h", ["h = exp(x)", "-h"]),
        ("|\nx = exp(x)\n    -x", ["x = exp(x)", "-x"]),
        ("|\nh = exp(x)\n-x", ["h = exp(x)", "-x"]),
        # Comments that swallow only prose.
        (">\n2 * x\n+ 1  # shift\n# - 1", ["2 * x + 1"]),
        (">\n2 * x  # a comment that\ngoes on, for x < 0\ntoo.", ["2 * x"]),
    ],
)
def test_lines_are_read_as_meant(text, lines):
    assert list(map(str, load(yaml(text)).ops["f"].formula)) == lines


@pytest.mark.parametrize(
    ("text", "place", "cause"),
    [
        (">\n2 * x  # scale\n+ 1  # and then shift", "7:7", "joins this line to the comment"),
        (">\nh = 2 * x  # twice the\ninput\nminimum(h, x)", "8:7", "joins this line to the comment"),
        (">-\nh = x  # one\nh", "7:7", "joins this line to the comment"),
        ('"2 * x  # scale\n+ 1"', "6:7", "joins this line to the comment"),
        ("2 * x#scale\n+ 1", "6:7", "joins this line to the comment"),
        ("|\ny = 2 * x\n- 3 * x", "7:7", "may continue the one above"),
        ('["y = 2 * x", "+ y"]', "5:29", "may continue the one above"),
    ],
)
def test_a_line_that_would_be_lost_is_refused_with_its_place(text, place, cause):
    with pytest.raises(opkiln_tool.SchemaError) as caught:
        opkiln_tool.load(yaml(text))
    (problem,) = caught.value.problems
    assert str(problem.location) == f"<text>:{place}"
    assert cause in problem.message


@pytest.mark.parametrize(
    ("entry", "unused"),
    [
        ({"formula": ["h = x * x", "y = x"]}, ["h"]),
        ({"formula": ["h = 1", "h = x", "h"]}, ["h"]),
        ({"formula": ["s = sin(x)", "x"], "backward": {"x": "grad * s"}}, []),
        ({"formula": ["s = sin(x)", "x"], "backward": {"x": ["s = 2", "t = 3", "grad * s"]}}, ["s", "t"]),
        ({"formula": ["skip = x < 0", "x"], "loss": {"ignore": "skip"}}, []),
        ({"formula": ["y = x", "x = abs(x)", "y"], "loss": {"ignore": "x < 0"}}, ["x"]),
        ({"formula": ["a = x", "b = x", "c = x"], "outputs": ["a", "b"]}, ["c"]),
        ({"update": ["m = grad", "p = p - grad", "v = grad"], "state": ["m"]}, ["v"]),
    ],
)
def test_unused_locals_are_found(entry, unused, tmp_path, capsys):
    path = tmp_path / "ops.json"
    path.write_text(json.dumps(schema(**{"optimizers" if "update" in entry else "ops": {"f": entry}})))
    assert main(["generate", str(path), "--out", str(tmp_path)]) == 0
    assert re.findall(r'"(\w+)" is never used', capsys.readouterr().err) == unused


def test_the_built_in_schema_has_no_unused_local():
    assert unused_locals(builtin()) == []


def test_the_command_and_load_warn_of_an_unused_local(tmp_path, capsys):
    path = tmp_path / "ops.yaml"
    path.write_text(yaml("|\nh = x * x\n3 * x"))
    warning = 'ops.yaml:6:7: op "f": warning: this value of "h" is never used'
    assert main(["generate", str(path), "--out", str(tmp_path)]) == 0
    assert warning in capsys.readouterr().err
    with pytest.warns(UserWarning, match=warning) as caught:
        opkiln_tool.load(path)
    assert caught[0].filename == __file__


def test_ignore_reads_inputs_and_params_as_they_came_also_when_inlined():
    loss = {
        "inputs": ["x", "t"],
        "params": {"skip": -1},
        "loss": {"ignore": "t == skip"},
        "formula": ["t = t + 3", "skip = skip + 1", "x * t + skip"],
    }
    caller = {"inputs": ["x", "t"], "formula": "f(x, t) + 10 * written(x, t)"}
    written = loss | {"backward": {"x": "grad * (t + 3)"}}
    ops = opkiln_tool.load(schema(ops={"f": loss, "written": written, "caller": caller}))
    x, t = np.ones(3), np.array([-1.0, -4, 2])
    assert ops.f(x, t, reduction="none").tolist() == [0, -1, 5]
    assert ops.caller(x, t).tolist() == [0, -11, 55]
