"""What a generated function calls: an op's registered kernels behind the checks of checks.py."""

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..core.jobs.space import AxisMap, Space
from ..core.spec import sources
from ..core.spec.description import Choices
from ..core.spec.kernel import OpKernels
from ..linear.description import LinearOp
from ..linear.launchers import LinearLaunchers
from ..tape.autograd.op_launchers import Launchers
from . import namesakes, private
from .call import describe
from .checks import Operator
from .derivatives import Derivatives, Reads, RegisteredBackward, RegisteredForward
from .eager import Eager
from .layout import Settings, common_device, kernel_options, outline, space_of
from .linear import LinearBackward, LinearForward
from .registered import Registered


def operator(
    kernels: Launchers | LinearLaunchers | Choices[Launchers] | Choices[LinearLaunchers],
    version: str,
    reads: Reads,
) -> Any:
    """An `Operator`, or one for each choice. `version` changes whenever the op's formula does."""
    table: Mapping[Any, Any] = kernels.table if isinstance(kernels, Choices) else {(): kernels}
    first = next(iter(table.values()))
    op = first.spec.op
    if not op.schema_hash.startswith(version.encode()) and op.schema_hash:
        raise sources.regenerated(op.name, Path(op.file).parent.parent)
    # The module that calls this has defined the op's function, which is what `torch.fx` should record.
    function = sys._getframe(1).f_globals[op.name]
    cls = LinearOperator if isinstance(first, LinearLaunchers) else KernelOperator
    by_choice = {
        key: cls(variant.spec, version, reads, function, key if isinstance(key, tuple) else (key,))
        for key, variant in table.items()
    }
    if not isinstance(kernels, Choices):
        return by_choice[()]
    operators: Choices[Any] = copy.copy(kernels)
    operators.table = by_choice
    return operators


class KernelOperator(Operator):
    """An op that is one kernel forward and one backward."""

    def __init__(
        self,
        kernels: OpKernels,
        version: str,
        reads: Reads,
        function: Callable[..., Any],
        choices: Sequence[str | bool],
    ) -> None:
        super().__init__(kernels.forward, function, choices, is_whole_rows=not kernels.forward.parts)
        self._autocast = namesakes.autocast_rules(kernels.forward)
        self.backward = RegisteredBackward(
            kernels.backward_saved, Derivatives(kernels, version), reads, version
        )
        self.forward = RegisteredForward(self.backward, version)
        self.counter = Registered(kernels.counter, version) if kernels.counter else None
        self._eager = Eager(self.forward, self.backward, self.counter, version)

    def call_registered(
        self, inputs: Sequence[Any], seeds: Sequence[Any], params: Sequence[float], settings: Settings
    ) -> Any:
        tensors, call = describe(inputs, params, settings)
        if self._is_loss:
            count = None
            if self.counter is not None and call.reduction == "mean":
                count = self.counter.op(*[None if t is None else t.detach() for t in tensors], *seeds, *call)
            tensors.append(count)
        results = self.forward([*tensors, *seeds], call)
        return results[0] if self._results == 1 else results[: self._results]

    def locate(self, inputs: Sequence[Any], settings: Settings) -> tuple[Space, Sequence[AxisMap]]:
        kernel = self.forward.kernel
        operands = [*inputs, *[None] * (len(kernel.reads) - len(inputs))]
        common_device(kernel, operands)
        space = space_of(kernel, [*map(outline, operands)], kernel_options(kernel, settings))
        return space, space.places[: len(inputs)]

    def count(
        self, inputs: Sequence[Any], params: Sequence[float], settings: Settings
    ) -> torch.Tensor | None:
        if self.counter is None:
            return None
        with torch.no_grad():
            return self.counter(*describe(inputs, params, settings))[0]


class LinearOperator(Operator):
    """An op over `linear`. Under autocast its products are in half precision, as those of `F.linear` are."""

    def __init__(
        self,
        op: LinearOp,
        version: str,
        reads: Reads,
        function: Callable[..., Any],
        choices: Sequence[str | bool],
    ) -> None:
        super().__init__(op.forward, function, choices, is_whole_rows=False)
        self._autocast = dict.fromkeys(("cpu", "cuda"), namesakes.Autocast.LOWER)
        self.backward = LinearBackward(op, version)
        self.forward = LinearForward(self.backward, op, version)
        self._linear = op
        self._factors = [slot for pair in op.products for slot in pair]

    def call_registered(
        self, inputs: Sequence[Any], seeds: Sequence[Any], params: Sequence[float], settings: Settings
    ) -> Any:
        wanted = []
        if (
            settings[3] != "none"
            and torch.is_grad_enabled()
            and self._differentiates_early(inputs, settings[2])
        ):
            wanted = [
                getattr(inputs[slot], "requires_grad", False) for slot in self.backward.kernel.differentiated
            ]
        results = self.forward(*describe(inputs, params, settings, wanted))
        return results[0] if self._results == 1 else results[: self._results]

    def locate(self, inputs: Sequence[Any], settings: Settings) -> tuple[Space, Sequence[AxisMap]]:
        common_device(self.forward.kernel, inputs)
        outlines = [*map(outline, inputs)]
        space = self._linear.space(outlines, kernel_options(self.forward.kernel, settings))
        return space, self._linear.places(outlines, space)

    def count(
        self, inputs: Sequence[Any], params: Sequence[float], settings: Settings
    ) -> torch.Tensor | None:
        return self.forward.count(*describe(inputs, params, settings))

    def _differentiates_early(self, inputs: Sequence[Any], dtype: torch.dtype | None) -> bool:
        """As in `LinearCall`, for Dynamo to trace. Under `torch.func`, `requires_grad` is not known yet."""
        factors = [inputs[slot] for slot in self._factors if isinstance(inputs[slot], torch.Tensor)]
        is_float16 = any(factor.is_cuda and (dtype or factor.dtype) == torch.float16 for factor in factors)
        return not (is_float16 or private.functorch_is_active())
