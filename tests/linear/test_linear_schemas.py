"""What the generator refuses in a formula with `linear`."""

import pytest

from opkiln_tool.generate import generate
from opkiln_tool.schema.problems import SchemaError


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"formula": "linear(h, w)"}, "each result of an op over linear must be one value for each row"),
        ({"formula": "sum(linear(2 * h, w))"}, r"two of the op's inputs as they are.* got 2 \* h"),
        (
            {"formula": "sum(linear(h, w)) + sum(h)"},
            '"h" is an input of linear, and cannot be used outside it',
        ),
        ({"formula": "sum(linear(h, w)) / len(h)"}, "an input of linear has no row of its own"),
        ({"formula": "sum(linear(h, h))"}, '"h" cannot be on both sides of linear'),
        ({"formula": "sum(linear(h, w) + linear(h, u) + linear(v, u))"}, "at most 2 different linear"),
        ({"formula": "sum(linear(h, w) * rand())"}, "cannot use rand"),
        ({"formula": "sum(linear(h, w))", "backward": {"w": "grad"}}, "its gradient cannot be written"),
        (
            {"formula": "sum(linear(h, w))", "loss": {"ignore": "max(linear(h, w)) > 0"}},
            "ignore cannot read linear",
        ),
        ({"formula": "sum(linear(h, w))", "dtype_argument": True}, 'takes no "dtype_argument"'),
    ],
)
def test_a_formula_that_cannot_be_cut_is_refused(fields, message):
    with pytest.raises(SchemaError, match=message):
        generate({"schema_version": 1, "package": "p", "ops": {"f": {"inputs": [*"hwuv"], **fields}}})


def test_a_schemas_own_linear_and_logits_keep_their_meaning():
    ops = {
        "f": {"inputs": ["h", "w"], "formula": "linear(h, w)"},
        "linear": {"inputs": ["a", "b"], "formula": "a * b"},
        "g": {
            "inputs": ["h", "w", {"name": "t", "kind": "index"}, "logits"],
            "formula": "linear_cross_entropy(h, w, t, logits)",
        },
    }
    files = generate({"schema_version": 1, "package": "p", "ops": ops}).files
    assert "LinearLaunchers" not in files["_ops/f.py"]
    assert '_rt.InputSpec("logits1")' in files["_ops/g.py"]
