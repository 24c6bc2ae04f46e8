"""Times `fuse` against `torch.compile` on ten layers from papers, and prints Markdown tables.

    python benchmarks/cpu/fused_layers.py [--write] [--only WORD]

The contenders take turns, and each is given its best time. A first call has a new process and empty caches.
"""

import argparse
import inspect
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

import opkiln as ok
import opkiln.torch as ot
import report
from paper_layers import FIXED, layers
from timing import race

LARGE, SMALL = layers(tokens=256, width=1024), layers(tokens=2, width=8)
FIRST_CALL, SMALL_CALLS = "Dynamic Tanh", ["Dynamic Tanh", "adaptive layer norm (DiT)"]
COMPILERS = {"compile": lambda function: torch.compile(function, dynamic=False), "fuse": ot.fuse}


def tensors(function: Callable[..., Any], shapes: list[tuple[int, ...]]) -> list[torch.Tensor]:
    torch.manual_seed(0)
    pairs = zip(inspect.signature(function).parameters, shapes, strict=False)
    return [
        torch.rand(shape) if name in FIXED else torch.randn(shape, requires_grad=True)
        for name, shape in pairs
    ]


def step(function: Callable[..., Any], inputs: list[torch.Tensor], grad: torch.Tensor) -> Callable[[], Any]:
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return lambda: torch.autograd.grad(function(*inputs), leaves, grad)


def steps(function: Callable[..., Any], shapes: list[tuple[int, ...]]) -> dict[str, Callable[[], Any]]:
    inputs = tensors(function, shapes)
    grad = torch.randn_like(function(*inputs))
    versions = {"eager": function} | {name: wrap(function) for name, wrap in COMPILERS.items()}
    return {name: step(version, inputs, grad) for name, version in versions.items()}


def layer_times(title: str) -> dict[str, float]:
    calls = steps(*LARGE[title])
    expected, *others = (call() for call in calls.values())
    for gradients in others:
        for ours, theirs in zip(gradients, expected, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3 * theirs.abs().max().item())
    return race(calls, rounds=10)


def small_call_times(title: str) -> dict[str, float]:
    function, shapes = SMALL[title]
    inputs = tensors(function, shapes)
    calls = {name: lambda f=wrap(function): f(*inputs) for name, wrap in COMPILERS.items()}  # noqa: B008
    for call in calls.values():
        call()
    return race(calls, rounds=20)


def time_first_call(name: str) -> None:
    """From when PyTorch and opkiln are imported, to the end of the first backward."""
    function, shapes = LARGE[FIRST_CALL]
    inputs = tensors(function, shapes)
    grad = torch.randn_like(inputs[0])
    start = time.perf_counter()
    step(COMPILERS[name](function), inputs, grad)()
    print(time.perf_counter() - start)


def first_call(name: str) -> float:
    command = [sys.executable, __file__, "--first-call", name]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)


def layers_table(titles: list[str]) -> tuple[str, float]:
    """The table, and its geometric mean."""
    times = {title: layer_times(title) for title in titles}
    ratios = {title: found["compile"] / found["fuse"] for title, found in times.items()}
    rows = [
        [title, *(f"{seconds * 1e3:.2f} ms" for seconds in found.values()), f"{ratios[title]:.2f}"]
        for title, found in times.items()
    ]
    mean = statistics.geometric_mean(ratios.values())
    rows.append(["geometric mean", "", "", "", f"{mean:.2f}"])
    head = [
        "forward and backward, 1M float32 elements",
        "eager",
        "`torch.compile`",
        "`fuse`",
        "times as fast",
    ]
    return report.table(head, rows), mean


def calls_table(first: dict[str, float]) -> str:
    ratio = f"{first['compile'] / first['fuse']:.2f}"
    rows = [[f"first call and backward of {FIRST_CALL}", *(f"{s:.1f} s" for s in first.values()), ratio]]
    for title in SMALL_CALLS:
        found = small_call_times(title)
        cells = [*(f"{s * 1e6:.0f} µs" for s in found.values()), f"{found['compile'] / found['fuse']:.2f}"]
        rows.append([f"a later call of {title}, 64 elements, with autograd", *cells])
    return report.table(["one call", "`torch.compile`", "`fuse`", "times as fast"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--write", action="store_true", help="put the tables into docs/fuse.md")
    choice.add_argument("--only", metavar="WORD", help="time only the layers with this in their title")
    choice.add_argument("--first-call", choices=COMPILERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(ok.get_num_threads())
    if options.first_call:
        return time_first_call(options.first_call)
    if options.only is not None:
        return print(layers_table([title for title in LARGE if options.only.lower() in title.lower()])[0])
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps its precompiled headers in the temporary folder. The layers then reuse these caches.
        os.environ.update(TMPDIR=folder, TORCHINDUCTOR_CACHE_DIR=folder, OPKILN_CACHE_DIR=f"{folder}/opkiln")
        tempfile.tempdir = folder
        first = {name: first_call(name) for name in COMPILERS}
        layers, mean = layers_table([*LARGE])
        print(text := f"{report.machine('PyTorch')}\n\n{layers}\n\n{calls_table(first)}")
    if options.write:
        report.fill("docs/fuse.md", layers=text)
        headline = (
            f"Over {len(LARGE)} layers from papers, that is **{mean:.1f} times as fast** as "
            f"`torch.compile`, forward plus backward, in the geometric mean. The first call takes "
            f"{first['fuse']:.1f} s against {first['compile']:.1f} s ([method](docs/fuse.md#speed))."
        )
        report.fill("README.md", layers=headline)
    return None


if __name__ == "__main__":
    main()
