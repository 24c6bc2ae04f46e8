"""An op's forward, backward and higher derivatives as registered ops, each the gradient of the one before.

Forward mode has no rules of its own. Each order is linear in the gradients that it is given, so the next
order's gradient in those is a Jacobian-vector product.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

from ..core.spec.description import InputKind
from ..core.spec.kernel import Kernel, OpKernels
from ..core.spec.orders import Order
from . import higher
from .call import Call
from .layout import outline
from .registered import Registered, TensorMeta

Reads = Sequence[Sequence[int]]  # for each float input, the slots of the inputs that its gradient reads


def slots_read(kernels: OpKernels, reads: Reads, wanted: Sequence[bool]) -> set[int]:
    """The inputs whose values a backward needs. Of the others it needs the shape and the dtype."""
    indices = {slot for slot, item in enumerate(kernels.op.inputs) if item.kind is InputKind.INDEX}
    return indices.union(*(slots for slots, flag in zip(reads, wanted, strict=True) if flag))


class Derivatives:
    """An op's higher derivatives, by kernel where it has one, and otherwise op by op."""

    def __init__(self, kernels: OpKernels, version: str) -> None:
        order = self.first_order = Order(kernels)
        self._fused: dict[Order, Registered] = {}
        while kernel := (order := order.next).kernel:
            self._fused[order] = _RegisteredOrder(kernel, self, order, version)

    def gradients(
        self,
        order: Order,
        tensors: Sequence[Any],
        cotangents: Sequence[Any],
        call: Call,
        needed: Sequence[bool],
    ) -> list[Any]:
        """The gradient of each operand of the order before, given those of its results."""
        found: list[Any] = [None] * len(tensors)
        wanted, operands = order.wanted(needed, cotangents), [*tensors, *cotangents]
        slots = [*compress(order.slots, wanted)]
        if not slots:
            return found
        if order in self._fused:
            grads: Any = compress(self._fused[order](operands, call._replace(wanted=[*wanted])), wanted)
        else:
            grads = higher.gradients(order, operands, call, slots)
        for slot, grad in zip(slots, grads, strict=True):
            found[slot] = grad
        return found

    def tangents(
        self,
        order: Order,
        tensors: Sequence[Any],
        first: int,
        grads: Sequence[Any],
        call: Call,
        tangents: Sequence[Any],
    ) -> list[Any]:
        """The tangents of the results of the order before, whose `grads` this one reads from slot `first`."""
        operands = [*tensors[:first], *grads, *tensors[first:]]
        cotangents = [tangents[slot] for slot in order.slots]
        needed = [*[False] * first, *(grad is not None for grad in grads), *[False] * len(tensors[first:])]
        return self.gradients(order.next, operands, cotangents, call, needed)[first : first + len(grads)]


class _RegisteredOrder(Registered):
    """A backward of any order."""

    def __init__(self, kernel: Kernel, derivatives: Derivatives, order: Order, version: str) -> None:
        self.derivatives, self._order = derivatives, order
        self._count = len(order.reads)  # without any saved statistics
        super().__init__(kernel, version)

    def has_gradient(self, call: Call) -> Sequence[bool]:
        return call.wanted

    def save(self, ctx: Any, tensors: Sequence[Any], results: Sequence[Any]) -> None:
        ctx.save_for_backward(*tensors[: self._count])
        ctx.mark_non_differentiable(
            *(r for r, flag in zip(results, ctx.call.wanted, strict=True) if not flag)
        )

    def gradients(self, ctx: Any, grads: Sequence[Any]) -> Sequence[Any]:
        cotangents = [grad if flag else None for grad, flag in zip(grads, ctx.call.wanted, strict=True)]
        return self.derivatives.gradients(
            self._order.next, ctx.saved_tensors, cotangents, ctx.call, ctx.needs_input_grad
        )

    def tangents(
        self, tensors: Sequence[Any], call: Call, grads: Sequence[Any], tangents: Sequence[Any]
    ) -> Sequence[Any]:
        return self.derivatives.tangents(
            self._order.next, tensors[: self._count], self._count, grads, call, tangents
        )


class RegisteredBackward(_RegisteredOrder):
    def __init__(self, kernel: Kernel, derivatives: Derivatives, reads: Reads, version: str) -> None:
        self.kernels, self.reads = derivatives.first_order.kernels, reads
        super().__init__(kernel, derivatives, derivatives.first_order, version)

    def operands(self, tensors: Sequence[Any], call: Call) -> list[Any]:
        operands, read = super().operands(tensors, call), slots_read(self.kernels, self.reads, call.wanted)
        for slot in range(len(self.kernel.op.inputs)):
            if slot not in read:
                operands[slot] = outline(operands[slot])
        return operands

    def input_gradients(self, tensors: Sequence[Any], call: Call) -> list[Any]:
        """A gradient or None for each of the op's inputs."""
        found: list[Any] = [None] * len(self.kernel.op.inputs)
        for slot, flag, grad in zip(
            self.kernels.backward.differentiated, call.wanted, self(tensors, call), strict=True
        ):
            found[slot] = grad if flag else None
        return found


class RegisteredForward(Registered):
    """Gives the op's results, and then the per-row statistics that its backward reads."""

    def __init__(self, backward: RegisteredBackward, version: str) -> None:
        self._backward, self._op = backward, backward.kernels.op
        super().__init__(backward.kernels.saving, version)

    def save(self, ctx: Any, tensors: Sequence[Any], results: Sequence[Any]) -> None:
        kernels = self._backward.kernels
        # Under torch.func the context does not yet know what needs a gradient; the tensors do.
        ctx.wanted = [
            getattr(tensors[slot], "requires_grad", False) for slot in kernels.backward.differentiated
        ]
        read = slots_read(kernels, self._backward.reads, ctx.wanted)
        ctx.unread = {
            slot: TensorMeta(tensor.shape, tensor.dtype, tensor.device)
            for slot, tensor in enumerate(tensors[: len(self._op.inputs)])
            if slot not in read and tensor is not None
        }
        statistics = results[len(self._op.results) :]
        pairs = zip(results, self._op.results, strict=False)
        ctx.mark_non_differentiable(
            *statistics, *(result for result, write in pairs if not write.has_gradient)
        )
        ctx.save_for_backward(*(None if s in ctx.unread else t for s, t in enumerate(tensors)), *statistics)

    def gradients(self, ctx: Any, grads: Sequence[Any]) -> Sequence[Any]:
        saved = list(ctx.saved_tensors)
        for slot, meta in ctx.unread.items():
            saved[slot] = meta.zeros()
        count, grads = len(self._op.inputs), grads[: len(self._op.results)]
        if all(grad is None for grad in grads):
            return ()
        call = ctx.call._replace(wanted=ctx.wanted)
        return self._backward.input_gradients([*saved[:count], *grads, *saved[count:]], call)

    def has_gradient(self, call: Call) -> Sequence[bool]:
        return [result.has_gradient for result in self._op.results]

    def tangents(
        self, tensors: Sequence[Any], call: Call, grads: Sequence[Any], tangents: Sequence[Any]
    ) -> Sequence[Any]:
        derivatives = self._backward.derivatives
        return derivatives.tangents(
            derivatives.first_order, tensors, len(self._op.inputs), grads, call, tangents
        )
