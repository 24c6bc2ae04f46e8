"""The ops that are timed, each as every library's users would write it."""

from collections.abc import Callable, Mapping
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
DROPPED, GROUPS = 0.1, 32

_WEIGHT, _COS, _SIN = ({"name": name, "kind": "weight"} for name in ("weight", "cos", "sin"))
_USER_SCHEMA = {
    "bias_gelu": {"inputs": ["x", "bias"], "formula": "gelu(x + bias)"},
    "norm_rope": {"inputs": ["x", _WEIGHT, _COS, _SIN], "formula": "rope(rms_norm(x, weight), cos, sin)"},
    "dropout_add_norm": {
        "inputs": ["x", "residual", _WEIGHT],
        "outputs": ["y", "h"],
        "formula": [f"y, h = add_rms_norm(dropout(x, {DROPPED}), residual, weight)"],
    },
    "quantize": {
        "outputs": [{"name": "q", "dtype": "int8"}, {"name": "scale", "dtype": "float32"}],
        "formula": ["scale = max(abs(x)) / 127", "q = x / scale"],
    },
}
USER_OPS = opkiln_tool.load({"schema_version": 1, "package": "user_ops", "ops": _USER_SCHEMA})


class Case(NamedTuple):
    # A letter for each argument. x is a whole array, and w has a value for each column or channel. These have
    # no gradient: t is a class for each row, and h and q are angles for half and for a quarter of a head.
    arguments: str
    op: str
    torch: Function
    jax: Function
    numpy: Function | None = None
    options: Mapping[str, Any] = {}
    layout: str = "rows"  # or "heads", "channels first" or "channels last"
    is_random: bool = False  # then JAX's function also takes a key
    has_gradient: bool = True

    def ours(self, on_tensors: bool = False) -> Function:
        package = USER_OPS if self.op in _USER_SCHEMA else ok
        function = getattr(package.torch if on_tensors else package, self.op)
        return partial(function, **self.options) if self.options else function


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


def _rope(xp: Any, x: Any, cos: Any, sin: Any) -> Any:
    n = cos.shape[-1]
    a, b, rest = x[..., :n], x[..., n : 2 * n], [x[..., 2 * n :]] * (2 * n < x.shape[-1])
    return xp.concatenate([a * cos - b * sin, b * cos + a * sin, *rest], -1)


def _interleaved_rope(xp: Any, x: Any, cos: Any, sin: Any) -> Any:
    a, b = x[..., ::2], x[..., 1::2]
    return xp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)


def _glu(silu: Function, gate: Any, up: Any) -> Any:
    return silu(gate) * up


def _jax_dropout(x: Any, key: Any) -> Any:
    return jnp.where(jax.random.bernoulli(key, 1 - DROPPED, x.shape), x / (1 - DROPPED), 0)


def _jax_group_norm(axis: int, x: Any, weight: Any, bias: Any) -> Any:
    """JAX has no strides, so its array has the channels on `axis`."""
    wide = x.astype(jnp.float32).reshape(*x.shape[:axis], GROUPS, -1, *x.shape[axis + 1 :])
    within = tuple(other for other in range(1, 5) if other != axis)
    centred = wide - wide.mean(within, keepdims=True)
    normed = centred * jax.lax.rsqrt((centred * centred).mean(within, keepdims=True) + 1e-5)
    channels = (-1, *[1] * (3 - axis))
    return (normed.reshape(x.shape) * weight.reshape(channels) + bias.reshape(channels)).astype(x.dtype)


def _group_norm(layout: str, axis: int) -> Case:
    def in_torch(x: Any, weight: Any, bias: Any) -> Any:
        return F.group_norm(x, GROUPS, weight, bias)

    in_jax = partial(_jax_group_norm, axis)
    return Case("xww", "group_norm", in_torch, in_jax, options={"groups": GROUPS}, layout=layout)


def _torch_quantize(x: Any) -> Any:
    scale = x.abs().amax(-1).float() / 127
    return (x / scale[:, None]).round().clamp(-128, 127).to(torch.int8), scale


def _jax_quantize(x: Any) -> Any:
    scale = abs(x).max(-1).astype(jnp.float32) / 127
    return (x / scale[:, None]).round().clip(-128, 127).astype(jnp.int8), scale


ACTIVATIONS = {
    "relu": Case("x", "relu", torch.relu, jax.nn.relu, lambda x: np.maximum(x, 0)),
    "sigmoid": Case("x", "sigmoid", torch.sigmoid, jax.nn.sigmoid, special.expit),
    "tanh": Case("x", "tanh", torch.tanh, jnp.tanh, np.tanh),
    "gelu": Case("x", "gelu", F.gelu, partial(jax.nn.gelu, approximate=False), _gelu),
    "gelu_tanh": Case(
        "x",
        "gelu",
        lambda x: F.gelu(x, approximate="tanh"),
        jax.nn.gelu,
        lambda x: 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x))),
        options={"approximate": "tanh"},
    ),
    "silu": Case("x", "silu", NN.silu, jax.nn.silu, lambda x: x / (1 + np.exp(-x))),
    "mish": Case("x", "mish", NN.mish, jax.nn.mish, lambda x: x * np.tanh(_softplus(x))),
    "softplus": Case("x", "softplus", F.softplus, jax.nn.softplus, _softplus),
    "leaky_relu": Case(
        "x", "leaky_relu", NN.leaky_relu, jax.nn.leaky_relu, lambda x: np.maximum(x, 0.01 * x)
    ),
    "elu": Case("x", "elu", NN.elu, jax.nn.elu, _elu),
    "celu": Case("x", "celu", torch.celu, jax.nn.celu, _elu),
    "selu": Case("x", "selu", torch.selu, jax.nn.selu, lambda x: 1.0507009873 * _elu(x, 1.6732632423)),
    "prelu": Case(
        "xw",
        "prelu",
        F.prelu,
        lambda x, w: jnp.where(x >= 0, x, w * x),
        lambda x, w: np.where(x >= 0, x, w * x),
    ),
    "log_sigmoid": Case("x", "log_sigmoid", F.logsigmoid, jax.nn.log_sigmoid, lambda x: -_softplus(-x)),
    "softsign": Case("x", "softsign", F.softsign, jax.nn.soft_sign, lambda x: x / (1 + abs(x))),
    "hardswish": Case(
        "x", "hardswish", NN.hardswish, jax.nn.hard_swish, lambda x: x * np.clip(x + 3, 0, 6) / 6
    ),
    "hardsigmoid": Case(
        "x", "hardsigmoid", NN.hardsigmoid, jax.nn.hard_sigmoid, lambda x: np.clip(x + 3, 0, 6) / 6
    ),
    "relu6": Case("x", "relu6", NN.relu6, jax.nn.relu6, lambda x: np.clip(x, 0, 6)),
}

CASES = ACTIVATIONS | {
    "swiglu": Case(
        "xx",
        "swiglu",
        lambda gate, up: F.silu(gate) * up,
        lambda gate, up: jax.nn.silu(gate) * up,
        lambda gate, up: gate / (1 + np.exp(-gate)) * up,
    ),
    "geglu": Case(
        "xx",
        "geglu",
        lambda gate, up: F.gelu(gate) * up,
        lambda gate, up: jax.nn.gelu(gate, approximate=False) * up,
        lambda gate, up: _gelu(gate) * up,
    ),
    "bias_gelu": Case(
        "xw",
        "bias_gelu",
        lambda x, bias: F.gelu(x + bias),
        lambda x, bias: jax.nn.gelu(x + bias, approximate=False),
        lambda x, bias: _gelu(x + bias),
    ),
    "softmax": Case("x", "softmax", lambda x: x.softmax(-1), jax.nn.softmax, _softmax),
    "log_softmax": Case("x", "log_softmax", lambda x: x.log_softmax(-1), jax.nn.log_softmax, _log_softmax),
    "layer_norm": Case(
        "xww",
        "layer_norm",
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        partial(_layer_norm, jnp),
        partial(_layer_norm, np),
    ),
    "rms_norm": Case("xw", "rms_norm", _torch_rms_norm, partial(_rms_norm, jnp), partial(_rms_norm, np)),
    "add_rms_norm": Case(
        "xxw",
        "add_rms_norm",
        *map(_add_then, [_torch_rms_norm, partial(_rms_norm, jnp), partial(_rms_norm, np)]),
    ),
    "cross_entropy": Case(
        "xt",
        "cross_entropy",
        F.cross_entropy,
        _jax_cross_entropy,
        lambda x, target: -_log_softmax(x)[np.arange(len(x)), target].mean(),
    ),
    "rope": Case("xhh", "rope", partial(_rope, torch), partial(_rope, jnp), layout="heads"),
    "rope_interleaved": Case(
        "xhh",
        "rope",
        partial(_interleaved_rope, torch),
        partial(_interleaved_rope, jnp),
        options={"interleaved": True},
        layout="heads",
    ),
    "rope_partial": Case("xqq", "rope", partial(_rope, torch), partial(_rope, jnp), layout="heads"),
    "norm_rope": Case(
        "xwhh",
        "norm_rope",
        lambda x, weight, cos, sin: _rope(torch, _torch_rms_norm(x, weight), cos, sin),
        lambda x, weight, cos, sin: _rope(jnp, _rms_norm(jnp, x, weight), cos, sin),
        layout="heads",
    ),
    "packed_glu": Case(
        "x",
        "packed_glu",
        lambda x: _glu(F.silu, *x.chunk(2, -1)),
        lambda x: _glu(jax.nn.silu, *jnp.split(x, 2, -1)),
    ),
    "dropout": Case(
        "x", "dropout", partial(F.dropout, p=DROPPED), _jax_dropout, options={"p": DROPPED}, is_random=True
    ),
    "dropout_add_norm": Case(
        "xxw",
        "dropout_add_norm",
        lambda x, *others: _add_then(_torch_rms_norm)(F.dropout(x, DROPPED), *others),
        lambda x, residual, weight, key: _add_then(partial(_rms_norm, jnp))(
            _jax_dropout(x, key), residual, weight
        ),
        is_random=True,
    ),
    "group_norm": _group_norm("channels first", 1),
    "group_norm_channels_last": _group_norm("channels last", 3),
    "quantize": Case("x", "quantize", _torch_quantize, _jax_quantize, has_gradient=False),
}
