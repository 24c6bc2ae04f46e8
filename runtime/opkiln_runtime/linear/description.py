"""An op with `linear` in its formula, and the checks of its shapes.

The generator cuts the formula at each product. What is left is a row op. Its first inputs are the products,
called logits. The op's other inputs follow, without the products' factors.
"""

import copy
from collections.abc import Sequence
from typing import Any

from ..core.jobs.space import AxisMap, Options, Space
from ..core.spec import dtypes
from ..core.spec.buffers import ShapeDtype
from ..core.spec.description import InputKind, InputSpec, OutputKind, OutputSpec
from ..core.spec.kernel import Kernel, OpKernels


class LinearOp:
    def __init__(
        self, rows: OpKernels, inputs: Sequence[InputSpec], products: Sequence[tuple[int, int]]
    ) -> None:
        """`inputs` are those that a caller gives, and `products` has the slots of each product's factors."""
        self.rows, self.products = rows, products
        self.others = [slot for slot in range(len(inputs)) if not any(slot in pair for pair in products)]
        self.op = op = copy.copy(rows.op)
        op.inputs = inputs

        # The whole op's operands. A loss's forward may find the gradients too, for its backward to scale.
        floats = [slot for slot, read in enumerate(inputs) if read.kind is not InputKind.INDEX]
        gradients = [OutputSpec(OutputKind.GRADIENT, slot) for slot in floats]
        found = [InputSpec("gradient", InputKind.STATISTIC, optional=True) for _ in floats if op.loss]
        self.grads = [read for read in rows.backward.reads if read.kind is InputKind.GRAD]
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

    def places(self, inputs: Sequence[Any], space: Space) -> list[AxisMap]:
        """Where each input lies in that space. A factor's other axes lie along the row."""
        places = dict(zip(self.others, space.places[len(self.products) :], strict=False))
        for (left, _), logits in zip(self.products, space.places, strict=False):
            places[left] = AxisMap(inputs[left].shape, logits.axes)
        for _, right in self.products:
            places[right] = AxisMap(inputs[right].shape, space.row_axes * 2)
        return [places[slot] for slot in range(len(inputs))]

    def _logits(self, inputs: Sequence[Any], left: int, right: int) -> ShapeDtype:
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
        return ShapeDtype((*h.shape[:-1], w.shape[0]), dtypes.promote([h.dtype, w.dtype]))
