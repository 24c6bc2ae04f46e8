"""What a generated function calls: checks its arguments, and picks the cheapest route that is right.

A registered op costs tens of microseconds a call. So plain tensors in eager mode go straight to the launcher,
through a plain `autograd.Function` if they need a gradient. Dynamo traces everything here but those routes.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ..arrays import Like
from ..description import Choices, as_number, kind_of
from ..dtypes import FLOAT_NAMES
from ..kernel import Kernels
from .call import describe
from .launch import Launcher
from .layout import NOT_TENSORS, TO_NUMPY, TO_TORCH, Settings
from .registered import Reads, Registered, RegisteredBackward, RegisteredForward, function_class, slots_read

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

_thread_keys = torch._C._dispatch_tls_local_include_set
_Key = torch._C.DispatchKey
_USUAL_KEYS = (
    torch._C.DispatchKeySet(_Key.BackendSelect) | torch._C.DispatchKeySet(_Key.ADInplaceOrView)
).raw_repr()


def operator(kernels: Kernels | Choices[Kernels], version: str, reads: Reads) -> Any:
    """An `Operator`, or one for each choice. `version` changes whenever the op's formula does."""
    if isinstance(kernels, Kernels):
        return Operator(kernels, version, reads)
    operators: Choices[Any] = copy.copy(kernels)
    operators.table = {key: Operator(variant, version, reads) for key, variant in kernels.table.items()}
    return operators


def require_values_only(op: str, dim: object, indices: object) -> None:
    """`torch.max(x, dim)[0]` is the values. Ported as it stands, it would be the first of them."""
    if indices is not False and (dim is not None or indices is not None):
        raise TypeError(
            f"{op}: this returns the values alone, where PyTorch with a dim returns (values, indices); "
            "pass indices=False to say that you expect so"
        )


def _is_eager(values: Sequence[Any]) -> bool:
    """Whether the values are plain memory, and no tracer, mode or transform has to see what is done to them."""
    if is_compiling() or _thread_keys().raw_repr() & ~_USUAL_KEYS or forward_ad._current_level >= 0:
        return False
    for value in values:
        cls = type(value)
        if cls not in NOT_TENSORS and (cls not in PLAIN_TENSORS or value.is_neg()):
            return False
    return True


class Operator:
    def __init__(self, kernels: Kernels, version: str, reads: Reads) -> None:
        op = self._op = kernels.op
        self._kernels, self._reads = kernels, reads
        self._name, self._results, self._is_loss, self._axis = op.name, len(op.results), op.loss, op.axis
        self.backward = RegisteredBackward(kernels, reads, version)
        self.forward = RegisteredForward(self.backward, version)
        self.counter = kernels.counter and Registered(kernels.counter, version)
        self._unsaving = Launcher(kernels.forward)
        self._savings: dict[tuple[bool, ...], tuple[tuple[bool, ...], list[int]]] = {}

        # Above rank 2, PyTorch's function of the same name may default to another dim, as softmax does.
        has_classes = any(role.kind == "index" for role in op.inputs)
        has_namesake = hasattr(torch.nn.functional, op.name)
        self._needs_dim = has_namesake if op.axis == "one" else op.axis == "last" and has_classes

        function = function_class(op.name, forward=self._record, backward=self._differentiate)
        # `Function.apply` only prepares for transforms, and would double the cost.
        self._apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def __call__(
        self,
        inputs: tuple[Any, ...],
        params: tuple[Any, ...],
        dim: Any = None,
        keepdim: bool = False,
        dtype: torch.dtype | None = None,
        reduction: str = "none",
    ) -> Any:
        needs_gradient, only_tensors = False, True
        for value in inputs:
            if isinstance(value, torch.Tensor):
                needs_gradient = needs_gradient or value.requires_grad
            else:
                only_tensors = False
        if not only_tensors:
            inputs = self._checked_inputs(inputs)
        for value in params:
            if type(value) is not float:
                params = self._checked_params(params)
                break
        settings: Settings = (None, False, None, "none")
        if self._axis or self._is_loss or dtype is not None:
            settings = self._checked_settings(inputs, dim, keepdim, dtype, reduction)

        if not _is_eager(inputs):
            return self._call_registered(inputs, params, settings)
        if needs_gradient and torch.is_grad_enabled():
            return self._apply(*inputs, (params, settings))
        operands = self._with_count(inputs, params, settings) if self._is_loss else inputs
        results = self._unsaving.run(operands, params, settings)
        return results[0] if self._results == 1 else tuple(results)

    def _call_registered(self, inputs: Sequence[Any], params: Sequence[float], settings: Settings) -> Any:
        tensors, call = describe(inputs, params, settings)
        if self._is_loss:
            count = None
            if self.counter is not None and call.reduction == "mean":
                count = self.counter.op(*[None if t is None else t.detach() for t in tensors], *call)
            tensors.append(count)
        results = self.forward(tensors, call)
        return results[0] if self._results == 1 else results[: self._results]

    def _with_count(self, inputs: Sequence[Any], params: tuple[float, ...], settings: Settings) -> Any:
        if self.counter is None or settings[3] != "mean":
            return (*inputs, None)
        return (*inputs, *self.counter.launcher.run(inputs, params, settings))

    def _record(self, ctx: Any, *arguments: Any) -> Any:
        inputs, (params, settings) = arguments[:-1], arguments[-1]
        operands = self._with_count(inputs, params, settings) if self._is_loss else inputs
        results = self.forward.launcher.run(operands, params, settings)

        needs = ctx.needs_input_grad
        wanted, unread = self._savings.get(needs) or self._plan_saving(needs)
        saved = [*operands, *results[self._results :]]
        others = {}
        for slot in unread:
            if type(value := saved[slot]) in PLAIN_TENSORS:
                others[slot], saved[slot] = Like(tuple(value.shape), TO_NUMPY[value.dtype]), None
        for slot, value in enumerate(inputs):
            if type(value) is float:
                others[slot], saved[slot] = value, None
        ctx.save_for_backward(*saved)
        ctx.call = params, settings, wanted, others
        if self._results == 1:
            return results[0]
        ctx.set_materialize_grads(False)
        return tuple(results[: self._results])

    def _plan_saving(self, needs: tuple[bool, ...]) -> tuple[tuple[bool, ...], list[int]]:
        wanted = tuple(needs[slot] for slot in self._kernels.backward.floats)
        read = slots_read(self._kernels, self._reads, wanted)
        self._savings[needs] = wanted, [slot for slot in range(len(self._op.inputs)) if slot not in read]
        return self._savings[needs]

    def _differentiate(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        params, settings, wanted, others = ctx.call
        count = len(self._op.inputs)
        found: list[Any] = [None] * (count + 1)
        if self._results > 1 and all(grad is None for grad in grads):
            return tuple(found)
        operands = list(ctx.saved_tensors)
        for slot, value in others.items():
            operands[slot] = value
        operands[count:count] = grads
        if torch.is_grad_enabled() or not _is_eager(operands):
            return (*self._differentiate_registered(operands, params, settings, wanted), None)
        results = self.backward.launcher.run(operands, params, settings, wanted)
        for slot, grad in zip(self._kernels.backward.floats, results, strict=True):
            found[slot] = grad
        return tuple(found)

    def _differentiate_registered(
        self, operands: list[Any], params: Sequence[float], settings: Settings, wanted: Sequence[bool]
    ) -> list[Any]:
        count = len(self._op.inputs)
        device = next(value.device for value in operands if isinstance(value, torch.Tensor))
        inputs = [
            torch.zeros((), dtype=TO_TORCH[x.dtype], device=device).expand(x.shape) if type(x) is Like else x
            for x in operands[:count]
        ]
        tensors, call = describe(inputs, params, settings, wanted)
        return self.backward.input_gradients([*tensors, *operands[count:]], call)

    def _checked_inputs(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """A tensor, a float or None for each input."""
        checked = []
        for role, value in zip(self._op.inputs, inputs, strict=True):
            if isinstance(value, torch.Tensor) or (value is None and role.default is not None):
                checked.append(value)
            elif role.kind == "plain" and role.default is None and isinstance(value, (int, float)):
                checked.append(self._number(role.name, value))
            else:
                raise TypeError(f"{self._name}: {role.name} must be a torch.Tensor, got {kind_of(value)}")
        if not any(isinstance(value, torch.Tensor) for value in checked):
            first = self._op.inputs[0].name
            raise TypeError(f"{self._name}: {first} must be a torch.Tensor, got {kind_of(inputs[0])}")
        return tuple(checked)

    def _checked_params(self, params: Sequence[Any]) -> tuple[float, ...]:
        return tuple([self._number(name, value) for name, value in zip(self._op.params, params, strict=True)])

    def _number(self, name: str, value: Any) -> float:
        is_small = type(value) is float or (type(value) is int and abs(value) < 2**63)
        return float(value) if is_small else as_number(self._name, name, value)

    def _checked_settings(
        self, inputs: Sequence[Any], dim: Any, keepdim: bool, dtype: Any, reduction: Any
    ) -> Settings:
        name = self._name
        if self._axis and type(dim) is not int:
            dim = self._checked_dim(inputs, dim)
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"{name}: dtype must be PyTorch's {FLOAT_NAMES}, got {dtype!r}")
        if not isinstance(reduction, str) or reduction not in ("mean", "sum", "none"):
            raise ValueError(f"{name}: reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
        if dtype is None and torch._C._is_any_autocast_enabled():
            dtype = self._autocast_dtype(inputs)
        return dim, bool(keepdim), dtype, reduction

    def _checked_dim(self, inputs: Sequence[Any], dim: Any) -> int | tuple[int, ...] | None:
        if self._axis == "any":
            if dim is None:
                return None
            if isinstance(dim, (tuple, list)):
                if not dim:  # PyTorch takes that for all dims, and NumPy for none
                    raise ValueError(f"{self._name}: dim must name a dim, or be None for all, got {dim!r}")
                return tuple([self._integer(one) for one in dim])
        if dim is not None:
            return self._integer(dim)
        if self._needs_dim:
            for role, value in zip(self._op.inputs, inputs, strict=True):
                if role.kind == "plain" and isinstance(value, torch.Tensor) and value.ndim > 2:
                    raise ValueError(
                        f"{self._name}: dim must be given when {role.name} has more than 2 dims, got shape "
                        f"{tuple(value.shape)}; PyTorch's default there is not the last dim"
                    )
        return -1

    def _integer(self, dim: Any) -> int:
        if isinstance(dim, (bool, torch.Tensor)) or not hasattr(dim, "__index__"):
            raise TypeError(f"{self._name}: dim must be an integer, got {kind_of(dim)}")
        return int(dim)

    def _autocast_dtype(self, inputs: Sequence[Any]) -> torch.dtype | None:
        """As in PyTorch, a loss is float32 under autocast, and on CUDA so is an op along a dim."""
        tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
        kind = tensors[0].device.type
        applies = (kind == "cuda" and bool(self._axis)) or (kind in ("cpu", "cuda") and self._is_loss)
        if applies and torch.is_autocast_enabled(kind) and all(t.dtype != torch.float64 for t in tensors):
            return torch.float32
        return None
