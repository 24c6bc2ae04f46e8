"""`opkiln explain`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import opkiln as ok
import opkiln_tool
from opkiln_tool.cli import main
from opkiln_tool.explain import explain_op, explain_optimizer
from opkiln_tool.generate import analyse_schema
from opkiln_tool.schema.validate import data_file

BUILTIN = data_file("ml_training.json")


@pytest.fixture(scope="module")
def analysed():
    return analyse_schema(BUILTIN)


def test_a_users_op(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("ops.yaml").write_text(
        "schema_version: 1\npackage: mine\nops:\n  unit:\n    doc: Sums to 1.\n"
        "    formula: [total = sum(x), x / total]\n"
    )
    assert main(["generate", "ops.yaml", "--out", "src"]) == 0
    capsys.readouterr()
    assert main(["explain", "unit", "--schema", "ops.yaml"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("mine.unit: Sums to 1.\n")
    assert "The tape saves:\n  x\n  1 value for each row\n" in out
    assert "forward: 2 passes over a row; 8 bytes per element (reads x; writes result)\n" in out
    assert (
        "on a tape: 2 passes over a row; 12 bytes per element (reads x, grad; writes dx) and 4 per row\n"
        in out
    )
    assert out.endswith(
        "  ops.yaml:4:3\n  src/mine/_ops/unit.py\n  src/mine/_cpu/unit.cpp\n  src/mine/_cuda/unit.cu\n"
    )


def test_built_in_entries_from_any_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["explain", "Adam"]) == 0
    out = capsys.readouterr().out
    assert "28 bytes per element (reads p, grad, m, v; writes p, m, v)" in out
    assert all(Path(line.strip()).is_file() for line in out.splitlines()[-3:])
    assert main(["explain", "gleu"]) == 2
    assert 'did you mean "gelu"?' in capsys.readouterr().err


def printed_backward(explanation):
    text = re.search(r"^Backward.*\n((?:  .*\n)+)", explanation, re.MULTILINE)[1]
    return [line.strip() for line in text.splitlines() if not line.startswith("  #")]


@pytest.fixture
def explain(tmp_path, capsys):
    def run(formula, **fields):
        schema = {"schema_version": 1, "package": "mine", "ops": {"f": {"formula": formula, **fields}}}
        (tmp_path / "ops.json").write_text(json.dumps(schema))
        assert main(["explain", "f", "--schema", str(tmp_path / "ops.json")]) == 0
        return capsys.readouterr().out

    return run


def as_written(analysis):
    """The op's entry, with the backward that `explain` prints as its own."""
    entry = json.loads(BUILTIN.read_text())["ops"][analysis.op.name]
    lines = printed_backward("\n".join(explain_op(analysis)))
    entry.pop("operator", None)
    return entry | {"backward": {item.name: [*lines, f"d{item.name}"] for item in analysis.float_inputs}}


def test_every_printed_backward_is_a_formula(analysed):
    plain = {name: op for name, op in analysed.ops.items() if not (op.has_parts or op.is_random or op.linear)}
    ops = {f"my_{name}": as_written(analysis) for name, analysis in plain.items() if not analysis.op.state}
    assert len(analyse_schema({"schema_version": 1, "package": "mine", "ops": ops}).ops) == len(ops)
    assert all(list(explain_optimizer(rule)) for rule in analysed.optimizers.values())


@pytest.mark.parametrize("name", ["gelu", "pow", "layer_norm", "cross_entropy"])
@pytest.mark.filterwarnings("ignore:.*is never used")  # each written gradient repeats all the lines
def test_the_printed_backward_is_the_gradient(analysed, name):
    analysis, rng = analysed.ops[name], np.random.default_rng(0)
    mine = opkiln_tool.load({"schema_version": 1, "package": "mine", "ops": {"f": as_written(analysis)}})
    inputs = [rng.uniform(0.1, 2, (3, 4)) if i.kind != "index" else [1, -100, 3] for i in analysis.op.inputs]
    grad = 0.7 if analysis.op.loss else rng.standard_normal((3, 4))
    expected = getattr(ok, f"{name}_backward")(*inputs, grad)
    np.testing.assert_allclose(mine.f_backward(*inputs, grad), expected, rtol=1e-12, atol=1e-14)


def put(values, length, start, step):
    row = np.zeros(length)
    row[start::step][: len(values)] = values
    return row


@pytest.mark.parametrize(
    "formula",
    [
        "where(split(x, 2)[0] > 0, split(x, 2)[0], 0) * split(x, 2)[1]",
        "x[1:] * x[:-1] + sum(x[::5] * x[::5])",
        "interleave(x[1::2] * x[::2], exp(x)[6:]) * x",
        "concat(x[-3:] * x[:3], split(x, 3)[1] / len(x[2:]), x[:width // 4] * split(x, 4)[3])",
    ],
)
def test_the_printed_backward_of_parts_is_the_difference_quotient(explain, formula):
    names = {"where": np.where, "exp": np.exp, "split": np.split, "put": put, "width": 12}
    names |= {
        "concat": lambda *parts: np.concatenate(parts),
        "interleave": lambda *parts: np.ravel(parts, "F"),
    }
    rng = np.random.default_rng(0)
    x = rng.standard_normal(12)
    grad = rng.standard_normal(len(eval(formula, names, {"x": x})))
    found = {"x": x, "grad": grad}
    exec("\n".join(printed_backward(explain(formula))), names, found)
    moved = [[eval(formula, names, {"x": x + step}) @ grad for step in h * np.eye(12)] for h in (1e-6, -1e-6)]
    np.testing.assert_allclose(found["dx"], np.subtract(*moved) / 2e-6, atol=1e-7)


def test_a_packed_input_has_one_packed_gradient(explain):
    lines = printed_backward(explain(["gate, up = split(x, 2)", "relu(gate) * up"]))
    assert lines[-1].startswith("dx = concat(") and "put" not in "".join(lines)


def test_a_random_op_saves_its_seed_and_no_mask(explain):
    text = explain("where(rand() < 0.5, 0, x)")
    assert "where(draw < 0.5, 0, grad)" in text and "The tape saves:\n  no array\n  the seed\n" in text


def test_a_results_dtype_counts_in_the_traffic(explain):
    outputs = [{"name": "q", "dtype": "int8"}, {"name": "at", "dtype": "int64"}]
    text = explain(["q = x", "at = argmax(x)"], outputs=outputs)
    assert "5 bytes per element (reads x; writes q) and 8 per row" in text
    assert "nothing, since no result has a gradient" in text
