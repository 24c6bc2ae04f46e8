"""The inputs that an elementwise op or an optimiser is tried on. They are the same on every run."""

import itertools
from collections.abc import Mapping

import numpy as np

from opkiln_runtime.core.spec.dtypes import DType

from ..graph.opcodes import Opcode
from ..schema.model import Optimizer
from .arithmetic import Array
from .domains import domain_of
from .measure import finfo, spacing, stored
from .subjects import Subject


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
        marks = [*settings.values(), *(node.value for node in subject.nodes if node.op == Opcode.CONST)]
        kinks = stored([0.5, 1, 1.5, 2.5, *marks], dtype)
        around = [*kinks, *(kinks - spacing(kinks, dtype)), *(kinks + spacing(kinks, dtype))]
        columns = [np.append(_edges(dtype, [*around, 20, 88, 100, 709, 1e10]), _spread(random, dtype, count))]
    found = {}
    for item, column in zip(subject.inputs, columns, strict=True):
        domain = domain_of(item, dtype)
        found[item.name] = domain.fitted(column) if domain else stored(column, dtype)
    for grad, has_gradient in zip(subject.grads, subject.differentiable, strict=False):
        found[grad.value] = random.choice([1, 1, -1, 1.25, -1.75], len(columns[0])) * has_gradient
    return found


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
