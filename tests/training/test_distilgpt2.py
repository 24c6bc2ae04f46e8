"""The real model, from Hugging Face. Run with `-s` to see the figures."""

import numpy as np
import pytest
from gpt2_peer import Pair, gpt2, relative_error

pytestmark = pytest.mark.slow

TEXT = (
    "A kiln is an oven that turns soft clay into something that lasts. The potter stacks the shelves in the "
    "evening, lights the fire before dawn, and then waits for two days, because a door that is opened too "
    "soon will crack every bowl inside. Nobody knows how the glaze has run until the bricks are cold."
)


@pytest.fixture(scope="module")
def folder():
    pytest.importorskip("huggingface_hub")
    return gpt2.find("distilbert/distilgpt2")


@pytest.fixture(scope="module")
def tokens(folder):
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(str(folder / "tokenizer.json"))
    return np.array(tokenizer.encode(TEXT).ids[:64]).reshape(2, 32)


def test_logits_loss_and_every_gradient_agree_with_transformers(folder, tokens):
    # Our float32 against PyTorch's float64: over 50,257 classes its own float32 gradients miss this limit.
    pair = Pair(folder, "cpu")
    *_, single = pair.peer_results(pair.torch.from_numpy(tokens))
    pair.peer.double()
    errors = pair.errors(tokens)
    logits, loss = errors.pop("logits"), errors.pop("loss")
    theirs = [
        relative_error(single[name].numpy(), p.grad) for name, p in pair.peer.transformer.named_parameters()
    ]
    print(f"logits {logits:.1e}, loss {loss:.1e}, worst gradient {max(errors.values()):.1e}")
    print(f"worst of PyTorch's own gradients in float32 {max(theirs):.1e}")
    assert np.max([logits, loss, *errors.values()]) <= 1e-4


def test_twenty_steps_of_adamw_follow_pytorch(folder, tokens):
    ours, theirs = Pair(folder, "cpu").losses([tokens] * 20, lr=1e-5)
    print(f"loss {ours[0]:.4f} to {ours[-1]:.4f}, worst relative gap {np.abs(ours / theirs - 1).max():.1e}")
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    assert ours[-1] < 0.7 * ours[0]
