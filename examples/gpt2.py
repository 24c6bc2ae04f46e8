"""GPT-2 on opkiln alone: load it, fine-tune it on a text file, and let it write.

    python examples/gpt2.py book.txt
    python examples/gpt2.py book.txt --model path/to/folder --device cuda --save tuned

It needs safetensors, tokenizers, huggingface_hub and tqdm, for files, text and progress.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np

import opkiln as ok

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
HIDDEN = -1e30  # added to the score of a later token; finite, so that `ok.detect_anomaly` has no complaint


def linear(params, name, x):
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]


def norm(params, config, name, x):
    eps = config["layer_norm_epsilon"]
    return ok.layer_norm(x, params[f"{name}.weight"], params[f"{name}.bias"], eps=eps)


def drop(x, p):
    return ok.dropout(x, p) if p else x


def attention(params, config, name, x, mask, dropout):
    batch, length, width = x.shape
    heads = config["n_head"]
    qkv = linear(params, f"{name}.c_attn", x).reshape(batch, length, 3, heads, width // heads)
    q, k, v = (qkv[:, :, part].swapaxes(1, 2) for part in range(3))
    weights = drop(ok.softmax((q * (width // heads) ** -0.5) @ k.mT + mask), dropout)
    return linear(params, f"{name}.c_proj", (weights @ v).swapaxes(1, 2).reshape(x.shape))


def mlp(params, name, x):
    return linear(params, f"{name}.c_proj", linear(params, f"{name}.c_fc", x).gelu(approximate="tanh"))


def features(params, config, tokens, dropout=0):
    """The last layer's vector for each of `tokens`, an integer Tensor of shape (batch, length)."""
    length = tokens.shape[1]
    x = drop(params["wte.weight"][tokens] + params["wpe.weight"][:length], dropout)
    mask = ok.Tensor(np.triu(np.full((length, length), HIDDEN, np.float32), 1)).to(x.device).astype(x.dtype)
    for layer in range(config["n_layer"]):
        name = f"h.{layer}"
        normed = norm(params, config, f"{name}.ln_1", x)
        x = x + drop(attention(params, config, f"{name}.attn", normed, mask, dropout), dropout)
        x = x + drop(mlp(params, f"{name}.mlp", norm(params, config, f"{name}.ln_2", x)), dropout)
    return norm(params, config, "ln_f", x)


def logits(params, config, tokens, dropout=0):
    return features(params, config, tokens, dropout) @ params["wte.weight"].T


def loss(params, config, tokens, dropout=0):
    """The mean cross entropy of each token after the first, given those before it."""
    return ok.cross_entropy(logits(params, config, tokens[:, :-1], dropout), tokens[:, 1:])


def train_step(params, config, optimizer, tokens, dropout=0):
    value, grads = ok.value_and_grad(loss)(params, config, tokens, dropout)
    optimizer.step(grads)
    return value


def complete(params, config, tokens, count, rng, temperature=0.8):
    """A list of tokens, followed by `count` that the model samples."""
    embedding, tokens = params["wte.weight"], list(tokens)
    for _ in range(count):
        context = ok.Tensor(np.array([tokens[-config["n_positions"] :]])).to(embedding.device)
        scores = embedding @ features(params, config, context)[0, -1]
        chances = (scores / temperature).softmax(dtype="float64").numpy()
        tokens.append(int(rng.choice(len(chances), p=chances / chances.sum())))
    return tokens


def find(model):
    """The folder of a model, which is downloaded if `model` is a name on Hugging Face."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(str(model), allow_patterns=FILES))


def load(folder, device="cpu"):
    """The params, as a dict of float32 Tensors, and the config."""
    from safetensors.numpy import load_file

    config = json.loads((folder / "config.json").read_text())
    usual = {"model_type": "gpt2", "activation_function": "gelu_new", "tie_word_embeddings": True}
    usual |= {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
    for key, expected in usual.items():
        if config.get(key, expected) != expected:
            raise ValueError(f"{folder / 'config.json'}: {key} must be {expected!r}, got {config[key]!r}")
    params = {
        name.removeprefix("transformer."): ok.Tensor(array.astype(np.float32, copy=False)).to(device)
        for name, array in load_file(folder / "model.safetensors").items()
        if not name.endswith((".attn.bias", ".attn.masked_bias", "lm_head.weight"))  # masks, and wte again
    }
    return params, config


def save(params, original, folder):
    from safetensors.numpy import save_file

    folder.mkdir(parents=True, exist_ok=True)
    arrays = {f"transformer.{name}": param.numpy() for name, param in params.items()}
    save_file(arrays, folder / "model.safetensors", metadata={"format": "pt"})
    if not folder.samefile(original):
        for name in ("config.json", "tokenizer.json"):
            shutil.copyfile(original / name, folder / name)


def main(argv=None):
    from tokenizers import Tokenizer
    from tqdm import trange

    parser = argparse.ArgumentParser(description="Fine-tunes GPT-2 on a text file.")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64, help="the tokens in each sequence")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--dropout", type=float, default=0.1, help="the probability, in training only")
    parser.add_argument("--sample", type=int, default=40, help="the tokens to write at the end")
    parser.add_argument("--save", type=Path, help="a folder for the tuned model")
    args = parser.parse_args(argv)
    if not args.text.is_file():
        parser.error(f"there is no file {args.text}")

    folder = find(args.model)
    params, config = load(folder, args.device)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    text = np.array(tokenizer.encode(args.text.read_text(encoding="utf-8")).ids)
    longest = min(config["n_positions"], len(text) - 1)
    if not 0 < args.length <= longest:
        parser.error(f"--length must be from 1 to {longest} for this model and text, got {args.length}")

    optimizer = ok.optim.AdamW(params, lr=args.lr)
    rng = np.random.default_rng(0)
    ok.manual_seed(0)
    for _ in (progress := trange(args.steps, unit="step")):
        starts = rng.integers(len(text) - args.length, size=(args.batch, 1))
        tokens = ok.Tensor(text[starts + np.arange(args.length + 1)]).to(args.device)
        value = train_step(params, config, optimizer, tokens, args.dropout)
        progress.set_postfix(loss=f"{value:.3f}", refresh=False)
    if args.save:
        save(params, folder, args.save)
    print(tokenizer.decode(complete(params, config, text[:8].tolist(), args.sample, rng)))


if __name__ == "__main__":
    main()
