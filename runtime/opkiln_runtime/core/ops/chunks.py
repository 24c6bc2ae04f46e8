"""Runs an op over `linear` a chunk of rows at a time, so that its logits never exist whole."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..dispatch.launcher import Launcher
from ..dispatch.library import Index, Library
from ..spec.description import Reduction
from ..spec.dtypes import DType
from ..spec.hints import Array, Shape
from .op import Op

# BLAS reaches its full speed at about this many rows: on the host, and on a GPU.
_GOOD_ROWS = {True: 512, False: 4096}
_LEAST_BYTES, _ALWAYS_ALLOWED, _MOST_BYTES = 8 << 20, 64 << 20, 1 << 30
_WIDENED_ROWS = 2048

Totals = dict[int, Array]  # gradients in the arithmetic's precision, by their inputs' slots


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


class Chunks:
    """One call's inputs, in the `LinearSpace` that has checked them."""

    def __init__(
        self,
        space: Any,
        library: Library,
        launcher: type[Launcher],
        inputs: Sequence[Any],
        params: Sequence[float],
    ) -> None:
        self._space, self._library, self._launcher = space, library, launcher
        self._step, self._inputs, self._params = space.step, inputs, tuple(params)
        self._options = space.row_options | ({"reduction": Reduction.NONE.value} if space.op.loss else {})
        self._blas_dtypes = [*map(library.blas_dtype, space.product_dtypes)]
        self._leading: Shape = (1, *space.shape[:-1])  # so that even a lone row has an axis
        self._rows = math.prod(self._leading)
        self._counted = self._find_counted()

    def forward(self, wanted: Sequence[int]) -> tuple[list[Array], Totals]:
        """The results, and the gradients in the `wanted` slots for a `grad` of 1."""
        library, space = self._library, self._space
        dtypes = [space.result_dtype(result) for result in space.op.results]
        results = [library.full(space.unreduced(index).shape, 0, dtype) for index, dtype in enumerate(dtypes)]
        totals, weights = self._new_totals(wanted), self._weights()
        grad = self._per_row(library.full((), 1, space.real)) if totals else None
        op = self._step.rows.saving if totals else self._step.rows
        for chunk in self._chunks(weights, totals):
            found = self._run(op, chunk.operands)
            for result, values in zip(results, found, strict=False):
                self._by_row(result)[chunk.rows] = values
            if grad is not None:
                self._add_gradients(op, chunk, weights, totals, [grad[chunk.rows], *found[len(results) :]])
        if space.reduction is Reduction.NONE:
            return results, totals
        loss = library.full((), 0, space.real)
        loss += library.cast(results[0], space.real).sum() / self.divisor()
        return [library.cast(loss, dtypes[0])], totals

    def backward(self, grads: Sequence[Array | None], wanted: Sequence[int]) -> Totals:
        totals, weights = self._new_totals(wanted), self._weights()
        by_row = [None if grad is None else self._per_row(grad) for grad in grads]
        for chunk in self._chunks(weights, totals) if totals else ():
            parts = [None if grad is None else grad[chunk.rows] for grad in by_row]
            self._add_gradients(self._step.rows, chunk, weights, totals, parts)
        return totals

    def _run(
        self,
        op: Op,
        inputs: Sequence[Any],
        more: Sequence[Any] = (),
        outs: Sequence[Any] = (),
        **options: Any,
    ) -> tuple[Any, ...]:
        """Runs the row op, its backward or its counter. Rows are not reduced, so none needs a count first."""
        launcher = op.launchers(self._launcher)[-1]
        operands = [*inputs, *[None] * (len(self._step.rows.reads) - len(inputs)), *more]
        operands += [None] * (len(launcher.kernel.reads) - len(operands))
        outs = (*outs, *launcher.no_outs[len(outs) :])
        return launcher.launch(operands, self._params, outs, self._options | options)

    def _by_row(self, array: Array) -> Array:
        """A view of an unreduced result, or of its gradient, with one leading axis."""
        return array.reshape(self._rows, *array.shape[len(self._leading) - 1 :])

    def _find_counted(self) -> Array | None:
        """How many of each row's results count, if the loss may ignore some."""
        library, counter = self._library, self._step.rows.counter
        if counter is None:
            return None
        zero = library.full((), 0, self._space.real)
        operands = [library.module.broadcast_to(zero, logits.shape) for logits in self._space.logits]
        operands += [self._inputs[slot] for slot in self._step.others]
        counted = self._by_row(self._run(counter, operands)[0])
        return counted.sum(1) if counted.ndim > 1 else counted

    def divisor(self) -> Any:
        if self._space.reduction is not Reduction.MEAN:
            return 1
        return math.prod(self._space.unreduced().shape) if self._counted is None else self._counted.sum()

    def _per_row(self, grad: Array) -> Array:
        """The gradient of each row's result."""
        if self._space.reduction is Reduction.NONE:
            return self._by_row(grad)
        share = self._library.cast(grad, self._space.real) / self.divisor()
        return self._by_row(self._library.module.broadcast_to(share, self._space.unreduced().shape))

    def _weights(self) -> list[Array]:
        return [self._inputs[right] for _, right in self._step.products]

    def _blocks(self, weight: Array, dtype: DType) -> Iterator[tuple[slice, Array]]:
        """A weight's rows in the product's dtype. A whole wider copy may outweigh all else in a step."""
        is_widened = self._library.on_host and weight.itemsize < dtype.itemsize
        size = _WIDENED_ROWS if is_widened else max(len(weight), 1)
        for start in range(0, len(weight), size):
            yield slice(start, start + size), self._library.cast(weight[start : start + size], dtype)

    def _new_totals(self, wanted: Sequence[int]) -> Totals:
        return {slot: self._library.full(self._inputs[slot].shape, 0, self._space.real) for slot in wanted}

    def _chunks(self, weights: Sequence[Array], totals: Totals) -> Iterator[_Chunk]:
        library, kept = self._library, self._counted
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
                self._step.products, weights, self._blas_dtypes, buffers, strict=True
            ):
                h = library.cast(self._take(left, index), dtype)
                if kept is not None and not library.on_host:  # zero ignored rows, which may hold NaN
                    h = library.module.where(kept[rows][:, None] != 0, h, library.full((), 0, dtype))
                factors.append(h)
                operands.append(buffer[: len(rows)])
                for columns, block in self._blocks(w, dtype):
                    library.matmul(h, block.T, buffer[: len(rows), columns])
            for slot in self._step.others:
                value = self._inputs[slot]
                if value is not None and type(value) is not float:
                    value = self._take(slot, index)
                # A gradient has its input's dtype, so widen the input to sum the chunks unrounded.
                operands.append(library.cast(value, self._space.real) if slot in totals else value)
            yield _Chunk(rows, index, factors, operands)

    def _add_gradients(
        self, forward: Op, chunk: _Chunk, weights: Sequence[Array], totals: Totals, more: Sequence[Any]
    ) -> None:
        """`more` has the chunk's `grad`s, and the residuals of that forward."""
        op, library, backward, count = self._step, self._library, forward.backward, len(self._step.products)
        assert backward
        others = [op.others[slot - count] for slot in backward.differentiated[count:]]
        wanted = [left in totals or right in totals for left, right in op.products]
        out = [logits if flag else None for logits, flag in zip(chunk.operands, wanted, strict=False)]
        wanted += [slot in totals for slot in others]
        found = self._run(backward, chunk.operands, more, out, wanted=tuple(wanted))
        products = zip(op.products, chunk.factors, weights, self._blas_dtypes, found, strict=False)
        for (left, right), h, w, dtype, dlogits in products:
            if left in totals:
                dh = library.full(h.shape, 0, self._space.real)
                for columns, block in self._blocks(w, dtype):
                    library.add_product(dh, dlogits[:, columns], block)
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
        view = array[(None,) * (len(leading) + (not self._step.op.inputs[slot].per_row) - array.ndim)]
        own = tuple(view.shape[: len(leading)])
        if own == leading:
            return view, index, False
        if math.prod(own) == 1 and slot in self._step.others:  # the kernel broadcasts it, as it does a bias
            return view, (0,) * len(own), False
        return view, tuple(part % size for part, size in zip(index, own, strict=True)), True


def _unravel(rows: Array, shape: Shape) -> Index:
    return tuple(rows // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
