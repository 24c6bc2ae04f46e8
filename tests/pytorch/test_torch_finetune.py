"""The fine-tuning example, on a tiny model in a folder."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from language_models import tiny_model, transformers
from test_torch_ddp import free_port
from torch_cases import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"
WORDS = ["the", "kiln", "fires", "clay", "into", "hard", "red", "brick"]


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    import tokenizers

    folder = tmp_path_factory.mktemp("model")
    tiny_model("llama").save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n + 1 for n, w in enumerate(WORDS)}, "the")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    (folder / "text.txt").write_text(" ".join(WORDS * 5))
    return [str(folder / "text.txt"), f"--model={folder}", "--cpu", "--steps=8", "--length=7", "--lr=0.01"]


def losses(output):
    return [float(line.split()[3]) for line in output.splitlines() if line.startswith("step")]


@pytest.fixture
def run(arguments, monkeypatch, capsys):
    def run(*more):
        monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *arguments, *more])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("mode", [[], ["--lora=2"]], ids=["full", "lora"])
def test_the_loss_follows_stocks_and_the_result_loads(run, mode, tmp_path):
    if mode:
        pytest.importorskip("peft")
    output = run(*mode, f"--save={tmp_path}")
    assert "linear_cross_entropy" in output and "fell back: none" in output
    assert losses(output) == pytest.approx(losses(run(*mode, "--stock")), abs=2e-3)
    tuned, tokens = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), torch.arange(1, 8)[None]
    assert tuned(tokens, labels=tokens).loss < 0.8 * losses(output)[0]


def test_bfloat16_weights_follow_float32_at_a_rate_that_rounding_to_nearest_loses(run, tmp_path):
    def fall(*mode):
        first, *_, last = losses(run("--lr=2e-5", "--steps=40", "--length=40", *mode))
        return first - last

    expected = fall()
    assert fall("--bfloat16", f"--save={tmp_path}") == pytest.approx(expected, rel=0.15)
    assert fall("--bfloat16", "--stock") < 0.7 * expected
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "mode", [[], pytest.param(["--lora=2"], marks=pytest.mark.slow)], ids=["full", "lora"]
)
def test_a_recurrent_model_is_taken_from_a_folder(run, arguments, mode, tmp_path):
    if mode:
        pytest.importorskip("peft")
    shutil.copytree(Path(arguments[0]).parent, tmp_path, dirs_exist_ok=True)
    tiny_model("mamba").save_pretrained(tmp_path)
    output = run(f"--model={tmp_path}", "--steps=3", *mode)
    assert "selective_scan, 6 calls" in output and "fell back: none" in output
    assert losses(output) == pytest.approx(
        losses(run(f"--model={tmp_path}", "--steps=3", "--stock", *mode)), abs=2e-3
    )


def test_a_text_that_is_too_short_is_refused(run, capsys):
    with pytest.raises(SystemExit):
        run("--length=41")
    assert "has 40 tokens, fewer than --length" in capsys.readouterr().err


@pytest.mark.slow
def test_two_ranks_take_the_steps_of_one_process(run, arguments):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [*torchrun, f"--master-port={free_port()}", EXAMPLE, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr
    assert losses(done.stdout) == pytest.approx(losses(run()), abs=2e-3)
