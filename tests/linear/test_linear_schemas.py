"""What the generator refuses in a formula with `linear`."""

import numpy as np
import pytest

from opkiln_tool import SchemaError, load


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"formula": "linear(h, w)"}, "each result of an op over linear must be one value for each row"),
        ({"formula": "gather(linear(h, w), position)"}, "or as long as an input of kind: indices"),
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
        load({"schema_version": 1, "package": "p", "ops": {"f": {"inputs": [*"hwuv"], **fields}}})


def test_a_schemas_own_linear_and_logits_keep_their_meaning():
    ops = {
        "f": {"inputs": ["h", "w"], "formula": "linear(h, w)"},
        "linear": {"inputs": ["a", "b"], "formula": "a * b"},
        "g": {
            "inputs": ["h", "w", {"name": "t", "kind": "index"}, "logits"],
            "formula": "linear_cross_entropy(h, w, t, logits)",
        },
    }
    package = load({"schema_version": 1, "package": "p", "ops": ops})
    h, w, bias = np.float32([[1, 2]]), np.float32([[3, 0], [0, 1]]), np.float32([-1, 0])
    assert package.f(h, w).tolist() == [[3, 0], [0, 2]]
    # The product is [3, 2], so with the input named logits as its bias both classes are as likely.
    np.testing.assert_allclose(package.g(h, w, np.array([0]), bias), np.log(2), 1e-6)
