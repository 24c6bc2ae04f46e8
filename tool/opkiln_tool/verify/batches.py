"""The calls that row ops, losses and summed gradients are tried with. They are the same on every run."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from opkiln_runtime.core.spec.description import Reduction
from opkiln_runtime.core.spec.dtypes import DType

from ..graph.liveness import index_checks
from ..graph.nodes import WIDTH, walk
from ..graph.opcodes import Opcode
from ..schema.model import Input, InputKind, Op
from .arithmetic import Array, Machine
from .domains import domain_of
from .lengths import Lengths
from .measure import HELD_UP_TO, stored
from .reference import Evaluation, sum_to
from .subjects import Subject

_WIDTHS = (7, 31, 32, 33, 200, 4099)  # kernels change their method at a warp's 32 lanes, and for wide rows
_ELEMENTS = 4096  # in a batch
NO_LENGTHS = "found no lengths of rows that its slices and joins accept, with every index in range"


class NoCallError(Exception):
    """An op accepts none of the calls that were tried."""


@dataclass(frozen=True)
class Recipe:
    width: int = 33
    mean: float = 0  # of the first input; the others are standard normal
    spread: float = 2
    setting: int = 0  # an index into the subject's settings
    reduction: Reduction = Reduction.NONE
    has_absent: bool = False  # optional inputs are left out
    times: int = 1  # as many rows as usual


@dataclass(frozen=True)
class Batch:
    """One call. Its arrays are as they are passed, and the reference sees each as a matrix of rows."""

    recipe: Recipe
    shape: tuple[int, ...]  # of the first input: (rows, width), or with groups (examples, channels, pixels)
    rows: int
    inputs: dict[str, Array]  # None if absent
    grads: list[Array]
    settings: Mapping[str, float]

    @property
    def matrix(self) -> tuple[int, int]:
        return self.rows, math.prod(self.shape) // self.rows

    @property
    def description(self) -> str:
        text = f"shape {self.shape}, mean {self.recipe.mean:g}, spread {self.recipe.spread:g}"
        return f"{text}, absent inputs" if self.recipe.has_absent else text

    @property
    def is_moderate(self) -> bool:
        return self.recipe.spread < HELD_UP_TO

    def as_rows(self, item: Input) -> Array:
        given = self.inputs[item.name]
        if given is None:
            return np.full(1, item.default)
        if item.kind.is_per_row:
            return given.reshape(-1, 1)
        if len(self.shape) == 2:
            return given
        return np.broadcast_to(given.reshape(self._aligned(item)), self.shape).reshape(self.matrix)

    def gathered(self, item: Input, gradient: Array) -> Array:
        """The transpose of `as_rows`."""
        if len(self.shape) == 2 or item.kind.is_per_row or self.inputs[item.name] is None:
            return sum_to(gradient, self.as_rows(item).shape)
        return sum_to(gradient.reshape(self.shape), self._aligned(item))

    def _aligned(self, item: Input) -> tuple[int, ...]:
        shape: tuple[int, ...] = self.inputs[item.name].shape
        return (*shape, 1) if item.kind is InputKind.CHANNEL else shape


def batches(subject: Subject, dtype: DType) -> Iterator[Batch]:
    found = [batch for recipe in _recipes(subject, dtype) if (batch := make_batch(subject, dtype, recipe))]
    if subject.axis and not found:
        raise NoCallError(NO_LENGTHS)
    yield from found


def _recipes(subject: Subject, dtype: DType) -> Iterator[Recipe]:
    op = subject.entry
    if not isinstance(op, Op) or (subject.is_elementwise and len(op.inputs) == 1):
        return
    if subject.axis:
        yield from map(Recipe, _WIDTHS)
    yield from (Recipe(setting=index) for index in range(bool(subject.axis), len(subject.settings)))
    if any(item.default is not None for item in op.inputs):
        yield Recipe(has_absent=True)
    if op.loss:
        yield from (Recipe(reduction=reduction) for reduction in (Reduction.MEAN, Reduction.SUM))
    if not subject.is_elementwise:
        yield from (
            Recipe(mean=mean, spread=spread) for mean, spread in ((0, 1e-3), (0, 60), (9990, 1), (-9990, 1))
        )
        if dtype.name != "float16":
            yield Recipe(spread=1e8)


def larger(subject: Subject, dtype: DType, batch: Batch) -> Batch | None:
    """More rows of the same kind, unless this is such a batch already."""
    return None if batch.recipe.times > 1 else make_batch(subject, dtype, replace(batch.recipe, times=16))


def make_batch(subject: Subject, dtype: DType, recipe: Recipe) -> Batch | None:
    """None if the op accepts no such call."""
    settings = subject.settings[recipe.setting]
    absent = [item for item in subject.inputs if item.default is not None and recipe.has_absent]
    rowless = [item.name for item in absent if not item.kind.is_per_row]
    lengths = subject.lengths(recipe.width, settings, is_partial=recipe.width % 2 == 1, absent=rowless)
    if lengths is None:
        return None
    width = lengths[subject.first.name]
    rows = max(_ELEMENTS // width, 4) * recipe.times
    shape: tuple[int, ...] = (rows, width)
    row_shape: tuple[int, ...] = (rows,)
    if isinstance(subject.entry, Op) and subject.entry.groups:
        groups = int(settings[subject.entry.groups])
        if groups < 1:
            return None
        channels = next((count for count in range(2, width) if width % count == 0), 1)
        row_shape = (max(rows // groups, 2), groups)
        shape = (row_shape[0], groups * channels, width // channels)
    random = np.random.default_rng([rows, width, int(abs(recipe.mean) + recipe.spread), recipe.setting])
    known = Lengths({WIDTH.value: width, **settings, **lengths})

    def full(length: int) -> tuple[int, ...]:
        return (*shape[:-1], length) if subject.has_parts else shape

    inputs: dict[str, Array] = {}
    for item in subject.inputs:
        own = row_shape if item.kind.is_per_row else _shape_of(subject, item, full(lengths[item.name]))
        if item.kind.is_integer:
            inputs[item.name] = draw_indices(random, subject, item, math.prod(own), known, settings).reshape(
                own
            )
        else:
            inputs[item.name] = None if item in absent else _floats(random, subject, item, own, dtype, recipe)
    grads = []
    for grad, own_dtype, flag in zip(
        subject.grads, subject.dtypes(dtype), subject.differentiable, strict=False
    ):
        own = full(known[grad.length]) if grad.length else row_shape
        grads.append(stored(random.normal(size=own), own_dtype) if flag else np.zeros(own))
    if recipe.reduction is not Reduction.NONE:
        grads = [np.array(-1.5)]
    return _in_range(subject, Batch(recipe, shape, math.prod(row_shape), inputs, grads, settings))


def _in_range(subject: Subject, batch: Batch) -> Batch | None:
    """Where an index that the formula computes is out of range, the row takes the inputs of another."""
    checks = index_checks([*subject.results.values()], [*subject.leaves.values()]).values()

    def valid_rows() -> Array:
        leaves = {**batch.settings, **{item.name: batch.as_rows(item) for item in subject.inputs}}
        run = subject.evaluation(Machine(np.float64), leaves, batch.matrix)
        return reduce(np.logical_and, (run.widened(run.value(check), None)[:, 0] for check in checks))

    if not checks or (valid := valid_rows()).all():
        return batch
    for item in subject.inputs if valid.any() else ():
        values = batch.inputs[item.name]
        if values is not None and (item.kind.is_per_row or values.ndim == len(batch.shape)):
            rows = values.reshape(batch.rows, -1)
            rows[~valid] = rows[valid.argmax()]
    return batch if valid_rows().all() else None


def _shape_of(subject: Subject, item: Input, full: tuple[int, ...]) -> tuple[int, ...]:
    if item.kind is InputKind.CHANNEL:
        return full[1:2]
    is_shared = item.kind is InputKind.WEIGHT or (subject.is_elementwise and item is not subject.first)
    return full[1:] if is_shared and item.broadcast else full


def _floats(
    random: np.random.Generator,
    subject: Subject,
    item: Input,
    shape: tuple[int, ...],
    dtype: DType,
    recipe: Recipe,
) -> Array:
    is_first = item is subject.first
    values = random.normal(recipe.mean if is_first else 0, recipe.spread if is_first else 1, shape)
    if subject.is_elementwise:  # no poles, where one term would make up the whole sum
        values = np.clip(abs(values), 0.5, 3) * (np.sign(values) if is_first else 1)
    domain = domain_of(item, dtype)
    return domain.fitted(values) if domain else stored(values, dtype)


def draw_indices(
    random: np.random.Generator,
    subject: Subject,
    item: Input,
    rows: int,
    lengths: Lengths,
    settings: Mapping[str, float],
) -> Array:
    """Classes, and now and then a number that the loss ignores."""
    leaf = subject.leaves[item.name]
    ranges = (node for node in subject.nodes if node.op == Opcode.IN_ROW)
    picks = [lengths[node.value] for node in ranges if leaf in walk(node.args)]
    count = min(picks, default=lengths[subject.leaves[subject.first.name].length])
    indices = random.integers(0, count, rows)
    indices[:2] = 0, count - 1
    domain = domain_of(item, np.dtype(np.int64))
    if domain and picks:
        domain = replace(domain, low=max(domain.low, 0), high=min(domain.high, count - 1))
    if domain:
        indices = np.clip(
            domain.fitted(indices.astype(float)), 0 if picks else None, count - 1 if picks else None
        )
    if marks := _ignored_indices(subject, item, settings):
        indices[2::5] = marks[0]
    return indices.astype(np.int64)


def _ignored_indices(subject: Subject, item: Input, settings: Mapping[str, float]) -> list[float]:
    """Those at or beside the numbers in the condition, if that reads no other input."""
    leaves = [node for node in walk([subject.ignored]) if not node.args]
    numbers = [
        n.value if n.op == Opcode.CONST else settings.get(n.value) for n in leaves if n.value != item.name
    ]
    if not numbers or None in numbers:
        return []
    whole = [round(number) for number in numbers if number is not None and abs(number) < 2**53]
    marks = np.array([number + step for number in whole for step in (0, -1, 1)], np.float64)
    run = Evaluation(Machine(np.float64), {**settings, item.name: marks[:, None]}, (len(marks), 1))
    return [*marks[run.widened(run.value(subject.ignored), None)[:, 0]]]
