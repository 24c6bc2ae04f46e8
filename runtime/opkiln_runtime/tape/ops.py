"""Adapts an `Op` to arrays and to the tape, for every order. Generated functions call this."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from ..core.dispatch.arrays import like
from ..core.ops.op import Flags, Op, as_tuple
from ..core.spec.description import Choices
from .autograd.tape import record, unwrap
from .autograd.traced import Traced, any_tensor, wrap
from .launch import TapeLauncher

_IMMUTABLE = frozenset({float, int, bool})
_MOST_BACKWARDS = 256


def on_tape(cls: type[Traced], op: Op | Choices[Op], **facts: Any) -> Any:
    """A `TapeOp`, or one for each choice."""
    if isinstance(op, Choices):
        return op.map(lambda _, case: TapeOp(cls, case, case.spec.name, **facts))
    return TapeOp(cls, op, op.spec.name, **facts)


class TapeOp:
    def __init__(
        self, cls: type[Traced], op: Op, name: str, forwarded: Sequence[int] = (), is_detached: bool = False
    ) -> None:
        """The gradient of an input that is `forwarded` is `grad` itself, unless it was broadcast.

        No gradient flows through an op that `is_detached`, so it is not recorded: 0 * inf would give NaN.
        """
        self.cls, self.op, self._name = cls, op, name
        self.forwarded, self._is_detached = forwarded, is_detached
        self.arrays = op.runner(TapeLauncher)
        self._saving = self.arrays if op.saving is op else op.saving.runner(TapeLauncher)
        self._results = len(op.writes)
        self._without_gradient = [index for index, write in enumerate(op.writes) if not write.has_gradient]
        self._backwards: dict[tuple[Any, ...], _Backward] = {}  # by the operands' needs and the options
        self._derivatives: dict[Op, TapeOp] = {}

    @cached_property
    def backward(self) -> "TapeOp":
        assert self.op.backward
        return self.adapted(self.op.backward)

    def adapted(self, derivative: Op) -> "TapeOp":
        if derivative not in self._derivatives:
            self._derivatives[derivative] = TapeOp(self.cls, derivative, f"{derivative.spec.name}_backward")
        return self._derivatives[derivative]

    def record(self, operands: Sequence[Any], params: tuple[Any, ...], out: Any, **options: Any) -> Any:
        """Runs the op on Tensors, and records it on the open tapes."""
        saved, keys = unwrap(self._name, operands, out)
        if keys is None or self._is_detached:
            return wrap(self.cls, self.arrays.run(tuple(saved), params, out, **options))
        needed, op = (True,) if len(keys) == 1 else tuple(map(bool, keys)), self.op
        if op.spends_residuals:
            options["wanted"] = op.saving.wanted(needed)
        result, residuals = self._saving.run(tuple(saved), params, None, **options), ()
        if op.saving is not op:
            count = self._results
            result, residuals = result[:count] if count > 1 else result[0], result[count:]

        try:
            backward = self._backwards[(needed, *options.values()) if options else needed]
        except (KeyError, TypeError):
            backward = self._plan(needed, options)
        for slot in backward.unsaved:
            saved[slot] = like(saved[slot])
        for param in params:
            if type(param) not in _IMMUTABLE:
                params = copy.deepcopy(params)  # the caller may change an array before the backward
        # No other code can reach the residuals, and inside a tuple they are not guarded.
        saved.append((params, [residuals] if op.spends_residuals else residuals))
        if self._results == 1 and result is not None:
            return record(self.cls, self._name, keys, result, saved, backward.gradients)
        return self._record_several(keys, as_tuple(result), saved, backward)

    def _plan(self, needed: Flags, options: dict[str, Any]) -> "_Backward":
        backward = _Backward(self, needed, copy.deepcopy(options))
        if len(self._backwards) > _MOST_BACKWARDS:
            self._backwards.clear()
        with suppress(TypeError):  # such as a list of axes
            self._backwards[(needed, *options.values()) if options else needed] = backward
        return backward

    def _record_several(self, keys: Any, results: tuple[Any, ...], saved: Any, backward: "_Backward") -> Any:
        """A gradient that was not wanted is None. Another result stands in for it in the record."""
        some = next((result for result in results if result is not None), None)
        if some is None:
            return results if len(results) > 1 else None
        arrays = tuple([some if result is None else result for result in results])
        tensors = record(self.cls, self._name, keys, arrays, saved, backward.gradients)
        for index in self._without_gradient:
            tensors[index]._key = None
        return tuple([None if y is None else tensor for y, tensor in zip(results, tensors, strict=True)])


class _Backward:
    """What the records of an op share, if they have the same options and need the same gradients."""

    def __init__(self, owner: TapeOp, needed: Flags, options: dict[str, Any]) -> None:
        self._owner, self._options, self.unsaved = owner, options, owner.op.unsaved(needed)
        self._first = owner.op.saving.backward  # None if the op is itself a derivative
        self._runner = self._first and self._first.runner(TapeLauncher)
        self._calls: dict[Flags, dict[str, Any]] = {}  # the options of the first derivative
        # One object for all the records, which leaves the garbage collector fewer to walk.
        self.gradients = self._forwarding if owner.forwarded else self._gradients

    def _gradients(self, grad: Any, needed: Flags, *saved: Any) -> Any:
        """A gradient or None for each operand."""
        grads, op = grad if type(grad) is tuple else (grad,), self._first
        params, residuals = saved[-1]
        is_recorded = type(grad) is not np.ndarray and any_tensor(*grads)
        if op and self._runner and not is_recorded:
            options = self._calls.get(needed)
            if options is None:
                options = self._calls[needed] = self._first_options(op, needed)
            if type(residuals) is list:
                residuals = residuals.pop() if residuals else (None,) * len(op.writes)
            results = self._runner.run(saved[:-1] + grads + residuals, params, None, **options)
        elif op := self._owner.op.derivative(grads, needed):
            adapted = self._owner.adapted(op)
            options = {**self._options, "wanted": op.wanted(needed)}
            results = (adapted.record if is_recorded else adapted.arrays.run)(
                saved[:-1] + grads, params, None, **options
            )
        else:
            return (None,) * len(needed)
        if len(op.writes) == len(needed):
            return results
        found: list[Any] = [None] * len(needed)
        for index, result in enumerate(results if type(results) is tuple else (results,)):
            found[op.differentiated[index]] = result
        return tuple(found)

    def _forwarding(self, grad: Any, needed: Flags, *saved: Any) -> Any:
        rest, passed = [*needed], []
        for slot in self._owner.forwarded:
            if needed[slot] and saved[slot].shape == grad.shape:
                rest[slot] = False
                passed.append(slot)
        found = (
            [*as_tuple(self._gradients(grad, tuple(rest), *saved))] if True in rest else [None] * len(rest)
        )
        for slot in passed:
            found[slot] = grad
        return found

    def _first_options(self, op: Op, needed: Flags) -> dict[str, Any]:
        options = {**self._options, "wanted": op.wanted(needed)}
        if all(options["wanted"]):  # a call with no options is faster
            del options["wanted"]
        return {**options, "overwrite": True} if self._owner.op.spends_residuals else options
