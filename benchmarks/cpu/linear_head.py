"""Times losses over a linear head, forward and backward, and measures their peak memory.

    python benchmarks/cpu/linear_head.py [--only head|distillation] [--write]

The contenders take turns, and each is given its best time. Memory includes the gradients.
"""

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F

import opkiln as ok
import opkiln.torch as ot
import report
from opkiln_tool import op
from peak_memory import peak_megabytes
from timing import race

TOKENS, WIDTH, CLASSES, TOP = 2048, 512, 32000, 64
BARE, OURS = "the three bare products", "opkiln"

Loss = Callable[..., torch.Tensor]
Targets = Callable[[int], list[torch.Tensor]]  # for a number of tokens


def plain(hidden: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(hidden @ weight.T, target)


def chunked(hidden: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return F.linear_cross_entropy(hidden, weight, target, options=torch.nn.LinearCrossEntropyOptions())


def distillation(
    hidden: torch.Tensor, weight: torch.Tensor, words: torch.Tensor, probs: torch.Tensor
) -> torch.Tensor:
    return -(probs * (hidden @ weight.T).log_softmax(-1).gather(-1, words)).sum(-1).mean()


def one_target(tokens: int) -> list[torch.Tensor]:
    return [torch.randint(CLASSES, (tokens,))]


def top_targets(tokens: int) -> list[torch.Tensor]:
    return [torch.randint(CLASSES, (tokens, TOP)), torch.randn(tokens, TOP).softmax(-1)]


def step(loss: Loss, targets: Targets, tokens: int) -> Callable[[], object]:
    torch.manual_seed(0)
    leaves = torch.randn(tokens, WIDTH).requires_grad_(), (torch.randn(CLASSES, WIDTH) / 20).requires_grad_()
    given = targets(tokens)
    return lambda: torch.autograd.grad(loss(*leaves, *given), leaves)


def bare_products() -> Callable[[], object]:
    """Whole, and into memory that is ready."""
    hidden, weight = torch.randn(TOKENS, WIDTH), torch.randn(CLASSES, WIDTH)
    logits, dh, dw = torch.empty(TOKENS, CLASSES), torch.empty_like(hidden), torch.empty_like(weight)
    products = [(hidden, weight.T, logits), (logits, weight, dh), (logits.T, hidden, dw)]
    return lambda: [torch.mm(a, b, out=out) for a, b, out in products]


def measure(title: str, ours: Loss, peer: Loss, others: dict[str, Loss], targets: Targets) -> str:
    peers = {"PyTorch eager": peer, "`torch.compile`": torch.compile(peer), **others}
    calls = {name: step(loss, targets, TOKENS) for name, loss in peers.items()}
    calls |= {BARE: bare_products(), OURS: step(ours, targets, TOKENS)}
    calls["`torch.compile`"](), calls[OURS]()  # these compile
    peaks = {name: peak_megabytes(call) for name, call in calls.items() if name != BARE}
    times = race(calls)
    rows = [
        [name, f"{time:.2f} s", f"{time / times[OURS]:.2f}", "" if name == BARE else f"{peaks[name]:,.0f} MB"]
        for name, time in times.items()
    ]
    longer = peak_megabytes(step(ours, targets, 4 * TOKENS))
    rows.append([f"{OURS}, four times the tokens", "", "", f"{longer:,.0f} MB"])
    return report.table([title, "time", "over ours", "peak memory"], rows)


def measure_cross_entropy() -> str:
    title = f"{TOKENS:,} tokens, width {WIDTH}, vocabulary {CLASSES:,}, float32"
    return measure(
        title, ot.linear_cross_entropy, plain, {"`F.linear_cross_entropy`, chunked": chunked}, one_target
    )


def measure_distillation() -> str:
    inputs = ["hidden", "weight", {"name": "words", "kind": "indices"}, "probs"]
    ours = op("-sum(probs * gather(log_softmax(linear(hidden, weight)), words))", inputs=inputs, loss=True)
    return measure(f"the top {TOP} words", ours.torch, distillation, {}, top_targets)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--write", action="store_true", help="put the tables in the docs")
    tables = {"head": measure_cross_entropy, "distillation": measure_distillation}
    parser.add_argument("--only", choices=tables, help="measure one table")
    options = parser.parse_args()
    torch.set_num_threads(ok.get_num_threads())
    for name in [options.only] if options.only else tables:
        print(text := f"{report.machine('PyTorch')}\n\n{tables[name]()}")
        if options.write:
            report.fill("docs/linear.md", **{name: text})


if __name__ == "__main__":
    main()
