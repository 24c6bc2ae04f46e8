"""examples/recurrent_lm, on a text that only a model with a memory can predict."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

SCRIPT = Path(__file__).parents[2] / "examples/recurrent_lm/train.py"
LINE = "the quick brown fox jumps over a lazy dog.\n"


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def test_it_learns_a_text_and_recites_it(example, tmp_path, capsys):
    (tmp_path / "text").write_text(LINE * 40)
    example.main([str(tmp_path / "text"), "--steps=25", "--prompt=the q", "--temperature=0", "--length=81"])
    output = capsys.readouterr().out
    assert float(re.search(r"held out: (\S+)", output)[1]) < 0.5  # the bytes' frequencies alone give over 4
    assert output.endswith(2 * LINE + "\n")


def test_a_byte_at_a_time_gives_the_logits_of_one_call(example):
    params, tokens = example.initial(np.random.default_rng(0)), np.array([list(LINE.encode())])
    whole, states = example.model(params, tokens)[0], None
    for step in range(tokens.shape[1]):
        logits, states = example.model(params, tokens[:, [step]], states)
        np.testing.assert_allclose(logits[:, 0], whole[:, step], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "message"), [("short", "at least 1290 bytes, got 4"), ("absent", "No such")]
)
def test_a_text_that_will_not_do_is_refused(example, tmp_path, capsys, name, message):
    (tmp_path / "short").write_text("text")
    with pytest.raises(SystemExit):
        example.main([str(tmp_path / name)])
    assert message in capsys.readouterr().err
