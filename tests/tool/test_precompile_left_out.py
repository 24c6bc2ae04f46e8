"""`opkiln precompile` names the ops of a package that it could not compile."""

import pytest

from opkiln_tool import load, precompile
from opkiln_tool.cli import main

SCHEMA = """
schema_version: 1
package: scans
ops:
  decay:
    inputs: [x]
    state: [h]
    row: n
    axes: {x: time n, h: n, result: time}
    formula: [h = h / 2 + x, sum(h)]
"""


@pytest.mark.parametrize("lengths", [[], ["--length", "n=8"]])
def test_an_op_whose_row_has_no_length_is_named(lengths, monkeypatch, capsys):
    monkeypatch.setattr(precompile, "in_parallel", lambda builds: [])
    assert main(["precompile", "--package", load(SCHEMA).__name__, "--dtype", "float32", *lengths]) == 0
    assert ("decay was left out; give --length n=N" in capsys.readouterr().err) == (not lengths)
