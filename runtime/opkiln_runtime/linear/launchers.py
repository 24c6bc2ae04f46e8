"""An op over `linear` on NumPy's and CuPy's arrays, with the interface that generated code has for any op."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..core.dispatch import plumbing
from ..core.dispatch.arguments import plain_operand, plain_options, plain_outs
from ..core.dispatch.array_launcher import ArrayLauncher, check_outs
from ..core.dispatch.arrays import (
    aligned,
    assign,
    common_device,
    device_context,
    full,
    is_array,
    is_cupy,
    namespace,
)
from ..core.jobs.space import Options
from ..core.spec import dtypes
from ..core.spec.description import InputSpec, as_number
from ..core.spec.dtypes import DType
from ..core.spec.hints import Array, Shape
from ..core.spec.kernel import Kernel
from ..tape.array_ops.indexing import sum_at
from ..tape.autograd.op_launchers import Launchers, run_on_tensors
from ..tape.autograd.tape import record, unwrap
from ..tape.autograd.traced import data_of, wrap
from .chunks import Gradients, LinearCall, scaled
from .description import LinearOp
from .library import Index, Library

_launcher = cache(ArrayLauncher)


class _Arrays(Library):
    def __init__(self, neighbour: Array) -> None:
        self._neighbour, self.module, self.on_host = neighbour, namespace(neighbour), not is_cupy(neighbour)

    def outline(self, value: Any) -> Any:
        return value

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return self.module.empty(shape, dtype)

    def full(self, shape: Shape, value: float, dtype: DType) -> Array:
        return full(self._neighbour, shape, value, dtype)

    def arange(self, count: int) -> Array:
        return self.module.arange(count)

    def cast(self, array: Array, dtype: DType) -> Array:
        return array if array.dtype == dtype else plumbing.convert(array, dtype)

    def blas_dtype(self, dtype: DType) -> DType:
        return dtypes.arithmetic(dtype) if self.on_host else dtype  # NumPy has no BLAS for half types

    def matmul(self, a: Array, b: Array, out: Array | None = None) -> Array:
        return self.module.matmul(a, b, out=out)

    def add_at(self, total: Array, index: Index, values: Array) -> None:
        total += sum_at(total.shape, [values], [index])

    def launch(
        self,
        kernel: Kernel,
        operands: Sequence[Any],
        params: Sequence[float],
        options: Options,
        outs: Sequence[Array | None] = (),
    ) -> Sequence[Any]:
        launcher = _launcher(kernel)
        return launcher.launch(operands, params, (*outs, *launcher.no_outs[len(outs) :]), options)


class _Runnable(NamedTuple):
    run: Callable[..., Any]  # as a launcher's


class LinearLaunchers:
    def __init__(
        self, rows: Launchers, inputs: Sequence[InputSpec], products: Sequence[tuple[int, int]]
    ) -> None:
        self.rows, self.spec = rows, LinearOp(rows.spec, inputs, products)
        self._name, self._inputs = self.spec.op.name, len(inputs)
        self.forward = self._runnable(self._forward, len(self.spec.op.results))
        self.backward = self.backward_saved = self._runnable(self._backward, len(self.spec.backward.writes))

    def forward_saving(
        self, operands: Sequence[Any], params: Sequence[Any], wanted: Sequence[Any], **options: Any
    ) -> tuple[Any, Any]:
        """A loss, and an operand for `backward_saved`. That holds any gradients from the forward."""
        with self._checked(operands, params, options) as (library, inputs, numbers, plain):
            call = LinearCall(self.spec, library, inputs, numbers, plain)
            (loss,), found = call.forward([*map(bool, wanted)] if call.differentiates_early else ())
        return loss, ([found] if call.differentiates_early else [],)

    def record_backward(
        self, cls: Any, operands: Sequence[Any], params: Sequence[Any], out: Any, **options: Any
    ) -> Any:
        """Runs the backward on Tensors. Differentiating its results raises."""
        name = f"{self._name}_backward"
        arrays, keys = unwrap(name, operands, out)
        result = self.backward.run(tuple(arrays), params, out, **options)
        if keys is None:
            return wrap(cls, result)

        def refuse(*_: object) -> NoReturn:
            raise NotImplementedError(self.spec.no_second_derivative)

        return tuple(grad if grad is None else record(cls, name, keys, grad, (), refuse) for grad in result)

    def _forward(self, operands: Sequence[Any], params: Sequence[Any], options: Options) -> Sequence[Any]:
        with self._checked(operands, params, options) as (library, inputs, numbers, plain):
            return LinearCall(self.spec, library, inputs, numbers, plain).forward()[0]

    def _backward(self, operands: Sequence[Any], params: Sequence[Any], options: Options) -> Gradients:
        count, floats = self._inputs + len(self.spec.grads), len(self.spec.backward.writes)
        with self._checked(operands[:count], params, options) as (library, values, numbers, plain):
            inputs, grads = values[: self._inputs], values[self._inputs :]
            wanted = plain.pop("wanted", None) or (True,) * floats
            if len(wanted) != floats:
                raise ValueError(f"{self._name}: wanted must have {floats} entries, got {len(wanted)}")
            # The saved gradients are scaled in place, so a second backward recomputes them.
            if saved := operands[count:] and operands[count]:
                found = [total if flag else None for total, flag in zip(saved.pop(), wanted, strict=True)]
                return scaled(self.spec, library, inputs, found, grads[0], in_place=True)
            return LinearCall(self.spec, library, inputs, numbers, plain).backward(grads, wanted)

    @contextmanager
    def _checked(self, operands: Sequence[Any], params: Sequence[Any], options: Mapping[str, Any]) -> Any:
        """The library, and the plain operands, params and options. Inside, CuPy works on their device."""
        op, reads, given = self.spec.op, self.spec.backward.reads, [*map(data_of, operands)]
        on_gpu = any(map(is_cupy, given))
        values = [aligned(plain_operand(op.name, *pair, on_gpu)) for pair in zip(reads, given, strict=False)]
        common_device(op.name, zip((read.name for read in reads), values, strict=False))
        numbers = [as_number(op.name, *pair) for pair in zip(op.params, params, strict=True)]
        neighbour = next(filter(is_array, values), np.empty(0))
        with device_context(neighbour), np.errstate(all="ignore"):
            yield _Arrays(neighbour), values, numbers, plain_options(op, options)

    def _runnable(self, compute: Callable[..., Sequence[Any]], count: int) -> _Runnable:
        def on_arrays(operands: Sequence[Any], params: Sequence[Any], out: Any, **options: Any) -> Any:
            outs = (None,) * count if out is None else plain_outs(self._name, out, count)
            results = list(compute(operands, params, options))
            common_device(self._name, [*(("the result", r) for r in results), *(("out", o) for o in outs)])
            check_outs(self._name, outs, results)
            for index, array in enumerate(outs):
                if array is not None:
                    assign(array, results[index])
                    results[index] = array
            return tuple(results) if count > 1 else results[0]

        def run(operands: Sequence[Any], params: Sequence[Any], out: Any, **options: Any) -> Any:
            return run_on_tensors(self._name, count, on_arrays, operands, params, out, options)

        return _Runnable(run)
