"""Second derivatives against PyTorch eager. Each measure gives rows as those in extras.py do."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import opkiln as ok
from timing import race

Row = tuple[str, str]
Step = Callable[[], Sequence[Any]]

WIDTHS, POINTS, RATE = (1, 32, 32, 1), 256, 1e-4
SHAPE = (1024, 1024)


def _compare(what: str, ours: Step, eager: Step) -> Row:
    for found, expected in zip(ours(), eager(), strict=True):
        peer = expected.detach().numpy()
        np.testing.assert_allclose(found.numpy(), peer, rtol=1e-3, atol=1e-4 * np.abs(peer).max())
    times = race({"ours": ours, "eager": eager})
    ratio = times["eager"] / times["ours"]
    return f"{what}: PyTorch eager's time over ours", f"{ratio:.2f}"


def _network(x: Any, params: Sequence[Any]) -> Any:
    w1, b1, w2, b2, w3, b3 = params
    return ((x @ w1 + b1).tanh() @ w2 + b2).tanh() @ w3 + b3


def oscillator_steps() -> tuple[Step, Step]:
    """Steps of SGD that fit u'' + u = sin(x), for opkiln and for PyTorch. Each returns its gradients."""
    rng = np.random.default_rng(0)
    shapes = [shape for pair in pairwise(WIDTHS) for shape in (pair, pair[1:])]
    start = [rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5) for shape in shapes]
    points = np.linspace(-1, 1, POINTS, dtype=np.float32)[:, None]
    force, ones = np.sin(points), np.ones_like(points)

    x, params = ok.Tensor(points, True), [ok.Tensor(array.copy(), True) for array in start]
    optimizer = ok.optim.SGD(params, lr=RATE)

    def ours() -> Sequence[Any]:
        with ok.GradientTape() as tape:
            with ok.GradientTape() as second:
                with ok.GradientTape() as first:
                    u = _network(x, params)
                slope = first.gradient(u, x, ones)
            loss = ok.mse_loss(second.gradient(slope, x, ones) + u, force)
        grads = tape.gradient(loss, params)
        optimizer.step(grads)
        return grads

    tx, *leaves = (torch.tensor(array, requires_grad=True) for array in (points, *start))
    tforce, tones, sgd = torch.tensor(force), torch.tensor(ones), torch.optim.SGD(leaves, lr=RATE)

    def eager() -> Sequence[Any]:
        u = _network(tx, leaves)
        (slope,) = torch.autograd.grad(u, tx, tones, create_graph=True)
        (curvature,) = torch.autograd.grad(slope, tx, tones, create_graph=True)
        sgd.zero_grad()
        F.mse_loss(curvature + u, tforce).backward(inputs=leaves)
        sgd.step()
        return [leaf.grad for leaf in leaves]

    return ours, eager


def second_backwards(
    ours: Callable[..., Any], theirs: Callable[..., Any], *weights: int
) -> tuple[Step, Step]:
    """From a gradient of the input's gradient, those of the input, of the weights and of `grad`.

    The forward and the first backward have run before.
    """
    rng = np.random.default_rng(0)
    cotangent, *arrays = (rng.standard_normal(shape, np.float32) for shape in (*[SHAPE] * 3, *weights))
    grad, *inputs = sources = [ok.Tensor(array, True) for array in arrays]
    with ok.GradientTape(persistent=True) as outer:
        with ok.GradientTape() as inner:
            y = ours(*inputs)
        dx = inner.gradient(y, inputs[0], grad)
    tgrad, *tinputs = leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    (tdx,) = torch.autograd.grad(theirs(*tinputs), tinputs[0], tgrad, create_graph=True)
    tcotangent = torch.tensor(cotangent)
    return (
        lambda: outer.gradient(dx, sources, cotangent),
        lambda: torch.autograd.grad(tdx, leaves, tcotangent, retain_graph=True),
    )


def second_derivatives() -> Iterator[Row]:
    what = "a step of a 1-32-32-1 tanh network on 256 points, with a second derivative in its loss"
    yield _compare(what, *oscillator_steps())
    pairs = {
        "gelu": second_backwards(ok.gelu, F.gelu),
        "softmax": second_backwards(ok.softmax, lambda x: F.softmax(x, -1)),
        "layer_norm": second_backwards(ok.layer_norm, lambda x, w: F.layer_norm(x, w.shape, w), SHAPE[-1]),
    }
    for name, steps in pairs.items():
        yield _compare(f"the backward of {name}'s backward at 1M", *steps)
