"""An op with `linear` in its formula, and the checks of its shapes.

The generator cuts the formula at each product. What is left is a row op. Its first inputs are the products,
called logits. The op's other inputs follow, without the products' factors.
"""

import copy
from collections.abc import Sequence
from typing import Any

from ..jobs.space import Options, Placed, Space
from ..spec import dtypes
from ..spec.buffers import Like
from ..spec.description import Kind, Read, Write, Writes
from ..spec.kernel import Kernel, OpKernels


class LinearOp:
    def __init__(self, rows: OpKernels, inputs: Sequence[Read], products: Sequence[tuple[int, int]]) -> None:
        """`inputs` are those that a caller gives, and `products` has the slots of each product's factors."""
        self.rows, self.products = rows, products
        self.others = [slot for slot in range(len(inputs)) if not any(slot in pair for pair in products)]
        self.op = op = copy.copy(rows.op)
        op.inputs = inputs

        # The whole op's operands. A loss's forward may find the gradients too, for its backward to scale.
        floats = [slot for slot, read in enumerate(inputs) if read.kind is not Kind.INDEX]
        gradients = [Write(Writes.GRADIENT, slot) for slot in floats]
        found = [Read("gradient", Kind.STATISTIC, optional=True) for _ in floats if op.loss]
        self.grads = [read for read in rows.backward.reads if read.kind is Kind.GRAD]
        self.forward = Kernel(op, rows.forward.entry, inputs, [*op.results, *gradients[: len(found)]])
        self.backward = Kernel(op, rows.backward.entry, [*inputs, *self.grads, *found], gradients)

    @property
    def no_second_derivative(self) -> str:
        return (
            f"{self.op.name}: an op over linear has first derivatives in reverse mode, and no others; "
            "for those, compute the matrix product yourself and give it to an op over the logits"
        )

    def space(self, inputs: Sequence[Any], options: Options, grads: Sequence[Any] = ()) -> Space:
        """The row op's space for all rows at once. Reads only each operand's `shape` and `dtype`."""
        logits = [self._logits(inputs, *pair) for pair in self.products]
        operands = [*logits, *(inputs[slot] for slot in self.others), *grads, *[None] * self.op.loss]
        kernel = self.rows.backward if grads else self.rows.forward
        dtype = dtypes.arithmetic(Space(kernel, operands, options).input_dtype)
        return Space(kernel, operands, {**options, "dtype": dtype})

    def places(self, inputs: Sequence[Any], space: Space) -> list[Placed]:
        """Where each input lies in that space. A factor's other axes lie along the row."""
        places = dict(zip(self.others, space.places[len(self.products) :], strict=False))
        for (left, _), logits in zip(self.products, space.places, strict=False):
            places[left] = Placed(inputs[left].shape, logits.axes)
        for _, right in self.products:
            places[right] = Placed(inputs[right].shape, space.row_axes * 2)
        return [places[slot] for slot in range(len(inputs))]

    def _logits(self, inputs: Sequence[Any], left: int, right: int) -> Like:
        name, reads = self.op.name, self.op.inputs
        for slot in (left, right):
            dtype = getattr(inputs[slot], "dtype", None)
            if dtype is None or not dtypes.is_float(dtype):
                got = "a number" if dtype is None else f"dtype {dtype}"
                raise TypeError(f"{name}: {reads[slot].name} must be a {dtypes.FLOAT_NAMES} array, got {got}")
        h, w = inputs[left], inputs[right]
        if not h.shape or len(w.shape) != 2 or h.shape[-1] != w.shape[1]:
            raise ValueError(
                f"{name}: {reads[left].name} must have shape (..., H) and {reads[right].name} shape (V, H), "
                f"got shapes {h.shape} and {w.shape}"
            )
        return Like((*h.shape[:-1], w.shape[0]), dtypes.promote([h.dtype, w.dtype]))
