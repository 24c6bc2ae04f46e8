"""Layouts, scaling, whole training steps and start-up. Each gives rows of (what, result)."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import opkiln as ok
import report
from derivatives import Row, second_derivatives
from routing import info_nce, router
from timing import race

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent.parent / "examples"))


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def _against_eager(what: str, ours: Callable[[], object], eager: Callable[[], object]) -> Row:
    np.testing.assert_allclose(np.asarray(ours()), np.asarray(eager()), rtol=1e-3, atol=1e-5)
    times = race({"ours": ours, "eager": eager})
    ratio = times["eager"] / times["ours"]
    return f"{what}: PyTorch eager's time over ours", f"{ratio:.2f}"


def relu_against_a_copy() -> Iterator[Row]:
    x, threads = _normal(2**24), ok.get_num_threads()
    out = ok.relu(x)
    pieces = np.array_split(out, threads), np.array_split(x, threads)
    with ThreadPoolExecutor(threads) as pool:
        copies = {
            "numpy": lambda: list(pool.map(np.copyto, *pieces)),
            "torch": partial(torch.from_numpy(out).copy_, torch.from_numpy(x)),
        }
        times = race({"ours": partial(ok.relu, x, out=out), **copies})
    ratio = times.pop("ours") / min(times.values())
    yield "relu at 16M with `out=`: our time over a threaded copy's", f"{ratio:.2f}"


def fresh_pages() -> Iterator[Row]:
    (ratio,) = _alone("fresh_pages", "both")
    what = "gelu at 16M, with glibc's allocator as installed: PyTorch eager's time over ours"
    yield what, f"{ratio:.2f}"


def layouts() -> Iterator[Row]:
    x, y, column = _normal(1000, 1000), _normal(1000, 1001)[:, 1:].copy(), _normal(1000, 1)
    tx, ty, tcolumn = map(torch.from_numpy, (x, y, column))
    yield _against_eager("gelu of a transposed 1M", partial(ok.gelu, x.T), partial(F.gelu, tx.T))
    yield _against_eager("`x + y.T` at 1M", partial(ok.add, x, y.T), partial(torch.add, tx, ty.T))
    yield _against_eager("`x * column` at 1M", partial(ok.mul, x, column), partial(torch.mul, tx, tcolumn))
    yield _against_eager(
        "softmax over the first axis of 1M", partial(ok.softmax, x, 0), partial(tx.softmax, 0)
    )


def softmax_from_its_output() -> Iterator[Row]:
    y, grad = ok.softmax(_normal(256, 1024)), _normal(256, 1024)
    theirs = partial(torch._softmax_backward_data, *map(torch.from_numpy, (grad, y)), -1, torch.float32)
    ours = partial(ok.softmax_backward_from_output, y, grad)
    yield _against_eager("`softmax_backward_from_output` at 256K", ours, theirs)


def scaling() -> Iterator[Row]:
    def chain(length: int) -> None:
        x = y = ok.Tensor(np.ones(4, np.float32), requires_grad=True)
        with ok.GradientTape() as tape:
            for _ in range(length):
                y = y.tanh()
        tape.gradient(y, x, x.data)

    def loop(rows: int) -> None:
        ok.grad(lambda x: sum((row * row).sum() for row in x))(np.ones((rows, 4), np.float32))

    x = _normal(81920, 1024)
    for what, small, large in [
        ("elements (gelu, from 8M)", partial(ok.gelu, x[:8192]), partial(ok.gelu, x)),
        ("rows (softmax, from 8192)", partial(ok.softmax, x[:8192]), partial(ok.softmax, x)),
        ("tape length (from 5,000)", partial(chain, 5_000), partial(chain, 50_000)),
        ("rows of a Python loop on a tape (from 2,000)", partial(loop, 2_000), partial(loop, 20_000)),
    ]:
        small(), large()
        times = race({"small": small, "large": large})
        ratio = times["large"] / times["small"]
        yield f"ten times the {what}: times the time", f"{ratio:.1f}"
    ok.release_memory()


def fingerprints() -> Iterator[Row]:
    def round_trip(source: ok.Tensor) -> None:
        with ok.GradientTape() as tape:
            y = source.gelu()
        tape.gradient(y, source, x)

    x = _normal(2**18)
    shared, private = ok.Tensor(x, requires_grad=True), ok.Tensor(x.copy(), requires_grad=True)
    times = race({"shared": partial(round_trip, shared), "private": partial(round_trip, private)})
    ratio = times["shared"] / times["private"]
    what = "gelu's round trip at 256K: its time if the tape must fingerprint the input over that if not"
    yield what, f"{ratio:.2f}"


def beside_blas() -> Iterator[Row]:
    a, x = _normal(512, 512), _normal(512, 512)

    def product_after(before: Callable[[], object]) -> float:
        before()
        start = time.perf_counter()
        a @ a
        return time.perf_counter() - start

    def alone() -> None:
        threads = ok.get_num_threads()
        ok.set_num_threads(1)
        ok.gelu(x)
        ok.set_num_threads(threads)

    pairs = [(product_after(partial(ok.gelu, x)), product_after(alone)) for _ in range(200)]
    ratio = np.divide(*np.median(pairs, axis=0))
    what = "a matrix product after a threaded op: its time over that after an unthreaded one"
    yield what, f"{ratio:.2f}"


def between_pytorchs_ops() -> Iterator[Row]:
    a, x = torch.randn(256, 256), torch.randn(512, 512)

    def product_after(op: Callable[[torch.Tensor], object]) -> float:
        op(x)
        start = time.perf_counter()
        a @ a
        return time.perf_counter() - start

    ours, theirs = (np.median([product_after(op) for _ in range(500)]) for op in (ok.torch.gelu, F.gelu))
    what = "PyTorch's matrix product after our gelu: its time over that after PyTorch's gelu"
    yield what, f"{ours / theirs:.2f}"


def digits_step() -> Iterator[Row]:
    import digits

    images, labels = _normal(digits.BATCH, 64), np.arange(digits.BATCH) % 10
    layers = digits.make_layers(np.random.default_rng(0))
    theirs = [[torch.tensor(p, requires_grad=True) for p in (w.data.T.copy(), b.data)] for w, b in layers]
    optimizer = torch.optim.AdamW([p for layer in theirs for p in layer], fused=True)
    batch, targets = torch.from_numpy(images), torch.from_numpy(labels)

    def eager() -> torch.Tensor:
        x = batch
        for layer in theirs[:-1]:
            x = F.gelu(F.linear(x, *layer))
        loss = F.cross_entropy(F.linear(x, *theirs[-1]), targets, label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    ours = partial(digits.train_step, layers, ok.optim.AdamW(layers), ok.Tensor(images), ok.Tensor(labels))
    np.testing.assert_allclose(
        [float(ours()) for _ in range(3)], [float(eager()) for _ in range(3)], rtol=1e-4
    )
    times = race({"ours": ours, "eager": eager}, pause=0.15)  # OpenBLAS spins for about 0.1 s
    ratio = times["eager"] / times["ours"]
    what = "a training step of the digits network: PyTorch eager's time over ours"
    yield what, f"{ratio:.2f}"


def many_small_params() -> Iterator[Row]:
    """The kernels take no time here, so this is the host's work for each param."""
    ours, theirs = ([torch.ones(8) for _ in range(300)] for _ in range(2))
    for param in (*ours, *theirs):
        param.grad = torch.ones(8)
    steps = {"ours": ok.torch.optim.AdamW(ours).step, "fused": torch.optim.AdamW(theirs, fused=True).step}
    for step in steps.values():
        step()
    torch.testing.assert_close(ours, theirs)
    times = race(steps)
    ratio = times["fused"] / times["ours"]
    what = "AdamW on 300 params of 8 elements, through the bridge: PyTorch's fused time over ours"
    yield what, f"{ratio:.2f}"


def _alone(task: str, library: str, **environment: str) -> list[float]:
    """The figures that alone.py prints, from a process with the allocator as installed."""
    plain = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    command = [sys.executable, str(HERE / "alone.py"), task, library]
    output = subprocess.run(command, env=plain | environment, check=True, stdout=subprocess.PIPE, text=True)
    return [float(word) for word in output.stdout.split()]


def gpt2_step() -> Iterator[Row]:
    (seconds, peak, loss), (eager_seconds, eager_peak, eager_loss) = (
        _alone("gpt2", n) for n in ("opkiln", "torch")
    )
    np.testing.assert_allclose(loss, eager_loss, rtol=1e-3)
    speed, memory = eager_seconds / seconds, peak / eager_peak
    what = "a training step of distilgpt2 on 4 x 128 tokens"
    yield f"{what}: PyTorch eager's time over ours", f"{speed:.2f}"
    yield f"{what}: our peak memory over PyTorch eager's", f"{memory:.2f}"


def cross_entropy_memory() -> Iterator[Row]:
    ratio = _alone("cross_entropy", "opkiln")[0] / _alone("cross_entropy", "torch")[0]
    what = "cross_entropy and its backward on 2048 x 50257: our extra memory over PyTorch eager's"
    yield what, f"{ratio:.2f}"


def start_up() -> Iterator[Row]:
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        # With Python's bytecode cached, as pip leaves it.
        bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        for turn in range(2):
            cache = f"{folder}/kernels{turn}"
            runs.append([_alone("start", "opkiln", OPKILN_CACHE_DIR=cache, **bytecode) for _ in range(3)])
    (_, cold), *warm = np.min(runs, axis=0)
    importing, first = np.min(warm, axis=0)
    yield "the first gelu, with an empty cache", f"{cold:.2f} s"
    yield "the first gelu, with a warm cache", f"{first * 1e3:.1f} ms"
    yield "`import opkiln`, after NumPy", f"{importing * 1e3:.0f} ms"


EXTRAS = {
    function.__name__: function
    for function in (
        many_small_params,
        *(relu_against_a_copy, fresh_pages, layouts, softmax_from_its_output, scaling, between_pytorchs_ops),
        *(fingerprints, beside_blas, digits_step, gpt2_step, second_derivatives, router, info_nce),
        *(cross_entropy_memory, start_up),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=EXTRAS, default=list(EXTRAS))
    parser.add_argument("--write", action="store_true", help="put the table in the docs")
    options = parser.parse_args()
    torch.set_num_threads(ok.get_num_threads())
    rows = [row for name in options.only for row in EXTRAS[name]()]
    print(text := report.table(["measure", "result"], rows))
    if options.write:
        report.fill("docs/performance.md", extras=text)


if __name__ == "__main__":
    main()
