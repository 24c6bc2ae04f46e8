"""Times opkiln's PyTorch bridge against PyTorch's own ops on the CPU, and prints a Markdown table.

    python benchmarks/cpu/bridge.py [--write]

The two sides of each row take turns, so that both meet the same load, and each is given its best time.
"""

import argparse
import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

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
MOST_OVERHEAD = 8e-6


class Row(NamedTuple):
    name: str
    theirs: Callable[[], object]
    ours: Callable[[], object]
    speed_up: float | None = None  # the target; without one it is MOST_OVERHEAD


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
        speed_up=1.5,
    )
    yield Row(
        "`cross_entropy`, 4096 x 4096, forward and backward",
        lambda: torch.autograd.grad(F.cross_entropy(x, target), x),
        lambda: torch.autograd.grad(ot.cross_entropy(x, target), x),
        speed_up=1.5,
    )


def training_step(model: Any, tokens: torch.Tensor) -> Callable[[], None]:
    """The loss and the optimiser are PyTorch's on both sides, so that only `patch` differs."""
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step() -> None:
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    return step


def model_rows() -> Iterator[Row]:
    import transformers

    transformers.logging.set_verbosity_error()
    shared = {"vocab_size": 1024, "hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
    configs = {
        "GPT-2": transformers.GPT2Config(**shared, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
        "Llama": transformers.LlamaConfig(**shared, intermediate_size=688),
    }
    tokens = torch.randint(1024, (8, 128))
    for name, config in configs.items():
        model = transformers.AutoModelForCausalLM.from_config(config)
        patched = copy.deepcopy(model)
        ot.patch(patched)
        title = f"training step of a patched {name}: 4 layers, width 256, 8 x 128 tokens"
        yield Row(title, training_step(model, tokens), training_step(patched, tokens), speed_up=1)


def measure(row: Row) -> list[str]:
    row.theirs(), row.ours()
    theirs, ours = race(
        {"theirs": row.theirs, "ours": row.ours}, rounds=20 if row.speed_up is None else 6
    ).values()
    if row.speed_up is None:
        times = [f"{seconds * 1e6:.1f} µs" for seconds in (theirs, ours)]
        result, target = f"{(ours - theirs) * 1e6:+.1f} µs", f"at most +{MOST_OVERHEAD * 1e6:.0f} µs"
        is_met = ours - theirs <= MOST_OVERHEAD
    else:
        times = [f"{seconds * 1e3:.0f} ms" for seconds in (theirs, ours)]
        result, target = f"{theirs / ours:.2f}x as fast", f"at least {row.speed_up:g}x"
        is_met = theirs / ours >= row.speed_up
    return [row.name, *times, result if is_met else f"**{result}**", target]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--write", action="store_true", help="put the table into docs/pytorch.md")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(ok.get_num_threads())
    rows = [measure(row) for rows in (per_call_rows, large_rows, model_rows) for row in rows()]
    table = report.table(["float32", "PyTorch", "opkiln", "result", "target"], rows)
    print(text := f"{report.machine('NumPy', 'PyTorch')}\n\n{table}")
    if options.write:
        report.fill("docs/pytorch.md", bridge=text)


if __name__ == "__main__":
    main()
