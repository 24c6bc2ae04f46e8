"""The adapter for packages of generator version 1, which left their tables of operands to the runtime."""

from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

from .core.spec.description import (
    SAVE,
    SAVED,
    Axis,
    Entry,
    InputKind,
    InputSpec,
    OpSpec,
    OutputKind,
    OutputSpec,
)
from .core.spec.kernel import Kernel
from .tape.autograd.op_launchers import Launchers
from .tape.transforms.recomputation import Recomputation

Gradient = Callable[[Recomputation], Any]


class Result(NamedTuple):
    name: str
    per_row: bool = False


def input_(name: str, kind: str = "plain", default: float | None = None, broadcast: bool = True) -> InputSpec:
    return InputSpec(name, InputKind(kind), default, broadcast, per_row=kind == InputKind.INDEX)


def op(
    name: str,
    file: str,
    inputs: Sequence[InputSpec],
    results: Sequence[Result],
    params: Sequence[str] = (),
    axis: str | None = None,
    loss: bool = False,
) -> OpSpec:
    writes = [OutputSpec(OutputKind.RESULT, index, result.per_row) for index, result in enumerate(results)]
    return OpSpec(name, file, inputs, writes, params, axis=Axis(axis) if axis else None, loss=loss)


def kernels(
    op: OpSpec,
    forward: Entry,
    backward: Entry,
    gradients: Sequence[Gradient],
    backward_saved: Entry | None = None,
    count: Entry | None = None,
    statistics: int = 0,
) -> Launchers:
    per_row, several = op.results[0].per_row, len(op.results) > 1
    name = "upstream" if "grad" in (*(item.name for item in op.inputs), *op.params) else "grad"
    grads = [
        InputSpec(
            f"{name}[{k}]" if several else name, InputKind.GRAD, per_row=r.per_row, optional=several, result=k
        )
        for k, r in enumerate(op.results)
    ]
    counts = [InputSpec("count", InputKind.COUNT, per_row=per_row, optional=True)] if op.loss else []
    reads, backward_reads = [*op.inputs, *counts], [*op.inputs, *grads, *counts]
    writes = [
        OutputSpec(OutputKind.GRADIENT, slot)
        for slot, item in enumerate(op.inputs)
        if item.kind is not InputKind.INDEX
    ]
    return Launchers(
        Kernel(op, forward, reads, op.results),
        Kernel(op, backward, backward_reads, writes),
        [*map(_for_any_arrays, gradients)],
        backward_saved and Kernel(op, forward, reads, [*op.results, *SAVE * statistics]),
        backward_saved and Kernel(op, backward_saved, [*backward_reads, *SAVED * statistics], writes),
        count and Kernel(op, count, op.inputs, [OutputSpec(OutputKind.COUNT, per_row=per_row)]),
    )


def _for_any_arrays(gradient: Gradient) -> Gradient:
    """A gradient function calls the built-in ops by its module's global `_ok`, which takes only Tensors."""

    @cache
    def with_ops(ops: ModuleType) -> Gradient:
        names = {**gradient.__globals__, "_ok": ops}
        for name, value in names.items():  # it may call others of its module
            if getattr(value, "__globals__", None) is gradient.__globals__:
                names[name] = type(value)(value.__code__, names)
        return names[gradient.__name__]

    package = gradient.__globals__.get("_ok")
    return (lambda call: with_ops(call.ops(package))(call)) if package else gradient
