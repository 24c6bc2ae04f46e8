"""Derivatives of code that is written with NumPy's functions, beside PyTorch eager and HIPS/autograd.

Each function takes its library as `xp`, so that all three run the same text.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import autograd
import autograd.numpy
import numpy as np
import torch

import opkiln as ok
import report
from timing import race

Function = Callable[..., Any]


def rosenbrock(xp: Any, x: Any) -> Any:
    return xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def logistic_loss(xp: Any, w: Any, features: Any, signs: Any) -> Any:
    return xp.mean(xp.log1p(xp.exp(-signs * (features @ w)))) + 0.01 * xp.linalg.norm(w)


def roughness(xp: Any, x: Any) -> Any:
    walk = xp.cumsum(x, 0)
    spread = walk.std(correction=0) if xp is torch else xp.std(walk)
    return spread + xp.sum(xp.abs(xp.roll(x, 1) - x)) + xp.linalg.norm(xp.diff(x))


def bilinear(xp: Any, x: Any, weight: Any) -> Any:
    return xp.sum(xp.tanh(xp.einsum("bi,ij,bj->b", x, weight, x)))


def layers(xp: Any, x: Any, weight: Any) -> Any:
    return xp.tanh(weight @ xp.tanh(weight @ x))


def residuals(xp: Any, p: Any, times: Any) -> Any:
    return p[0] * xp.exp(-p[1] * times) * xp.sin(p[2] * times + p[3])


# What is measured, the transform, the function and the shapes of its arguments.
CASES: list[tuple[str, str, Function, list[tuple[int, ...]]]] = [
    ("Rosenbrock's function of 100", "grad", rosenbrock, [(100,)]),
    ("Rosenbrock's function of 1M", "grad", rosenbrock, [(2**20,)]),
    ("a logistic loss, 2000 x 50", "grad", logistic_loss, [(50,), (2000, 50), (2000,)]),
    ("`std`, `cumsum`, `roll` and `norm` of 100", "grad", roughness, [(100,)]),
    ("`std`, `cumsum`, `roll` and `norm` of 256K", "grad", roughness, [(2**18,)]),
    ("an `einsum` of three, 256 x 64", "grad", bilinear, [(256, 64), (64, 64)]),
    ("two tanh layers, 64 x 64", "jacobian", layers, [(64,), (64, 64)]),
    ("a curve's 500 residuals in 4 params", "jacobian", residuals, [(4,), (500,)]),
    ("Rosenbrock's function of 50", "hessian", rosenbrock, [(50,)]),
    ("a logistic loss, 2000 x 50", "hessian", logistic_loss, [(50,), (2000, 50), (2000,)]),
]


def _in_pytorch(transform: str, f: Function, x: Any) -> dict[str, Callable[[], Any]]:
    """Each of PyTorch's ways. `torch.func` batches the passes with `vmap`."""
    if transform == "grad":
        return {"backward": lambda: torch.autograd.grad(f(leaf := x.detach().requires_grad_()), leaf)[0]}
    ways = [torch.func.hessian] if transform == "hessian" else [torch.func.jacrev, torch.func.jacfwd]
    return {way.__name__: functools.partial(way(f), x) for way in ways}


def contenders(transform: str, f: Function, shapes: list[tuple[int, ...]]) -> dict[str, Callable[[], Any]]:
    rng = np.random.default_rng(0)
    x, *constants = (rng.standard_normal(shape) / 4 for shape in shapes)
    tensors = [*map(torch.tensor, constants)]
    return {
        "ours": functools.partial(getattr(ok, transform)(lambda x: f(np, x, *constants)), x),
        "autograd": functools.partial(
            getattr(autograd, transform)(lambda x: f(autograd.numpy, x, *constants)), x
        ),
        **_in_pytorch(transform, lambda x: f(torch, x, *tensors), torch.tensor(x)),
    }


def _row(what: str, transform: str, f: Function, shapes: list[tuple[int, ...]]) -> list[str]:
    calls = contenders(transform, f, shapes)
    found, *peers = (np.asarray(call()) for call in calls.values())
    for expected in peers:
        np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-9)
    times = race(calls)
    ours, hips = times.pop("ours"), times.pop("autograd")
    return [
        f"`{transform}`",
        what,
        f"{ours * 1e6:.0f}",
        f"{min(times.values()) / ours:.2f}",
        f"{hips / ours:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="put the table in the docs")
    options = parser.parse_args()
    torch.set_num_threads(ok.get_num_threads())
    head = ["call", "of", "our time, µs", "PyTorch's over ours", "HIPS/autograd's over ours"]
    print(text := report.table(head, (_row(*case) for case in CASES)))
    if options.write:
        report.fill("docs/numpy.md", numpy_code=f"{text}\n\n{report.machine('NumPy', 'PyTorch')}")


if __name__ == "__main__":
    main()
