"""A mixture of experts' router, and a contrastive loss, through the bridge. They give rows for extras.py."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

import opkiln.torch as ot
from derivatives import Row
from opkiln_tool import op
from timing import race

TOKENS, EXPERTS, TOP = 4096, 64, 8
PAIRS, WIDTH = 2048, 256


def _against_eager(what: str, ours: Callable[[], Any], eager: Callable[[], Any]) -> Row:
    torch.testing.assert_close(ours(), eager(), rtol=1e-3, atol=1e-5)
    times = race({"ours": ours, "eager": eager}, rounds=6)
    return f"{what}: PyTorch eager's time over ours", f"{times['eager'] / times['ours']:.2f}"


def router() -> Iterator[Row]:
    lines = ["left0 = x"]
    for n in range(TOP):
        lines += [f"expert{n} = argmax(left{n})", f"logit{n} = max(left{n})"]
        lines += [f"left{n + 1} = where(position == expert{n}, -inf, left{n})"] * (n + 1 < TOP)
    logits, experts = (", ".join(f"{name}{n}" for n in range(TOP)) for name in ("logit", "expert"))
    lines += [f"weights = softmax(concat({logits}))", f"experts = concat({experts})"]
    ours = op(lines, outputs=["weights", "experts"]).torch

    def theirs(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits, experts = x.topk(TOP)
        return logits.softmax(-1), experts

    torch.manual_seed(0)
    x, grad = torch.randn(TOKENS, EXPERTS, requires_grad=True), torch.randn(TOKENS, TOP)

    def step(route: Callable[..., Any]) -> Callable[[], Any]:
        return lambda: (found := route(x), torch.autograd.grad(found[0], x, grad))

    what = f"a router's round trip, {TOP} of {EXPERTS} by repeated `argmax` against `topk`"
    yield _against_eager(what, step(ours), step(theirs))


def info_nce() -> Iterator[Row]:
    torch.manual_seed(0)
    a, b = ((torch.randn(PAIRS, WIDTH) / 4).requires_grad_() for _ in range(2))
    target = torch.arange(PAIRS)

    def whole(cross_entropy: Callable[..., torch.Tensor]) -> Callable[[], Any]:
        def step() -> Any:
            logits = a @ b.T
            return torch.autograd.grad(
                cross_entropy(logits, target) + cross_entropy(logits.T, target), (a, b)
            )

        return step

    def chunked() -> Any:
        loss = ot.linear_cross_entropy(a, b, target) + ot.linear_cross_entropy(b, a, target)
        return torch.autograd.grad(loss, (a, b))

    what, eager = f"symmetric InfoNCE's round trip on {PAIRS:,} pairs of {WIDTH}", whole(F.cross_entropy)
    yield _against_eager(f"{what}, by `cross_entropy` of the logits", whole(ot.cross_entropy), eager)
    yield _against_eager(f"{what}, by `linear_cross_entropy` twice", chunked, eager)
