"""An op's launchers, as generated code calls them. They take Tensors as well as arrays."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from ...core.dispatch.array_launcher import ArrayLauncher
from ...core.jobs.space import Options
from ...core.spec.description import Reduction
from ...core.spec.hints import Array
from ...core.spec.kernel import Higher, Kernel, OpKernels
from ...core.spec.orders import Order
from .traced import data_of, is_recorded, note_overwritten


def run_on_tensors(
    op: str,
    results: int,
    run: Callable[..., Any],
    operands: Sequence[Any],
    params: Sequence[Any],
    out: Any,
    options: Options,
) -> Any:
    """Calls a launcher's `run` with the arrays of any Tensors among the operands and in `out`."""
    arrays = tuple(map(data_of, operands))
    if out is None:
        return run(arrays, params, None, **options)
    several = results > 1 and isinstance(out, tuple | list)
    given = out if several else [out]
    if any(map(is_recorded, given)):
        raise ValueError(f"{op}: out must not be a Tensor that a tape is recording")
    found = run(arrays, params, tuple(map(data_of, out)) if several else data_of(out), **options)
    for value in given:
        note_overwritten(value)
    return tuple(r if o is None else o for o, r in zip(out, found, strict=True)) if several else out


class _TensorLauncher(ArrayLauncher):
    def check_and_run(self, operands: Sequence[Any], params: Sequence[Any], out: Any, **options: Any) -> Any:
        name, run = self.kernel.op.name, super().check_and_run
        return run_on_tensors(name, len(self.no_outs), run, operands, params, out, options)


class Launchers:
    def __init__(
        self,
        forward: Kernel,
        backward: Kernel,
        gradients: Sequence[Callable[[Any], Any]],
        saving: Kernel | None = None,
        backward_saved: Kernel | None = None,
        count: Kernel | None = None,
        higher: Sequence[Higher] = (),
    ) -> None:
        self.spec = OpKernels(
            forward, backward, saving or forward, backward_saved or backward, count, gradients, higher
        )
        self.forward, self.backward = _TensorLauncher(forward), _TensorLauncher(backward)
        self._saving = _TensorLauncher(saving) if saving else self.forward
        self.backward_saved = _TensorLauncher(backward_saved) if backward_saved else self.backward
        self._counter = _TensorLauncher(count) if count else None
        self._results = len(forward.writes)

    @cached_property
    def first_order(self) -> Order:
        return Order(self.spec)

    @cached_property
    def by_order(self) -> dict[Order, ArrayLauncher]:
        """The backward, and each higher derivative that has a kernel."""
        order = self.first_order
        launchers: dict[Order, ArrayLauncher] = {order: self.backward}
        while kernel := (order := order.next).kernel:
            launchers[order] = _TensorLauncher(kernel)
        return launchers

    def count(self, inputs: Sequence[Any], params: Sequence[Any], **options: Any) -> Array | None:
        """What a loss divides by, where only its targets can tell."""
        reduction = options["reduction"]
        if self._counter is None or not (isinstance(reduction, str) and reduction == Reduction.MEAN):
            return None
        return self._counter.run(tuple(map(data_of, inputs)), params, None, **options)

    def forward_saving(
        self, operands: Sequence[Any], params: Sequence[Any], **options: Any
    ) -> tuple[Any, Any]:
        """The op's result, and the per-row values that it saves for its backward."""
        count = self._results
        results = self._saving.run(operands, params, None, **options)
        if self._saving is self.forward:
            return results, ()
        return results[:count] if count > 1 else results[0], results[count:]
