"""The gradient tape, and the functions with which ops record themselves on it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ...core.dispatch import anomaly, guards
from ...core.dispatch.blocks import Block, clear_runtime_frames
from ...core.spec.description import kind_of
from ...core.spec.hints import Operand
from . import backprop, matrices, trees
from .backprop import Keys, Record
from .collector import LONG_TAPE, FullCollectionPause
from .traced import Traced, data_of, is_recording, open_tapes, traced

_new = object.__new__  # as `traced` does, without the cost of its call
_PLAIN = frozenset({np.ndarray, float, int, bool, type(None)})


def unwrap(op: str, operands: Sequence[Any], out: Any = None) -> tuple[list[Any], Keys | None]:
    """The operands' arrays, and their keys if the call is to be recorded."""
    arrays, keys = [], []
    recorded = has_matrix = False
    for value in operands:
        if isinstance(value, Traced):
            is_small = type(value._data) is np.ndarray and value._data.nbytes <= guards.SMALL_ON_HOST
            arrays.append(value._data if is_small else data_of(value))
            keys.append(value._key)
            recorded = recorded or value._key is not None
        else:
            if type(value) not in _PLAIN:
                has_matrix = has_matrix or isinstance(value, np.matrix)
                if isinstance(value, list | tuple) and not hasattr(value, "dtype"):
                    value = copy.deepcopy(value)  # the caller may change it before the backward
            arrays.append(value)
            keys.append(None)
    if not (recorded and is_recording()):
        return arrays, None
    if out is not None:
        raise ValueError(f"{op}: out cannot be used while a tape records the call; its result has a history")
    if has_matrix:
        for tape in open_tapes.get():
            if tape._for_numpy:
                tape._matrices.add(matrices.OPERAND)
    return arrays, tuple(keys)


def record(
    cls: type[Traced],
    name: str,
    keys: Keys,
    result: Any,
    saved: Sequence[Any],
    backward: Callable[..., Any],
    captured: Sequence[Any] = (),
) -> Any:
    """Notes a call on every open tape, and gives its result as Tensors, each with a new key.

    `backward` is given the values in `saved`. Any other array that it reads belongs in `captured`.
    """
    if type(result) is tuple:
        first, outputs = result[0], tuple([object() for _ in result])
        tensors: Any = tuple([traced(cls, array, key) for array, key in zip(result, outputs, strict=True)])
    else:
        first, tensors = result, _new(cls)
        tensors._data, tensors._key = result, (key := object())
        outputs = (key,)
    saved = tuple(saved)  # unlike a list, a tuple of arrays is not walked by the garbage collector
    guard = guards.hold(first, saved, captured) if saved or captured else None
    site = anomaly.call_site() if anomaly.open_blocks and anomaly.is_watching() else None
    entry = name, keys, outputs, backward, saved, guard, site
    for tape in open_tapes.get():
        if tape._is_open:
            if tape._matrices:
                matrices.follow(tape._matrices, Record(*entry), first)
            tape._records.append(entry)
            if len(tape._records) % LONG_TAPE == 0:
                tape._pause = tape._pause or FullCollectionPause()
    return tensors


class GradientTape(Block):
    """Records the ops on Tensors inside its ``with`` block, so that ``gradient`` can run them backwards.

    A tape gives one gradient and is then spent, unless it is ``persistent``.
    """

    __slots__ = ("__weakref__", "_for_numpy", "_matrices", "_pause", "_records", "_spent", "persistent")

    def __init__(self, persistent: bool = False) -> None:
        self.persistent = persistent
        self._records: list[Record] = []
        self._is_open = False
        self._for_numpy = False  # see `stands_for_numpy`
        self._matrices: set[object] = set()
        self._pause: FullCollectionPause | None = None
        self._spent: str | None = None  # why it can no longer give a gradient

    def __enter__(self) -> Self:
        if self._is_open or self._spent:
            raise RuntimeError(f"GradientTape: {self._spent or 'this tape is already open'}")
        self._is_open = True
        open_tapes.set(open_tapes.get() + (self,))  # noqa: RUF005 - twice as fast
        return self

    def _close(self, failed: bool) -> None:
        tapes = open_tapes.get()
        open_tapes.set(
            tapes[:-1] if tapes and tapes[-1] is self else tuple(t for t in tapes if t is not self)
        )
        if failed:
            self._spend("an exception left this tape's block, so it has let go of what it recorded")
        self._is_open, self._pause = False, None

    def gradient(self, target: Any, sources: Any, grad: Any = None) -> Any:
        """The gradient of ``target`` in a Tensor, or in each Tensor of a list, tuple or dict.

        It is None for a source that the target does not depend on. ``grad`` is the gradient of the target
        itself, which one that is not a single number needs.
        """
        if self._spent:
            raise RuntimeError(f"gradient: {self._spent}")
        seeds = ((target, grad),)
        if isinstance(sources, Traced):
            return self._gradients(seeds, (sources,))[0]
        if type(sources) is list and trees.are_leaves(sources):
            return self._gradients(seeds, sources)
        sources = trees.listed(sources)
        return trees.refill(sources, self._gradients(seeds, [leaf for _, leaf in trees.items(sources)]))

    def _spend(self, why: str) -> None:
        self._spent = why
        self._records.clear()
        self._is_open = False

    def _gradients(self, seeds: Sequence[tuple[Any, Operand]], sources: Sequence[Traced]) -> list[Any]:
        """Each seed is a target with its gradient."""
        keys = set()
        for source in sources:
            if not isinstance(source, Traced):
                raise TypeError(f"gradient: a source must be a Tensor, got {kind_of(source)}")
            keys.add(source._key)
        if None in keys:
            raise ValueError(
                "gradient: a source must have requires_grad=True, or be computed from one in a tape"
            )
        cls, is_nested = type(seeds[0][0]), open_tapes.get() and is_recording()
        grads: backprop.Grads = {}
        path, given = [], []
        for target, grad in seeds:
            seed = backprop.seed(target, grad)
            if is_nested:
                seed = grad if isinstance(grad, Traced) else traced(cls, seed)
            if grad is not None:
                given.append(data_of(seed) if is_nested else seed)
            key = target._key
            grads[key] = backprop.add(grads[key], seed) if key in grads else seed
        _pause = FullCollectionPause() if len(self._records) >= LONG_TAPE else None
        try:
            path = backprop.path(self._records, keys)
            if not self.persistent:
                self._spend("this tape has given its gradient; use GradientTape(persistent=True) for several")
            backprop.run(path, grads, keys, cls if is_nested else None)
        except BaseException as error:
            path.clear()  # the traceback would keep it, and with it the guards
            del _pause
            clear_runtime_frames(error.__traceback__)
            raise
        return backprop.as_tensors(cls, grads, sources, given)
