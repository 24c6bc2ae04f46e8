"""The calls that ops with named axes, and recurrences, are tried with. They are the same on every run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from opkiln_runtime.core.spec.dtypes import DType
from opkiln_runtime.core.spec.recurrence import CHUNK, LONGEST_ROW

from ..graph.nodes import WIDTH, ZERO
from ..graph.opcodes import Opcode
from ..graph.recurrence import ROW
from ..schema.model import TIME, Input, InputKind, Op
from .arithmetic import Array, Machine
from .batches import NO_LENGTHS, NoCallError, draw_indices
from .domains import domain_of
from .lengths import Lengths
from .loops import BATCH, Axes, Loop
from .measure import HELD_UP_TO, stored
from .subjects import Subject


class Scale(NamedTuple):
    """Of an input's normal draws."""

    mean: float
    spread: float


_USUAL, _LARGE = Scale(0, 1), Scale(0, 50)
# From the most usual to the least. The last four suit a slow decay: as its logarithm, itself, or a logit.
_SCALES = (_USUAL, Scale(0, 0.2), _LARGE, Scale(0, 0.01), Scale(0.98, 0.005), Scale(-5, 1), Scale(5, 1))
_MIXTURES = 128  # of scales, tried at random
_FLAGS_SET = 4  # in a sequence, on average


class Aim(StrEnum):
    USUAL = "usual inputs"
    LARGE = "large inputs"
    MEMORY = "long memory"


@dataclass(frozen=True)
class Recipe:
    """All of them but the last two have one width, so that they share their kernels."""

    aim: Aim = Aim.USUAL
    steps: int = 2 * CHUNK + 5
    lanes: int = 19  # the length of the last axis but the row's
    width: int = 7
    setting: int = 0  # an index into the subject's settings
    reverse: bool = False
    is_sparse: bool = False  # optional inputs and first states are absent, and some axes have length 1


@dataclass(frozen=True)
class LoopCall(Loop):
    recipe: Recipe = Recipe()

    @property
    def description(self) -> str:
        pairs = zip(self.axes.order, self.shape, strict=True)
        words = [f"{axis} {length}" for axis, length in pairs if not axis.startswith("_")]
        words += [self.recipe.aim] * (self.recipe.aim is not Aim.USUAL) + ["reverse"] * self.reverse
        return ", ".join(words + ["absent and broadcast inputs"] * self.recipe.is_sparse)


def loop_calls(subject: Subject, dtype: DType) -> Iterator[LoopCall]:
    op = subject.entry
    assert isinstance(op, Op)
    recipes = [Recipe(setting=index, reverse=index == 1) for index in range(len(subject.settings))]
    recipes.append(Recipe(Aim.LARGE, reverse=True))
    if op.state:
        recipes.append(Recipe(Aim.MEMORY, steps=64 * CHUNK + 5, lanes=3))
    recipes.append(Recipe(is_sparse=True))
    if op.row:
        recipes.append(Recipe(steps=CHUNK + 1, lanes=3, width=130))
    calls = [call for recipe in recipes if (call := _call(subject, Axes(op), dtype, recipe))]
    if not calls:
        raise NoCallError(NO_LENGTHS)
    yield from calls


def _call(subject: Subject, axes: Axes, dtype: DType, recipe: Recipe) -> LoopCall | None:
    """None if the op accepts no such call."""
    widths = subject.lengths(recipe.width, subject.settings[recipe.setting]) if axes.op.row else {"": 1}
    if not widths or max(widths.values()) > LONGEST_ROW:
        return None
    *others, last = [axis for axis in axes.order[:-1] if axis != TIME]
    lengths = {axis: 2 + index % 2 for index, axis in enumerate(others)}
    lengths |= {last: recipe.lanes, TIME: recipe.steps, axes.row: max(widths.values())}
    recipe = replace(recipe, reverse=recipe.reverse and bool(subject.states))
    scales = _choose_scales(subject, axes, dtype, recipe, lengths[axes.row])
    return _Draws(subject, axes, dtype, recipe, lengths).call(scales[None])


def _choose_scales(subject: Subject, axes: Axes, dtype: DType, recipe: Recipe, width: int) -> Array:
    """An index into `_SCALES` for each input.

    With most inputs a recurrence either forgets at once or explodes, and neither tests it. So a short loop
    tries many scales, each in one example of a batch, and shows how each changes the gradient of the state.
    """
    count = len(subject.inputs)
    alone = [np.eye(count, dtype=int) * index for index in range(1, len(_SCALES))]
    alike = np.arange(len(_SCALES)).repeat(count).reshape(-1, count)
    mixed = np.random.default_rng(0).integers(0, len(_SCALES), (_MIXTURES, count))
    tried = np.concatenate([alike, *alone, mixed])
    tried[:, count - len(subject.states) :] = 0
    tried = tried[np.argsort(tried.sum(1), kind="stable")]

    lengths = dict.fromkeys(axes.order, 1) | {BATCH: len(tried), TIME: CHUNK, axes.row: width}
    trial = _Draws(subject, axes, dtype, Recipe(setting=recipe.setting), lengths, is_trial=True).call(tried)
    found, results = trial.evaluate(Machine(np.float64)), len(axes.op.result_names)

    def sizes(arrays: Sequence[Array]) -> Array:
        squares = sum((values**2).reshape(len(tried), -1).sum(1) for values in arrays)
        return np.nan_to_num(np.sqrt(squares), nan=np.inf, posinf=np.inf)

    gains = np.zeros(len(tried))
    if subject.states:
        gains = sizes(found[-len(subject.states) :]) / sizes(trial.grads[results:])
    is_tame = (gains <= 1.001 * max(gains.min(), 1)) & (sizes(found[:results]) < HELD_UP_TO**3)
    scores = {
        Aim.USUAL: np.zeros(len(tried)),
        Aim.LARGE: (tried == _SCALES.index(_LARGE)).sum(1),
        Aim.MEMORY: gains >= gains.max(where=is_tame, initial=0) / 2,
    }
    return tried[np.where(is_tame, scores[recipe.aim], -1).argmax()]


@dataclass(frozen=True)
class _Draws:
    subject: Subject
    axes: Axes
    dtype: DType
    recipe: Recipe
    lengths: Mapping[str, int]
    is_trial: bool = False  # every input has the batch axis, and only the last states have gradients

    def call(self, scales: Array) -> LoopCall:
        """`scales` has a row for each example, or one for all."""
        subject, axes, recipe, lengths = self.subject, self.axes, self.recipe, self.lengths
        random = np.random.default_rng([*lengths.values(), recipe.setting])
        settings, width = subject.settings[recipe.setting], lengths[axes.row]
        names = [WIDTH.value, ROW.value, *(item.name for item in subject.inputs)]
        known = Lengths({**dict.fromkeys(names, width), **settings})

        inputs: dict[str, Array] = {}
        measured: set[str] = set()
        for item, own in zip(subject.inputs, scales.T, strict=True):
            if recipe.is_sparse and item.default is not None and {*axes.of(item.name)} <= measured:
                inputs[item.name] = None
                continue
            shape = self._shape(item, measured, random)
            measured |= {*axes.of(item.name)[-len(shape) :]} if shape else set()
            if item.kind.is_integer:
                indices = draw_indices(random, subject, item, int(np.prod(shape)) + 2, known, settings)
                inputs[item.name] = indices[:-2].reshape(shape)
            else:
                inputs[item.name] = self._floats(item, shape, np.array(_SCALES)[own], random)

        grads = []
        names = [*axes.op.result_names, *subject.states]
        for name, grad, dtype, flag in zip(
            names, subject.grads, subject.dtypes(self.dtype), subject.differentiable, strict=False
        ):
            shape = tuple(known[grad.length] if axis == axes.row else lengths[axis] for axis in axes.of(name))
            counts = flag and (name in subject.states or not self.is_trial)
            grads.append(stored(random.normal(size=shape), dtype) if counts else np.zeros(shape))
        shape = tuple(lengths[axis] for axis in axes.order)
        return LoopCall(subject, axes, shape, inputs, grads, settings, recipe.reverse, recipe)

    def _shape(self, item: Input, measured: set[str], random: np.random.Generator) -> tuple[int, ...]:
        """Weights have no batch axis. An axis can be broadcast once an earlier input has its length."""
        own = self.axes.of(item.name)
        shape = [self.lengths[axis] for axis in own]
        if self.is_trial or not item.broadcast or BATCH not in measured or item.name in self.subject.states:
            return tuple(shape)
        spare = [place for place, axis in enumerate(own) if axis in measured and axis != self.axes.row]
        if self.recipe.is_sparse:
            shape[random.choice(spare[1:] or spare)] = 1
        return tuple(shape[TIME not in own and item.kind is InputKind.WEIGHT :])

    def _floats(
        self, item: Input, shape: tuple[int, ...], scales: Array, random: np.random.Generator
    ) -> Array:
        subject = self.subject
        mean, spread = (each.reshape([-1, *[1] * len(shape)][: len(shape)]) for each in scales.T)
        values = np.asarray(random.normal(mean, spread, shape))
        if _is_flag(subject, item):  # seldom set, or with a positive mean seldom clear
            is_rare = random.random(shape) < (0 if self.is_trial else _FLAGS_SET / self.recipe.steps)
            values = np.asarray(is_rare != (mean > 0), float)
        dtype = subject.arithmetic(self.dtype) if item.name in subject.states else self.dtype
        domain = domain_of(item, dtype)
        return domain.fitted(values[None])[0, ...] if domain else stored(values, dtype)


def _is_flag(subject: Subject, item: Input) -> bool:
    """Whether the formula asks only if it is 0, as it does of a reset."""
    leaf = subject.leaves[item.name]
    uses = [node for node in subject.nodes if leaf in node.args]
    return bool(uses) and all(node.op in (Opcode.EQ, Opcode.NE) and ZERO in node.args for node in uses)
