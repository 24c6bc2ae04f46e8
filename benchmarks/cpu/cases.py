"""The ops that are timed, each as every library's users would write it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from scipy import special

import opkiln as ok
import opkiln_tool

Function = Callable[..., Any]
NN = torch._C._nn  # what torch.nn.functional wraps in Python

USER_OPS = opkiln_tool.load(
    {
        "schema_version": 1,
        "package": "user_ops",
        "ops": {"bias_gelu": {"inputs": ["x", "bias"], "formula": "gelu(x + bias)"}},
    }
)


class Case(NamedTuple):
    # A letter for each argument: x is a whole array, w a value for each column, t a class for each row.
    arguments: str
    ours: Function
    torch: Function
    jax: Function
    numpy: Function


def _softmax(x: Any) -> Any:
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def _log_softmax(x: Any) -> Any:
    z = x - x.max(-1, keepdims=True)
    return z - np.log(np.exp(z).sum(-1, keepdims=True))


def _gelu(x: Any) -> Any:
    return x * special.ndtr(x)


def _softplus(x: Any) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def _elu(x: Any, alpha: float = 1.0) -> Any:
    return np.where(x > 0, x, alpha * np.expm1(x))


def _layer_norm(xp: Any, x: Any, weight: Any, bias: Any) -> Any:
    wide = x.astype(xp.float32, copy=False)
    centred = wide - wide.mean(-1, keepdims=True)
    return _rms_norm(xp, centred, weight, 1e-5).astype(x.dtype, copy=False) + bias


def _rms_norm(xp: Any, x: Any, weight: Any, eps: float = 1e-6) -> Any:
    wide = x.astype(xp.float32, copy=False)
    scale = 1 / xp.sqrt((wide * wide).mean(-1, keepdims=True) + eps)
    return (wide * scale * weight).astype(x.dtype, copy=False)


def _add_then(norm: Function) -> Function:
    return lambda x, residual, weight: (norm(total := x + residual, weight), total)


def _torch_rms_norm(x: Any, weight: Any) -> Any:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def _jax_cross_entropy(x: Any, target: Any) -> Any:
    picked = jnp.take_along_axis(x, target[:, None], -1)[:, 0]
    return (jax.nn.logsumexp(x.astype(jnp.float32), -1) - picked).mean().astype(x.dtype)


ACTIVATIONS = {
    "relu": Case("x", ok.relu, torch.relu, jax.nn.relu, lambda x: np.maximum(x, 0)),
    "sigmoid": Case("x", ok.sigmoid, torch.sigmoid, jax.nn.sigmoid, special.expit),
    "tanh": Case("x", ok.tanh, torch.tanh, jnp.tanh, np.tanh),
    "gelu": Case("x", ok.gelu, F.gelu, partial(jax.nn.gelu, approximate=False), _gelu),
    "gelu_tanh": Case(
        "x",
        lambda x: ok.gelu(x, "tanh"),
        lambda x: F.gelu(x, approximate="tanh"),
        jax.nn.gelu,
        lambda x: 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x))),
    ),
    "silu": Case("x", ok.silu, NN.silu, jax.nn.silu, lambda x: x / (1 + np.exp(-x))),
    "mish": Case("x", ok.mish, NN.mish, jax.nn.mish, lambda x: x * np.tanh(_softplus(x))),
    "softplus": Case("x", ok.softplus, F.softplus, jax.nn.softplus, _softplus),
    "leaky_relu": Case(
        "x", ok.leaky_relu, NN.leaky_relu, jax.nn.leaky_relu, lambda x: np.maximum(x, 0.01 * x)
    ),
    "elu": Case("x", ok.elu, NN.elu, jax.nn.elu, _elu),
    "celu": Case("x", ok.celu, torch.celu, jax.nn.celu, _elu),
    "selu": Case("x", ok.selu, torch.selu, jax.nn.selu, lambda x: 1.0507009873 * _elu(x, 1.6732632423)),
    "prelu": Case(
        "xw",
        ok.prelu,
        F.prelu,
        lambda x, w: jnp.where(x >= 0, x, w * x),
        lambda x, w: np.where(x >= 0, x, w * x),
    ),
    "log_sigmoid": Case("x", ok.log_sigmoid, F.logsigmoid, jax.nn.log_sigmoid, lambda x: -_softplus(-x)),
    "softsign": Case("x", ok.softsign, F.softsign, jax.nn.soft_sign, lambda x: x / (1 + abs(x))),
    "hardswish": Case(
        "x", ok.hardswish, NN.hardswish, jax.nn.hard_swish, lambda x: x * np.clip(x + 3, 0, 6) / 6
    ),
    "hardsigmoid": Case(
        "x", ok.hardsigmoid, NN.hardsigmoid, jax.nn.hard_sigmoid, lambda x: np.clip(x + 3, 0, 6) / 6
    ),
    "relu6": Case("x", ok.relu6, NN.relu6, jax.nn.relu6, lambda x: np.clip(x, 0, 6)),
}

CASES = ACTIVATIONS | {
    "swiglu": Case(
        "xx",
        ok.swiglu,
        lambda gate, up: F.silu(gate) * up,
        lambda gate, up: jax.nn.silu(gate) * up,
        lambda gate, up: gate / (1 + np.exp(-gate)) * up,
    ),
    "geglu": Case(
        "xx",
        ok.geglu,
        lambda gate, up: F.gelu(gate) * up,
        lambda gate, up: jax.nn.gelu(gate, approximate=False) * up,
        lambda gate, up: _gelu(gate) * up,
    ),
    "bias_gelu": Case(
        "xw",
        USER_OPS.bias_gelu,
        lambda x, bias: F.gelu(x + bias),
        lambda x, bias: jax.nn.gelu(x + bias, approximate=False),
        lambda x, bias: _gelu(x + bias),
    ),
    "softmax": Case("x", ok.softmax, lambda x: x.softmax(-1), jax.nn.softmax, _softmax),
    "log_softmax": Case("x", ok.log_softmax, lambda x: x.log_softmax(-1), jax.nn.log_softmax, _log_softmax),
    "layer_norm": Case(
        "xww",
        ok.layer_norm,
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        partial(_layer_norm, jnp),
        partial(_layer_norm, np),
    ),
    "rms_norm": Case("xw", ok.rms_norm, _torch_rms_norm, partial(_rms_norm, jnp), partial(_rms_norm, np)),
    "add_rms_norm": Case(
        "xxw",
        ok.add_rms_norm,
        *map(_add_then, [_torch_rms_norm, partial(_rms_norm, jnp), partial(_rms_norm, np)]),
    ),
    "cross_entropy": Case(
        "xt",
        ok.cross_entropy,
        F.cross_entropy,
        _jax_cross_entropy,
        lambda x, target: -_log_softmax(x)[np.arange(len(x)), target].mean(),
    ),
}
