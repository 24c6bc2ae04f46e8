"""examples/gpt2.py trains on CUDA, with no package but CuPy."""

import numpy as np
from gpt2_peer import gpt2

import opkiln as ok

WORDS, POSITIONS, WIDTH = 11, 8, 16
CONFIG = {"n_layer": 1, "n_head": 2, "n_positions": POSITIONS, "layer_norm_epsilon": 1e-5}
WEIGHTS = {
    **dict.fromkeys(["h.0.ln_1", "h.0.ln_2", "ln_f"], (WIDTH,)),
    "h.0.attn.c_attn": (WIDTH, 3 * WIDTH),
    "h.0.attn.c_proj": (WIDTH, WIDTH),
    "h.0.mlp.c_fc": (WIDTH, 4 * WIDTH),
    "h.0.mlp.c_proj": (4 * WIDTH, WIDTH),
}


def train(device):
    """The loss before and after one step."""
    random = np.random.default_rng(0)
    shapes = {"wte.weight": (WORDS, WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    for name, shape in WEIGHTS.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    params = {name: ok.Tensor(np.float32(random.normal(0, 0.3, s))).to(device) for name, s in shapes.items()}
    tokens = ok.Tensor(random.integers(WORDS, size=(2, 7))).to(device)
    before = gpt2.train_step(params, CONFIG, ok.optim.AdamW(params, lr=0.01), tokens)
    assert before.device.startswith(device)
    return before.item(), gpt2.loss(params, CONFIG, tokens).item()


def test_a_step_on_cuda_lowers_the_loss_as_on_the_cpu(cuda):
    before, after = train("cuda")
    assert after < before - 0.05
    np.testing.assert_allclose((before, after), train("cpu"), rtol=1e-4)
