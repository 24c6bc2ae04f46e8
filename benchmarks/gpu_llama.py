"""A Llama in plain PyTorch, with the arithmetic of `transformers`', which a GPU's machine may not have."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Config(NamedTuple):
    """The defaults are SmolLM2-135M's."""

    vocabulary: int = 49152
    width: int = 576
    mlp_width: int = 1536
    layers: int = 30
    heads: int = 9
    key_heads: int = 3


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype)


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(config.width, config.mlp_width, bias=False) for _ in range(2))
        self.down = nn.Linear(config.mlp_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos.unsqueeze(unsqueeze_dim) + torch.cat((-second, first), -1) * sin.unsqueeze(unsqueeze_dim)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.head_width = config.width // config.heads
        self.query, self.out = (nn.Linear(config.width, config.width, bias=False) for _ in range(2))
        shared = config.key_heads * self.head_width
        self.key, self.value = (nn.Linear(config.width, shared, bias=False) for _ in range(2))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = [
            project(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        ]
        q, k = apply_rope(q, cos, sin), apply_rope(k, cos, sin)
        # With `enable_gqa`, float32 has no fused kernel, and each layer would keep all its attention scores.
        k, v = (shared.repeat_interleave(q.shape[1] // k.shape[1], 1) for shared in (k, v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention_norm, self.attention = Norm(config.width), Attention(config)
        self.mlp_norm, self.mlp = Norm(config.width), MLP(config)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin)
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    """Gives the last hidden state. The head is tied to `embedding`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(config.vocabulary, config.width), Norm(config.width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.rates = nn.Buffer(1e5 ** -torch.arange(0, 1, 2 * config.heads / config.width))

    def forward(self, tokens: Tensor) -> Tensor:
        angles = torch.arange(tokens.shape[1], device=tokens.device)[None, :, None] * self.rates.repeat(2)
        x, cos, sin = self.embedding(tokens), angles.cos(), angles.sin()
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.norm(x)
