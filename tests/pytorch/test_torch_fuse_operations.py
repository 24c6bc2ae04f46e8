"""What `fuse` covers, against eager PyTorch in float64. Many operations share one kernel."""

import inspect

import pytest
from fuse_checks import F, agree, normal, ops_of, torch

KINKS = [-6, -3, -1, -0.5, 0, 0.5, 1, 3, 6]
SHAPES = {
    **dict.fromkeys(["x", "y"], (3, 4, 8)),
    **dict.fromkeys(["w", "b"], (8,)),
    **dict.fromkeys(["shift", "scale", "logits", "other"], (3, 8)),
    **dict.fromkeys(["cos", "sin"], (4, 4)),
    "image": (2, 6, 3, 5),
    "gain": (6,),
    "head": (11, 8),
    "bias": (11,),
    "square": (4, 4),
    "alpha": (),
    "rows": (3,),
    "wide": (3, 48),
}


def argument(name):
    """By a parameter's name."""
    if name == "kinks":
        return torch.tensor([*KINKS, *torch.randn(23)], dtype=torch.float64, requires_grad=True)
    if name == "unit":
        return torch.rand(32, dtype=torch.float64).mul(0.9).add(0.05).requires_grad_()
    if name == "mask":
        return torch.rand(3, 4) < 0.6
    if name == "target":
        return torch.tensor([5, 0, 7])
    if name == "labels":
        return torch.tensor([[1, 7, -100, 3], [0, 2, 2, 5], [4, -100, -100, 6]])
    if name == "ids":
        return torch.randint(-1, 8, (3, 4, 5))
    if name == "pixels":
        return torch.randint(6, (2, 3, 5))
    return normal(*SHAPES[name])


def arguments(function):
    torch.manual_seed(0)
    return [*map(argument, inspect.signature(function).parameters)]


def activations(kinks):
    names = "relu relu6 leaky_relu elu selu celu hardtanh hardswish hardshrink softshrink softsign"
    return [getattr(F, name)(kinks) for name in names.split()], F.prelu(kinks, kinks.new_full([1], 0.25))


def smooth_activations(kinks):
    names = "gelu silu mish softplus logsigmoid tanhshrink sigmoid"
    return [getattr(F, name)(kinks) for name in names.split()], F.gelu(kinks, approximate="tanh")


def more_activations(kinks):
    x = kinks
    return F.softplus(x, 2, 3), F.threshold(x, 0.5, 2), F.rrelu(x), F.elu(x, 0.3), F.celu(x, 2), x.frac()


def arithmetic(kinks, unit):
    x, u = kinks, unit
    steps = x.abs(), x.sign(), x.floor(), x.ceil(), x.round(), x.trunc(), x.round(decimals=1), -x, 2 - x
    pairs = x.add(u, alpha=3), x.sub(u, alpha=2), x / u, x % u, x.fmod(u), torch.maximum(x, u), x.minimum(-u)
    more = (
        x.div(u, rounding_mode="floor"),
        x.div(u, rounding_mode="trunc"),
        x.lerp(u, u),
        x.addcmul(x, u, value=2),
    )
    return (
        steps,
        pairs,
        more,
        x.clamp(-1, 3),
        x.clamp(min=0),
        x.clamp(max=0.5),
        x.clamp(-u, u),
        x.addcdiv(x, u),
    )


def functions(unit):
    names = """acos asin asinh atan atanh cos cosh digamma erf erfc exp exp2 expm1 lgamma log log10 log1p log2
        logit reciprocal rsqrt sin sinc sinh sqrt square tan tanh deg2rad"""
    special = (
        torch.special.ndtr(unit),
        torch.special.log_ndtr(unit),
        torch.special.entr(unit),
        unit.logit(0.2),
    )
    return [getattr(torch, name)(unit) for name in names.split()], special, (unit + 1).acosh()


def binary_functions(kinks, unit):
    x, u = kinks, unit
    return x.atan2(u), x.logaddexp(u), u.xlogy(u + 1), u**x, 2**x, x**3, u**-1.5, x.logaddexp2(u)


def conditions(kinks, unit):
    x, u = kinks, unit
    low, high = x < 0, x >= u
    flags = (
        low & high,
        low | high,
        low ^ high,
        ~low,
        low + high,
        x == 0,
        x != 1,
        x.isfinite(),
        x.logical_and(u),
    )
    casts = x.long(), x.bool(), low.int(), x.detach() * u, (x * 20).to(torch.int8).double() * u
    return (
        flags,
        casts,
        torch.where(low, u, 2.0),
        x.masked_fill(high, -torch.inf),
        (u / x).detach().nan_to_num(),
    )


def statistics(x):
    return x.sum(1), x.mean(1, keepdim=True), x.var(1), x.std(1, correction=0), x.logsumexp(1), x.norm(dim=1)


def extremes(x):
    x = x + (x.round() - x).detach()  # ties
    return (
        x.amax(-1),
        x.amin(-1),
        *x.max(-1),
        *x.min(-1, keepdim=True),
        x.argmax(-1),
        (x > 1).any(-1),
        x.all(-1),
    )


def norms_of_rows(x):
    x = x.relu() * (x[..., :1] > 0)  # some rows are 0
    return (
        [torch.linalg.vector_norm(x, p, dim=-1) for p in (1, 2, 3)],
        F.normalize(x, dim=-1),
        (x > 0).sum(-1),
    )


def modulate(x, shift, scale):
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


def channels_first(image, gain):
    return F.layer_norm(image.permute(0, 2, 3, 1), [6], gain).permute(0, 3, 1, 2)


def norm_of_each_head(x, cos):
    return F.rms_norm(x.view(3, 4, 2, 4), [4], cos[0], 1e-6).view(3, 4, 8) + x


def rotate_halves(x, cos, sin):
    x = x * x.pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt()
    half = x.shape[-1] // 2
    turned = torch.cat([-x[..., half:], x[..., :half]], -1)
    return x * torch.cat([cos, cos], -1) + turned * torch.cat([sin, sin], -1)


def rotate_pairs(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def rotate_into_empty(x, cos, sin):
    y = torch.empty_like(x)
    y[..., 0::2] = x[..., 0::2] * cos - x[..., 1::2] * sin
    y[..., 1::2] = x[..., 1::2] * cos + x[..., 0::2] * sin
    return y


def rotate_unbound(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def gate(x):
    a, b = x.chunk(2, -1)
    return F.silu(a) * b


def modulations_from_a_table(x, wide):
    shift, scale, *_ = (wide.view(3, 6, 8) + 1).chunk(6, 1)
    return F.layer_norm(x, [8]) * scale + shift


def in_place(x, w):
    y = x * w
    view = y[..., :3]
    y += 1
    y.mul_(2).neg_()
    view.sub_(x[..., 5:])
    y[y > 3] = 0
    return y + view.sum(-1, keepdim=True)


def writes_through_views(x):
    y = x.clone()
    y[:, 0] = 1
    y.transpose(0, 1)[1] *= 2
    return y.unsqueeze_(0)


def untracked(x):
    with torch.no_grad():
        scale = x.abs().amax(-1, keepdim=True)
        scale += 1
    y = x / scale
    with torch.no_grad():
        y.clamp_(-0.3, 0.3)
    return y * x + x.data


def causal_softmax(square):
    position = torch.arange(square.size(-1))
    return square.masked_fill(position > position[:, None], -torch.inf).softmax(-1)


def language_model_loss(x, head, labels):
    logits = F.linear(x, head).float().double()
    return F.cross_entropy(logits[:, :-1].reshape(-1, 11), labels[:, 1:].reshape(-1))


def z_loss(logits, target):
    return F.cross_entropy(logits, target) + 1e-2 * logits.logsumexp(-1).square().mean()


def sequence_log_probs(x, labels):
    mask = labels != -100
    picked = x.log_softmax(-1).gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1)
    return (picked * mask).sum(-1) / mask.sum(-1)


def response_norm(image, gain):
    size = image.norm(dim=(2, 3), keepdim=True)
    return image * size / (size.mean(1, keepdim=True) + 1e-6) * gain.view(-1, 1, 1)


def elementwise_losses(kinks, unit):
    x, u, none = kinks, unit, {"reduction": "none"}
    return [
        *(loss(x, u, **none) for loss in (F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss)),
        F.binary_cross_entropy_with_logits(x, u, u.detach(), **none),
        F.binary_cross_entropy_with_logits(x, u, pos_weight=u.detach(), **none),
        F.binary_cross_entropy(x.clamp(0, 1), u.detach(), **none),
        F.soft_margin_loss(x, u.detach(), **none),
        F.kl_div(x, u, **none),
        F.poisson_nll_loss(x, u, **none),
        F.margin_ranking_loss(x, u, x.sign(), **none),
        F.hinge_embedding_loss(x, x.sign(), **none),
    ]


# Each is one op.
EVERYDAY = [activations, statistics, modulate, rotate_halves, in_place, language_model_loss]
OTHERS = [smooth_activations, more_activations, arithmetic, functions, binary_functions, conditions, extremes]
OTHERS += [
    norms_of_rows,
    channels_first,
    norm_of_each_head,
    rotate_pairs,
    rotate_into_empty,
    rotate_unbound,
    gate,
]
OTHERS += [modulations_from_a_table, writes_through_views, untracked, causal_softmax, elementwise_losses]
SHORT = {
    "dynamic tanh": lambda x, alpha, w, b: torch.tanh(alpha * x) * w + b,
    "softmax of dim 1": lambda x: (x.softmax(1), x.log_softmax(1), F.softmin(x, 1)),
    "layer norm of two dims": lambda image: F.layer_norm(image, [3, 5]),
    "group norm": lambda image, gain: F.silu(F.group_norm(image, 2, gain, gain)),
    "instance norm": lambda image, gain: F.instance_norm(image, weight=gain),
    "batch statistics": lambda image, gain: F.batch_norm(image, None, None, gain, training=True),
    "running statistics": lambda image, gain: F.batch_norm(image, gain.detach(), gain.detach() ** 2, gain),
    "glu of dim 1": lambda image: F.glu(image, 1),
    "uneven split": lambda x: torch.cat([part.softmax(-1) for part in x.split([3, 5], -1)][::-1], -1),
    "pad and roll": lambda x: F.pad(x, (2, -1), value=0.5).roll(3, -1),
    "token shift": lambda x, w: x + (F.pad(x, (0, 0, 1, -1)) - x) * w,
    "differences": lambda x: (x.exp()[:, 1:] - x.exp()[:, :-1]).softmax(-1),
    "repeats": lambda x, cos: x * cos.repeat(1, 2) + cos.repeat_interleave(2, -1),
    "outer product": lambda w: w[:, None] * w[None, :].exp(),
    "transposes": lambda square: (square + square.T).T.contiguous(),
    "triangle": lambda square: square.exp().tril(),
    "expanded": lambda w: w.expand(3, 8) * 2,
    "sum of an expanded dim": lambda rows: rows[:, None].expand(3, 8).sum(-1),
    "position in a transposed tensor": lambda x: (y := x.transpose(1, 2).flatten(1) * 2, y.argmax(1)),
    "pick from a transposed tensor": lambda x, target: (
        x.sin() * x.permute(0, 2, 1).flatten(1).gather(1, target[:, None] * 4)[..., None]
    ),
    "unbiased variance of a part": lambda x: x[..., 1:].std(-1),
    "index of each row": lambda logits, target: logits.log_softmax(-1)[torch.arange(len(target)), target - 6],
    "dot products": lambda x, y: torch.einsum("btd,btd->bt", x, y),
    "two heads": lambda x, y, head: F.kl_div(
        F.linear(x, head).log_softmax(-1), F.linear(y, head).softmax(-1), reduction="sum"
    ),
    "coefficients": lambda x, rows: (
        rows[0] * x / x.square().sum(-1, keepdim=True).sqrt() + rows[2] - rows[-2]
    ),
    "gather": lambda x, ids: x.log_softmax(-1).gather(-1, ids.clamp(min=0)) * (ids >= 0),
    "sum of a gather": lambda x, ids, rows: (
        (x.exp().gather(2, ids.abs()).softmax(-1) ** 2).sum(-1) * rows[:, None]
    ),
    "gather along dim 1": lambda x, ids: x.gather(1, ids.abs()[..., :1].expand(3, 4, 8) % 4) + x,
    "gather over a head": lambda x, head, ids: F.linear(x, head).log_softmax(-1).gather(-1, ids.abs()),
    "flip and select": lambda x, target: x.flip(-1).softmax(-1).index_select(-1, target),
    "class weights": lambda w, target, rows: w[target - 3] * rows,
    "other operand": lambda x, y: x.mean(-1, keepdim=True) * y,
    "weighted rows": lambda logits, rows, alpha: (logits * alpha).logsumexp(-1) * rows * alpha,
    "whole tensor": lambda x: x / x.abs().mean(),
    "cosine": lambda x, y: F.cosine_similarity(x, y, -1),
    "triplets": lambda logits, other, shift: F.triplet_margin_loss(logits, other, shift),
    "mean squared error": lambda x, y: 0.5 * F.mse_loss(x, y),
    "broadcast loss": lambda x, w: (x * w).square().sum(),
    "cross entropy": lambda x, labels: F.cross_entropy(x.flatten(0, 1), labels.flatten()),
    "cross entropy of pixels": lambda image, pixels: F.cross_entropy(image, pixels, reduction="none"),
    "soft targets": lambda logits, other: F.cross_entropy(logits, other.softmax(-1)),
    "distillation": lambda logits, other: F.kl_div(
        logits.log_softmax(-1), other.softmax(-1), reduction="batchmean"
    ),
    "one hot": lambda logits, target: -(F.one_hot(target, 8) * logits.log_softmax(-1)).sum(-1),
    "margins": lambda logits, target: F.multi_margin_loss(logits, target),
    "value at the largest": lambda x, y: y.gather(-1, x.argmax(-1, keepdim=True)),
    "head with a bias": lambda x, head, bias: F.linear(x, head, bias).logsumexp(-1),
    "masked sum": lambda x, mask: (x * mask[..., None]).sum(1),
}
SEVERAL_OPS = {
    "z loss": z_loss,
    "two losses": lambda logits, other, target: (
        F.kl_div(logits.log_softmax(1), other.softmax(1), reduction="batchmean")
        + F.cross_entropy(logits, target)
    ),
    "response norm": response_norm,
    "two shapes": lambda x, logits, w: (F.rms_norm(x, [8], w), F.rms_norm(logits, [8], w)),
    "smoothed": lambda logits, target, w: F.cross_entropy(
        logits, target, w.detach().abs(), label_smoothing=0.1
    ),
    "pooled": lambda x, mask: (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True),
    "norm before a head": lambda x, head: (F.layer_norm(x, [8]) @ head.T).amax(-1),
    "scaled by another's norm": lambda logits, head: logits * head.norm(),
    "uneven reshape": lambda image: (image.sin().reshape(5, 36) * 2).softmax(-1),
}


def named(functions, *marks):
    pairs = functions.items() if isinstance(functions, dict) else [(f.__name__, f) for f in functions]
    return [pytest.param(function, id=name, marks=marks) for name, function in pairs]


@pytest.mark.parametrize(
    "function", [*named(EVERYDAY), *named(OTHERS, pytest.mark.slow), *named(SHORT, pytest.mark.slow)]
)
def test_a_function_is_one_op_and_agrees_with_eager(function):
    tolerances = (
        {"rtol": 1e-5, "atol": 1e-6} if function is language_model_loss else {}
    )  # it rounds to float32
    agree(function, *arguments(function), **tolerances)
    assert len([op for op in ops_of(function, *arguments(function)) if "backward" not in op]) == 1


@pytest.mark.parametrize("function", [*named([sequence_log_probs]), *named(SEVERAL_OPS, pytest.mark.slow)])
def test_per_row_results_and_other_shapes_get_another_op(function):
    agree(function, *arguments(function))
