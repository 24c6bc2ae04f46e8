"""Times opkiln's PyTorch bridge against PyTorch's own ops on the CPU, and prints a Markdown table.

    python benchmarks/cpu/bridge.py [--write]

The two sides of each row take turns, so that both meet the same load, and each is given its best time.
"""

import argparse
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F

import opkiln as ok
import opkiln.torch as ot
import report
from opkiln_tool import load
from timing import race

SCHEMA = {
    "schema_version": 1,
    "package": "bridge_benchmark",
    "ops": {"bias_gelu": {"inputs": ["x", "bias"], "formula": "gelu(x + bias)"}},
}


class Row(NamedTuple):
    name: str
    theirs: Callable[[], object]
    ours: Callable[[], object]
    is_large: bool = False  # then the ratio of the times matters, and otherwise their difference


def per_call_rows() -> Iterator[Row]:
    target = torch.arange(4)
    for recorded in (False, True):
        x, weight, bias = (torch.randn(shape, requires_grad=recorded) for shape in [(4, 16), 16, 16])
        calls = {
            "silu": (lambda x=x: F.silu(x), lambda x=x: ot.silu(x)),
            "layer_norm": (
                lambda x=x, w=weight, b=bias: F.layer_norm(x, (16,), w, b),
                lambda x=x, w=weight, b=bias: ot.layer_norm(x, w, b),
            ),
            "cross_entropy": (
                lambda x=x: F.cross_entropy(x, target),
                lambda x=x: ot.cross_entropy(x, target),
            ),
        }
        for name, (theirs, ours) in calls.items():
            yield Row(f"one call of `{name}`, 64 elements{', with autograd' * recorded}", theirs, ours)


def large_rows() -> Iterator[Row]:
    x, bias = torch.randn(4096, 4096, requires_grad=True), torch.randn(4096, requires_grad=True)
    grad, target = torch.randn(4096, 4096), torch.randint(4096, (4096,))
    bias_gelu = load(SCHEMA).torch.bias_gelu
    yield Row(
        "`gelu(x + bias)`, 4096 x 4096, forward and backward",
        lambda: torch.autograd.grad(F.gelu(x + bias), (x, bias), grad),
        lambda: torch.autograd.grad(bias_gelu(x, bias), (x, bias), grad),
        is_large=True,
    )
    yield Row(
        "`cross_entropy`, 4096 x 4096, forward and backward",
        lambda: torch.autograd.grad(F.cross_entropy(x, target), x),
        lambda: torch.autograd.grad(ot.cross_entropy(x, target), x),
        is_large=True,
    )


def measure(row: Row) -> list[str]:
    row.theirs(), row.ours()
    theirs, ours = race({"theirs": row.theirs, "ours": row.ours}, rounds=6 if row.is_large else 20).values()
    if row.is_large:
        return [row.name, f"{theirs * 1e3:.0f} ms", f"{ours * 1e3:.0f} ms", f"{theirs / ours:.2f}x as fast"]
    return [row.name, f"{theirs * 1e6:.1f} µs", f"{ours * 1e6:.1f} µs", f"{(ours - theirs) * 1e6:+.1f} µs"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--write", action="store_true", help="put the table into docs/pytorch.md")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(ok.get_num_threads())
    rows = [measure(row) for rows in (per_call_rows, large_rows) for row in rows()]
    table = report.table(["float32", "PyTorch", "opkiln", "result"], rows)
    print(text := f"{report.machine('NumPy', 'PyTorch')}\n\n{table}")
    if options.write:
        report.fill("docs/pytorch.md", bridge=text)


if __name__ == "__main__":
    main()
