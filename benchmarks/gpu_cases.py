"""The ops that gpu.py times, as a user of PyTorch and a user of plain CuPy would write them."""

import math
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import cupy as cp
import numpy as np

import opkiln as ok

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
DROP_RATE = 0.1
STEPS = 512  # of a sequence

Drawn = tuple[tuple[int, ...], Callable[[Any], Any]]  # an input's shape, and its values for normal noise


class Case(NamedTuple):
    """`value` and `gradients` are the op in plain CuPy. The second takes the inputs and then `grad`."""

    # A letter for each: x is a matrix, w a row of weights and c a weight for each channel. With no gradient,
    # t is a class for each row, and a holds half a head's sines or cosines for each row.
    inputs: str
    torch: Callable[..., Any]  # of torch.nn.functional and the inputs
    value: Callable[..., Any]
    gradients: Callable[..., Sequence[Any]]
    ours: Callable[..., Any] | None = None  # of the package and the inputs, if not the case's namesake
    backward_moves: int | None = None  # matrices, if not each one's input, its gradient and `grad`
    drops: float = 0.0  # the chance that an element is 0 instead of what `value` or `gradients` gives
    sequences: Callable[[tuple[int, int], int], list[Drawn]] | None = None  # of (batch, steps) and the width


def unit(width: int) -> int:
    """The length of a head, or the number of channels, in a row of that width."""
    return math.gcd(width, 128)


def sigmoid(x: Any) -> Any:
    return 1 / (1 + cp.exp(-x))


def softplus(x: Any) -> Any:
    return cp.logaddexp(x, 0)


def ndtr(x: Any) -> Any:
    return import_module("cupyx.scipy.special").ndtr(x)


def gelu_slope(x: Any) -> Any:
    return ndtr(x) + x * cp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def gelu_argument(x: Any) -> Any:
    return math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)


def gelu_tanh_slope(x: Any) -> Any:
    s = sigmoid(gelu_argument(x))
    return s + x * s * (1 - s) * math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * x * x)


def silu_slope(x: Any) -> Any:
    return (s := sigmoid(x)) * (1 + x * (1 - s))


def softmax(x: Any) -> Any:
    return (e := cp.exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)


def logsumexp(x: Any) -> Any:
    return (top := x.max(-1, keepdims=True)) + cp.log(cp.exp(x - top).sum(-1, keepdims=True))


def mean(x: Any) -> Any:
    return x.mean(-1, keepdims=True)


def norm(x: Any, eps: float) -> Any:
    return x / cp.sqrt(mean(x * x) + eps)


def norm_gradients(x: Any, weight: Any, grad: Any, eps: float) -> tuple[Any, Any]:
    scale = 1 / cp.sqrt(mean(x * x) + eps)
    normed, scaled = x * scale, grad * weight
    return scale * (scaled - normed * mean(scaled * normed)), (grad * normed).sum(0)


def layer_norm_gradients(x: Any, weight: Any, _: Any, grad: Any) -> Sequence[Any]:
    dx, dweight = norm_gradients(x - mean(x), weight, grad, 1e-5)
    return dx - mean(dx), dweight, grad.sum(0)


def add_rms_norm_gradients(x: Any, residual: Any, weight: Any, grad: Any) -> Sequence[Any]:
    dx, dweight = norm_gradients(x + residual, weight, grad, 1e-6)
    return dx, dx, dweight


def activation(name: str, value: Callable[[Any], Any], slope: Callable[[Any], Any], **options: Any) -> Case:
    return Case("x", lambda f, x: getattr(f, name)(x, **options), value, lambda x, grad: [slope(x) * grad])


def elu(name: str, scale: float = 1.0, alpha: float = 1.0) -> Case:
    return activation(
        name,
        lambda x: scale * cp.where(x > 0, x, alpha * cp.expm1(x)),
        lambda x: scale * cp.where(x > 0, 1, alpha * cp.exp(x)),
    )


def gated(name: str, value: Callable[[Any], Any], slope: Callable[[Any], Any]) -> Case:
    return Case(
        "xx",
        lambda f, gate, up: getattr(f, name)(gate) * up,
        lambda gate, up: value(gate) * up,
        lambda gate, up, grad: [slope(gate) * up * grad, value(gate) * grad],
    )


def packed_glu_gradients(x: Any, grad: Any) -> Sequence[Any]:
    gate, up = cp.split(x, 2, -1)
    return [cp.concatenate([silu_slope(gate) * up * grad, gate * sigmoid(gate) * grad], -1)]


def rope(interleaved: bool) -> Case:
    def heads(x: Any) -> Any:
        return x.reshape(x.shape[0], -1, unit(x.shape[1]))

    def turn(library: Any, x: Any, cos: Any, sin: Any) -> Any:
        each, half = heads(x), cos.shape[-1]
        a, b = (each[..., ::2], each[..., 1::2]) if interleaved else (each[..., :half], each[..., half:])
        parts = [a * cos - b * sin, b * cos + a * sin]
        return (library.stack if interleaved else library.concatenate)(parts, -1).reshape(x.shape)

    return Case(
        "xaa",
        lambda f, *inputs: turn(f.torch, *inputs),
        lambda *inputs: turn(cp, *inputs),
        lambda _, cos, sin, grad: [turn(cp, grad, cos, -sin)],
        lambda library, x, cos, sin: library.rope(heads(x), cos, sin, interleaved=interleaved).reshape(
            x.shape
        ),
        backward_moves=2,
    )


def group_norm() -> Case:
    """A row is an image, with its channels first and four of them in a group."""

    def channels(x: Any) -> Any:
        return x.reshape(x.shape[0], unit(x.shape[1]), -1)

    def groups(weight: Any) -> int:
        return max(int(weight.shape[0]) // 4, 1)

    def centred(x: Any, weight: Any) -> Any:
        rows = x.reshape(len(x) * groups(weight), -1)
        return rows - mean(rows)

    def value(x: Any, weight: Any, bias: Any) -> Any:
        normed = channels(norm(centred(x, weight), 1e-5).reshape(x.shape))
        return (normed * weight[:, None] + bias[:, None]).reshape(x.shape)

    def gradients(x: Any, weight: Any, _: Any, grad: Any) -> Sequence[Any]:
        rows, grad = centred(x, weight), channels(grad)
        dx, _ = norm_gradients(rows, 1, (grad * weight[:, None]).reshape(rows.shape), 1e-5)
        dweight = (grad * norm(rows, 1e-5).reshape(grad.shape)).sum((0, 2))
        return (dx - mean(dx)).reshape(x.shape), dweight, grad.sum((0, 2))

    return Case(
        "xcc",
        lambda f, x, w, b: f.group_norm(channels(x), groups(w), w, b).reshape(x.shape),
        value,
        gradients,
        lambda library, x, w, b: library.group_norm(channels(x), w, b, groups=groups(w)).reshape(x.shape),
    )


def recurrence(
    name: str, inputs: str, peer: Callable[..., Any], sequences: Callable[..., list[Drawn]], **options: Any
) -> Case:
    """The matrix's rows are tokens, in sequences. Its definition is the CPU's kernel, in float64."""

    def ours(library: Any, *arrays: Any) -> Any:
        time = {"axis" if library is ok else "dim": 1} if name == "linear_recurrence" else {}
        return getattr(library, name)(*arrays, **options, **time)

    def value(*arrays: Any) -> Any:
        return cp.asarray(ours(ok, *map(cp.asnumpy, arrays)))

    def gradients(*arrays: Any) -> Sequence[Any]:
        *sources, grad = (ok.Tensor(array.get(), requires_grad=True) for array in arrays)
        with ok.GradientTape() as tape:
            result = ours(ok, *sources)
        return [cp.asarray(each.numpy()) for each in tape.gradient(result, sources, grad.numpy())]

    return Case(inputs, peer, value, gradients, ours, sequences=sequences)


def looped_linear(f: Any, x: Any, decay: Any) -> Any:
    states = [0]
    for now, kept in zip(x.unbind(1), decay.unbind(1), strict=True):
        states.append(kept * states[-1] + now)
    return f.torch.stack(states[1:], 1)


def causal_conv(f: Any, x: Any, weight: Any) -> Any:
    return f.silu(f.conv1d(f.pad(x.mT, (weight.shape[1] - 1, 0)), weight[:, None], groups=len(weight))).mT


def looped_mamba(f: Any, x: Any, dt: Any, A: Any, B: Any, C: Any) -> Any:
    """Mamba's, or Mamba-2's, whose heads are a further batch axis."""
    if x.ndim == 4:
        dt, A = dt[..., None], A[:, None, None]
    h, ys = 0, []
    for now, size, b, c in zip(*(part.unbind(1) for part in (x, dt, B, C)), strict=True):
        h = (size[..., None] * A).exp() * h + (size * now)[..., None] * b[..., None, :]
        ys.append((h @ c[..., None]).squeeze(-1))
    return f.torch.stack(ys, 1)


def looped_delta_rule(f: Any, q: Any, k: Any, v: Any, g: Any, beta: Any) -> Any:
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    s, ys = v.new_zeros(k.shape[-1], v.shape[-1]), []
    parts = (part.unsqueeze(-2).unbind(1) for part in (q, k, v, g.exp(), beta[..., None]))
    for query, key, value, decay, rate in zip(*parts, strict=True):
        s = s * decay
        s = s + key.mT @ (rate * (value - key @ s))
        ys.append((query @ s).squeeze(-2))
    return f.torch.stack(ys, 1)


def small(noise: Any) -> Any:
    return np.exp(noise / 2 - 3)


def negative(noise: Any) -> Any:
    return -np.exp(noise / 2)


def mamba_inputs(tokens: tuple[int, int], width: int) -> list[Drawn]:
    x, shared = (*tokens, width), ((*tokens, 16), np.positive)
    return [(x, np.positive), (x, small), ((width, 16), negative), shared, shared]


def mamba2_inputs(tokens: tuple[int, int], width: int) -> list[Drawn]:
    size = math.gcd(width, 64)
    heads, shared = (*tokens, width // size), ((*tokens, 1, 2 * size), np.positive)
    return [((*heads, size), np.positive), (heads, small), (heads[-1:], negative), shared, shared]


def delta_rule_inputs(tokens: tuple[int, int], width: int) -> list[Drawn]:
    heads = (*tokens, width // unit(width))
    qkv = [((*heads, unit(width)), np.positive)] * 3
    return [*qkv, ((*heads, 1), lambda noise: -small(noise)), (heads, lambda noise: np.tanh(abs(noise)))]


CASES = {
    "relu": activation("relu", lambda x: cp.maximum(x, 0), lambda x: x > 0),
    "sigmoid": activation("sigmoid", sigmoid, lambda x: (s := sigmoid(x)) * (1 - s)),
    "tanh": activation("tanh", cp.tanh, lambda x: 1 - cp.square(cp.tanh(x))),
    "silu": activation("silu", lambda x: x * sigmoid(x), silu_slope),
    "mish": activation(
        "mish",
        lambda x: x * cp.tanh(softplus(x)),
        lambda x: (t := cp.tanh(softplus(x))) + x * (1 - t * t) * sigmoid(x),
    ),
    "softplus": activation("softplus", softplus, sigmoid),
    "gelu": activation("gelu", lambda x: x * ndtr(x), gelu_slope),
    "gelu_tanh": activation(
        "gelu", lambda x: x * sigmoid(gelu_argument(x)), gelu_tanh_slope, approximate="tanh"
    )._replace(ours=lambda library, x: library.gelu(x, approximate="tanh")),
    "leaky_relu": activation(
        "leaky_relu", lambda x: cp.maximum(x, 0.01 * x), lambda x: cp.maximum((x > 0).astype(x.dtype), 0.01)
    ),
    "elu": elu("elu"),
    "celu": elu("celu"),
    "selu": elu("selu", SELU_SCALE, SELU_ALPHA),
    "log_sigmoid": activation("logsigmoid", lambda x: -softplus(-x), lambda x: sigmoid(-x)),
    "softsign": activation("softsign", lambda x: x / (1 + abs(x)), lambda x: 1 / cp.square(1 + abs(x))),
    "hardswish": activation(
        "hardswish",
        lambda x: x * cp.clip(x / 6 + 0.5, 0, 1),
        lambda x: cp.where(abs(x) < 3, x / 3 + 0.5, x > 0),
    ),
    "hardsigmoid": activation(
        "hardsigmoid", lambda x: cp.clip(x / 6 + 0.5, 0, 1), lambda x: (abs(x) < 3).astype(x.dtype) / 6
    ),
    "relu6": activation("relu6", lambda x: cp.clip(x, 0, 6), lambda x: (x > 0) & (x < 6)),
    "prelu": Case(
        "xw",
        lambda f, x, w: f.prelu(x, w),
        lambda x, w: cp.where(x >= 0, x, w * x),
        lambda x, w, grad: [cp.where(x >= 0, grad, w * grad), (cp.minimum(x, 0) * grad).sum(0)],
    ),
    "swiglu": gated("silu", lambda x: x * sigmoid(x), silu_slope),
    "geglu": gated("gelu", lambda x: x * ndtr(x), gelu_slope),
    "softmax": Case(
        "x",
        lambda f, x: f.softmax(x, -1),
        softmax,
        lambda x, grad: [(y := softmax(x)) * (grad - (y * grad).sum(-1, keepdims=True))],
    ),
    "log_softmax": Case(
        "x",
        lambda f, x: f.log_softmax(x, -1),
        lambda x: x - logsumexp(x),
        lambda x, grad: [grad - softmax(x) * grad.sum(-1, keepdims=True)],
    ),
    "logsumexp": Case(
        "x",
        lambda _, x: x.logsumexp(-1),
        lambda x: logsumexp(x)[:, 0],
        lambda x, grad: [softmax(x) * grad[:, None]],
    ),
    "layer_norm": Case(
        "xww",
        lambda f, x, w, b: f.layer_norm(x, w.shape, w, b),
        lambda x, w, b: norm(x - mean(x), 1e-5) * w + b,
        layer_norm_gradients,
    ),
    "rms_norm": Case(
        "xw",
        lambda f, x, w: f.rms_norm(x, w.shape, w, 1e-6),
        lambda x, w: norm(x, 1e-6) * w,
        lambda x, w, grad: norm_gradients(x, w, grad, 1e-6),
    ),
    "add_rms_norm": Case(
        "xxw",
        lambda f, x, residual, w: (f.rms_norm(total := x + residual, w.shape, w, 1e-6), total),
        lambda x, residual, w: (norm(total := x + residual, 1e-6) * w, total),
        add_rms_norm_gradients,
        backward_moves=3,  # the sum, `grad`, and one gradient that both inputs could share
    ),
    "cross_entropy": Case(
        "xt",
        lambda f, x, target: f.cross_entropy(x, target),
        lambda x, target: (logsumexp(x)[:, 0] - x[cp.arange(len(x)), target]).mean(),
        lambda x, target, grad: [(softmax(x) - (cp.arange(x.shape[1]) == target[:, None])) * (grad / len(x))],
    ),
    "rope": rope(interleaved=False),
    "rope_interleaved": rope(interleaved=True),
    "packed_glu": Case(
        "x",
        lambda f, x: f.silu((halves := x.chunk(2, -1))[0]) * halves[1],
        lambda x: (halves := cp.split(x, 2, -1))[0] * sigmoid(halves[0]) * halves[1],
        packed_glu_gradients,
    ),
    "dropout": Case(
        "x",
        lambda f, x: f.dropout(x, DROP_RATE),
        lambda x: x / (1 - DROP_RATE),
        lambda _, grad: [grad / (1 - DROP_RATE)],
        lambda library, x: library.dropout(x, DROP_RATE),
        backward_moves=2,
        drops=DROP_RATE,
    ),
    "group_norm": group_norm(),
    "linear_recurrence": recurrence(
        "linear_recurrence",
        "xx",
        looped_linear,
        lambda tokens, width: [((*tokens, width), np.positive), ((*tokens, width), np.tanh)],
    ),
    "causal_conv": recurrence(
        "causal_conv",
        "xw",
        causal_conv,
        lambda tokens, width: [((*tokens, width), np.positive), ((width, 4), np.positive)],
        activation="silu",
    ),
    "selective_scan": recurrence("selective_scan", "xxwxx", looped_mamba, mamba_inputs),
    "mamba2_scan": recurrence("mamba2_scan", "xxwxx", looped_mamba, mamba2_inputs),
    "gated_delta_rule": recurrence(
        "gated_delta_rule", "xxxxx", looped_delta_rule, delta_rule_inputs, normalize=True
    ),
}
