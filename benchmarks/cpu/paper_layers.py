"""Ten layers from papers, in plain PyTorch, each with the shapes of its inputs for a batch of n."""

import torch
import torch.nn.functional as F


def dynamic_tanh(x, alpha, weight, bias):
    return torch.tanh(alpha * x) * weight + bias


def snake_beta(x, log_alpha, log_beta):
    alpha, beta = log_alpha[None, :, None].exp(), log_beta[None, :, None].exp()
    return x + torch.sin(x * alpha) ** 2 / (beta + 1e-9)


def xielu(x, alpha_p, alpha_n, beta=0.5, eps=-1e-6):
    positive = F.softplus(alpha_p) * x * x + beta * x
    negative = (beta + F.softplus(alpha_n)) * (torch.expm1(x.clamp(max=eps)) - x) + beta * x
    return torch.where(x > 0, positive, negative)


def poly_norm(x, weight, bias, eps=1e-6):
    def norm(v):
        return v * torch.rsqrt(v.pow(2).mean(-1, keepdim=True) + eps)

    return weight[0] * norm(x**3) + weight[1] * norm(x**2) + weight[2] * norm(x) + bias


def adaptive_layer_norm(x, shift, scale):
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)


def gated_rms_norm(x, gate, weight, eps=1e-6):
    gated = x * F.silu(gate.float())
    return weight * (gated * torch.rsqrt(gated.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def clamped_swiglu(x, alpha=1.702, limit=7.0):
    gate, up = x[..., ::2].clamp(max=limit), x[..., 1::2].clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (up + 1)


def qk_norm_rope(q, weight, cos, sin):
    q = F.rms_norm(q, q.shape[-1:], weight, 1e-6)
    first, second = q.chunk(2, dim=-1)
    return q * cos + torch.cat([-second, first], dim=-1) * sin


def channels_first_norm(x, weight, bias, eps=1e-6):
    centred = x - x.mean(1, keepdim=True)
    normed = centred / torch.sqrt(centred.pow(2).mean(1, keepdim=True) + eps)
    return weight[:, None, None] * normed + bias[:, None, None]


def focal_loss(logits, target, alpha=0.25, gamma=2):
    p = torch.sigmoid(logits)
    wrong = 1 - (p * target + (1 - p) * (1 - target))
    weight = alpha * target + (1 - alpha) * (1 - target)
    return (
        weight * wrong**gamma * F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    ).mean()


FIXED = ("cos", "sin", "target")  # these have no gradient


def layers(tokens: int, width: int):
    """By title: the function, and the shapes of its tensors. The first has 4 * tokens * width elements."""
    x, row = (4, tokens, width), (width,)
    head = min(width, 128)
    heads, channels = (4, width // head, tokens, head), (4, tokens, width // 8, 8)
    return {
        "Dynamic Tanh": (dynamic_tanh, [x, (1,), row, row]),
        "SnakeBeta (BigVGAN)": (snake_beta, [x, (tokens,), (tokens,)]),
        "xIELU (Apertus)": (xielu, [x, (1,), (1,)]),
        "PolyNorm": (poly_norm, [x, (3,), (1,)]),
        "adaptive layer norm (DiT)": (adaptive_layer_norm, [x, (4, width), (4, width)]),
        "gated RMS norm (Mamba-2)": (gated_rms_norm, [x, x, row]),
        "clamped SwiGLU (gpt-oss)": (clamped_swiglu, [x]),
        "QK-norm with RoPE (Qwen3)": (qk_norm_rope, [heads, (head,), (tokens, head), (tokens, head)]),
        "channels-first norm (ConvNeXt)": (channels_first_norm, [channels, (tokens,), (tokens,)]),
        "focal loss (RetinaNet)": (focal_loss, [x, x]),
    }
