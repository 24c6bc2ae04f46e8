"""Times cross entropy over a linear head, forward and backward, and measures its peak memory.

    python benchmarks/cpu/linear_head.py [--write]

The contenders take turns, and each is given its best time. Memory includes the gradients.
"""

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F

import opkiln as ok
import opkiln.torch as ot
import report
from peak_memory import peak_megabytes
from timing import race

TOKENS, WIDTH, CLASSES = 4096, 512, 32000
BARE, OURS = "the three bare products", "opkiln"


def plain(hidden: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(hidden @ weight.T, target)


def chunked(hidden: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return F.linear_cross_entropy(hidden, weight, target, options=torch.nn.LinearCrossEntropyOptions())


def step(loss: Callable[..., torch.Tensor], tokens: int) -> Callable[[], object]:
    torch.manual_seed(0)
    leaves = torch.randn(tokens, WIDTH).requires_grad_(), (torch.randn(CLASSES, WIDTH) / 20).requires_grad_()
    target = torch.randint(CLASSES, (tokens,))
    return lambda: torch.autograd.grad(loss(*leaves, target), leaves)


def bare_products() -> Callable[[], object]:
    """Whole, and into memory that is ready."""
    hidden, weight = torch.randn(TOKENS, WIDTH), torch.randn(CLASSES, WIDTH)
    logits, dh, dw = torch.empty(TOKENS, CLASSES), torch.empty_like(hidden), torch.empty_like(weight)
    products = [(hidden, weight.T, logits), (logits, weight, dh), (logits.T, hidden, dw)]
    return lambda: [torch.mm(a, b, out=out) for a, b, out in products]


def measure() -> str:
    torch.set_num_threads(ok.get_num_threads())
    calls = {
        "PyTorch eager": step(plain, TOKENS),
        "`torch.compile`": step(torch.compile(plain), TOKENS),
        "`F.linear_cross_entropy`, chunked": step(chunked, TOKENS),
        BARE: bare_products(),
        OURS: step(ot.linear_cross_entropy, TOKENS),
    }
    calls["`torch.compile`"](), calls[OURS]()  # these compile
    peaks = {name: peak_megabytes(call) for name, call in calls.items()}
    times = race(calls)
    rows = [
        [name, f"{time:.2f} s", f"{time / times[OURS]:.2f}", "" if name == BARE else f"{peaks[name]:,.0f} MB"]
        for name, time in times.items()
    ]
    longer = peak_megabytes(step(ot.linear_cross_entropy, 10 * TOKENS))
    rows.append([f"{OURS}, ten times the tokens", "", "", f"{longer:,.0f} MB"])
    title = f"{TOKENS:,} tokens, width {WIDTH}, vocabulary {CLASSES:,}, float32"
    return f"{report.machine('PyTorch')}\n\n{report.table([title, 'time', 'over ours', 'peak memory'], rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--write", action="store_true", help="put the table in the docs")
    options = parser.parse_args()
    print(text := measure())
    if options.write:
        report.fill("docs/linear.md", head=text)


if __name__ == "__main__":
    main()
