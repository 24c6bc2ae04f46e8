"""The step of an op with `linear` in its formula: matrix products, and a row op over their results.

The generator cuts the formula at each product. The row op's first inputs are the products, called logits. The
op's other inputs follow, without the products' factors. chunks.py runs them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..dispatch.launcher import Launcher
from ..jobs.space import AxisMap, Options, Output, Space
from ..spec import dtypes
from ..spec.buffers import ShapeDtype
from ..spec.description import InputKind, InputSpec, OpSpec, OutputKind, OutputSpec, Reduction
from ..spec.hints import Array
from ..spec.kernel import Step
from .chunks import Chunks
from .op import Op

Products = Sequence[tuple[int, int]]  # the slots of each product's factors


def over_linear(spec: OpSpec, rows: Op, products: Products) -> Op:
    def op(reads: Sequence[InputSpec], writes: Sequence[OutputSpec], **parts: Any) -> Op:
        return Op(LinearStep(spec, reads, writes, rows, products), **parts)

    reads, saving = [*spec.inputs, *spec.grads], None
    if spec.loss:  # its forward finds the gradients too, for a `grad` of 1, and its backward scales them
        found = [InputSpec("gradient", InputKind.STATISTIC, optional=True)] * len(spec.gradients)
        saving = op(
            spec.inputs, [*spec.results, *spec.gradients], backward=op([*reads, *found], spec.gradients)
        )
    counter = rows.counter and op(spec.inputs, spec.counted)
    return op(spec.inputs, spec.results, backward=op(reads, spec.gradients), saving=saving, counter=counter)


class LinearStep(Step):
    """Its option `dtype` is that of the products. With `overwrite`, it scales saved gradients in place."""

    multiplies_matrices, has_whole_rows = True, False
    why_no_derivative = (
        "an op over linear has first derivatives in reverse mode, and no others; "
        "for those, compute the matrix product yourself and give it to an op over the logits"
    )

    def __init__(
        self,
        op: OpSpec,
        reads: Sequence[InputSpec],
        writes: Sequence[OutputSpec],
        rows: Op,
        products: Products,
    ) -> None:
        super().__init__(op, reads, writes)
        self.rows, self.products, self.space_type = rows, products, LinearSpace
        self.others = [slot for slot in range(len(op.inputs)) if not any(slot in pair for pair in products)]
        self.parts = rows.steps[-1].parts  # a result may be a row, with a length of its own
        self.is_backward = len(reads) > len(op.inputs)

    def compute(
        self, launcher: Launcher, operands: Sequence[Any], params: Sequence[float], options: Options
    ) -> Sequence[Array | None]:
        space, library = launcher.space(launcher.outline(operands)[0], options), launcher.library(operands)
        assert isinstance(space, LinearSpace)
        outputs, count = space.outputs(), len(self.op.inputs)
        pairs = zip(self.writes, outputs, strict=True)
        wanted = [write.slot for write, output in pairs if output and write.kind is OutputKind.GRADIENT]
        grads, found = operands[count:][: len(self.op.grads)], operands[count + len(self.op.grads) :]
        with library.context():
            chunks = Chunks(space, library, type(launcher), operands[:count], params)
            if self.writes[0].kind is OutputKind.COUNT:
                return [chunks.divisor()]
            if not self.is_backward:
                results, totals = chunks.forward(wanted)
                return [*results, *map(totals.get, self.differentiated)]
            grads = [library.full((), grad, space.real) if type(grad) is float else grad for grad in grads]
            if not space.differentiates_early:
                totals = chunks.backward(grads, wanted)
            else:
                saved = dict(zip(self.differentiated, found, strict=False))
                is_saved = all(saved.get(slot) is not None for slot in wanted)
                totals = {slot: saved[slot] for slot in wanted} if is_saved else chunks.forward(wanted)[1]
                in_place, factor = (
                    options.get("overwrite") or not is_saved,
                    library.cast(grads[0], space.real),
                )
                for slot, total in totals.items():
                    totals[slot] = library.module.multiply(total, factor, out=total if in_place else None)
            pairs = zip(self.differentiated, outputs, strict=True)  # type: ignore[arg-type]
            return [output and library.cast(totals[slot], output.dtype) for slot, output in pairs]  # type: ignore[index]


class LinearSpace(Space):
    """The row op's space for all rows at once, with the whole op's operands in it."""

    def __init__(self, step: LinearStep, operands: Sequence[Any], options: Options, as_pytorch: bool) -> None:
        self.step, count = step, len(step.op.inputs)
        self.logits = [_logits(step.op, operands, *pair) for pair in step.products]
        given = [*self.logits, *(operands[slot] for slot in step.others)]
        plain = (x for x, read in zip(given, step.rows.reads, strict=False) if read.kind is InputKind.PLAIN)
        dtype = dtypes.arithmetic(*(x.dtype for x in plain if hasattr(x, "dtype")))
        self.row_options = {key: options[key] for key in ("reduction", "sizes") if key in options}
        self.row_options["dtype"] = dtype

        rows = step.rows.backward if step.is_backward else step.rows
        assert rows
        grads, kernel = operands[count:][: len(step.op.grads)], rows.steps[-1]
        given += [*[None] * (len(step.rows.reads) - len(given)), *grads]
        super().__init__(
            kernel, [*given, *[None] * (len(kernel.reads) - len(given))], self.row_options, as_pytorch
        )

        # A factor's other axes lie along the row.
        places = dict(zip(step.others, self.places[len(step.products) :], strict=False))
        for (left, right), logits in zip(step.products, self.places, strict=False):
            places[left] = AxisMap(operands[left].shape, logits.axes)
            places[right] = AxisMap(operands[right].shape, self.row_axes * 2)
        self.places = [places[slot] for slot in range(count)]
        self.kernel, self.op, self.operands, self._options = step, step.op, operands, options
        asked = options.get("dtype")
        self.product_dtypes = [logits.dtype if asked is None else asked for logits in self.logits]
        # In float16, the gradients for a `grad` of 1 would underflow before a loss scaler's factor came.
        is_float16 = any(dtype == np.float16 for dtype in self.product_dtypes)
        self.differentiates_early = self.reduction is not Reduction.NONE and not is_float16

    @property
    def takes_batch(self) -> bool:
        return False

    def result_order(self, placed: AxisMap, operand_strides: Any) -> list[int]:
        return [*range(len(placed.axes))]

    def _output(self, write: OutputSpec) -> Output | None:
        output = super()._output(write)
        if write.kind is OutputKind.GRADIENT and not self.step.is_backward:
            return output._replace(dtype=self.real) if output and self.differentiates_early else None
        return output


def _logits(op: OpSpec, inputs: Sequence[Any], left: int, right: int) -> ShapeDtype:
    names = op.inputs[left].name, op.inputs[right].name
    h, w = inputs[left], inputs[right]
    for name, dtype in zip(names, (getattr(factor, "dtype", None) for factor in (h, w)), strict=True):
        if dtype is None or not dtypes.is_float(dtype):
            got = "a number" if dtype is None else f"dtype {dtype}"
            raise TypeError(f"{op.name}: {name} must be a {dtypes.FLOAT_NAMES} array, got {got}")
    if not h.shape or len(w.shape) != 2 or h.shape[-1] != w.shape[1]:
        raise ValueError(
            f"{op.name}: {names[0]} must have shape (..., H) and {names[1]} shape (V, H), "
            f"got shapes {h.shape} and {w.shape}"
        )
    return ShapeDtype((*h.shape[:-1], w.shape[0]), dtypes.promote([h.dtype, w.dtype]))
