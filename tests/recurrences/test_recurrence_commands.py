"""`verify`, `explain` and `precompile` on recurrences and on ops with named axes."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from numpy.testing import assert_allclose
from random_entries import RandomEntry
from recurrence_cases import SCHEMA

import opkiln as ok
import scripts
from opkiln_tool import op, precompile
from opkiln_tool.cli import main
from opkiln_tool.generate import analyse_schema
from opkiln_tool.ordinary_calls import ordinary_calls
from opkiln_tool.schema.validate import data_file
from opkiln_tool.verify.check import cases
from opkiln_tool.verify.running import Runner
from opkiln_tool.verify.subjects import subjects
from sampling import only

slow = pytest.mark.slow
FLOAT32 = np.dtype(np.float32)
ON_CPU = {"dtype": "float32", "device": "cpu"}
USERS = [name for name in yaml.safe_load(SCHEMA.read_text())["ops"] if name != "spike"]


@pytest.mark.slow_on_cuda
@pytest.mark.parametrize("name", only(["scores"], USERS))
def test_verify_passes_a_users_entry(device, name, capsys):
    status = main(["verify", str(SCHEMA), "--op", name, "--dtype", "float32", "--device", device.name])
    text = capsys.readouterr().out
    assert (status, len(re.findall(rf"(?m)^{name} .* ok ", text))) == (0, 2), text


@slow
@pytest.mark.filterwarnings("ignore:.*is never used")
@pytest.mark.parametrize("seed", range(12))
def test_verify_passes_a_random_entry(seed):
    assert op(**RandomEntry(seed).entry).verify(**ON_CPU)


@pytest.fixture(scope="module")
def linear():
    [subject] = subjects(analyse_schema(data_file("ml_training.json")), "linear_recurrence")
    with np.errstate(all="ignore"):
        return subject, [*cases(subject, FLOAT32)]


def failures(linear, forward=ok.linear_recurrence, backward=ok.linear_recurrence_backward):
    subject, checks = linear
    runner = Runner(
        SimpleNamespace(linear_recurrence=forward, linear_recurrence_backward=backward), np, subject, FLOAT32
    )
    with np.errstate(all="ignore"):
        return [finding for check in checks for finding in check.findings(runner) if finding.failed]


def test_a_decay_that_is_a_few_ulp_off_fails(linear):
    def backward(x, decay, *others, **options):
        return ok.linear_recurrence_backward(x, decay * np.float32(1 - 2**-22), *others, **options)

    assert failures(linear) == []
    assert "d/dx" in {finding.quantity for finding in failures(linear, backward=backward)}


def test_a_state_that_is_lost_after_two_thousand_steps_fails(linear):
    def forward(x, decay, reset, **options):
        if isinstance(reset, np.ndarray):
            reset = np.where(np.arange(x.shape[1])[:, None] == 2048, np.float32(1), reset)
        return ok.linear_recurrence(x, decay, reset, **options)

    found = failures(linear, forward)
    assert {finding.quantity for finding in found} == {"value", "last h"}
    assert all(finding.where.startswith("time 2053, channel 3, long memory") for finding in found)


def test_a_last_state_that_is_rounded_to_half_precision_fails(linear):
    def forward(*arguments, **options):
        y, h = ok.linear_recurrence(*arguments, **options)
        return y, h.astype(np.float16).astype(np.float32) if isinstance(h, np.ndarray) else h

    assert {finding.quantity for finding in failures(linear, forward)} == {"last h"}


def test_a_backward_that_ignores_resets_fails(linear):
    def backward(x, decay, reset, *others, **options):
        return ok.linear_recurrence_backward(
            x, decay, None if reset is None else 0 * reset, *others, **options
        )

    assert {finding.quantity for finding in failures(linear, backward=backward)} >= {"d/dx", "d/ddecay"}


@slow
def test_a_running_softmax_passes_only_if_it_is_shifted_by_its_maximum(capsys):
    plain = ["a = a + exp(k) * v", "b = b + exp(k)", "a / b"]
    assert not op(plain, inputs=["k", "v"], state=["a", {"name": "b", "default": 1}]).verify(**ON_CPU)
    assert re.search(r"value at .*large inputs.*: got nan", capsys.readouterr().out)
    shifted = ["new = logaddexp(total, k)", "y = y * exp(total - new) + v * exp(k - new)", "total = new", "y"]
    assert op(shifted, inputs=["k", "v"], state=["y", "total"]).verify(**ON_CPU)


@slow
def test_a_chaotic_step_gets_a_warning(capsys):
    op("h = sin(8 * h + x)", state=["h"]).verify(**ON_CPU)
    assert re.search(r"value .* warn ", capsys.readouterr().out)


@slow
def test_a_recurrence_is_plotted(tmp_path):
    pytest.importorskip("matplotlib")
    assert op("h = h / 2 + x", name="halving", state=["h"]).verify(**ON_CPU, plot=tmp_path)
    assert (tmp_path / "halving.png").stat().st_size


def test_explain_shows_the_stages_and_what_is_saved(capsys):
    assert main(["explain", "gated_delta_rule"]) == 0
    text = capsys.readouterr().out
    assert "  s: head, key, value\n" in text
    assert "  s at the start and after every 32 steps;" in text
    assert re.search(r"for each time, head; reads g; writes (_\d)\n +\1 = exp\(g\)\n", text)
    assert re.search(r"for each time, head, value; reads .*; writes result; carries s\n", text)


def test_the_printed_backward_of_a_step_is_its_gradient():
    min_gru = op("h = h + sigmoid(z) * (c - h)", name="f", inputs=["z", "c"], state=["h"])
    text = re.search(r"Backward of one step:\n((?:  .*\n)+)", min_gru.explain())[1]
    rng = np.random.default_rng(0)
    given = dict(zip(["z", "c", "h", "grad", "grad_h"], rng.standard_normal((5, 4)), strict=True))
    found = {"sigmoid": lambda x: 1 / (1 + np.exp(-x)), **given}
    exec(re.sub(r"(?m)^  ", "", text), found)
    gate, total = found["sigmoid"](given["z"]), given["grad"] + given["grad_h"]
    expected = [gate * (1 - gate) * (given["c"] - given["h"]), gate, 1 - gate]
    assert_allclose([found[name] for name in ("dz", "dc", "dh")], np.array(expected) * total)


TRAIN = """
import numpy as np
import opkiln as ok

def train(steps):
    x, weight = np.ones((2, steps, 24), np.float32), np.ones((24, 3), np.float32)
    y, pull = ok.vjp(ok.causal_conv, x, weight)
    assert (y[:, -1] == min(steps, 3)).all() and (pull(x)[1][:, -1] == 2 * steps).all()
"""


@pytest.mark.parametrize(
    "options", ["--run train.py", pytest.param("--op causal_conv --length tap=3 --dtype float32", marks=slow)]
)
def test_a_precompiled_recurrence_serves_any_length_with_no_compiler(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(f"{TRAIN}\ntrain(40)")
    cache = {"OPKILN_CACHE_DIR": tmp_path / "kernels"}
    scripts.run(f"from opkiln_tool.cli import main; exit(main({['precompile', *options.split()]}))", **cache)
    scripts.run(
        f"{TRAIN}\nfor steps in (1, 5, 32, 1000, 70001): train(steps)", CXX="no-such-compiler", **cache
    )


@pytest.mark.parametrize("find", [precompile.cpu_variants, precompile.cuda_variants])
def test_the_made_up_lengths_have_the_kernels_of_any_other(find):
    def calls(steps):
        lengths = {"time": [steps], "head": [2], "key": [32], "value": [48]}
        return [*ordinary_calls("opkiln", ["gated_delta_rule"], FLOAT32, lengths=lengths)][:6]

    precompiled = set(find(precompile.at_any_length(calls(40))))
    for steps in (1, 5, 13, 100, 777, 4096, 100_003):
        assert set(find(calls(steps))) <= precompiled
