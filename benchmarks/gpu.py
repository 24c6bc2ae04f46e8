"""Times each op on a GPU beside a device copy, PyTorch, torch.compile and plain CuPy, and prints Markdown.

    python benchmarks/gpu.py [--op NAME] [--dtype float32|bfloat16] [--no-compile]

A rate is the bytes that the op must read and write, over its time between two CUDA events. Every contender
allocates its own results and is credited with the same bytes. A backward is timed alone, from saved values.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module, util
from pathlib import Path
from typing import Any

import numpy as np

if util.find_spec("opkiln") is None:  # a bare checkout
    sys.path[:0] = [str(Path(__file__).resolve().parent.parent / name) for name in ("generated", "runtime")]

import cupy as cp
from gpu_cases import CASES

import opkiln as ok
from opkiln_runtime import cuda, dtypes

Work = Callable[[], Any]
SHARE_OF_COPY = 0.9  # the target
NOISE = 0.02  # by which a peer must be faster to count as ahead
PEERS = ("PyTorch", "torch.compile", "CuPy")


def first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def with_opkiln(name: str, *arguments: Any) -> tuple[Work, Work]:
    """The forward and the backward, from the inputs and then `grad`."""
    *inputs, grad = arguments
    op = CASES[name].ours or getattr(ok, name)
    tensors = [ok.Tensor(array, requires_grad=dtypes.is_float(array.dtype)) for array in inputs]
    with ok.GradientTape(persistent=True) as tape:
        result = first(op(*tensors))
    sources = [tensor for tensor in tensors if tensor.requires_grad]
    return lambda: op(*inputs), lambda: tape.gradient(result, sources, grad=grad)


def with_cupy(name: str, *arguments: Any) -> tuple[Work, Work]:
    return lambda: CASES[name].value(*arguments[:-1]), lambda: CASES[name].gradients(*arguments)


def to_torch(array: Any, device: str = "cuda") -> Any:
    import torch

    host = array.get()
    if host.dtype.name == "bfloat16":
        return torch.from_numpy(host.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(host).to(device)


def with_torch(name: str, *arguments: Any, compiled: bool = False) -> tuple[Work, Work]:
    import torch

    *inputs, grad = arguments

    def op(*tensors: Any) -> Any:
        return CASES[name].torch(torch.nn.functional, *tensors)

    run = torch.compile(op, dynamic=False) if compiled else op
    tensors = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    result, sources = first(run(*tensors)), [tensor for tensor in tensors if tensor.requires_grad]
    return lambda: run(*inputs), lambda: torch.autograd.grad(result, sources, grad, retain_graph=True)


def seconds(work: Work, calls: int) -> float:
    """The median of five rounds. A round's calls are queued back to back, which hides the host's time."""
    rounds = []
    for _ in range(5):
        start, end = cp.cuda.Event(), cp.cuda.Event()
        work()
        start.record()
        for _ in range(calls):
            work()
        end.record()
        end.synchronize()
        rounds.append(cp.cuda.get_elapsed_time(start, end) / 1000 / calls)
    return float(statistics.median(rounds))


def host_seconds(work: Work, calls: int) -> float:
    rounds = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        rounds.append((time.perf_counter() - start) / calls)
        cp.cuda.Device().synchronize()
    return min(rounds)


def make_inputs(rows: int, width: int, dtype: str) -> dict[str, list[Any]]:
    """Arrays for each letter of `Case.inputs`. The last matrix is `grad`."""
    random = np.random.default_rng(0)

    def normal(*shape: int) -> Any:
        return cp.asarray(random.standard_normal(shape, np.float32).astype(dtypes.parse(dtype)))

    return {
        "x": [normal(rows, width) for _ in range(3)],
        "w": [normal(width) for _ in range(2)],
        "t": [cp.asarray(random.integers(width, size=rows))],
    }


def arguments_of(name: str, arrays: dict[str, list[Any]]) -> tuple[list[Any], Any, tuple[int, int]]:
    """A case's inputs, its `grad`, and the bytes that its forward and its backward must move."""
    case, unused = CASES[name], {letter: iter(each) for letter, each in arrays.items()}
    inputs = [next(unused[letter]) for letter in case.inputs]
    results = (case.ours or getattr(ok, name))(*inputs)
    grad = arrays["x"][-1].ravel()[: first(results).size].reshape(first(results).shape)
    read = sum(array.nbytes for array in inputs)
    forward = read + sum(array.nbytes for array in (results if isinstance(results, tuple) else [results]))
    backward = case.backward_moves * inputs[0].nbytes if case.backward_moves else 2 * read + grad.nbytes
    return inputs, grad, (forward, backward)


def adamw_with_opkiln(param: Any, grad: Any) -> list[Work]:
    optimizer = ok.optim.AdamW([param.copy()])
    return [lambda: optimizer.step([grad])]


def adamw_with_torch(param: Any, grad: Any, compiled: bool = False) -> list[Work]:
    import torch

    tensor = param.clone().requires_grad_()
    tensor.grad = grad
    optimizer = torch.optim.AdamW([tensor], fused=None if compiled else True)
    return [torch.compile(optimizer.step) if compiled else optimizer.step]


def adamw_with_cupy(param: Any, grad: Any) -> list[Work]:
    p, m, v = param.copy(), cp.zeros(param.shape, np.float32), cp.zeros(param.shape, np.float32)

    def step() -> None:  # late in a run, when the corrections have become 1
        m[...] = 0.9 * m + 0.1 * grad
        v[...] = 0.999 * v + 0.001 * grad * grad
        p[...] = p * (1 - 1e-5) - 1e-3 * m / (cp.sqrt(v) + 1e-8)

    return [step]


def measure(
    name: str, arrays: dict[str, list[Any]], peers: Sequence[str], calls: int
) -> dict[str, dict[str, float]]:
    """For each of an op's rows in the table, its contenders' bytes a second."""
    makers: list[Callable[..., Sequence[Work]]]
    if name == "AdamW":
        param, _, grad = arrays["x"]
        moves = {"AdamW step": 3 * param.nbytes + 4 * 4 * param.size}  # with the state in float32
        arguments, makers = [param, grad], [adamw_with_opkiln, adamw_with_torch, adamw_with_cupy]
    else:
        inputs, grad, (forward, backward) = arguments_of(name, arrays)
        moves = {f"{name} forward": forward, f"{name} backward": backward}
        arguments = [*inputs, grad]
        makers = [partial(make, name) for make in (with_opkiln, with_torch, with_cupy)]
    ours, eager, plain = makers
    contenders = {"opkiln": partial(ours, *arguments), "CuPy": partial(plain, *arguments)}
    if "PyTorch" in peers:
        import_module("torch").compiler.reset()
        contenders["PyTorch"] = partial(eager, *map(to_torch, arguments))
        contenders["torch.compile"] = partial(contenders["PyTorch"], compiled=True)

    rates: dict[str, dict[str, float]] = {label: {} for label in moves}
    for who in ("opkiln", *peers):
        try:
            for (label, moved), work in zip(moves.items(), contenders[who](), strict=True):
                rates[label][who] = moved / seconds(work, calls)
        except Exception as error:  # a peer that cannot run a case leaves a gap
            if who == "opkiln":
                raise
            print(f"{who} cannot run {name}: {str(error)[:200]}", file=sys.stderr)
    return rates


def table_row(label: str, rates: dict[str, float], copy: float) -> str:
    ours = rates["opkiln"]
    misses = [f"behind {peer}" for peer, rate in rates.items() if rate > ours * (1 + NOISE)]
    misses += [f"under {SHARE_OF_COPY:.0%}"] * (ours < SHARE_OF_COPY * copy)
    cells = [f"{rates[who] / 1e9:.0f}" if who in rates else "-" for who in ("opkiln", *PEERS)]
    return f"| {label} | {' | '.join(cells)} | {ours / copy:.0%} | {', '.join(misses) or 'met'} |"


def find_peers(compiled: bool) -> list[str]:
    if util.find_spec("torch") is None or not import_module("torch").cuda.is_available():
        print("PyTorch with CUDA is not installed, so its columns are empty", file=sys.stderr)
        return ["CuPy"]
    import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]
    return [peer for peer in PEERS if compiled or peer != "torch.compile"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--op", action="append", choices=[*CASES, "AdamW"], metavar="NAME")
    parser.add_argument("--dtype", action="append", choices=["float32", "bfloat16"])
    parser.add_argument("--rows", type=int, default=16384)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--calls", type=int, default=20, help="in each timed round")
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which takes minutes"
    )
    options = parser.parse_args(argv)

    facts, peers = cuda.describe(), find_peers(not options.no_compile)
    print(f"{facts['devices'][0]['name']}, CuPy {facts['cupy']}, NVRTC {facts['nvrtc']}")
    for dtype in options.dtype or ["float32", *["bfloat16"] * bool(util.find_spec("ml_dtypes"))]:
        arrays = make_inputs(options.rows, options.width, dtype)
        x = arrays["x"][0]
        copy = 2 * x.nbytes / seconds(x.copy, options.calls)
        print(f"\n{dtype}, {options.rows} x {options.width}, in GB/s. A device copy: {copy / 1e9:.0f}.\n")
        print(f"| op | opkiln | {' | '.join(PEERS)} | of a copy | target |\n|{'---|' * 7}")
        for name in options.op or [*CASES, "AdamW"]:
            for label, rates in measure(name, arrays, peers, options.calls).items():
                print(table_row(label, rates, copy), flush=True)

    small = cp.asarray(np.ones((4, 64), np.float32))
    calls = {"ok.tanh": ok.tanh, "ok.softmax": ok.softmax, "cupy.tanh": cp.tanh}
    print("\n| call on 256 elements | host time in microseconds |\n|---|---|")
    for label, function in calls.items():
        print(f"| {label} | {1e6 * host_seconds(partial(function, small), 10 * options.calls):.1f} |")


if __name__ == "__main__":
    main()
