"""Checks every element of a contender's results against the op's definition in float64, on the GPU."""

from collections.abc import Iterator, Sequence

import cupy as cp
import numpy as np
from gpu_cases import CASES
from gpu_contenders import LEARNING_RATE, Array, Problem, Work, listed

import opkiln as ok

CHUNK = 1 << 24  # the elements that are in float64 at a time
# Relative and absolute. They catch a wrong or missing element; `opkiln verify` measures the last bits.
_TOLERANCES = {"float32": (1e-4, 0.0), "float16": (2.0**-9, 2.0**-24), "bfloat16": (2.0**-6, 0.0)}


def worst_error(problem: Problem, works: Sequence[Work]) -> float:
    """Runs each phase once. Gives the largest error as a share of its limit, and infinity for a NaN."""
    compare = _first_step if problem.task.op == "AdamW" else _values_and_gradients
    pairs = compare(problem, *(work() for work in works))
    return max(_error(got, expected, problem.task.dtype) for got, expected in pairs)


def _wide(array: Array) -> Array:
    """Of a CuPy array, or of a Tensor of either library."""
    if isinstance(array, ok.Tensor):
        array = array.data
    if not isinstance(array, cp.ndarray):
        tensor = array.detach().double()
        return cp.from_dlpack(tensor) if tensor.is_cuda else cp.asarray(tensor.numpy())
    return array if array.dtype.kind == "i" else array.astype(np.float64)


def _error(got: Array, expected: Array, dtype: str) -> float:
    if tuple(got.shape) != expected.shape:
        return np.inf
    relative, absolute = _TOLERANCES[dtype]
    size = cp.atleast_1d(abs(expected))
    # The row's mean allows for a result that is the difference of larger terms. A last axis of 1 is no row.
    row = (-2, -1) if size.ndim > 1 and size.shape[-1] == 1 else -1
    limit = relative * (size + size.mean(row, keepdims=True)) + absolute + np.finfo(np.float64).tiny
    worst = float((abs(_wide(got) - expected) / limit).max())
    return np.inf if np.isnan(worst) else worst


def _values_and_gradients(
    problem: Problem, values: Sequence[Array], gradients: Sequence[Array]
) -> Iterator[tuple[Array, Array]]:
    task, (grad,) = problem.task, problem.grads
    case, count = CASES[task.op], len(problem.inputs[0])  # of rows, or of sequences
    step = max(1, CHUNK // problem.inputs[0][0].size)
    results = [*values, *gradients]
    is_summed = [value.ndim == 0 for value in values] + [of in "wc" for of in case.inputs if of not in "ta"]
    sums = {place: 0.0 for place, summed in enumerate(is_summed) if summed}
    for start in range(0, count, step):
        rows = slice(start, start + step)
        inputs = [
            _wide(x if of in "wc" else x[rows]) for of, x in zip(case.inputs, problem.inputs, strict=True)
        ]
        expected = listed(case.value(*inputs))
        if grad.ndim:
            expected += case.gradients(*inputs, _wide(grad[rows]))
        else:  # a loss is the mean over all the rows
            share = len(inputs[0]) / count
            expected = [share * each for each in (*expected, *case.gradients(*inputs, _wide(grad)))]
        for place, (got, part) in enumerate(zip(results, expected, strict=True)):
            if place in sums:
                sums[place] += part
            else:
                yield got[rows], _with_drops(_wide(got[rows]), part, case.drops) if case.drops else part
    yield from ((results[place], total) for place, total in sums.items())


def _with_drops(got: Array, expected: Array, chance: float) -> Array:
    """Any elements may have been dropped, if their number is within six standard deviations of its mean."""
    dropped, mean = got == 0, chance * got.size
    is_likely = abs(int(dropped.sum()) - mean) <= 6 * (mean * (1 - chance)) ** 0.5
    return cp.where(dropped, 0, expected) if is_likely else expected * np.nan


def _first_step(problem: Problem, updated: Sequence[Array]) -> Iterator[tuple[Array, Array]]:
    """At step 1, AdamW's corrected moments are the gradient and its square."""
    for got, param, grad in zip(updated, problem.inputs, map(_wide, problem.grads), strict=True):
        yield got, _wide(param) * (1 - 0.01 * LEARNING_RATE) - LEARNING_RATE * grad / (abs(grad) + 1e-8)
