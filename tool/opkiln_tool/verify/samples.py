"""The inputs that an op is tried on. They are the same on every run."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..schema.model import Op, Optimizer
from .arithmetic import Array
from .measure import DType, finfo, spacing, stored
from .subjects import Subject

_WIDTHS = (7, 31, 32, 33, 200, 4099)  # kernels change their method at a warp's 32 lanes, and for wide rows
_BATCH = 4096  # elements


def points(subject: Subject, dtype: DType, settings: Mapping[str, float], count: int) -> dict[str, Array]:
    """A column for each input and incoming gradient of an elementwise op: the edges, then `count` more."""
    random, names = np.random.default_rng(0), [item.name for item in subject.inputs]
    if isinstance(subject.entry, Optimizer):
        columns = [random.normal(size=count) * 10 ** random.uniform(-4, 2, count) for _ in names]
        for column in columns:
            column[random.random(count) < 0.1] = 0
        for column in columns[2:]:  # some state is a sum of squares
            column[: count * 3 // 4] = abs(column[: count * 3 // 4]) * (settings["step"] > 1)
    elif len(names) > 1:
        edges = _edges(dtype, [0.5, 1, 3])
        if len(edges) ** len(names) <= max(count, 400):
            corners = np.array(list(itertools.product(edges, repeat=len(names)))).T
        else:
            corners = random.choice(edges, (len(names), count // 2))
        columns = [np.append(corner, random.permutation(_spread(random, dtype, count))) for corner in corners]
    elif dtype.itemsize == 2 and count >= 2**16:
        columns = [np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float64)]
    else:
        marks = [*settings.values(), *(node.value for node in subject.nodes if node.op == "const")]
        kinks = stored([0.5, 1, 1.5, 2.5, *marks], dtype)
        around = [*kinks, *(kinks - spacing(kinks, dtype)), *(kinks + spacing(kinks, dtype))]
        columns = [np.append(_edges(dtype, [*around, 20, 88, 100, 709, 1e10]), _spread(random, dtype, count))]
    size = len(columns[0])
    for grad in subject.grads:
        names.append(grad.value)
        columns.append(random.choice([1, 1, -1, 1.25, -1.75], size))
    return {name: stored(column, dtype) for name, column in zip(names, columns, strict=True)}


def _edges(dtype: DType, marks: list[float]) -> Array:
    info = finfo(dtype)
    extremes = map(float, (info.smallest_subnormal, info.tiny, info.max))
    sizes = np.unique(np.abs([0, *marks, *extremes, 9984, np.inf]))
    return np.array([*sizes, *-sizes, np.nan])


def _spread(random: np.random.Generator, dtype: DType, count: int) -> Array:
    """Ordinary values, the tails of exponentials, and every size that the dtype has."""
    info, part = finfo(dtype), count // 8
    tail = 760 if dtype.itemsize == 8 else 110
    sizes = [
        random.uniform(0, 4, count - 6 * part),
        random.uniform(0, 40, part),
        random.uniform(0, 14, part),
        random.uniform(0, tail, part),
        2 ** random.uniform(-30, 13, 2 * part),
        2 ** random.uniform(info.minexp - info.nmant, info.maxexp, part),
    ]
    return np.concatenate(sizes) * random.choice([-1, 1], count)


@dataclass(frozen=True)
class Batch:
    """One call of a row op, of a loss, or of an elementwise op whose inputs broadcast."""

    description: str
    shape: tuple[int, ...]
    inputs: dict[str, Array]  # as they are passed; None if absent
    grads: list[Array]  # a per-row one still has its axis
    settings: Mapping[str, float]
    options: dict[str, Any]
    binding: bool
    larger: Callable[[], "Batch"] | None  # more rows of the same kind


def batches(subject: Subject, dtype: DType) -> Iterator[Batch]:
    op = subject.entry
    if not isinstance(op, Op) or (subject.is_elementwise and len(op.inputs) == 1):
        return

    def batch(width: int, mean: float = 0, spread: float = 2, choice: int = 0, **how: Any) -> Batch:
        shape, settings = (max(_BATCH // width, 4) * how.get("times", 1), width), subject.settings[choice]
        random = np.random.default_rng([*shape, int(abs(mean) + spread), choice])
        inputs: dict[str, Array] = {}
        for item in op.inputs:
            first = item is subject.floats[0]
            if item.kind == "index":
                inputs[item.name] = _indices(random, subject, shape, settings)
            elif item.default is not None and how.get("absent"):
                inputs[item.name] = None
            else:
                shared = item.kind != "plain" or (subject.is_elementwise and item.broadcast and not first)
                values = random.normal(mean if first else 0, spread if first else 1, shape[shared:])
                if subject.is_elementwise:  # no poles, where one term would make up the whole sum
                    values = np.clip(abs(values), 0.5, 3) * (np.sign(values) if first else 1)
                inputs[item.name] = stored(values, dtype)
        reduction = how.get("reduction", "none")
        options = {"reduction": reduction} if op.loss else {"axis": -1} if subject.axis == "any" else {}
        shapes = [shape if grad.length else (shape[0], 1) for grad in subject.grads]
        grads = [stored(random.normal(size=each), dtype) for each in shapes]
        if reduction != "none":
            grads = [np.full((1, 1), -1.5)]
        text = f"shape {shape}, mean {mean:g}, spread {spread:g}" + ", absent inputs" * ("absent" in how)
        larger = None if "times" in how else partial(batch, width, mean, spread, choice, times=16, **how)
        return Batch(text, shape, inputs, grads, settings, options, subject.builtin or spread < 1e4, larger)

    if subject.axis:
        yield from map(batch, _WIDTHS)
    yield from (batch(33, choice=choice) for choice in range(bool(subject.axis), len(subject.settings)))
    if any(item.default is not None for item in op.inputs):
        yield batch(33, absent=True)
    if op.loss:
        yield from (batch(33, reduction=reduction) for reduction in ("mean", "sum"))
    if not subject.is_elementwise:
        extremes = ((0, 1e-3), (0, 60), (9990, 1), (-9990, 1))
        yield from (batch(33, mean, spread) for mean, spread in extremes)
        if dtype.name != "float16":
            yield batch(33, spread=1e8)


def _indices(
    random: np.random.Generator, subject: Subject, shape: tuple[int, int], settings: Mapping[str, float]
) -> Array:
    """Classes, and now and then a number that the loss ignores."""
    indices = random.integers(0, shape[1], shape[0])
    indices[:2] = 0, shape[1] - 1
    if subject.ignored.op == "eq":
        for side in subject.ignored.args:
            mark = settings.get(side.value) if side.op == "param" else side.value
            if isinstance(mark, float) and mark.is_integer():
                indices[2::5] = mark
    return indices
