"""The recurrences of recurrences.yaml: their inputs, one step for JAX or PyTorch, and other code for them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from transformers.models.mamba import modeling_mamba
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_next import modeling_qwen3_next

Function = Callable[..., Any]
CHUNK = 64  # of the chunked algorithms in transformers


class Input(NamedTuple):
    shape: tuple[int, ...]  # after the batch and time, if it has those
    values: Function = np.asarray  # of standard normal noise
    has_time: bool = True


class Peer(NamedTuple):
    function: Function
    is_time_last: bool = False  # in its inputs and its result
    is_compiled: bool = False
    is_slow: bool = False  # it takes seconds, and is not warmed up


class Case(NamedTuple):
    title: str
    inputs: Sequence[Input]
    state: tuple[int, ...]
    step: Function  # of jax.numpy or torch, the state and the inputs; gives the new state and the result
    peers: Mapping[str, Peer]  # in PyTorch
    batch: tuple[int, ...] = ()


def unit(noise: np.ndarray) -> np.ndarray:
    return noise / np.linalg.norm(noise, axis=-1, keepdims=True)


def step_size(noise: np.ndarray) -> np.ndarray:
    return np.exp(noise / 2 - 3)


def log_decay(noise: np.ndarray) -> np.ndarray:
    return -step_size(noise)


def rate(noise: np.ndarray) -> np.ndarray:
    return -np.exp(noise / 2)


def gate(noise: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-noise))


def sigmoid(xp: Any, x: Any) -> Any:
    return torch.sigmoid(x) if xp is torch else 1 / (1 + xp.exp(-x))


def read(xp: Any, s: Any, key: Any) -> Any:
    return (key[..., None, :] @ s)[..., 0, :] if xp is torch else xp.einsum("...kv,...k->...v", s, key)


def outer(xp: Any, a: Any, b: Any) -> Any:
    """JAX differentiates an einsum into faster code than a broadcast, and PyTorch calls one more slowly."""
    return a[..., None] * b[..., None, :] if xp is torch else xp.einsum("...k,...v->...kv", a, b)


def mamba(xp: Any, h: Any, x: Any, dt: Any, A: Any, B: Any, C: Any) -> tuple[Any, Any]:
    h = xp.exp(dt[..., None] * A) * h + outer(xp, dt * x, B)
    return h, h @ C


def gated_delta(xp: Any, s: Any, q: Any, k: Any, v: Any, g: Any, beta: Any) -> tuple[Any, Any]:
    s = s * xp.exp(g)[:, None, None]
    s = s + outer(xp, k, beta[:, None] * (v - read(xp, s, k)))
    return s, read(xp, s, q) * q.shape[-1] ** -0.5


def mamba2(xp: Any, h: Any, x: Any, dt: Any, A: Any, B: Any, C: Any) -> tuple[Any, Any]:
    h = xp.exp(dt * A)[:, None, None] * h + outer(xp, dt[:, None] * x, B)
    return h, h @ C


def rwkv7(xp: Any, s: Any, r: Any, w: Any, k: Any, v: Any, a: Any, b: Any) -> tuple[Any, Any]:
    s = s * xp.exp(w)[..., None] + outer(xp, b, read(xp, s, a)) + outer(xp, k, v)
    return s, read(xp, s, r)


def min_gru(xp: Any, h: Any, z: Any, candidate: Any) -> tuple[Any, Any]:
    h = h + sigmoid(xp, z) * (candidate - h)
    return h, h


def short_filter(xp: Any, window: Any, x: Any, weight: Any) -> tuple[Any, Any]:
    window = xp.concatenate([window[..., 1:], x[..., None]], -1)
    y = (window * weight).sum(-1)
    return window, y * sigmoid(xp, y)


def looped_mamba(x: Any, dt: Any, A: Any, B: Any, C: Any) -> torch.Tensor:
    return modeling_mamba.mamba_selective_scan(x[None], dt[None], A, B[None], C[None]).squeeze(0)


def chunked_delta(*inputs: torch.Tensor) -> torch.Tensor:
    batch = [tensor[None] for tensor in inputs]
    return modeling_qwen3_next.torch_chunk_gated_delta_rule(*batch, chunk_size=CHUNK)[0].squeeze(0)


def chunked_mamba2(x: Any, dt: Any, A: Any, B: Any, C: Any) -> torch.Tensor:
    y = modeling_mamba2.mamba2_chunk_scan(x[None], dt[None], A, B[None, :, None], C[None, :, None], CHUNK)
    return y.squeeze(0).to(x.dtype)


def conv(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    channels, taps = weight.shape
    return F.silu(F.conv1d(x, weight[:, None], padding=taps - 1, groups=channels)[..., : x.shape[-1]])


CASES = {
    "mamba": Case(
        "Mamba, 1536 channels x 16",
        [Input((1536,)), Input((1536,), step_size), Input((1536, 16), rate, False), *[Input((16,))] * 2],
        (1536, 16),
        mamba,
        {"`transformers`": Peer(looped_mamba, is_time_last=True, is_slow=True)},
    ),
    "gated_delta": Case(
        "gated delta, 16 heads x 128 x 128",
        [*[Input((16, 128), unit)] * 2, Input((16, 128)), Input((16,), log_decay), Input((16,), gate)],
        (16, 128, 128),
        gated_delta,
        {"`transformers`": Peer(chunked_delta)},
    ),
    "mamba2": Case(
        "Mamba-2, 24 heads x 64 x 128",
        [Input((24, 64)), Input((24,), step_size), Input((24,), rate, False), *[Input((128,))] * 2],
        (24, 64, 128),
        mamba2,
        {"`transformers`": Peer(chunked_mamba2)},
    ),
    "rwkv7": Case(
        "RWKV-7, 12 heads x 64 x 64",
        [
            Input((12, 64), values)
            for values in (unit, log_decay, unit, np.asarray, unit, lambda x: unit(x) / 4)
        ],
        (12, 64, 64),
        rwkv7,
        {},
    ),
    "min_gru": Case("minGRU, 8 x 1024", [Input((1024,))] * 2, (1024,), min_gru, {}, batch=(8,)),
    "short_filter": Case(
        "causal convolution with SiLU, 4 taps x 6144",
        [Input((6144,)), Input((6144, 4), has_time=False)],
        (6144, 4),
        short_filter,
        {
            "`F.conv1d`": Peer(conv, is_time_last=True),
            "`F.conv1d`, compiled": Peer(conv, is_time_last=True, is_compiled=True),
        },
    ),
}
