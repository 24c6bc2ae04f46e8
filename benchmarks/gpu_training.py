"""Checks and times the fused head and the training steps of a Llama and a Mamba on a GPU, beside PyTorch.

    python benchmarks/gpu_training.py [--compile]

It prints Markdown. Memory is the peak that PyTorch allocates, beyond what it holds between calls. The exit
status is 1 if a loss or a gradient is wrong, and 3 if there is no PyTorch that sees a GPU.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from importlib import util
from pathlib import Path
from typing import NamedTuple

if util.find_spec("opkiln") is None:  # a bare checkout
    sys.path[:0] = [str(Path(__file__).resolve().parent.parent / name) for name in ("generated", "runtime")]

import torch
import torch.nn.functional as F
from gpu_llama import Config, Llama
from gpu_mamba import Mamba
from torch import Tensor

import opkiln.torch as ot

WRONG, INCOMPLETE = 1, 3
HALF = torch.bfloat16 if util.find_spec("ml_dtypes") else torch.float16
SMALL = Config(vocabulary=96, width=32, mlp_width=48, layers=2, heads=4, key_heads=2)


class Task(NamedTuple):
    """A model without layers is its head alone. A half dtype is autocast's."""

    config: Config
    batch: int
    length: int
    dtype: torch.dtype
    model: type[Llama | Mamba] = Llama

    def __str__(self) -> str:
        work = f"step of {self.config.layers} {self.model.__name__} layers" if self.config.layers else "head"
        sizes = f"width {self.config.width}, vocabulary {self.config.vocabulary}"
        return f"{work} | {str(self.dtype).removeprefix('torch.')} {self.batch} x {self.length}, {sizes}"

    def shrunk(self) -> "Task":
        return Task(
            SMALL._replace(layers=min(self.config.layers, SMALL.layers)), 2, 7, self.dtype, self.model
        )


TASKS = [
    Task(Config(vocabulary=32000, width=512, layers=0), 1, 4096, torch.float32),
    Task(Config(vocabulary=128256, width=2048, layers=0), 1, 8192, HALF),
    Task(Config(), 2, 512, torch.float32),
    Task(Config(), 8, 2048, HALF),
    Task(Config(vocabulary=50280, width=768, layers=4), 2, 256, HALF, Mamba),
]


class Work(NamedTuple):
    loss: Callable[[], Tensor]
    params: list[Tensor]
    optimizer: torch.optim.Optimizer | None

    def values(self) -> list[Tensor]:
        """The loss, and all its gradients end to end."""
        loss = self.loss()
        return [loss.detach(), torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, self.params)])]

    def run(self) -> None:
        self.loss().backward()
        if self.optimizer:
            self.optimizer.step()
        for param in self.params:
            param.grad = None


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def stock_head(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), target)


def prepare(who: str, task: Task, device: str) -> Work:
    torch.manual_seed(0)
    config, optimizer = task.config, None
    head = ot.linear_cross_entropy if who == "opkiln" else stock_head
    with torch.device(device):
        tokens, target = torch.randint(config.vocabulary, (2, task.batch, task.length))
        if config.layers:
            model = task.model(config)
            params, weight, hidden = list(model.parameters()), model.embedding.weight, lambda: model(tokens)
        else:
            state = torch.randn(task.batch, task.length, config.width, requires_grad=True)
            weight = (0.02 * torch.randn(config.vocabulary, config.width)).requires_grad_()
            params, hidden = [state, weight], lambda: state
    if config.layers and who == "opkiln":
        ot.patch(model)
        optimizer = ot.optim.AdamW(params, 1e-5)
    elif config.layers:
        optimizer = torch.optim.AdamW(params, 1e-5, fused=True)
    if who == "torch.compile":
        head = torch.compile(head, dynamic=False)
        # A compiler would unroll the loop of a recurrence, for many minutes.
        for layer in model.layers if config.layers and task.model is Llama else ():
            layer.compile(dynamic=False)

    def loss() -> Tensor:
        with torch.autocast(device, HALF, enabled=task.dtype == HALF):
            return head(hidden().flatten(0, 1), weight, target.flatten())

    return Work(loss, params, optimizer)


def is_right(task: Task, device: str) -> bool:
    """Against PyTorch in float32, opkiln may be twice as far off as PyTorch is in the task's dtype."""
    exact = prepare("PyTorch", task._replace(dtype=torch.float32), device).values()
    ours, theirs = (prepare(who, task, device).values() for who in ("opkiln", "PyTorch"))
    return all(
        (found - expected).norm() <= 2 * (peer - expected).norm() + 1e-3 * expected.norm()
        for found, peer, expected in zip(ours, theirs, exact, strict=True)
    )


def cost(work: Work, device: str, calls: int) -> Cost:
    wait = torch.get_device_module(device).synchronize
    work.run()  # compiles, and makes the optimiser's state
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(calls):
        wait()
        start = time.perf_counter()
        work.run()
        wait()
        times.append(time.perf_counter() - start)
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() if device == "cuda" else 0
    return Cost(statistics.median(times), extra / 1e6)


def table_row(task: Task, costs: dict[str, Cost], right: bool) -> str:
    ours, stock = costs["opkiln"], costs["PyTorch"]
    behind = [f"behind {who}" for who, other in costs.items() if other.seconds < ours.seconds]
    cells = [f"{1000 * each.seconds:.1f} ms, {each.megabytes:,.0f} MB" for each in costs.values()]
    verdict = (", ".join(behind) or "behind no peer") if right else "WRONG: opkiln"
    return f"| {task} | {' | '.join(cells)} | {ours.seconds / stock.seconds:.0%} | {verdict} |"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, layer by layer")
    parser.add_argument("--calls", type=int, default=7, help="that are timed, of which the median counts")
    parser.add_argument("--small", action="store_true", help="rehearse at small sizes on the CPU")
    options = parser.parse_args(argv)
    if options.calls < 1:
        parser.error(f"--calls must be at least 1, got {options.calls}")
    if not (options.small or torch.cuda.is_available()):
        print("Not run: the head and the training step, since PyTorch sees no GPU.")
        return INCOMPLETE

    device, tasks = ("cpu", [task.shrunk() for task in TASKS]) if options.small else ("cuda", TASKS)
    names = ["opkiln", "PyTorch", *(["torch.compile"] if options.compile else [])]
    heading = ["work", "tokens", *names, "of PyTorch's time", "remarks"]
    print(f"| {' | '.join(heading)} |\n|{'---|' * len(heading)}")
    all_right = True
    for task in tasks:
        all_right &= (right := is_right(task, device))
        costs = {who: cost(prepare(who, task, device), device, options.calls) for who in names}
        print(table_row(task, costs, right), flush=True)
    if not all_right:
        return WRONG
    return INCOMPLETE if options.small else 0


if __name__ == "__main__":
    sys.exit(main())
