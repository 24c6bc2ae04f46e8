"""Hands the ops out to processes, which compile side by side. Then one at a time measures."""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from typing import Any
from unittest import mock

from tqdm import tqdm

import opkiln as ok
from report import Result

# With these glibc keeps what is freed, so a new result meets no page faults. It reads them only at start-up.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_ARENA_MAX": "1"}
_MOST_WORKERS = 4


def _in_worker(name: str, *arguments: Any) -> Any:
    return getattr(import_module("ops"), name)(*arguments)


def time_ops(
    sizes: Sequence[str], ops: Sequence[str] | None, dtypes: Sequence[str], with_compile: bool
) -> Iterator[tuple[str, list[Result]]]:
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, KEEP_MEMORY, TORCHINDUCTOR_COMPILE_THREADS="1"))
        count, context = min(ok.get_num_threads(), _MOST_WORKERS), multiprocessing.get_context("spawn")
        workers = [ProcessPoolExecutor(1, context) for _ in range(count)]
        for worker in workers:
            stack.callback(worker.shutdown, cancel_futures=True)
        plans = {
            size: workers[0].submit(_in_worker, "plan", ops, size, dtypes, with_compile) for size in sizes
        }
        works = [work for plan in plans.values() for work in plan.result()]
        # All sizes of an op in one dtype go to one worker, which compiles it once.
        keys = dict.fromkeys((op, dtype) for op, _, dtype, *_ in works)
        turns = {key: (number + number // 2) % count for number, key in enumerate(keys)}

        def submit(name: str, work: tuple[Any, ...]) -> Future[Any]:
            op, _, dtype, *_ = work
            return workers[turns[op, dtype]].submit(_in_worker, name, work)

        for future in tqdm([submit("prepare", work) for work in works], "compiling"):
            future.result()
        for size, plan in plans.items():
            yield (
                size,
                [row for work in tqdm(plan.result(), size) for row in submit("measure", work).result()],
            )
