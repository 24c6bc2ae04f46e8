"""Which passes over a row a CUDA kernel does without. tests/cuda/test_online.py checks the values."""

import pytest

from opkiln_tool.generate import analyse_schema

Z = "z = x - max(x)"
INDEXED = ["x", "y", {"name": "target", "kind": "index"}]


def passes(formula, inputs):
    """Those of the forward, on the CPU and on CUDA."""
    schema = {"schema_version": 1, "package": "mine", "ops": {"f": {"inputs": inputs, "formula": formula}}}
    program = analyse_schema(schema).ops["f"].cases[0].programs["forward"]
    return len(program.schedule.passes), len(program.for_cuda.schedule.passes)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("softmax(x * y)", (3, 2)),
        ("logsumexp(-x) - logsumexp(y)", (2, 1)),
        ([Z, "sum(where(y > 0, exp(z) * tanh(y), z / y))"], (2, 1)),
        ([Z, "sum(z * exp(z)) + sum(y)"], (2, 1)),
        ([Z, "sum(y * (1 - exp(z))) + min(y)"], (2, 1)),
        ([Z, "sum(exp(z) * y)"], (2, 2)),  # an infinite y counts as 0 where exp(z) underflows
        ([Z, "sum(exp(z)) + sum(exp(z - mean(y)))"], (2, 2)),  # one of them reads another reduction
        ([Z, "sum(exp(z * y))"], (2, 2)),
        ([Z, "sum(z * z * y)"], (2, 2)),
        ([Z, "sum(where(z > -1, y, 0))"], (2, 2)),
        ([Z, "sum(y / (1 + exp(z)))"], (2, 2)),
        ([Z, "max(exp(z) * y)"], (2, 2)),
        ("sum(exp(y - max(x)))", (2, 2)),  # against a lower max, it could overflow
        ("sum(exp(x - min(x)) * y)", (2, 2)),
    ],
)
def test_a_max_and_the_sums_that_can_follow_its_rise_take_one_pass(formula, expected):
    assert passes(formula, ["x", "y"]) == expected


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("pick(x * y, target)", (1, 0)),
        ("pick(log_softmax(x + y), target)", (3, 1)),
        ("pick(x * y * position, target)", (1, 1)),
        ("y - pick(x, target)", (2, 2)),  # the result may overwrite x before every thread has loaded it
    ],
)
def test_a_pick_is_a_load(formula, expected):
    assert passes(formula, INDEXED) == expected
