"""Runs an op over `linear` a chunk of rows at a time, so that its logits never exist whole."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.jobs.space import Options
from ..core.spec import dtypes
from ..core.spec.description import Reduction
from ..core.spec.dtypes import DType
from ..core.spec.hints import Array, Shape
from .description import LinearOp
from .library import Index, Library

# BLAS reaches its full speed at about this many rows: on the host, and on a GPU.
_GOOD_ROWS = {True: 512, False: 4096}
_LEAST_BYTES, _ALWAYS_ALLOWED, _MOST_BYTES = 8 << 20, 64 << 20, 1 << 30

Gradients = list[Array | None]  # for each float input


def chunk_rows(rows: int, row_bytes: int, weight_bytes: int, on_host: bool) -> int:
    """Rows per chunk, for chunks of equal size. Above `_ALWAYS_ALLOWED`, none outgrows the weights."""
    limit = min(max(weight_bytes, _ALWAYS_ALLOWED), _MOST_BYTES)
    budget = min(max(_GOOD_ROWS[on_host] * row_bytes, _LEAST_BYTES), limit)
    chunks = math.ceil(rows / max(budget // max(row_bytes, 1), 1))
    return math.ceil(rows / chunks) if rows else 1


class _Chunk(NamedTuple):
    rows: Array  # their numbers, in C order
    where: Index  # the same rows, as an index into the leading axes
    factors: list[Array]  # those rows of each product's left factor
    operands: list[Any]  # the row op's inputs


class LinearCall:
    """One call's inputs, checked and ready to run."""

    def __init__(
        self,
        op: LinearOp,
        library: Library,
        inputs: Sequence[Any],
        params: Sequence[float],
        options: Options,
        blas_dtype: DType | None = None,
    ) -> None:
        """`blas_dtype` replaces the factors' own."""
        self._op, self._library, self._inputs, self._params = op, library, inputs, params
        self._outlines = [library.outline(value) for value in inputs]
        self._options = options
        self._space = space = op.space(self._outlines, options)
        self._row_options = {**options, "dtype": space.dtype}
        if op.op.loss:
            self._row_options["reduction"] = Reduction.NONE.value
        self._logits = space.operands[: len(op.products)]
        self._blas_dtypes = [library.blas_dtype(blas_dtype or logits.dtype) for logits in self._logits]
        self._leading: Shape = (1, *space.shape[:-1])  # so that even a lone row has an axis
        self._rows = math.prod(self._leading)
        self._kept = self._find_kept()
        # A mean or a sum computes its gradients in the forward, for a `grad` of 1, and the backward only
        # scales them. In float16 they would underflow before that scaling.
        self.differentiates_early = (
            space.reduction is not Reduction.NONE and np.float16 not in self._blas_dtypes
        )

    def forward(self, wanted: Sequence[bool] = ()) -> tuple[list[Array], Gradients]:
        """The results, and the `wanted` gradients for a `grad` of 1, which need `differentiates_early`."""
        library, kernels, space = self._library, self._op.rows, self._space
        outputs = [output for output in space.outputs() if output]
        results = [library.full((self._rows,), 0, output.dtype) for output in outputs]
        totals, weights = self._new_totals(wanted), self._weights()
        grad = self._per_row(library.full((), 1, space.real)) if totals else None
        count = [None] * self._op.op.loss
        for chunk in self._chunks(weights, totals):
            kernel = kernels.saving if totals else kernels.forward
            found = library.launch(kernel, [*chunk.operands, *count], self._params, self._row_options)
            for result, values in zip(results, found, strict=False):
                result[chunk.rows] = values
            if grad is not None:
                self._add_gradients(chunk, weights, totals, [grad[chunk.rows]], found[len(results) :])
        if space.reduction is Reduction.NONE:
            return [result.reshape(space.shape[:-1]) for result in results], self._gradients(totals)
        total = library.cast(results[0], space.real).sum(0, keepdims=True) / self.divisor()
        return [library.cast(total, outputs[0].dtype).reshape(())], self._gradients(totals)

    def backward(self, grads: Sequence[Any], wanted: Sequence[bool]) -> Gradients:
        """Each in its input's dtype."""
        library = self._library
        self._op.space(self._outlines, self._options, [*map(library.outline, grads)])
        grads = [library.full((), grad, self._space.real) if type(grad) is float else grad for grad in grads]
        if self.differentiates_early:
            return scaled(self._op, library, self._inputs, self.forward(wanted)[1], grads[0], in_place=True)
        totals, weights = self._new_totals(wanted), self._weights()
        by_row = [None if grad is None else self._per_row(grad) for grad in grads]
        for chunk in self._chunks(weights, totals) if totals else ():
            parts = [None if grad is None else grad[chunk.rows] for grad in by_row]
            self._add_gradients(chunk, weights, totals, parts)
        pairs = zip(self._op.backward.differentiated, self._gradients(totals), strict=True)
        return [None if total is None else library.cast(total, self._outlines[i].dtype) for i, total in pairs]

    def _find_kept(self) -> Array | None:
        """1 or 0 for each row, if the loss may ignore some."""
        library, counter = self._library, self._op.rows.counter
        if counter is None:
            return None
        zero = library.full((), 0, self._space.real)
        operands = [library.module.broadcast_to(zero, logits.shape) for logits in self._logits]
        operands += [self._inputs[slot] for slot in self._op.others]
        return library.launch(counter, operands, self._params, self._row_options)[0].reshape(self._rows)

    def divisor(self) -> Any:
        if self._space.reduction is not Reduction.MEAN:
            return 1
        return self._rows if self._kept is None else self._kept.sum()

    def _per_row(self, grad: Array) -> Array:
        """The gradient of each row's result."""
        if self._space.reduction is Reduction.NONE:
            return grad.reshape(self._rows)
        share = self._library.cast(grad, self._space.real).reshape(1) / self.divisor()
        return self._library.module.broadcast_to(share, (self._rows,))

    def _weights(self) -> list[Array]:
        pairs = zip(self._op.products, self._blas_dtypes, strict=True)
        return [self._library.cast(self._inputs[right], dtype) for (_, right), dtype in pairs]

    def _new_totals(self, wanted: Sequence[bool]) -> dict[int, Array]:
        """Zeros for each wanted gradient, by its input's slot. They are at least float32."""
        totals = {}
        for slot, flag in zip(self._op.backward.differentiated, wanted, strict=False):
            dtype = getattr(self._outlines[slot], "dtype", None)
            if flag and dtype is not None and dtypes.is_float(dtype):
                totals[slot] = self._library.full(self._outlines[slot].shape, 0, self._space.real)
        return totals

    def _gradients(self, totals: dict[int, Array]) -> Gradients:
        return [totals.get(slot) for slot in self._op.backward.differentiated]

    def _chunks(self, weights: Sequence[Array], totals: dict[int, Array]) -> Iterator[_Chunk]:
        library, kept = self._library, self._kept
        todo = library.arange(self._rows)
        if kept is not None and library.on_host:  # on a GPU, counting the rows would wait for it
            todo = todo[kept != 0]
        row_bytes = sum(
            w.shape[0] * dtype.itemsize for w, dtype in zip(weights, self._blas_dtypes, strict=True)
        )
        size = chunk_rows(len(todo), row_bytes, sum(w.nbytes for w in weights), library.on_host)
        buffers = [library.empty((size, len(w)), d) for w, d in zip(weights, self._blas_dtypes, strict=True)]
        for start in range(0, len(todo), size):
            rows = todo[start : start + size]
            index = _unravel(rows, self._leading)
            factors, operands = [], []
            for (left, _), w, dtype, buffer in zip(
                self._op.products, weights, self._blas_dtypes, buffers, strict=True
            ):
                h = library.cast(self._take(left, index), dtype)
                if kept is not None and not library.on_host:  # zero ignored rows, which may hold NaN
                    h = library.module.where(kept[rows][:, None] != 0, h, library.full((), 0, dtype))
                factors.append(h)
                operands.append(library.matmul(h, w.T, buffer[: len(rows)]))
            for slot in self._op.others:
                value = self._inputs[slot]
                if value is not None and type(value) is not float:
                    value = self._take(slot, index)
                # A gradient has its input's dtype, so widen the input to sum the chunks unrounded.
                operands.append(library.cast(value, self._space.real) if slot in totals else value)
            yield _Chunk(rows, index, factors, operands)

    def _add_gradients(
        self,
        chunk: _Chunk,
        weights: Sequence[Array],
        totals: dict[int, Array],
        grads: Sequence[Array | None],
        statistics: Sequence[Array] = (),
    ) -> None:
        op, library, count = self._op, self._library, len(self._op.products)
        others = [op.others[slot - count] for slot in op.rows.backward.differentiated[count:]]
        wanted = [left in totals or right in totals for left, right in op.products]
        outs = [logits if flag else None for logits, flag in zip(chunk.operands, wanted, strict=False)]
        found = library.launch(
            op.rows.backward_saved if statistics else op.rows.backward,
            [*chunk.operands, *grads, *[None] * op.op.loss, *statistics],
            self._params,
            {**self._row_options, "wanted": (*wanted, *(slot in totals for slot in others))},
            outs,
        )
        for (left, right), h, w, dlogits in zip(op.products, chunk.factors, weights, found, strict=False):
            if left in totals:
                dh = library.full(h.shape, 0, self._space.real)
                library.add_product(dh, dlogits, w)
                self._add(left, totals[left], chunk.where, dh)
            if right in totals:
                library.add_product(totals[right], dlogits.T, h)
        for slot, gradient in zip(others, found[count:], strict=True):
            if slot in totals:
                self._add(slot, totals[slot], chunk.where, gradient)

    def _take(self, slot: int, index: Index) -> Array:
        """An input's part in those rows."""
        view, own, _ = self._locate(slot, self._inputs[slot], index)
        return view[own]

    def _add(self, slot: int, total: Array, index: Index, values: Array) -> None:
        """The transpose of `_take`."""
        view, own, repeats = self._locate(slot, total, index)
        if repeats:
            self._library.add_at(view, own, values)
        else:
            view[own] += values

    def _locate(self, slot: int, array: Array, index: Index) -> tuple[Array, Index, bool]:
        """A view with all the leading axes, the index of the rows in it, and whether that may repeat."""
        leading = self._leading
        view = array[(None,) * (len(leading) + (not self._op.op.inputs[slot].per_row) - array.ndim)]
        own = tuple(view.shape[: len(leading)])
        if own == leading:
            return view, index, False
        if math.prod(own) == 1 and slot in self._op.others:  # the kernel broadcasts it, as it does a bias
            return view, (0,) * len(own), False
        return view, tuple(part % size for part, size in zip(index, own, strict=True)), True


def scaled(
    op: LinearOp, library: Library, inputs: Sequence[Any], found: Gradients, grad: Array, in_place: bool
) -> Gradients:
    """The gradients for `grad`, from those for 1. Only now are they rounded to their inputs' dtypes."""
    gradients: Gradients = []
    for slot, total in zip(op.backward.differentiated, found, strict=True):
        if total is not None:
            factor = library.cast(grad, library.outline(total).dtype)
            total = library.module.multiply(total, factor, out=total) if in_place else total * factor
            total = library.cast(total, library.outline(inputs[slot]).dtype)
        gradients.append(total)
    return gradients


def _unravel(rows: Array, shape: Shape) -> Index:
    return tuple(rows // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
