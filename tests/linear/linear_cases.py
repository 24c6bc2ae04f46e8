"""Ops over `linear`, each with the same maths in plain PyTorch."""

from functools import cache

import pytest

import opkiln as ok
from opkiln_runtime.core.ops import chunks
from opkiln_tool import load

torch = pytest.importorskip("torch")
F = torch.nn.functional

SCHEMA = """
schema_version: 1
package: heads
ops:
  policy_loss:
    inputs: [hidden, weight, {name: target, kind: index}, {name: advantage, kind: row}]
    loss: {ignore: target < 0}
    formula: -advantage * pick(log_softmax(linear(hidden, weight)), target)
  distil:
    inputs: [h, w, teacher_h, teacher_w, shift]
    loss: true
    formula: kl_divergence(linear(h, w) + shift, linear(teacher_h, teacher_w))
  best:
    inputs: [h, w]
    params: {n: 5}
    outputs: [total, {name: top, dtype: int64}]
    formula:
      - total = sum(linear(h, w)[:n] ** 2)
      - top = argmax(linear(h, w))
  top_k_loss:
    inputs: [h, w, {name: words, kind: indices}, probs]
    loss: {ignore: words < 0}
    formula: -probs * gather(log_softmax(linear(h, w)), words)
"""
BATCH, TOKENS, WIDTH, CLASSES = 2, 7, 6, 37


@cache
def user():
    return load(SCHEMA)


def use_small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_GOOD_ROWS", {True: 4, False: 4})
    monkeypatch.setattr(chunks, "_LEAST_BYTES", 0)


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64).to(
        dtype
    )


def targets(ignored=True):
    target = torch.arange(BATCH * TOKENS).reshape(BATCH, TOKENS) * 5 % CLASSES
    return target.masked_fill(target % 3 == 1, -100) if ignored else target


def head(dtype=torch.float64):
    return [normal(BATCH, TOKENS, WIDTH, dtype=dtype), normal(CLASSES, WIDTH, dtype=dtype)]


def cross_entropy(h, w, target, bias=None, softcap=0.0, **options):
    logits = F.linear(h, w, bias)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    losses = F.cross_entropy(logits.reshape(-1, len(w)), target.reshape(-1), **options)
    return losses.reshape(target.shape) if losses.ndim else losses


def log_probs(h, w, target, temperature):
    log_p = (h @ w.T / temperature).log_softmax(-1)
    return log_p.gather(-1, target[..., None])[..., 0], -(log_p.exp() * log_p).sum(-1)


def policy_loss(h, w, target, advantage):
    return (advantage * cross_entropy(h, w, target, reduction="none")).sum() / (target >= 0).sum()


def distil(h, w, teacher_h, teacher_w, shift):
    log_q, log_p = (h @ w.T + shift).log_softmax(-1), (teacher_h @ teacher_w.T).log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1).mean()


def best(h, w, n):
    return (h @ w.T)[..., :n].square().sum(-1), (h @ w.T).argmax(-1)


def top_words():
    """One row has none, another has some, and the rest repeat one."""
    words = targets()[..., None] * torch.tensor([1, 2, 1]) % CLASSES
    words[0, 2], words[1, 3, 1:] = -100, -100
    return words


def top_k_loss(h, w, words, probs, reduction="mean"):
    losses = -probs * (h @ w.T).log_softmax(-1).gather(-1, words.clamp(min=0)) * (words >= 0)
    return losses if reduction == "none" else losses.sum() / (words >= 0).sum()


def _case(name, peer, inputs, label="", **options):
    return pytest.param(name, peer, inputs, options, id=f"{name} {label}".strip())


_LOSS, _BIAS = "linear_cross_entropy", normal(CLASSES)
every_case = pytest.mark.parametrize(
    ("name", "peer", "inputs", "options"),
    [
        _case(_LOSS, cross_entropy, [*head(), targets(), _BIAS], softcap=2.0, label_smoothing=0.1),
        _case(_LOSS, cross_entropy, [*head(), targets(), _BIAS], "sum", reduction="sum"),
        _case(_LOSS, cross_entropy, [*head(), targets(), _BIAS], "none", reduction="none"),
        _case(_LOSS, cross_entropy, [normal(WIDTH), head()[1], torch.tensor(3), _BIAS], "of one row"),
        _case("linear_log_probs", log_probs, [*head(), targets(False)], temperature=0.7),
        _case("policy_loss", policy_loss, [*head(), targets(), normal(BATCH, TOKENS)]),
        # The teacher's rows and the shift are each broadcast along one leading axis.
        _case("distil", distil, [*head(), normal(TOKENS, 3), normal(CLASSES, 3), normal(BATCH, 1, CLASSES)]),
        _case("best", best, head(), n=4),
        _case("top_k_loss", top_k_loss, [*head(), top_words(), normal(BATCH, TOKENS, 3)]),
        _case(
            "top_k_loss",
            top_k_loss,
            [*head(), top_words(), normal(BATCH, TOKENS, 3)],
            "none",
            reduction="none",
        ),
    ],
)


def package_of(name):
    return ok if hasattr(ok, name) else user()


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def with_gradients(function, inputs, **options):
    """The results, and the gradients of the sum of their sines."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    results = as_tuple(function(*inputs, **options))
    total = sum(result.sin().sum() for result in results if result.is_floating_point())
    return results, torch.autograd.grad(total, [x for x in inputs if x.requires_grad])
