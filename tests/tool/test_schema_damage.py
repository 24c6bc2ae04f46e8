"""Damaged schemas load or raise SchemaError; nothing else comes out."""

import copy
import json
import random

import pytest
import yaml

from opkiln_tool import SchemaError
from opkiln_tool.schema.digest import digest
from opkiln_tool.schema.load import load

YAML = """\
schema_version: 1
package: mine
ops:
  norm: &norm
    doc: "Adds, then norms."
    inputs: [x, {name: w, kind: weight, default: 1}]
    outputs: [u, h]
    params: {eps: {default: 0.5, limit: 0 < eps}, mode: {default: a, choices: [a, b]}}
    formula: |
      h = x + 1 if mode == 'a' else -x
      u = layer_norm(h, w, None, eps=eps)
    backward: {x: "grad[0] * w"}
  again: {<<: *norm, axis: last}
  z_loss:
    inputs: [logits, {name: target, kind: index}]
    loss: {ignore: target == -100}
    formula: [a = logsumexp(logits), 'a ** 2 - pick(logits, target)']
optimizers:
  Lion:
    params: {lr: 0.001}
    state: [m]
    update:
      - p = p - lr * sign(m)
      - m = grad
"""
DATA = json.loads(json.dumps(yaml.safe_load(YAML)))
PIECES = [
    *"{}[]():,\"'\\#&*!|>?%@`-^.=;\t\n\r\0 \u00e9\u2028\x85\ufeff",
    "1e999",
    "null",
    "<<: ",
    "---\n",
    "\\u",
]
VALUES = [
    None,
    True,
    0,
    -1.5,
    10**400,
    float("nan"),
    "",
    "x",
    "a b",
    "(",
    "\ud800",
    [],
    [[]],
    [None],
    {},
    {"": 1},
]
ROUNDS = 150


def damage_bytes(text, chance):
    data = bytearray(text.encode())
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(data))
        end = start + chance.choice([0, 0, 1, 1, 5, 40])
        other = chance.randrange(len(data))
        piece = chance.choice(PIECES).encode()
        data[start:end] = chance.choice([piece, piece, b"", data[other : other + 20], chance.randbytes(1)])
    return data


def places(data):
    for key in list(data) if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from places(data[key])


def damage_data(chance):
    data = copy.deepcopy(DATA)
    for _ in range(chance.randint(1, 3)):
        (parent, key), (other, other_key) = chance.choices(list(places(data)), k=2)
        if chance.random() < 0.2:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(chance.choice([other[other_key], chance.choice(VALUES)]))
    return data


def is_refused(source):
    try:
        digest(load(source))
    except SchemaError as error:
        assert len(str(error).splitlines()) == len(error.problems) > 0
        return True
    return False


@pytest.mark.parametrize(
    ("name", "text"), [("a.yaml", YAML), ("a.json", json.dumps(DATA))], ids=["yaml", "json"]
)
def test_damaged_files(tmp_path, name, text):
    assert not is_refused(text)
    chance = random.Random(name)
    refused = 0
    for _ in range(ROUNDS):
        (tmp_path / name).write_bytes(damage_bytes(text, chance))
        refused += is_refused(tmp_path / name)
    assert refused > ROUNDS / 2


def test_damaged_data():
    chance = random.Random(0)
    assert sum(is_refused(damage_data(chance)) for _ in range(ROUNDS)) > ROUNDS / 2
