"""Adapts an `Op` to PyTorch's autograd, for every order.

A registered op costs tens of microseconds a call. So a call on plain tensors that nothing traces goes
straight to the launcher, by way of an `autograd.Function` if it needs a gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from ..core.jobs.space import Options
from ..core.ops.op import Flags, Op, as_tuple
from ..core.spec.buffers import ShapeDtype
from ..core.spec.description import InputKind
from . import batching, private
from .launch import TensorLauncher
from .layout import NOT_TENSORS, PLAIN_TENSORS, to_numpy
from .private import is_eager
from .registered import register

# Below this many elements, a backward that needs no step of its own to find the residuals does so faster
# than the forward allocates and saves them.
FEWEST_FOR_RESIDUALS = 8192

Operands = tuple[Any, ...]
Params = tuple[float, ...]

_new_tuple = tuple.__new__  # skips a named tuple's own constructor, which is Python


class TensorMeta(NamedTuple):
    """What is kept of a tensor whose values are not needed."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def zeros(self) -> torch.Tensor:
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape)


class _Saving(NamedTuple):
    """What follows from which operands need a gradient."""

    unsaved: list[int]
    backward: TorchOp | None  # if it does not depend on which cotangents come
    wanted: Flags  # the backward's


class TorchOp:
    def __init__(self, op: Op, key: str, functions: Functions, plain: TorchOp | None = None) -> None:
        """`key` ends in the op's path from its forward. `plain` is the same op without residuals."""
        self.op, self._key, self._functions, self.plain = op, key, functions, plain or self
        self.runner, self.registered = op.runner(TensorLauncher), register(op, key)
        self.apply = functions.apply
        self.results = len(self.plain.op.writes)
        self._without_gradient = [i for i, write in enumerate(self.plain.op.writes) if not write.has_gradient]
        kinds = enumerate(read.kind for read in op.spec.inputs)
        self._may_be_numbers = [slot for slot, kind in kinds if kind is InputKind.PLAIN and len(op.reads) > 1]
        self._spends = plain is not None and plain.op.spends_residuals
        needs_no_step = op.backward is not None and len(op.backward.steps) == len(op.steps)
        self._has_small_residuals = needs_no_step and not op.spends_residuals
        self._kin: dict[str, TorchOp] = {}
        self._savings: dict[Flags, _Saving] = {}

    def find(self, path: str) -> Any:
        """The op at a path from this one, or None for a derivative that is 0."""
        if not path:
            return self
        name, _, rest = path.removeprefix("/").partition("/")
        if name not in self._kin:
            if name in ("saving", "backward", "counter"):
                op = getattr(self.op, name)
            else:
                given, needed = ([digit == "1" for digit in digits] for digits in name.split(":"))
                op = self.op.derivative([flag or None for flag in given], needed)
            plain = self if name == "saving" else None
            self._kin[name] = op and TorchOp(op, f"{self._key}/{name}", self._functions, plain)
        return self._kin[name] and self._kin[name].find(rest)

    @private.disable_dynamo
    def derivative(self, cotangents: Sequence[Any], needed: Sequence[bool]) -> TorchOp | None:
        given = "".join("01"[cotangent is not None] for cotangent in cotangents)
        return self.find("backward" if self.op.backward else f"{given}:{''.join('01'[n] for n in needed)}")

    def __call__(self, operands: Operands, params: Params, options: Options) -> tuple[Any, ...]:
        """The results, with their history."""
        tensors = [value for value in operands if type(value) not in NOT_TENSORS]
        if not (is_eager() and all(type(tensor) in PLAIN_TENSORS for tensor in tensors)):
            return self.registered(operands, params, options)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return as_tuple(self.apply(*operands, (self, params, options, True)))
        return as_tuple(self.runner.run(operands, params, None, **options))

    def differentiably(self, operands: Operands, params: Params, options: Options) -> tuple[Any, ...]:
        """What the registered op does above autograd."""
        if private.functorch_is_active() or private.forward_mode_is_active():
            return self._functions.transformed.apply(*operands, _Transformed(self, params, options))
        return as_tuple(self.apply(*operands, (self, params, options, False)))

    def below_autograd(self, operands: Operands, params: Params, options: Options) -> tuple[Any, ...]:
        with private.below_autograd():
            return self.registered(operands, params, options)

    def save(
        self, ctx: Any, operands: Operands, results: Operands, needed: Flags, params: Params, options: Options
    ) -> None:
        saving = self._savings.get(needed) or self._plan_saving(needed)
        saved, residuals = [*operands], results[self.results :]
        others: dict[int, Any] = {}  # what PyTorch need not keep, or cannot
        for slot in saving.unsaved:
            if type(value := saved[slot]) not in NOT_TENSORS:
                others[slot] = _new_tuple(TensorMeta, (value.shape, value.dtype, value.device))
                saved[slot] = None
        for slot in self._may_be_numbers:
            if type(value := saved[slot]) is float:
                others[slot], saved[slot] = value, None
        if self._spends:
            ctx.unspent, residuals = residuals, ()
        ctx.save_for_backward(*saved, *residuals)
        ctx.call = self, params, options, needed, saving, others
        if self.results > 1:
            ctx.set_materialize_grads(False)
        if self._without_gradient:
            ctx.mark_non_differentiable(*[results[index] for index in self._without_gradient])

    def _plan_saving(self, needed: Flags) -> _Saving:
        backward = self.find("backward") if self.op.backward else None
        wanted = backward.op.wanted(needed) if backward else ()
        return self._savings.setdefault(needed, _Saving(self.op.unsaved(needed), backward, wanted))

    def gradients(
        self,
        operands: Operands,
        cotangents: Operands,
        needed: Sequence[bool],
        params: Params,
        options: Options,
    ) -> list[Any]:
        """A gradient or None for each operand, with its history."""
        found: list[Any] = [None] * len(operands)
        is_given = any(cotangent is not None for cotangent in cotangents)
        if derivative := is_given and self.derivative(cotangents, needed[: len(operands)]):
            options = {**options, "wanted": derivative.op.wanted(needed)}
            grads = derivative((*operands, *cotangents), params, options)
            for slot, grad in zip(derivative.op.differentiated, grads, strict=True):
                found[slot] = grad
        return found

    def tangents(
        self, operands: Operands, tangents: Operands, grads: Operands, params: Params, options: Options
    ) -> Sequence[Any]:
        """Forward mode has no rules of its own. A derivative is linear in its `grads`, which are zeros here,
        so its own gradient in those is a Jacobian-vector product.
        """
        backward = self.derivative(grads, [tangent is not None for tangent in tangents])
        if backward is None:
            return [None] * len(grads)
        cotangents = tuple(tangents[slot] for slot in backward.op.differentiated)
        needed = [*[False] * len(operands), *(grad is not None for grad in grads)]
        return backward.gradients((*operands, *grads), cotangents, needed, params, options)[len(operands) :]


def _forward(ctx: Any, *arguments: Any) -> Any:
    operands, (op, params, options, is_direct) = arguments[:-1], arguments[-1]
    needed, first = ctx.needs_input_grad, operands[0]
    if op.op.saving is not op.op and not (
        is_direct
        and op._has_small_residuals
        and type(first) is not float
        and first.numel() < FEWEST_FOR_RESIDUALS
    ):
        op = op._kin.get("saving") or op.find("saving")
        if op._spends:
            options = {**options, "wanted": op.op.wanted(needed)}
    if is_direct:
        results = op.runner.run(operands, params, None, **options)
        results = results if type(results) is tuple else (results,)
    else:
        results = op.below_autograd(operands, params, options)
    op.save(ctx, operands, results, needed, params, options)
    return results[0] if op.results == 1 else results[: op.results]


def _backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
    op, params, options, needed, (_, backward, wanted), others = ctx.call
    count = len(op.op.reads)
    values = [*ctx.saved_tensors]
    values[count:count] = grads
    if op._spends:
        values, ctx.unspent = [*values, *ctx.unspent], [None] * len(ctx.unspent)
    is_recorded = torch.is_grad_enabled() or backward is None
    is_direct = not is_recorded and is_eager()
    for value in values:
        is_direct = is_direct and (value is None or type(value) in PLAIN_TENSORS)
    for slot, value in others.items():
        if type(value) is TensorMeta:
            value = ShapeDtype(tuple(value.shape), to_numpy(value.dtype)) if is_direct else value.zeros()
        values[slot] = value
    if not is_direct and (is_recorded or private.functorch_is_active() or private.forward_mode_is_active()):
        return (*op.plain.gradients(tuple(values[:count]), grads, needed, params, options), None)

    found: list[Any] = [None] * (count + 1)
    if op.results > 1 and all(grad is None for grad in grads):
        return tuple(found)
    if op._spends:
        options = {**options, "overwrite": True}
    options = {**options, "wanted": wanted}
    if is_direct:
        results = backward.runner.run(tuple(values), params, None, **options)
    else:
        results = backward.registered(values, params, options)
    for slot, grad in zip(backward.op.differentiated, as_tuple(results), strict=True):
        found[slot] = grad
    return tuple(found)


class _Transformed:
    """A call under forward mode or `torch.func`. It saves no residuals, which those could not follow."""

    def __init__(self, op: TorchOp, params: Params, options: Options) -> None:
        self.op, self.settings = op, (params, options)

    @staticmethod
    def forward(*arguments: Any) -> Any:
        call = arguments[-1]
        return call.op.below_autograd(arguments[:-1], *call.settings)

    @staticmethod
    def setup_context(ctx: Any, inputs: Operands, output: Operands) -> None:
        operands, call = inputs[:-1], inputs[-1]
        # Under torch.func the context does not yet know what needs a gradient; the tensors do.
        needed = tuple([getattr(value, "requires_grad", False) for value in inputs])
        call.op.save(ctx, operands, output, needed, *call.settings)
        ctx.set_materialize_grads(False)
        ctx.save_for_forward(
            *(None if type(x) is float else x for x in operands)
        )  # only until `apply` returns
        pairs = zip(output, call.op.op.writes, strict=True)
        ctx.results = [
            TensorMeta(y.shape, y.dtype, y.device) if y is not None and write.has_gradient else None
            for y, write in pairs
        ]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        op, params, options, _, _, others = ctx.call
        # PyTorch turns forward mode off here, which would silently drop an outer `jvp`'s tangents.
        with private.forward_mode_enabled(True):
            operands = tuple(
                others.get(slot) if x is None else forward_ad.unpack_dual(x, level=0).primal  # type: ignore[no-untyped-call]
                for slot, x in enumerate(ctx.saved_tensors)
            )
            grads = tuple(result and result.zeros() for result in ctx.results)
            found = op.tangents(operands, tangents[:-1], grads, params, options)
        return tuple(
            torch.zeros_like(grad) if tangent is None and grad is not None else tangent
            for tangent, grad in zip(found, grads, strict=True)
        )

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        call = arguments[-1]
        root = call.op._functions.root
        counter = root.op.counter and root.find("counter")
        results = batching.run(call.op, counter, info.batch_size, in_dims, arguments[:-1], *call.settings)
        return tuple(results), tuple(None if result is None else 0 for result in results)


class Functions:
    """The `autograd.Function`s of one case of an op and its derivatives. They are named for the op."""

    def __init__(self, op: Op, key: str) -> None:
        name, bases = "Opkiln" + op.spec.name.title().replace("_", ""), (torch.autograd.Function,)
        shared = {"backward": staticmethod(_backward)}
        recorded = type(name, bases, shared | {"forward": staticmethod(_forward)})
        # `Function.apply` only prepares for transforms, and would double the cost.
        self.apply = super(torch.autograd.Function, recorded).apply  # type: ignore[misc]
        methods = {key: vars(_Transformed)[key] for key in ("forward", "setup_context", "jvp", "vmap")}
        self.transformed: Any = type(name, bases, shared | methods)
        self.root = TorchOp(op, key, self)
