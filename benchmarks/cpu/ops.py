"""Times single ops against the peers."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import contenders
from cases import CASES
from timing import race

SHAPES = {"1K": (8, 128), "256K": (256, 1024), "16M": (16384, 1024)}
# At 256K elements, in float32, these ops are also timed on rows of other widths.
WIDTHS = dict.fromkeys(["softmax", "layer_norm", "cross_entropy"], (8, 64, 131072))
OPS = [*CASES, "AdamW"]


class Work(NamedTuple):
    op: str
    size: str
    dtype: str
    direction: str
    width: int


def plan(ops: Sequence[str], sizes: Sequence[str], dtypes: Sequence[str]) -> Iterator[Work]:
    for size in sizes:
        for op in ops:
            directions = ["step"] if op == "AdamW" else ["forward", "both" if size == "1K" else "backward"]
            for dtype in dtypes:
                others = WIDTHS.get(op, ()) if (size, dtype) == ("256K", "float32") else ()
                for width in (SHAPES[size][1], *others):
                    yield from (Work(op, size, dtype, direction, width) for direction in directions)


def measure(work: Work, with_compile: bool) -> dict[str, Any]:
    shape = (math.prod(SHAPES[work.size]) // work.width, work.width)
    letters = "xx" if work.op == "AdamW" else CASES[work.op].arguments
    arrays = [contenders.make_array(letter, shape, work.dtype, seed) for seed, letter in enumerate(letters)]
    # torch.compile's guards alone take longer than any of the others on 1K elements.
    with_compile = with_compile and work.size != "1K"
    if work.direction == "step":
        calls = contenders.adamw(*arrays, with_compile)
    elif work.direction == "forward":
        calls = contenders.forward(CASES[work.op], arrays, with_compile)
    else:
        make = contenders.backward if work.direction == "backward" else contenders.round_trip
        calls = make(CASES[work.op], arrays, work.dtype, with_compile)
    if work.size == "16M":
        calls.pop("numpy", None)  # it would take most of the run, and shows nothing new
    target = np.ones_like(arrays[0])
    with torch.set_grad_enabled(work.direction == "both"):
        contenders.check_agreement(calls, work.dtype)
        times = race(calls | {"copy": lambda: np.copyto(target, arrays[0])})
    if "jax recomputing" in times:
        times["jax"] = min(times["jax"], times.pop("jax recomputing"))
    return work._asdict() | {"times": times}
