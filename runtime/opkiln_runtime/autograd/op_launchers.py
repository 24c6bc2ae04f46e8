"""An op's launchers, as generated code calls them. They take Tensors as well as arrays."""

from collections.abc import Sequence
from typing import Any

from ..dispatch.array_launcher import ArrayLauncher
from ..spec.description import Op, Reduction
from ..spec.hints import Array
from ..spec.kernel import OpKernels
from .traced import data_of, is_recorded, note_overwritten


class _TensorLauncher(ArrayLauncher):
    def check_and_run(self, operands: Sequence[Any], params: Sequence[Any], out: Any, **options: Any) -> Any:
        arrays = tuple(map(data_of, operands))
        if out is None:
            return super().check_and_run(arrays, params, None, **options)
        several = len(self.no_outs) > 1 and isinstance(out, tuple | list)
        given = out if several else [out]
        if any(map(is_recorded, given)):
            raise ValueError(f"{self.kernel.op.name}: out must not be a Tensor that a tape is recording")
        bare = tuple(map(data_of, out)) if several else data_of(out)
        results = super().check_and_run(arrays, params, bare, **options)
        for value in given:
            note_overwritten(value)
        return tuple(r if o is None else o for o, r in zip(out, results, strict=True)) if several else out


class Kernels:
    def __init__(self, op: Op, *entries: Any, **named: Any) -> None:
        """Takes what `OpKernels` takes."""
        self.spec = spec = OpKernels(op, *entries, **named)
        self.forward = self._saving = _TensorLauncher(spec.forward)
        self.backward = self.backward_saved = _TensorLauncher(spec.backward)
        if spec.saving is not spec.forward:
            self._saving, self.backward_saved = map(_TensorLauncher, (spec.saving, spec.backward_saved))
        self._counter = _TensorLauncher(spec.counter) if spec.counter else None
        self._results = len(op.results)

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
