"""An op's kernels as `torch.library` ops, for compilers, function transforms and higher derivatives.

Each kernel is one overload of ``opkiln::<op>``, and takes the kernel's operands followed by a `Call`.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from ..core.spec.kernel import Kernel
from . import batching, library, private
from .call import Call
from .launch import TensorLauncher
from .layout import common_device, kernel_options, result_layouts


class TensorMeta(NamedTuple):
    """What is kept of a tensor whose values are not needed."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def zeros(self) -> torch.Tensor:
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape)


class Registered:
    """A kernel with no gradient. Subclasses add one."""

    def __init__(self, kernel: Kernel, version: str) -> None:
        self.kernel, self.launcher = kernel, TensorLauncher(kernel)
        name, signature = kernel.op.name, library.signature(len(kernel.reads), len(kernel.writes))
        # The hash keeps versions of a formula apart, in one process and in the compiler's cache on disk.
        overload = f"{kernel.entry.name}_{hashlib.sha256((version + signature).encode()).hexdigest()[:8]}"
        while library.is_defined(name, overload):
            overload += "_again"
        self._function = self._make_function()
        # `register_autograd` does not work under torch.func, and silently drops forward-mode tangents.
        by_key = {
            "CompositeExplicitAutograd": self._run,
            "Autograd": self._with_autograd,
            "FuncTorchDynamicLayerFrontMode": self._function.apply,
        }
        self.op = library.define(name, overload, signature, by_key, self._fake)

    def __call__(self, tensors: Sequence[Any], call: Call) -> tuple[Any, ...]:
        results = self.op(*tensors, *call)
        return tuple(results) if len(self.kernel.writes) > 1 else (results,)

    def operands(self, tensors: Sequence[Any], call: Call) -> list[Any]:
        """The operands as a launcher takes them."""
        return call.operands(self.kernel.op, tensors)

    def save(self, ctx: Any, tensors: Sequence[Any], results: Sequence[Any]) -> None:
        ctx.mark_non_differentiable(*results)

    def gradients(self, ctx: Any, grads: Sequence[Any]) -> Sequence[Any]:
        """A gradient or None for each of the first operands."""
        return ()

    def tangents(
        self, tensors: Sequence[Any], call: Call, grads: Sequence[Any], tangents: Sequence[Any]
    ) -> Sequence[Any]:
        """A tangent or None for each of the first results. `grads` has zeros of their shapes."""
        return ()

    def has_gradient(self, call: Call) -> Sequence[bool]:
        """For each of the first results."""
        return ()

    def batched(self, size: int, dims: Sequence[Any], tensors: Sequence[Any], call: Call) -> list[Any]:
        """The results under `torch.vmap`, with the batch first."""
        return batching.run(self.kernel, self, size, dims, tensors, call)

    def _split(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], Call]:
        count = len(self.kernel.reads)
        return arguments[:count], Call(*arguments[count:])

    def _run(self, *arguments: Any) -> Any:
        tensors, call = self._split(arguments)
        op = self.kernel.op
        operands = tuple(self.operands(tensors, call))
        options = {"settings": call.settings(op), "wanted": tuple(call.wanted) or None}
        results = self.launcher.run(operands, call.params(op), None, **options)
        return self._returned(results if type(results) is tuple else [results], tensors)

    def _fake(self, *arguments: Any) -> Any:
        tensors, call = self._split(arguments)
        operands = self.operands(tensors, call)
        device = common_device(self.kernel, operands)
        options = kernel_options(self.kernel, call.settings(self.kernel.op), tuple(call.wanted))
        results = [
            layout and layout.empty(device) for layout in result_layouts(self.kernel, operands, options)
        ]
        return self._returned(results, tensors)

    def _returned(self, results: Sequence[Any], tensors: Sequence[Any]) -> Any:
        """An op cannot return None, so a gradient that is not wanted is empty."""
        device = next(tensor.device for tensor in tensors if tensor is not None)
        filled = [torch.empty(0, dtype=torch.float32, device=device) if r is None else r for r in results]
        return tuple(filled) if len(filled) > 1 else filled[0]

    def _with_autograd(self, *arguments: Any) -> Any:
        is_recorded = torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in arguments)
        if is_recorded or private.forward_mode_is_active():
            return self._function.apply(*arguments)
        return self._without_autograd(*arguments)

    def _without_autograd(self, *arguments: Any) -> Any:
        with private.below_autograd():
            return self.op(*arguments)

    def _make_function(self) -> Any:
        kernel = self.kernel

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            tensors, ctx.call = self._split(inputs)
            ctx.set_materialize_grads(False)
            results = output if len(kernel.writes) > 1 else (output,)
            self.save(ctx, tensors, results)
            ctx.save_for_forward(*tensors)  # only until `apply` returns
            pairs = zip(results, self.has_gradient(ctx.call), strict=False)
            ctx.results = [TensorMeta(y.shape, y.dtype, y.device) if flag else None for y, flag in pairs]

        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            found = self.gradients(ctx, grads) if any(grad is not None for grad in grads) else ()
            return (*found, *[None] * (len(ctx.needs_input_grad) - len(found)))

        def jvp(ctx: Any, *tangents: Any) -> Any:
            # PyTorch turns forward mode off here, which would silently drop an outer `jvp`'s tangents.
            with private.forward_mode_enabled(True):
                tensors = [
                    None if t is None else forward_ad.unpack_dual(t, level=0).primal  # type: ignore[no-untyped-call]
                    for t in ctx.saved_tensors
                ]
                grads = [result and result.zeros() for result in ctx.results]
                found = self.tangents(tensors, ctx.call, grads, tangents[: len(tensors)])
            filled = [
                torch.zeros_like(grad) if tangent is None and grad is not None else tangent
                for tangent, grad in zip(found, grads, strict=True)
            ]
            return (*filled, *[None] * (len(kernel.writes) - len(filled)))

        def vmap(info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
            tensors, call = self._split(arguments)
            results = self.batched(info.batch_size, in_dims, tensors, call)
            dims = [0 if flag else None for flag in call.wanted or [True] * len(kernel.writes)]
            return (tuple(results), tuple(dims)) if len(kernel.writes) > 1 else (results[0], dims[0])

        methods = {"forward": self._without_autograd, "setup_context": setup_context}
        return function_class(kernel.op.name, **methods, backward=backward, jvp=jvp, vmap=vmap)


def function_class(op: str, **methods: Any) -> Any:
    """An `autograd.Function` whose `grad_fn` is named for the op."""
    name = "Opkiln" + op.title().replace("_", "")
    return type(name, (torch.autograd.Function,), {key: staticmethod(f) for key, f in methods.items()})
