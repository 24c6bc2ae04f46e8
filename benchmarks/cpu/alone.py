"""Measures that need a process to themselves: `alone.py TASK LIBRARY` prints a line of numbers."""

import re
import sys
import time
from pathlib import Path

import numpy as np


def memory(field: str) -> int:
    """Kilobytes, from Linux's account of this process."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def reset_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS")


def start(library: str) -> list[float]:
    x = np.ones(1000, np.float32)
    before = time.perf_counter()
    import opkiln as ok

    imported = time.perf_counter()
    ok.gelu(x)
    return [imported - before, time.perf_counter() - imported]


def fresh_pages(library: str) -> list[float]:
    import torch

    import opkiln as ok
    from timing import race

    x = np.random.default_rng(0).standard_normal(2**24, np.float32)
    ok.gelu(x)
    times = race({"ours": lambda: ok.gelu(x), "eager": lambda: torch.nn.functional.gelu(torch.from_numpy(x))})
    return [times["eager"] / times["ours"]]


def cross_entropy(library: str) -> list[float]:
    logits, target = np.random.default_rng(0).random((2048, 50257), np.float32), np.arange(2048)
    if library == "torch":
        import torch

        leaf, before = torch.from_numpy(logits).requires_grad_(), reset_peak()
        torch.nn.functional.cross_entropy(leaf, torch.from_numpy(target)).backward()
    else:
        import opkiln as ok

        before = reset_peak()
        ok.grad(ok.cross_entropy)(logits, target)
    return [memory("VmHWM") - before]


def gpt2(library: str) -> list[float]:
    """The best time of a step, the most memory that the model and its training take, and the last loss."""
    sys.path.append(str(Path(__file__).parent.parent.parent / "examples"))
    import gpt2 as example

    folder = example.find("distilbert/distilgpt2")
    tokens = np.random.default_rng(0).integers(50257, size=(4, 129))
    if library == "torch":
        import torch
        from transformers import GPT2LMHeadModel

        before = reset_peak()
        # With PyTorch's fused GELU in place of the model's own expression, and without dropout, like ours.
        model = GPT2LMHeadModel.from_pretrained(folder, activation_function="gelu_pytorch_tanh").eval()
        fused, batch = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True), torch.from_numpy(tokens)

        def step() -> float:
            logits = model(batch[:, :-1], use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
            del logits
            loss.backward()
            fused.step()
            fused.zero_grad()
            return loss.item()
    else:
        import opkiln as ok

        before = reset_peak()
        params, config = example.load(folder)
        optimizer = ok.optim.AdamW(params, lr=5e-5)

        def step() -> float:
            return float(example.train_step(params, config, optimizer, ok.Tensor(tokens)))

    times = []
    for _ in range(3):
        started, loss = time.perf_counter(), step()
        times.append(time.perf_counter() - started)
    return [min(times), memory("VmHWM") - before, loss]


if __name__ == "__main__":
    print(*globals()[sys.argv[1]](sys.argv[2]))
