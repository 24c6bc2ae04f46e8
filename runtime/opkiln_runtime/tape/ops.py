"""Adapts an `Op` to arrays and to the tape, for every order. Generated functions call this."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ..core.dispatch import guards
from ..core.dispatch.arrays import like
from ..core.ops.op import Flags, Op, as_tuple
from ..core.spec.description import Choices
from .autograd.tape import record, unwrap
from .autograd.traced import Traced, any_tensor, wrap
from .launch import TapeLauncher

_IMMUTABLE = frozenset({float, int, bool, str, type(None)})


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
        self._cls, self.op, self._name = cls, op, name
        self._forwarded, self._is_detached = forwarded, is_detached
        self.arrays = op.runner(TapeLauncher)
        self._saving = self.arrays if op.saving is op else op.saving.runner(TapeLauncher)
        self._operands, self._results = len(op.reads), len(op.writes)
        self._without_gradient = [index for index, write in enumerate(op.writes) if not write.has_gradient]
        # Residuals that are gradients are scaled in place, so a second backward finds them again.
        self._spends = op.saving is not op and bool(op.saving.differentiated)
        self._unsaved: dict[Flags, list[int]] = {}
        self._derivatives: dict[Op, TapeOp] = {}
        self._gradients = self._gradients  # type: ignore[method-assign]  # so that records share one object
        if first := op.saving.backward:
            self._first, self._slots = first.runner(TapeLauncher), first.differentiated
        self._is_first_order = first is not None

    @cached_property
    def backward(self) -> "TapeOp":
        assert self.op.backward
        return self._derivative(self.op.backward)

    def record(self, operands: Sequence[Any], params: tuple[Any, ...], out: Any, **options: Any) -> Any:
        """Runs the op on Tensors, and records it on the open tapes."""
        saved, keys = unwrap(self._name, operands, out)
        if keys is None or self._is_detached:
            return wrap(self._cls, self.arrays.run(tuple(saved), params, out, **options))
        needed = tuple(map(bool, keys))
        if self._spends:
            options["wanted"] = self.op.saving.wanted(needed)
        result = self._saving.run(tuple(saved), params, None, **options)

        unsaved = self._unsaved.get(needed)
        for slot in self._unsaved.setdefault(needed, self.op.unsaved(needed)) if unsaved is None else unsaved:
            saved[slot] = like(saved[slot])
        if self._saving is not self.arrays:
            residuals = result[self._results :]
            result = result[: self._results] if self._results > 1 else result[0]
            for residual in residuals:
                if residual is not None:
                    guards.note_private(residual)
            saved += [[residuals]] if self._spends else residuals
        if options:
            options = {key: _frozen(value) for key, value in options.items() if key != "wanted"}
        saved += _frozen(params) if params else params, options
        if self._results == 1 and result is not None:
            return record(self._cls, self._name, keys, result, saved, self._gradients)
        return self._record_several(keys, as_tuple(result), saved)

    def _record_several(self, keys: Any, results: tuple[Any, ...], saved: Sequence[Any]) -> Any:
        """A gradient that was not wanted is None. Another result stands in for it in the record."""
        some = next((result for result in results if result is not None), None)
        if some is None:
            return results if len(results) > 1 else None
        arrays = tuple([some if result is None else result for result in results])
        tensors = record(self._cls, self._name, keys, arrays, saved, self._gradients)
        for index in self._without_gradient:
            tensors[index]._key = None
        return tuple([None if y is None else tensor for y, tensor in zip(results, tensors, strict=True)])

    def _gradients(self, grad: Any, needed: Flags, *saved: Any) -> Any:
        """The backward of each of this op's records."""
        count, grads, params, options = self._operands, as_tuple(grad), saved[-2], saved[-1]
        if self._is_first_order and not (isinstance(grad, Traced) or (grads is grad and any_tensor(*grads))):
            residuals = saved[count:-2]
            if self._spends:
                options = {**options, "overwrite": True}
                residuals = residuals[0].pop() if residuals[0] else (None,) * len(self._slots)
            run, slots, operands = self._first.run, self._slots, saved[:count] + grads + residuals
            if count == 1 and not self._forwarded:
                return run(operands, params, None, **options)
        elif derivative := self.op.derivative(grads, needed):
            op, slots, operands = (
                self._derivative(derivative),
                derivative.differentiated,
                saved[:count] + grads,
            )
            run = op.record if any_tensor(*grads) else op.arrays.run
        else:
            return (None,) * count

        found: list[Any] = [None] * count
        wanted = needed if len(slots) == count else tuple([needed[slot] for slot in slots])
        for slot in self._forwarded:
            if needed[slot] and saved[slot].shape == grad.shape:
                found[slot], wanted = grad, (*wanted[:slot], False, *wanted[slot + 1 :])
        if True in wanted:
            results = run(operands, params, None, **options, wanted=wanted)
            if len(slots) == count and not self._forwarded:
                return results
            for slot, result in zip(slots, as_tuple(results), strict=True):
                if result is not None:
                    found[slot] = result
        return found

    def _derivative(self, op: Op) -> "TapeOp":
        if op not in self._derivatives:
            self._derivatives[op] = TapeOp(self._cls, op, f"{op.spec.name}_backward")
        return self._derivatives[op]


def _frozen(setting: Any) -> Any:
    """A copy of a param or a list of axes, which the caller may change before the backward."""
    if type(setting) is tuple:
        return setting if _IMMUTABLE.issuperset(map(type, setting)) else tuple(map(_frozen, setting))
    return setting if type(setting) in _IMMUTABLE else copy.deepcopy(setting)
