"""The operands of an op's derivatives, order by order."""

from collections.abc import Sequence
from functools import cached_property

from .description import InputKind, InputSpec, OutputKind, OutputSpec
from .kernel import Kernel, OpKernels


class Order:
    """The backward has order 1, and each later order is the backward of the one before it.

    It reads that one's operands, and then a cotangent or None for each of its results. It writes the gradient
    of each float input, of each `grad` and of each earlier cotangent.
    """

    def __init__(self, kernels: OpKernels, lower: "Order | None" = None) -> None:
        self.kernels, self.lower = kernels, lower
        self.number: int = lower.number + 1 if lower else 1
        self.kernel: Kernel | None = kernels.backward  # None if this order runs op by op
        self.reads, self.slots = kernels.backward.reads, kernels.backward.differentiated
        if lower is None:
            return
        self.reads = [*lower.reads, *(_cotangent(lower.reads[slot], slot) for slot in lower.slots)]
        added = (
            slot
            for slot, read in enumerate(lower.reads)
            if read.kind in (InputKind.GRAD, InputKind.COTANGENT)
        )
        self.slots = [*self.slots, *added]
        self.kernel = None
        self._flows: Sequence[Sequence[int]] = [range(len(lower.slots))] * len(self.slots)
        if lower.number <= len(kernels.higher):
            entry, self._flows, parts = kernels.higher[lower.number - 1]
            writes = [OutputSpec(OutputKind.GRADIENT, slot, self.reads[slot].per_row) for slot in self.slots]
            self.kernel = Kernel(kernels.op, entry, self.reads, writes, parts)

    @cached_property
    def next(self) -> "Order":
        return Order(self.kernels, self)

    def wanted(self, needed: Sequence[bool], cotangents: Sequence[object]) -> tuple[bool, ...]:
        """For each write of a higher order, whether its slot is `needed` and a cotangent reaches it."""
        given = {index for index, cotangent in enumerate(cotangents) if cotangent is not None}
        pairs = zip(self.slots, self._flows, strict=True)
        return tuple([needed[slot] and not given.isdisjoint(flow) for slot, flow in pairs])


def _cotangent(read: InputSpec, slot: int) -> InputSpec:
    return InputSpec(
        f"the cotangent of {read.name}", InputKind.COTANGENT, per_row=read.per_row, optional=True, result=slot
    )
