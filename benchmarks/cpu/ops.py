"""Times single ops against the peers. workers.py runs these functions in processes of their own."""

import resource
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

import contenders
from cases import CASES
from peak_memory import release_free_memory
from timing import PAUSE_SECONDS, race

# For each size, the shape of each layout.
SHAPES = {
    "1K": {"rows": (8, 128), "heads": (1, 8, 128), "channels": (1, 64, 4, 4)},
    "256K": {"rows": (256, 1024), "heads": (16, 128, 128), "channels": (8, 128, 32, 32)},
    "16M": {"rows": (16384, 1024), "heads": (1024, 128, 128), "channels": (128, 128, 32, 32)},
}
# These are timed in float32, and are counted with 256K.
OTHER_SHAPES = {
    "softmax": [(2**15, 8), (2**12, 64), (2, 2**19)],
    "layer_norm": [(2**12, 64), (2, 2**19)],
    "cross_entropy": [(2, 2**19), (1, 2**20)],
    "sigmoid": [(1024, 1024)],
}
OPS = [*CASES, "AdamW"]

# Compiling the peers takes most of a run. So without --op it leaves these out, none of which a peer has won.
_VARIATIONS = {"elu", "selu", "geglu", "rope_partial"}  # on another op
_FLOAT32_ONLY = {"gelu_tanh", "mish", "softplus", "celu", "prelu", "log_sigmoid", "bias_gelu", "log_softmax"}
_FLOAT32_ONLY |= {"add_rms_norm"}
# At 16M, a backward is timed alone only where the peers' forward saves them work.
_BACKWARD_AT_16M = {"sigmoid", "tanh", "softplus", "log_sigmoid", "softmax", "dropout"}


class Work(NamedTuple):
    op: str
    size: str
    dtype: str
    shape: tuple[int, ...]
    with_compile: bool


_prepared: dict[Work, dict[str, contenders.Calls]] = {}


def plan(
    ops: Sequence[str] | None, size: str, dtypes: Sequence[str], with_compile: bool
) -> list[tuple[Any, ...]]:
    """Plain tuples, which the process that hands out the work can hold without importing this module."""
    if unknown := set(ops or ()) - set(OPS):
        raise SystemExit(f"unknown --op {', '.join(unknown)}; choose from {', '.join(OPS)}")
    works = []
    for op in ops or [op for op in OPS if op not in _VARIATIONS]:
        layout = CASES[op].layout.split()[0] if op in CASES else "rows"
        for dtype in (dtype for dtype in dtypes if ops or dtype == "float32" or op not in _FLOAT32_ONLY):
            others = OTHER_SHAPES.get(op, []) if (size, dtype) == ("256K", "float32") else []
            works += [(op, size, dtype, shape, with_compile) for shape in (SHAPES[size][layout], *others)]
    return works


def prepare(fields: tuple[Any, ...]) -> None:
    """Does the compiling. The arrays of 16M are too large to keep, so 256K stands in for it."""
    work = Work._make(fields)
    if work.size == "16M":
        work = Work._make(plan([work.op], "256K", [work.dtype], work.with_compile)[0])
    if work not in _prepared:
        _prepared[work] = dict(_directions(work))
        for direction, calls in _prepared[work].items():
            with torch.set_grad_enabled(direction == "both"):
                for call in calls.values():
                    call()


def measure(fields: tuple[Any, ...]) -> list[dict[str, Any]]:
    """A result for each direction."""
    release_free_memory(beyond_megabytes=5000)  # a heap that never shrinks would fragment without end
    work, results = Work._make(fields), []
    for direction, calls in _prepared.pop(work).items() if work in _prepared else _directions(work):
        with torch.set_grad_enabled(direction == "both"):
            contenders.check_agreement(calls, work.dtype, CASES.get(work.op))
            for call in calls.values():
                _grow_heap_for(call)
            times = race(calls, pause=PAUSE_SECONDS * (work.size != "1K"))
        if "jax recomputing" in times:
            times["jax"] = min(times["jax"], times.pop("jax recomputing"))
        label = "" if work.shape in SHAPES[work.size].values() else " x ".join(f"{n:,}" for n in work.shape)
        results.append(
            {"op": work.op, "shape": label, "dtype": work.dtype, "direction": direction, "times": times}
        )
    return results


def _grow_heap_for(call: Callable[[], object]) -> None:
    """Repeats a call until it meets few page faults. glibc is slow to reuse an aligned block."""
    for _ in range(20):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        call()
        if resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 16:
            return


def _directions(work: Work) -> Iterator[tuple[str, contenders.Calls]]:
    is_large = work.size != "1K"
    if work.op == "AdamW":
        param, grad = (contenders.noise(work.shape, work.dtype, seed) for seed in range(2))
        yield "step", contenders.adamw(param, grad, is_large, work.with_compile and is_large)
        return
    contest = contenders.Contest(work.op, CASES[work.op], work.shape, work.dtype, work.with_compile)
    yield "forward", contest.forward()
    if contest.case.has_gradient:
        if work.size == "256K" or (is_large and work.op in _BACKWARD_AT_16M):
            yield "backward", contest.backward()
        yield "both", contest.both()
