"""Calls on plain tensors that nothing traces or transforms.

A registered op costs tens of microseconds a call. These go straight to the launcher, by way of a plain
`autograd.Function` if they need a gradient.
"""

from typing import Any

import torch

from ..core.spec.buffers import ShapeDtype
from ..core.spec.description import InputKind
from .call import describe
from .derivatives import RegisteredBackward, RegisteredForward, slots_read
from .launch import TensorLauncher
from .layout import NOT_TENSORS, PLAIN_TENSORS, Settings, to_numpy
from .private import is_eager
from .registered import Registered, TensorMeta, function_class

# Below this many elements, recomputing the per-row statistics is faster than allocating and saving them.
FEWEST_FOR_STATISTICS = 8192

Operands = tuple[Any, ...]

_new_tuple = tuple.__new__  # skips a named tuple's own constructor, which is Python


class Eager:
    def __init__(
        self,
        forward: RegisteredForward,
        backward: RegisteredBackward,
        counter: Registered | None,
        version: str,
    ) -> None:
        kernels, op = backward.kernels, backward.kernel.op
        self._kernels, self._reads, self._counter = kernels, backward.reads, counter
        self._inputs, self._results, self._is_loss = len(op.inputs), len(op.results), op.loss
        self._savings: dict[tuple[bool, ...], tuple[tuple[bool, ...], list[int]]] = {}
        self._without_gradient = [index for index, result in enumerate(op.results) if not result.has_gradient]
        plain = [slot for slot, read in enumerate(op.inputs) if read.kind is InputKind.PLAIN]
        self._may_be_numbers = plain if len(op.inputs) > 1 else []
        # A forward with its backward.
        self._without_statistics = forward.launcher, backward
        self._with_statistics: tuple[TensorLauncher, RegisteredBackward] | None = None
        if kernels.saving is not kernels.forward:
            recomputing = RegisteredBackward(kernels.backward, backward.derivatives, backward.reads, version)
            self._with_statistics = self._without_statistics
            self._without_statistics = TensorLauncher(kernels.forward), recomputing

        def differentiate(ctx: Any, *grads: Any) -> Any:  # compiled autograd traces functions, not methods
            return self._differentiate(ctx, *grads)

        function = function_class(op.name, forward=self._record, backward=differentiate)
        # `Function.apply` only prepares for transforms, and would double the cost.
        self.apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def run(self, inputs: Operands, seeds: Operands, params: tuple[float, ...], settings: Settings) -> Any:
        if self._is_loss:
            inputs += self._count(inputs + seeds, params, settings)
        return self._without_statistics[0].run(inputs + seeds, params, None, settings=settings)

    def _count(self, operands: Operands, params: tuple[float, ...], settings: Settings) -> tuple[Any]:
        """What a loss divides by."""
        if self._counter is None or settings[3] != "mean":
            return (None,)
        return (self._counter.launcher.run(operands, params, None, settings=settings),)

    def _record(self, ctx: Any, *arguments: Any) -> Any:
        inputs, (seeds, params, settings) = arguments[:-1], arguments[-1]
        launcher, backward = self._without_statistics
        first = inputs[0]
        if self._with_statistics and (type(first) in NOT_TENSORS or first.numel() >= FEWEST_FOR_STATISTICS):
            launcher, backward = self._with_statistics
        if self._is_loss:
            inputs += self._count(inputs + seeds, params, settings)
        inputs += seeds
        results = launcher.run(inputs, params, None, settings=settings)
        if type(results) is not tuple:
            results = (results,)
        saved = [*inputs, *results[self._results :]]

        needs = ctx.needs_input_grad
        wanted, unread = self._savings.get(needs) or self._plan_saving(needs)
        others: dict[int, Any] = {}  # what PyTorch need not keep, or cannot
        for slot in unread:
            if type(value := saved[slot]) not in NOT_TENSORS:
                others[slot] = _new_tuple(TensorMeta, (value.shape, value.dtype, value.device))
                saved[slot] = None
        for slot in self._may_be_numbers:
            if type(value := saved[slot]) is float:
                others[slot], saved[slot] = value, None
        ctx.save_for_backward(*saved)
        ctx.call = backward, params, settings, wanted, others
        if self._results == 1:
            return results[0]
        ctx.set_materialize_grads(False)
        if self._without_gradient:
            ctx.mark_non_differentiable(*(results[index] for index in self._without_gradient))
        return results[: self._results]

    def _plan_saving(self, needs: tuple[bool, ...]) -> tuple[tuple[bool, ...], list[int]]:
        wanted = tuple(needs[slot] for slot in self._kernels.backward.differentiated)
        read = slots_read(self._kernels, self._reads, wanted)
        self._savings[needs] = wanted, [slot for slot in range(self._inputs) if slot not in read]
        return self._savings[needs]

    def _differentiate(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        backward, params, settings, wanted, others = ctx.call
        count = self._inputs
        found: list[Any] = [None] * (count + 1)
        if self._results > 1 and all(grad is None for grad in grads):
            return tuple(found)
        operands = list(ctx.saved_tensors)
        operands[count:count] = grads
        is_direct = is_eager() and not torch.is_grad_enabled()
        for value in operands:
            is_direct = is_direct and (value is None or type(value) in PLAIN_TENSORS)
        for slot, value in others.items():
            if type(value) is TensorMeta:
                value = ShapeDtype(tuple(value.shape), to_numpy(value.dtype)) if is_direct else value.zeros()
            operands[slot] = value
        if not is_direct:
            tensors, call = describe(operands[:count], [*map(float, params)], settings, wanted)
            return (*backward.input_gradients([*tensors, *operands[count:]], call), None)
        results = backward.launcher.run(tuple(operands), params, None, settings=settings, wanted=wanted)
        if type(results) is not tuple:
            results = (results,)
        for slot, grad in zip(self._kernels.backward.differentiated, results, strict=True):
            found[slot] = grad
        return tuple(found)
