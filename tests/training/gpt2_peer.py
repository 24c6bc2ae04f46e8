"""Compares examples/gpt2.py with `transformers` on PyTorch."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

import opkiln as ok
from devices import host

_spec = importlib.util.spec_from_file_location("gpt2", Path(__file__).parents[2] / "examples" / "gpt2.py")
gpt2 = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(gpt2)


def relative_error(got, expected):
    """The largest difference, over the largest expected value."""
    expected = expected.detach().numpy()
    return float(np.abs(host(got) - expected).max() / np.abs(expected).max())


class Pair:
    """The model in a folder, loaded by both."""

    def __init__(self, folder, device):
        self.torch = pytest.importorskip("torch")
        transformers = pytest.importorskip("transformers")
        self.peer = transformers.GPT2LMHeadModel.from_pretrained(folder).eval()  # no dropout
        self.params, self.config = gpt2.load(folder, device)
        self.device = device

    def errors(self, tokens):
        """Of the logits, the loss and each param's gradient, by name."""
        ours, theirs = self._tokens(tokens)
        logits, loss, expected = self.peer_results(theirs)
        value, grads = ok.value_and_grad(gpt2.loss)(self.params, self.config, ours)
        assert grads.keys() == expected.keys()
        return {
            "logits": relative_error(gpt2.logits(self.params, self.config, ours), logits),
            "loss": relative_error(value, loss),
            **{name: relative_error(grads[name], expected[name]) for name in grads},
        }

    def peer_results(self, tokens):
        """Logits, loss and gradients in the peer's dtype. With `labels=` the loss would be in float32."""
        self.peer.zero_grad()
        logits = self.peer(tokens).logits
        loss = self.torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        return logits, loss, {name: p.grad.clone() for name, p in self.peer.transformer.named_parameters()}

    def losses(self, batches, lr):
        """Ours and theirs, at each step of AdamW."""
        optimizer = ok.optim.AdamW(self.params, lr=lr)
        peer_optimizer = self.torch.optim.AdamW(self.peer.parameters(), lr=lr)
        pairs = []
        for ours, theirs in map(self._tokens, batches):
            peer_optimizer.zero_grad()
            expected = self.peer(theirs, labels=theirs).loss
            expected.backward()
            peer_optimizer.step()
            pairs.append((gpt2.train_step(self.params, self.config, optimizer, ours).item(), expected.item()))
        return np.transpose(pairs)

    def _tokens(self, tokens):
        return ok.Tensor(tokens).to(self.device), self.torch.from_numpy(tokens)
