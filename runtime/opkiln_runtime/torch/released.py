"""Keeps the overloads of earlier releases registered, since exported programs call them by name.

An overload's name holds a hash of its op's schema entry and of its signature, so it changes when either does.
The old overload then becomes a composite op that calls the current one. Compilers trace through it, and so
compile and cache only current overloads.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core.spec.description import InputKind
from . import library
from .call import Call
from .layout import kernel_options, outline, sizes, space_of, to_torch
from .operators import KernelOperator

Tensors = Sequence[Tensor | None]


def serve_released(
    operator: KernelOperator,
    inputs: int,
    params: Sequence[str] = (),
    statistics: int = 0,
    new_params: Mapping[str, float] | None = None,
    **overloads: str,
) -> None:
    """`overloads` has each released kernel's overload, and `new_params` the defaults of params added since.

    `inputs`, `params` and `statistics` are what the op took and saved in that release.
    """
    op = operator.forward.kernel.op
    release = _Release(operator, inputs, params, statistics, new_params or {})
    results, floats = len(op.results), sum(read.kind is not InputKind.INDEX for read in op.inputs[:inputs])
    kernels = {
        "forward": (release.forward, inputs + op.loss, results + statistics),
        "count": (release.count, inputs, 1),
        "backward": (release.backward, inputs + results + op.loss, floats),
        "backward_saved": (release.backward, inputs + results + op.loss + statistics, floats),
    }
    for kind, overload in overloads.items():
        if not library.is_defined(op.name, overload):
            method, reads, writes = kernels[kind]
            run = partial(release.run, method, reads)
            keys = ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode")
            library.define(op.name, overload, library.signature(reads, writes), dict.fromkeys(keys, run))


class _Release:
    """Translates the calls of one release into the current op's."""

    def __init__(
        self,
        operator: KernelOperator,
        inputs: int,
        params: Sequence[str],
        statistics: int,
        new_params: Mapping[str, float],
    ) -> None:
        self._operator, self._op = operator, operator.forward.kernel.op
        self._inputs, self._params, self._statistics = inputs, params, statistics
        self._new_params = new_params

    def run(self, method: Any, reads: int, *arguments: Any) -> Tensor | tuple[Tensor, ...]:
        call, count = Call(*arguments[reads:]), self._inputs
        added = len(self._op.inputs) - count  # these are optional, and come last
        params = {**self._new_params, **dict(zip(self._params, call.numbers[count:], strict=True))}
        numbers = [*call.numbers[:count], *[0.0] * added, *(params[name] for name in self._op.params)]
        inputs = [*arguments[:count], *[None] * added]
        results = method(inputs, arguments[count:reads], call._replace(numbers=numbers))
        return tuple(results) if len(results) > 1 else results[0]

    def count(self, inputs: Tensors, rest: Tensors, call: Call) -> Sequence[Tensor]:
        assert self._operator.counter is not None
        return self._operator.counter(inputs, call)

    def forward(self, inputs: Tensors, rest: Tensors, call: Call) -> Sequence[Tensor]:
        """The statistics keep their shape and dtype, but only `backward` takes them, and it ignores them."""
        kernel, tensors = self._operator.forward.kernel, [*inputs, *rest]
        results = self._operator.forward(tensors, call)[: len(self._op.results)]
        outlines = [outline(value) for value in call.operands(self._op, tensors)]
        space = space_of(kernel, outlines, kernel_options(kernel, call.settings(self._op), None))
        zeros = partial(torch.zeros, dtype=to_torch(space.real), device=results[0].device)
        return [*results, *(zeros(sizes(space.rows().shape)) for _ in range(self._statistics))]

    def backward(self, inputs: Tensors, rest: Tensors, call: Call) -> Sequence[Tensor]:
        forward, backward, results = self._operator.forward, self._operator.backward, len(self._op.results)
        grads, count = rest[:results], rest[results : results + self._op.loss]
        statistics: Sequence[Tensor] = ()
        if len(forward.kernel.writes) > results:
            detached = [None if tensor is None else tensor.detach() for tensor in (*inputs, *count)]
            statistics = forward(detached, call._replace(wanted=[]))[results:]
        wanted = [*call.wanted, *[False] * (len(backward.kernel.writes) - len(call.wanted))]
        gradients = backward([*inputs, *grads, *count, *statistics], call._replace(wanted=wanted))
        return gradients[: len(call.wanted)]
