"""`opkiln verify` on parts of rows, draws, results' dtypes, groups, domains and formulas from papers."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import opkiln as ok
from devices import FLOAT_NAMES, float_type
from opkiln_tool import load, op
from opkiln_tool.cli import main
from opkiln_tool.commands import CommandError
from opkiln_tool.generate import analyse_schema
from opkiln_tool.verify import samples
from opkiln_tool.verify.batches import batches
from opkiln_tool.verify.check import check
from opkiln_tool.verify.subjects import subjects

PAPERS = Path(__file__).with_name("paper_formulas.yaml")
FLOAT32 = np.dtype(np.float32)
QUANTIZE = {
    "outputs": [{"name": "q", "dtype": "int8"}, {"name": "scale", "dtype": "float32"}],
    "formula": ["scale = max(abs(x)) / 127", "q = x / scale"],
}
ADDITIONS = {
    "quantize": QUANTIZE,
    "parts": {"inputs": ["x", "w"], "params": {"n": {}}, "formula": "interleave(x[n:] * w, position[n:])"},
    "draws": {"formula": "concat(x * rand(), (x * rand())[::2])"},
    "per_row": {
        "inputs": ["logits", {"name": "target", "kind": "index"}, {"name": "gain", "kind": "row"}],
        "loss": {"ignore": "target < 0"},
        "formula": "gain * pick(log_softmax(split(logits, 2)[1]), target)",
    },
    "groups": {
        "inputs": ["x", {"name": "w", "kind": "channel"}, {"name": "gain", "kind": "row"}],
        "params": {"count": 2},
        "groups": "count",
        "outputs": ["y", "peak"],
        "formula": ["peak = max(x) * gain", "y = (x - peak) * w"],
    },
    "gather": {
        "inputs": ["x", {"name": "ids", "kind": "indices"}, "p"],
        "loss": True,
        "formula": "-sum(p * gather(log_softmax(x), ids))",
    },
    "beside_the_peak": {"params": {"n": 1}, "formula": "pick(x, argmax(x) + n) * var(x)"},
    "argmax": {"formula": "argmax(x * 0.3)", "dtype": "int64"},
    "float8": {"formula": "x * 0.3", "dtype": "float8_e4m3fn"},
    "int32": {"formula": "x * 0.3", "dtype": "int32"},
    "bool": {"formula": "x * 0.3 > 1", "dtype": "bool"},
    "half": {"formula": "x * 0.3", "dtype": "float16"},
    "double": {"formula": "x * 0.3", "dtype": "float64"},
    "straight_through": {
        "formula": "round(x[::2])",
        "backward": {"x": "interleave(grad, 0)[:width]"},
    },
}


def schema_of(entry):
    return {"schema_version": 1, "package": "mine", "ops": {"f": entry}}


def subject_of(entry):
    return next(subjects(analyse_schema(schema_of(entry)), "f"))


def failures(entry, package=None, dtype=FLOAT32):
    (outcome,) = check(package or load(schema_of(entry)), subject_of(entry), dtype, {"cpu": np})
    assert outcome.findings
    return {finding.quantity for finding in outcome.findings if finding.failed}


def sampled(names, quick):
    """Each name in every dtype, and only the quick ones in float32 unless `slow` is on."""
    for name in names:
        for dtype in FLOAT_NAMES:
            yield pytest.param(
                name, dtype, marks=() if name in quick and dtype == "float32" else pytest.mark.slow
            )


@pytest.mark.parametrize(
    ("name", "dtype"), [*sampled(ADDITIONS, {"quantize", "draws", "float8", "argmax", "gather"})]
)
def test_each_addition_passes(name, dtype):
    assert not failures(ADDITIONS[name], dtype=float_type(dtype))


@pytest.mark.parametrize(("name", "dtype"), [*sampled(analyse_schema(PAPERS).ops, {"xielu", "fake_quant"})])
def test_the_stable_form_from_a_paper_passes(name, dtype, capsys):
    status = main(["verify", str(PAPERS), "--op", name, "--dtype", dtype, "--device", "cpu"])
    assert status == 0, capsys.readouterr().out


def test_a_written_backward_that_moves_the_wrong_part_fails():
    entry = {"formula": "x[1:]", "backward": {"x": "concat(grad, 0)"}}
    assert failures(entry) == {"d/dx"}


def test_a_written_backward_of_the_wrong_length_is_reported_without_a_traceback():
    half = op(["a, b = split(x, 2)", "a * b"], backward={"x": "grad * b"})
    with pytest.raises(CommandError, match=r"cannot run .* got lengths 4 and 8"):
        half.verify(dtype="float32", device="cpu")


def test_one_integer_that_is_off_by_one_fails():
    package = load(schema_of(QUANTIZE))

    def damaged(x):
        q, scale = package.f(x)
        if isinstance(q, np.ndarray):
            q.flat[abs(x).argmax()] -= np.sign(q.flat[abs(x).argmax()])
        return q, scale

    assert failures(QUANTIZE, SimpleNamespace(f=damaged, f_backward=package.f_backward)) == {"q"}


def test_a_backward_that_draws_other_numbers_fails():
    def backward(x, grad, seed):
        return ok.dropout_backward(x, grad, seed=seed + 1)

    entry = {"formula": "dropout(x)"}
    assert failures(entry, SimpleNamespace(f=ok.dropout, f_backward=backward)) == {"d/dx"}


@pytest.mark.parametrize(
    ("inputs", "formula", "relation"),
    [
        ("g c", "split(g, 4)[0] * c", lambda g, c: g == 4 * c),
        ("a b h", "split(a, 3)[0] + split(b, 3)[2] + h", lambda a, b, h: a == b == 3 * h),
        ("x w", "x[1:] * w", lambda x, w: x == w + 1),
        ("a b w", "concat(a, b) * w", lambda a, b, w: w == a + b),
        ("x", "x[:64] * x[64:]", lambda x: x in (65, 128)),
        ("x", "x[300:]", lambda x: x > 300),
        ("x c s", "rope(x, c, s)", lambda x, c, s: c == s and 2 * c <= x),
    ],
)
def test_rows_get_lengths_that_the_formula_accepts(inputs, formula, relation):
    found = [*batches(subject_of({"inputs": inputs.split(), "formula": formula}), FLOAT32)]
    assert len(found) == 11
    assert all(relation(*(values.shape[1] for values in batch.inputs.values())) for batch in found)


def test_a_rotation_is_tried_whole_and_in_part():
    subject = subject_of({"inputs": ["x", "c", "s"], "formula": "rope(x, c, s)"})
    lengths = [(b.inputs["x"].shape[1], b.inputs["c"].shape[1]) for b in batches(subject, FLOAT32)]
    assert {x == 2 * c for x, c in lengths} == {True, False}


def test_targets_are_in_the_part_that_is_picked_from_or_ignored():
    for batch in batches(subject_of(ADDITIONS["per_row"]), FLOAT32):
        target = batch.inputs["target"]
        assert (target.min(), target.max()) == (-1, batch.shape[1] // 2 - 1)


@pytest.mark.parametrize("dtype", FLOAT_NAMES)
@pytest.mark.parametrize(
    "domain", ["1e-6 <= x <= 100", "0 < x < 1", "x > 10", "-0.1 >= x", "x != 0 and x < 3"]
)
def test_samples_fill_the_domain_and_stay_in_it(domain, dtype):
    inputs, kind = [{"name": "x", "domain": domain}], float_type(dtype)
    with np.errstate(all="ignore"):
        columns = [samples.points(subject_of({"inputs": inputs, "formula": "x"}), kind, {}, 500)["x"]]
        columns += [b.inputs["x"] for b in batches(subject_of({"inputs": inputs, "formula": "sum(x)"}), kind)]
    assert len(np.unique(columns[0])) > 100
    values = np.unique(np.concatenate(columns, axis=None))
    assert all(map(eval(f"lambda x: {domain}"), values)) and (values.astype(kind) == values).all()
