"""The hash follows what a schema says and ignores how it is written."""

import hashlib
import json

import pytest

from opkiln_tool.schema.digest import digest
from opkiln_tool.schema.load import load

OP = {"inputs": ["x", "y"], "params": {"a": 1, "b": 2}, "formula": ["t = a * x", "g(t, k=1) + b * y"]}


def schema(**ops):
    return load({"schema_version": 1, "package": "mine", "ops": ops})


@pytest.mark.parametrize(
    "change",
    [
        {"formula": "t=(a*x)  # scaled\n\ng( t, k=1.0 )+(b*y)"},
        {"params": {"a": 1.0, "b": {"default": 2}}},
        {"inputs": [{"name": "x", "kind": "plain"}, "y"]},
        {"axis": "one", "loss": False, "doc": ""},
    ],
)
def test_spelling_does_not_count(change):
    assert digest(schema(f=OP | change)) == digest(schema(f=OP))


@pytest.mark.parametrize(
    "change",
    [
        {"formula": ["t = a / x", "g(t, k=1) + b * y"]},
        {"formula": ["t = a * x", "g(t, k=True) + b * y"]},
        {"formula": ["t = a * x", "g(t, j=1) + b * y"]},
        {"formula": ["u = a * x", "g(t, k=1) + b * y"]},
        {"params": {"b": 2, "a": 1}},
        {"params": {"a": True, "b": 2}},
        {"params": {"a": {"default": 1, "limit": "a > 0"}, "b": 2}},
        {"inputs": ["y", "x"]},
        {"backward": {"x": "grad"}},
        {"doc": "Words."},
        {"loss": True},
        {"axis": "last"},
    ],
)
def test_meaning_counts(change):
    assert digest(schema(f=OP | change).ops["f"]) != digest(schema(f=OP).ops["f"])


def test_the_order_of_ops_and_fields_does_not_count():
    assert digest(schema(f=OP, g=OP)) == digest(schema(g=dict(reversed(OP.items())), f=OP))


def test_a_new_op_changes_the_schema_but_no_other_op():
    before, after = schema(f=OP), schema(e=OP, f=OP)
    assert digest(before) != digest(after)
    assert digest(before.ops["f"]) == digest(after.ops["f"]) != digest(*after.ops.values())


def test_the_hashed_form_is_fixed_across_python_versions():
    content = {
        "name": "f",
        "doc": "",
        "inputs": [{"name": "x", "kind": "plain", "default": None}],
        "params": [],
        "outputs": [],
        "formula": [{"target": None, "tree": ["BinOp", ["Pow"], ["Name", "x"], ["Constant", 2.0]]}],
        "backward": {},
        "loss": None,
        "axis": "one",
        "dtype_argument": False,
        "operator": None,
    }
    expected = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    assert digest(schema(f={"formula": "x ** 2"}).ops["f"]) == expected
