import json
import shutil

import numpy as np
import pytest
from gpt2_peer import Pair, gpt2, relative_error

import opkiln as ok

WORDS = "the quick brown fox jumps over a lazy dog and then runs home".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The folder of a small model with random weights, biases and norms included."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    folder = tmp_path_factory.mktemp("gpt2")
    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "n_positions": 12, "n_embd": 16, "n_layer": 2, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    with torch.no_grad():
        for param in model.parameters():
            param += 0.2 * torch.randn_like(param)
    model.save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="the"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(" ".join(WORDS * 5))
    return path


def tokens():
    return np.random.default_rng(0).integers(len(WORDS), size=(2, 7))


def test_logits_loss_and_every_gradient_agree_with_transformers(tiny, device):
    errors = Pair(tiny, device.name).errors(tokens())
    assert len(errors) == 2 + 28
    assert {name: error for name, error in errors.items() if not error <= 1e-4} == {}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)], indirect=True)
def test_twenty_steps_of_adamw_follow_pytorch(tiny, device):
    ours, theirs = Pair(tiny, device.name).losses([tokens()] * 20, lr=3e-3)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    assert ours[-1] < 0.7 * ours[0]


def test_with_the_same_masks_dropout_gives_the_gradients_of_transformers(tiny, monkeypatch):
    pair, batch = Pair(tiny, "cpu"), tokens()
    torch = pair.torch

    def dropout(x, p, *_, **__):
        return x * torch.from_numpy(ok.dropout(np.ones(x.shape, np.float32), p))

    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    pair.peer.train().set_attn_implementation("eager")
    ok.manual_seed(1)
    scores = pair.peer(torch.from_numpy(batch[:, :-1])).logits
    torch.nn.functional.cross_entropy(
        scores.flatten(0, 1), torch.from_numpy(batch[:, 1:]).flatten()
    ).backward()
    ok.manual_seed(1)
    grads = ok.grad(gpt2.loss)(pair.params, pair.config, ok.Tensor(batch), pair.config["resid_pdrop"])
    assert (
        max(relative_error(grads[name], p.grad) for name, p in pair.peer.transformer.named_parameters())
        <= 1e-4
    )


def test_a_healthy_step_is_no_anomaly(tiny):
    params, config = gpt2.load(tiny)
    with ok.detect_anomaly():
        assert gpt2.train_step(params, config, ok.optim.AdamW(params), ok.Tensor(tokens())) > 0


def test_the_command_learns_a_text_and_saves_a_model_that_transformers_loads(tiny, text, tmp_path, capsys):
    pytest.importorskip("tqdm")
    options = f"--steps 200 --length 12 --lr 0.01 --sample 5 --model {tiny} --save {tmp_path / 'tuned'}"
    gpt2.main([str(text), *options.split()])
    output = capsys.readouterr()
    assert output.out.split() == WORDS
    assert "200/200" in output.err
    assert Pair(tmp_path / "tuned", "cpu").errors(tokens())["logits"] <= 1e-4


def test_the_command_runs_on_cuda(tiny, text, cuda, capsys):
    pytest.importorskip("tqdm")
    options = f"--steps 1 --batch 2 --length 6 --sample 1 --model {tiny}".split()
    gpt2.main([str(text), *options])
    expected = capsys.readouterr().out
    gpt2.main([str(text), *options, "--device", "cuda"])
    assert capsys.readouterr().out == expected


def test_a_length_beyond_the_models_is_refused(tiny, text, capsys):
    pytest.importorskip("tqdm")
    with pytest.raises(SystemExit):
        gpt2.main([str(text), "--model", str(tiny)])
    assert "--length must be from 1 to 12" in capsys.readouterr().err


def test_a_model_with_other_maths_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "other")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"activation_function": "relu"}))
    with pytest.raises(ValueError, match="activation_function must be 'gelu_new', got 'relu'"):
        gpt2.load(folder)
