"""Checks and times each op on a GPU, beside a device copy, PyTorch, torch.compile and plain CuPy.

    python benchmarks/gpu.py [--op NAME] [--dtype float32|bfloat16] [--no-compile]
    python benchmarks/gpu.py --quick

It prints Markdown. A rate is the bytes that the op must read and write, over its time between two CUDA
events. Every contender allocates its own results and is credited with the same bytes. The exit status is 1
if a value is wrong or opkiln fails, and 3 if all is right but the PyTorch bridge or bfloat16 could not run.
"""

import argparse
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module, util
from pathlib import Path

import numpy as np

if util.find_spec("opkiln") is None:  # a bare checkout
    sys.path[:0] = [str(Path(__file__).resolve().parent.parent / name) for name in ("generated", "runtime")]

import cupy as cp
from gpu_contenders import OURS, PEERS, can_run, normal, pose, prepare
from gpu_tasks import OPS, Task, quick_tasks
from gpu_values import worst_error

import opkiln as ok

NOISE = 0.02  # by which a peer must be faster to count as ahead
WRONG, INCOMPLETE = 1, 3
HAS_BFLOAT16 = util.find_spec("ml_dtypes") is not None


class Timer:
    """Each timed call follows a large copy, which empties the L2 cache and lets the host run ahead."""

    def __init__(self, calls: int, buffer_bytes: int) -> None:
        self._calls = calls
        self._source = normal([buffer_bytes // 4], "float32", seed=0)
        self._target = cp.empty_like(self._source)

    def _copy(self, size: int) -> None:
        # cudaMemcpyAsync. `array.copy()` is one of CuPy's kernels, and slower.
        self._target.data.copy_from_device_async(self._source.data, size)

    def seconds(self, work: Callable[[], object]) -> float:
        events = [(cp.cuda.Event(), cp.cuda.Event()) for _ in range(self._calls)]
        work()
        for start, end in events:
            self._copy(self._source.nbytes)
            start.record()
            work()
            end.record()
        events[-1][1].synchronize()
        return float(statistics.median(cp.cuda.get_elapsed_time(*pair) for pair in events)) / 1000

    def copy_rate(self, moved: int) -> float:
        """Of a copy that reads and writes so many bytes in all, or as many as the buffers hold."""
        size = min(moved // 2, self._source.nbytes)
        return 2 * size / self.seconds(partial(self._copy, size))


def host_seconds(work: Callable[[], object], calls: int) -> float:
    rounds = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        rounds.append((time.perf_counter() - start) / calls)
        cp.cuda.Device().synchronize()
    return min(rounds)


def table_row(
    label: str, rates: Mapping[str, float], copy: float, wrong: Sequence[str], names: Sequence[str]
) -> str:
    cells = [f"{rates[who] / 1e9:.0f}" if who in rates else "-" for who in names]
    slowest = min((rates[who] for who in OURS if who in rates), default=0.0)
    behind = [f"behind {who}" for who in PEERS if rates.get(who, 0.0) > slowest * (1 + NOISE)]
    verdict = ", ".join([f"WRONG: {who}" for who in wrong] or behind) or "behind no peer"
    return f"| {label} | {' | '.join(cells)} | {copy / 1e9:.0f} | {slowest / copy:.0%} | {verdict} |"


def measure(task: Task, names: Sequence[str], timer: Timer) -> bool:
    """Prints a row for each phase of the task. Gives whether opkiln's results were right."""
    problem, wrong = pose(task), []
    rates: dict[str, dict[str, float]] = {phase: {} for phase in problem.moves}
    for who in (who for who in names if can_run(who, task.op)):
        try:
            works = prepare(who, problem)
            if who in OURS and (error := worst_error(problem, works)) > 1:
                raise ArithmeticError(f"an error is {error:.3g} times its limit")
            for (phase, moved), work in zip(problem.moves.items(), works, strict=True):
                rates[phase][who] = moved / timer.seconds(work)
        except Exception:  # a peer that cannot run a case only leaves a gap
            print(f"{who} failed on {task.op}, {task}:\n{traceback.format_exc()}", file=sys.stderr)
            if who in OURS:
                wrong.append(who)
    for phase, moved in problem.moves.items():
        label = f"{task.op} {phase} | {task}"
        print(table_row(label, rates[phase], timer.copy_rate(moved), wrong, names), flush=True)
    return not wrong


def release_memory() -> None:
    """Neither library can use what the other's pool holds."""
    cp.get_default_memory_pool().free_all_blocks()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def print_host_times(has_torch: bool, calls: int) -> None:
    small = cp.asarray(np.ones((4, 64), np.float32))
    cases = {"ok.tanh": (ok.tanh, small), "ok.softmax": (ok.softmax, small), "cupy.tanh": (cp.tanh, small)}
    if has_torch:
        torch = import_module("torch")
        tensor = torch.ones(4, 64, device="cuda")
        cases |= {"ok.torch.tanh": (ok.torch.tanh, tensor), "torch.tanh": (torch.tanh, tensor)}
    print("\n| call on 256 elements | host time in microseconds |\n|---|---|")
    for label, (function, array) in cases.items():
        print(f"| {label} | {1e6 * host_seconds(partial(function, array), calls):.1f} |")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--op", action="append", choices=OPS, metavar="NAME")
    parser.add_argument("--dtype", action="append", choices=["float32", "bfloat16"])
    parser.add_argument("--rows", type=int, default=16384)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--calls", type=int, default=20, help="that are timed, of which the median counts")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow")
    parser.add_argument("--quick", action="store_true", help="a training step's shapes, beside PyTorch alone")
    parser.add_argument("--small", action="store_true", help="shrink every array, for the stand-in")
    options = parser.parse_args(argv)
    if min(options.rows, options.width, options.calls) < 1:
        parser.error("--rows, --width and --calls must be at least 1")
    return options


def choose_tasks(options: argparse.Namespace) -> list[Task]:
    ops = options.op or OPS
    if options.quick:
        tasks = [task for task in quick_tasks("bfloat16" if HAS_BFLOAT16 else "float16") if task.op in ops]
    else:
        dtypes = options.dtype or (["float32", "bfloat16"] if HAS_BFLOAT16 else ["float32"])
        tasks = [Task(op, options.rows, options.width, dtype) for dtype in dtypes for op in ops]
    return [task.shrunk() for task in tasks] if options.small else tasks


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    has_torch = util.find_spec("torch") is not None and import_module("torch").cuda.is_available()
    names = ["opkiln", "opkiln.torch", "PyTorch"] if has_torch else ["opkiln"]
    if not options.quick:
        names += ["torch.compile", "CuPy"] if has_torch and not options.no_compile else ["CuPy"]

    gpu = cp.cuda.runtime.getDeviceProperties(cp.cuda.Device().id)
    timer = Timer(options.calls, 1 << 16 if options.small else min(1 << 30, gpu["totalGlobalMem"] // 32))
    print(f"GB/s on {gpu['name'].decode()}, with CuPy {cp.__version__}.\n")
    print(
        f"| op | arrays | {' | '.join(names)} | copy | of the copy | remarks |\n|{'---|' * (len(names) + 5)}"
    )
    right = True
    for task in choose_tasks(options):
        right &= measure(task, names, timer)
        release_memory()
    print_host_times(has_torch, 10 * options.calls)

    if not has_torch:
        print("\nNot run: the PyTorch bridge, since there is no PyTorch that sees a GPU.")
    if lacks_bfloat16 := not (HAS_BFLOAT16 or options.dtype):
        print("\nNot run: bfloat16, which needs ml_dtypes.")
    if not right:
        return WRONG
    return INCOMPLETE if lacks_bfloat16 or not has_torch else 0


if __name__ == "__main__":
    sys.exit(main())
