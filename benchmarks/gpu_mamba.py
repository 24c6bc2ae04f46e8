"""A Mamba in plain PyTorch. Its functions take the arguments of `transformers`', so `patch` finds them."""

import torch
import torch.nn.functional as F
from gpu_llama import Config, Norm
from torch import Tensor, nn

TAPS, STATE = 4, 16


def causal_conv1d_fn(hidden_states: Tensor, weight: Tensor, bias: Tensor, activation: str) -> Tensor:
    padded = F.pad(hidden_states, (weight.shape[1] - 1, 0))
    y: Tensor = getattr(F, activation)(F.conv1d(padded, weight[:, None], bias, groups=len(weight)))
    return y


def mamba_selective_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    z: Tensor,
    delta_bias: Tensor,
    delta_softplus: bool = True,
    return_last_state: bool = True,
) -> tuple[Tensor, Tensor]:
    """Time is the last dim."""
    dt = F.softplus(dt + delta_bias[:, None])
    state, ys = A.new_zeros(()), []
    for x, step, b, c in zip(*(part.unbind(-1) for part in (hidden_states, dt, B, C)), strict=True):
        state = (step[..., None] * A).exp() * state + (step * x)[..., None] * b[:, None]
        ys.append((state * c[:, None]).sum(-1) + D * x)
    return torch.stack(ys, -1) * F.silu(z), state


class Mixer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        channels, self.rank = 2 * width, width // 16
        self.widen, self.narrow = nn.Linear(width, 2 * channels, False), nn.Linear(channels, width, False)
        self.select = nn.Linear(channels, self.rank + 2 * STATE, False)
        self.step = nn.Linear(self.rank, channels, False)
        self.taps, self.bias = (
            nn.Parameter(torch.randn(channels, TAPS) / 2),
            nn.Parameter(torch.zeros(channels)),
        )
        self.log_rates = nn.Parameter(torch.arange(1.0, STATE + 1).log().repeat(channels, 1))
        self.skip, self.step_bias = (
            nn.Parameter(torch.ones(channels)),
            nn.Parameter(torch.full([channels], -3.0)),
        )

    def forward(self, x: Tensor) -> Tensor:
        x, gate = self.widen(x).mT.chunk(2, 1)
        x = causal_conv1d_fn(x, self.taps, self.bias, "silu")
        dt, B, C = self.select(x.mT).split([self.rank, STATE, STATE], -1)
        A = -self.log_rates.exp()
        y, _ = mamba_selective_scan(x, self.step(dt).mT, A, B.mT, C.mT, self.skip, gate, self.step_bias)
        result: Tensor = self.narrow(y.mT)
        return result


class Mamba(nn.Module):
    """Gives the last hidden state. The head is tied to `embedding`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(config.vocabulary, config.width), Norm(config.width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        layers = (nn.Sequential(Norm(config.width), Mixer(config.width)) for _ in range(config.layers))
        self.layers = nn.ModuleList(layers)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = x + layer(x)
        return self.norm(x)
