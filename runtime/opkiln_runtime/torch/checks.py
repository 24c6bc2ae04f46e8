"""Checks a call's arguments, and picks the eager, registered or sharded path.

Dynamo traces this file, up to the call of a registered op.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from ..core.jobs.space import AxisMap, Space
from ..core.spec.description import Axis, InputKind, as_number, kind_of
from ..core.spec.dtypes import FLOAT_NAMES
from ..core.spec.kernel import Kernel
from ..core.spec.seeds import checked_seed
from . import namesakes, private
from .call import size_params
from .eager import Eager
from .layout import ELEMENTWISE, FLOAT8, FLOATS, PLAIN_TENSORS, Settings, have_one_shape
from .private import autocast_may_be_on, is_eager
from .sharded_calls import call_sharded
from .sharding import is_sharded


def require_values_only(op: str, dim: object, indices: object) -> None:
    """`torch.max(x, dim)[0]` is the values. Ported as it stands, it would be the first of them."""
    if indices is not False and (dim is not None or indices is not None):
        raise TypeError(
            f"{op}: this returns the values alone, where PyTorch with a dim returns (values, indices); "
            "pass indices=False to say that you expect so"
        )


def _has_derivative(tensor: Tensor) -> bool:
    """For autograd or a running `torch.func` transform. In forward mode, any tensor may have one."""
    if (tensor.requires_grad and torch.is_grad_enabled()) or private.forward_mode_is_active():
        return True
    inner = torch.func.debug_unwrap(tensor, recurse=False)
    return inner is not tensor and _has_derivative(inner)


def _seed_operands(op: str, inputs: Sequence[Any], seed: Any) -> tuple[Any, ...]:
    """The seed's halves, and None for the element indices. As tensors, a compiled call redraws them."""
    device = next(value for value in inputs if isinstance(value, Tensor)).device
    if seed is None:
        return (*torch.randint(2**32, (2,), device=device).unbind(), None)
    if type(seed) is not int or not 0 <= seed < 2**64:
        seed = checked_seed(op, seed)
    return torch.full((), seed % 2**32, device=device), torch.full((), seed // 2**32, device=device), None


class Operator(ABC):
    _eager: Eager | None = None  # the path for plain tensors that nothing traces, if there is one
    _autocast: Mapping[str, namesakes.Autocast]

    def __init__(
        self,
        forward: Kernel,
        function: Callable[..., Any],
        choices: Sequence[str | bool],
        is_whole_rows: bool,
    ) -> None:
        """With `is_whole_rows`, the inputs' rows have one length, as in PyTorch's norms and losses."""
        op = self._op = forward.op
        self._function, self._choices = function, choices
        self._name, self._results, self._is_loss, self._axis = op.name, len(op.results), op.loss, op.axis
        self._is_optional = [read.default is not None for read in op.inputs]
        self._is_random = any(read.kind is InputKind.SEED for read in forward.reads)
        self._has_sizes = bool(op.size_params)
        self._has_gradient = any(result.has_gradient for result in op.results)

        # Above rank 2, PyTorch's function of the same name may default to another dim, as softmax does.
        has_classes = any(read.kind is InputKind.INDEX for read in op.inputs)
        has_dim = op.axis is Axis.LAST and is_whole_rows
        needs_dim = op.name in namesakes.ALONG_DIMS if op.axis is Axis.ONE else has_dim and has_classes
        plain = [slot for slot, read in enumerate(op.inputs) if read.kind is InputKind.PLAIN]
        self._need_dim = plain if needs_dim else []
        self._is_last_dim_only = op.axis is Axis.LAST and not has_classes
        # PyTorch's norms run over all the dims of their weights.
        weights = [slot for slot, read in enumerate(op.inputs) if read.kind is InputKind.WEIGHT]
        self._row_weights = weights if has_dim else []
        # A loss that broadcasts its target is nearly always a mistake, at which PyTorch raises or warns.
        self._same_shaped = plain if op.loss and len(plain) > 1 and is_whole_rows else []

    def call(
        self,
        inputs: tuple[Any, ...],
        params: tuple[Any, ...],
        dim: Any = None,
        keepdim: bool = False,
        dtype: torch.dtype | None = None,
        reduction: str = "none",
        seed: int | None = None,
    ) -> Any:
        needs_gradient, is_plain, is_checked = False, True, True
        for slot, value in enumerate(inputs):
            if type(value) in PLAIN_TENSORS:
                if value.requires_grad:
                    needs_gradient, is_checked = self._has_gradient, is_checked and value.dtype not in FLOAT8
            elif isinstance(value, Tensor):
                is_plain = False
            elif value is not None or not self._is_optional[slot]:
                is_checked = False
        for value in params:
            if type(value) is not float and type(value) is not int:
                is_checked = False
        if not is_checked:
            for value in (*inputs, *params):
                if isinstance(value, Proxy):
                    options = {"dim": dim, "keepdim": keepdim, "dtype": dtype, "reduction": reduction}
                    return self._record_for_fx(value, inputs, params, {**options, "seed": seed})
            inputs, params = self._checked_inputs(inputs), self._checked_params(params)
        if self._autocast and dtype is None and autocast_may_be_on():
            dtype = self._autocast_dtype(inputs)
        settings = ELEMENTWISE
        if self._axis or self._is_loss or dtype is not None:
            settings = self._checked_settings(inputs, dim, keepdim, dtype, reduction)
        seeds = _seed_operands(self._name, inputs, seed) if self._is_random else ()

        if not is_plain and any(map(is_sharded, inputs)):
            return call_sharded(self, self._op, inputs, seeds, self._checked_params(params), settings)
        eager = self._eager
        if eager is None or not (is_plain and is_eager()):
            return self.call_registered(inputs, seeds, self._checked_params(params), settings)
        if self._has_sizes:
            settings = (*settings[:4], size_params(self._op, params))
        if needs_gradient and torch.is_grad_enabled():
            return eager.apply(*inputs, (seeds, params, settings))
        return eager.run(inputs, seeds, params, settings)

    @abstractmethod
    def call_registered(
        self, inputs: Sequence[Any], seeds: Sequence[Any], params: Sequence[float], settings: Settings
    ) -> Any: ...

    @abstractmethod
    def locate(self, inputs: Sequence[Any], settings: Settings) -> tuple[Space, Sequence[AxisMap]]:
        """Checks the inputs' shapes. Gives the call's space, and where each input lies in it."""

    @abstractmethod
    def count(self, inputs: Sequence[Any], params: Sequence[float], settings: Settings) -> Tensor | None:
        """How many of a loss's results are not ignored, or None if it ignores none."""

    def _record_for_fx(
        self, proxy: Proxy, inputs: Sequence[Any], params: Sequence[Any], options: Mapping[str, Any]
    ) -> Proxy:
        """Records a call of the op's function, whose checks then run with the graph."""
        numbers, choices = dict(zip(self._op.params, params, strict=True)), list(self._choices)
        keywords = {}
        # After the inputs, the function takes the params in the schema's order, and then its options.
        for name in list(inspect.signature(self._function).parameters)[len(inputs) :]:
            if name in numbers:
                keywords[name] = numbers[name]
            elif choices:
                keywords[name] = choices.pop(0)
            else:
                keywords[name] = False if name == "indices" else options[name.removeprefix("_")]
        return proxy.tracer.create_proxy("call_function", self._function, tuple(inputs), keywords)

    def _checked_inputs(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """A tensor, a float or None for each input."""
        checked: list[Any] = []
        for read, value in zip(self._op.inputs, inputs, strict=True):
            if isinstance(value, Tensor):
                checked.append(value.detach() if value.dtype in FLOAT8 else value)
            elif value is None and read.default is not None:
                checked.append(None)
            elif read.kind is InputKind.PLAIN and read.default is None and isinstance(value, (int, float)):
                checked.append(self._number(read.name, value))
            else:
                raise TypeError(f"{self._name}: {read.name} must be a torch.Tensor, got {kind_of(value)}")
        if not any(isinstance(value, Tensor) for value in checked):
            first = self._op.inputs[0].name
            raise TypeError(f"{self._name}: {first} must be a torch.Tensor, got {kind_of(inputs[0])}")
        return tuple(checked)

    def _checked_params(self, params: Sequence[Any]) -> tuple[float, ...]:
        return tuple([self._number(name, value) for name, value in zip(self._op.params, params, strict=True)])

    def _number(self, name: str, value: Any) -> float:
        if isinstance(value, Tensor):
            value = self._item(name, value)
        is_small = type(value) is float or (type(value) is int and abs(value) < 2**63)
        return float(value) if is_small else as_number(self._name, name, value)

    @private.disable_dynamo
    def _item(self, name: str, value: Tensor) -> Any:
        if value.ndim:
            raise TypeError(
                f"{self._name}: {name} must be a number or a tensor of rank 0, got shape {tuple(value.shape)}"
            )
        if _has_derivative(value):
            raise TypeError(
                f"{self._name}: {name} is a param, which has no gradient, got a tensor that requires one; "
                "make it one of the op's inputs to learn it, or detach it"
            )
        return value.item()

    def _checked_settings(
        self, inputs: Sequence[Any], dim: Any, keepdim: bool, dtype: Any, reduction: Any
    ) -> Settings:
        name = self._name
        if self._axis and type(dim) is not int:
            dim = self._checked_dim(inputs, dim)
        if self._is_last_dim_only and dim != -1:
            dim = self._last_dim(inputs, dim)
        if self._same_shaped:
            self._require_one_shape(inputs)
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"{name}: dtype must be PyTorch's {FLOAT_NAMES}, got {dtype!r}")
        if not isinstance(reduction, str) or reduction not in ("mean", "sum", "none"):
            raise ValueError(f"{name}: reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
        return dim, bool(keepdim), dtype, reduction, ()

    def _checked_dim(self, inputs: Sequence[Any], dim: Any) -> int | tuple[int, ...] | None:
        if self._axis is Axis.ANY and dim is None:
            return None
        if self._axis is not Axis.LAST and isinstance(dim, (tuple, list)):
            if not dim:  # PyTorch takes that for all dims, and NumPy for none
                for_all = ", or be None for all" if self._axis is Axis.ANY else ""
                raise ValueError(f"{self._name}: dim must name a dim{for_all}, got {dim!r}")
            return tuple([self._integer(one) for one in dim])
        if dim is not None:
            return self._integer(dim)
        for slot in self._need_dim:
            if isinstance(value := inputs[slot], Tensor) and value.ndim > 2:
                raise ValueError(
                    f"{self._name}: dim must be given when {self._op.inputs[slot].name} has more than 2 "
                    f"dims, got shape {tuple(value.shape)}; PyTorch's default there is not the last dim"
                )
        for slot in self._row_weights:
            if (weight := inputs[slot]) is not None and weight.ndim > 1:
                raise ValueError(
                    f"{self._name}: dim=-1 must be given when {self._op.inputs[slot].name} has more than 1 "
                    f"dim, got shape {tuple(weight.shape)}; this runs over the last dim alone, where "
                    "PyTorch's norms run over all the dims of their weights"
                )
        return -1

    def _last_dim(self, inputs: Sequence[Any], dim: int) -> int:
        if dim != max([value.ndim for value in inputs if isinstance(value, Tensor)]) - 1:
            raise ValueError(f"{self._name}: dim must be the last dim, or -1, got {dim}")
        return -1

    def _require_one_shape(self, inputs: Sequence[Any]) -> None:
        first = None
        for slot in self._same_shaped:
            value = inputs[slot]
            if not isinstance(value, Tensor) or value.ndim == 0:
                continue
            if first is None:
                first = slot
            elif not have_one_shape(inputs[first], value):
                roles = self._op.inputs
                raise ValueError(
                    f"{self._name}: {roles[slot].name} must have the shape of {roles[first].name}, "
                    f"{tuple(inputs[first].shape)}, got shape {tuple(value.shape)}; expand it to broadcast"
                )

    def _integer(self, dim: Any) -> int:
        if isinstance(dim, (bool, Tensor)) or not hasattr(dim, "__index__"):
            raise TypeError(f"{self._name}: dim must be an integer, got {kind_of(dim)}")
        return int(dim)

    def _autocast_dtype(self, inputs: Sequence[Any]) -> torch.dtype | None:
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        kind = tensors[0].device.type
        rule = self._autocast.get(kind)
        if (
            rule is None
            or not torch.is_autocast_enabled(kind)
            or any(t.dtype == torch.float64 for t in tensors)
        ):
            return None
        return torch.float32 if rule is namesakes.Autocast.FLOAT32 else torch.get_autocast_dtype(kind)
