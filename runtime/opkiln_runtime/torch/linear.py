"""An op over `linear` as two `torch.library` ops, which run its chunk loop with PyTorch's matrix products."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..core.jobs.space import Options
from ..core.spec import dtypes
from ..core.spec.dtypes import DType
from ..core.spec.hints import Shape
from ..core.spec.kernel import Kernel
from ..linear.chunks import LinearCall, scaled
from ..linear.description import LinearOp
from ..linear.library import Index, Library
from . import batching, memory, private
from .call import Call
from .launch import TensorLauncher
from .layout import PLAIN_TENSORS, common_device, kernel_options, outline, sizes, to_numpy, to_torch
from .registered import Registered

_launcher = cache(TensorLauncher)


class _Tensors(Library):
    def __init__(self, device: torch.device) -> None:
        self._device, self.on_host, self.module = device, device.type == "cpu", torch

    def outline(self, value: Any) -> Any:
        return outline(value)

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        return memory.empty(shape, dtype, self._device)

    def full(self, shape: Shape, value: float, dtype: DType) -> Tensor:
        return self.empty(shape, dtype).fill_(value)

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self._device)

    def cast(self, array: Tensor, dtype: DType) -> Tensor:
        return array.to(to_torch(dtype))

    def blas_dtype(self, dtype: DType) -> DType:
        is_fast = not self.on_host or (
            to_torch(dtype) is torch.bfloat16 and private.cpu_multiplies_bfloat16()
        )
        return dtype if is_fast else dtypes.arithmetic(dtype)

    def matmul(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None and not self.on_host:
            return torch.mm(a, b, out_dtype=torch.float32) if a.itemsize < 4 else a @ b
        return torch.mm(a, b, out=out)

    def add_product(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        if total.dtype == a.dtype:
            total.addmm_(a, b)
        else:
            super().add_product(total, a, b)

    def add_at(self, total: Tensor, index: Index, values: Tensor) -> None:
        total.index_put_(index, values, accumulate=True)

    def launch(
        self,
        kernel: Kernel,
        operands: Sequence[Any],
        params: Sequence[float],
        options: Options,
        outs: Sequence[Tensor | None] = (),
    ) -> Sequence[Any]:
        launcher = _launcher(kernel)
        out = (*outs, *launcher.no_outs[len(outs) :])
        settings = -1, False, to_torch(options["dtype"]), "none", options.get("sizes", ())
        wanted = options.get("wanted")
        results = launcher.run(
            tuple(operands), tuple(params), out if len(out) > 1 else out[0], settings=settings, wanted=wanted
        )
        return results if type(results) is tuple else (results,)


class _RegisteredLinear(Registered):
    """A `Call`'s dtype is that of the products, and its `wanted` says which gradients to compute."""

    def __init__(self, op: LinearOp, kernel: Kernel, version: str) -> None:
        self._linear = op
        super().__init__(kernel, version)

    def compute(self, call: LinearCall, rest: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        """`rest` has the operands after the inputs."""
        raise NotImplementedError

    def tangents(self, *_: Any) -> NoReturn:
        raise NotImplementedError(self._linear.no_second_derivative)

    def batched(self, size: int, dims: Sequence[Any], tensors: Sequence[Any], call: Call) -> list[Any]:
        return batching.one_by_one(self, size, batching.batch_first(size, dims, tensors), call)

    def options(self, call: Call) -> Options:
        return kernel_options(self.kernel, call._replace(dtype=None).settings(self.kernel.op))

    def _run(self, *arguments: Any) -> Any:
        tensors, call = self._split(arguments)
        op, operands = self._linear, self.operands(tensors, call)
        device, count = common_device(self.kernel, operands), len(op.op.inputs)
        if device.type == "meta":
            return self._fake(*arguments)
        operands = [
            memory.in_memory(op.op.name, read.name, value) if isinstance(value, Tensor) else value
            for read, value in zip(self.kernel.reads, operands, strict=True)
        ]
        library, dtype = _Tensors(device), to_numpy(call.dtype) if call.dtype else None
        with torch.autocast(device.type, enabled=False):
            if any(found is not None for found in operands[count + len(op.grads) :]):
                results = scaled(
                    op, library, operands, operands[count + 1 :], operands[count], in_place=False
                )
            else:
                linear = LinearCall(
                    op, library, operands[:count], call.params(op.op), self.options(call), dtype
                )
                results = [*self.compute(linear, operands[count : count + len(op.grads)], call.wanted)]
        return self._returned(results[: len(self.kernel.writes)], tensors)


class LinearBackward(_RegisteredLinear):
    def __init__(self, op: LinearOp, version: str) -> None:
        super().__init__(op, op.backward, version)

    def compute(self, call: LinearCall, rest: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        return call.backward(rest, wanted)

    def save(self, ctx: Any, tensors: Sequence[Any], results: Sequence[Any]) -> None:
        pass

    def gradients(self, ctx: Any, grads: Sequence[Any]) -> Sequence[Any]:
        raise NotImplementedError(self._linear.no_second_derivative)

    def _fake(self, *arguments: Any) -> Any:
        tensors, call = self._split(arguments)
        pairs = zip(self.kernel.differentiated, call.wanted, strict=True)
        return self._returned(
            [tensors[i].new_empty(tensors[i].shape) if w else None for i, w in pairs], tensors
        )


class LinearForward(_RegisteredLinear):
    """Gives the op's results. A loss then gives the wanted gradients, for a `grad` of 1."""

    def __init__(self, backward: LinearBackward, op: LinearOp, version: str) -> None:
        self._backward = backward
        super().__init__(op, op.forward, version)

    def compute(self, call: LinearCall, rest: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        results, found = call.forward(wanted)
        # Autograd forbids `loss += ...` on a result that is a view.
        return [*(result.clone() for result in results), *found]

    def count(self, tensors: Sequence[Any], call: Call) -> Tensor | None:
        """What a mean divides by, if the loss ignores rows."""
        op, inputs = self._linear, self.operands(tensors, call)
        if op.rows.counter is None:
            return None
        library = _Tensors(common_device(self.kernel, inputs))
        return LinearCall(op, library, inputs, call.params(op.op), self.options(call)).divisor()

    def save(self, ctx: Any, tensors: Sequence[Any], results: Sequence[Any]) -> None:
        op, found = self._linear, results[len(self._linear.op.results) :]
        ctx.wanted = [getattr(tensors[slot], "requires_grad", False) for slot in op.backward.differentiated]
        pairs = zip(results, op.op.results, strict=False)
        ctx.mark_non_differentiable(*found, *(result for result, write in pairs if not write.has_gradient))
        ctx.save_for_backward(*tensors)
        # Not in `save_for_backward`: the first backward scales them in place. A second recomputes them.
        has_all = ctx.call.wanted == ctx.wanted
        ctx.found = [f if w else None for f, w in zip(found, ctx.wanted, strict=True)] if has_all else []

    def gradients(self, ctx: Any, grads: Sequence[Any]) -> Sequence[Any]:
        op, inputs, grads = self._linear, ctx.saved_tensors, grads[: len(self._linear.op.results)]
        found, ctx.found = ctx.found, []
        if all(grad is None for grad in grads):
            return ()
        if found and private.is_eager() and not torch.is_grad_enabled() and type(grads[0]) in PLAIN_TENSORS:
            results = scaled(op, _Tensors(grads[0].device), inputs, found, grads[0], in_place=True)
        else:
            found = found or [None] * len(ctx.wanted) * op.op.loss
            results = [*self._backward([*inputs, *grads, *found], ctx.call._replace(wanted=ctx.wanted))]
        by_slot = {
            slot: r for slot, r, w in zip(op.backward.differentiated, results, ctx.wanted, strict=True) if w
        }
        return [by_slot.get(slot) for slot in range(len(inputs))]

    def _fake(self, *arguments: Any) -> Any:
        tensors, call = self._split(arguments)
        operands = self.operands(tensors, call)
        device = common_device(self.kernel, operands)
        space = self._linear.space([*map(outline, operands)], self.options(call))
        shapes = [output and (sizes(output.placed.shape), output.dtype) for output in space.outputs()]
        for index, slot in enumerate(self.kernel.differentiated):
            shapes.append((tensors[slot].shape, space.real) if call.wanted and call.wanted[index] else None)
        results = [pair and torch.empty(pair[0], dtype=to_torch(pair[1]), device=device) for pair in shapes]
        return self._returned(results, tensors)
