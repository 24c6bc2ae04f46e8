"""What a generated function calls. It checks the arguments, and picks the eager, traced or sharded path.

Dynamo traces this file, up to the call of a registered op.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from ..core.dispatch.arguments import check_flag, check_reduction, plain_axes
from ..core.ops.op import Op
from ..core.ops.packages import publish
from ..core.spec import sources
from ..core.spec.description import Axis, Choices, InputKind, as_number, kind_of
from ..core.spec.dtypes import FLOAT_NAMES
from ..core.spec.recurrence import RecurrenceSpec
from . import namesakes, private, registered, seeds
from .autograd import Functions
from .call import options_of
from .exported import PublicOp
from .layout import FLOAT8, FLOATS, PLAIN_TENSORS, have_one_shape
from .private import autocast_may_be_on, is_eager
from .sharded_calls import call_sharded
from .sharding import is_sharded

_NO_OPTIONS: dict[str, Any] = {}


def operator(op: Op | Choices[Op], function: Callable[..., Any], version: str) -> Any:
    """An `Operator`, or one for each choice. `version` is the start of the op's schema hash."""
    cases = op if isinstance(op, Choices) else Choices("", (), {(): op})
    spec = next(iter(cases.table.values())).spec
    if spec.schema_hash and not spec.schema_hash.startswith(version.encode()):
        raise sources.regenerated(spec.name, Path(spec.file).parent.parent)
    public = PublicOp(spec, function, cases)
    kind = RecurrenceOperator if isinstance(spec, RecurrenceSpec) and spec.states else Operator
    public.cases = cases.map(lambda choices, case: kind(case, public, choices, version))
    publish("..", function)
    return public.cases if isinstance(op, Choices) else public.cases[()]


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


class Operator:
    """One case of an op."""

    def __init__(self, op: Op, public: PublicOp, choices: tuple[str | bool, ...], version: str) -> None:
        spec = self._spec = op.spec
        self._public, self._choices = public, choices
        name = f"{public.package}{list(choices) if choices else ''}"
        self.root = Functions(op, f"{version} {name} ").root
        registered.roots[spec.name, name] = registered.roots[spec.name, f"{version} {name}"] = self.root.find

        self._name, self._has_one_result = spec.name, len(spec.results) == 1
        self._has_options = bool(spec.axis or spec.loss or spec.size_params)
        self._is_optional = [read.default is not None for read in spec.inputs]
        self._is_random = bool(spec.seed)
        # The operands that a call leaves to the runtime.
        self._absent = (None,) * (len(op.reads) - len(spec.inputs) - 2 * self._is_random)
        self._has_gradient = any(result.has_gradient for result in spec.results)
        self._autocast = namesakes.autocast_rules(op.steps[-1])

        # Above rank 2, PyTorch's function of the same name may default to another dim, as softmax does.
        is_whole_rows = op.steps[-1].has_whole_rows  # as in PyTorch's norms and losses
        has_classes = any(read.kind is InputKind.INDEX for read in spec.inputs)
        has_dim = spec.axis is Axis.LAST and is_whole_rows
        needs_dim = spec.name in namesakes.ALONG_DIMS if spec.axis is Axis.ONE else has_dim and has_classes
        plain = [slot for slot, read in enumerate(spec.inputs) if read.kind is InputKind.PLAIN]
        self._need_dim = plain if needs_dim else []
        self._is_last_dim_only = spec.axis is Axis.LAST and not has_classes
        # PyTorch's norms run over all the dims of their weights.
        weights = [slot for slot, read in enumerate(spec.inputs) if read.kind is InputKind.WEIGHT]
        self._row_weights = weights if has_dim else []
        # A loss that broadcasts its target is nearly always a mistake, at which PyTorch raises or warns.
        self._same_shaped = plain if spec.loss and len(plain) > 1 and is_whole_rows else []

    def call(
        self,
        inputs: tuple[Any, ...],
        params: tuple[Any, ...],
        dim: Any = None,
        keepdim: bool = False,
        dtype: torch.dtype | None = None,
        reduction: str = "none",
        seed: int | None = None,
        reverse: bool = False,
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
                    return self._record_for_fx(
                        value, inputs, params, {**options, "seed": seed, "reverse": reverse}
                    )
            inputs, params = self._checked_inputs(inputs), self._checked_params(params)
        if self._autocast and dtype is None and autocast_may_be_on():
            dtype = self._autocast_dtype(inputs)
        options = _NO_OPTIONS
        if self._has_options or dtype is not None or reverse:
            options = self._checked_options(inputs, params, dim, keepdim, dtype, reduction, reverse)
        drawn = seeds.draw(self._name, inputs, seed) if self._is_random else None

        root = self.root
        if is_plain and is_eager():
            operands = inputs + self._absent if drawn is None else self.operands(inputs, drawn)
            if needs_gradient and torch.is_grad_enabled():
                return root.apply(*operands, (root, params, options, True))
            return root.runner.run(operands, params, None, **options)
        params = self._checked_params(params)
        if any(map(is_sharded, inputs)):
            results = call_sharded(root, self.operands(inputs, drawn), params, options)
        elif torch.compiler.is_exporting() and self._public.overload is not None:
            return self._public.record(inputs, drawn, params, self._choices, options)
        else:
            results = root.registered(self.operands(inputs, drawn), params, options)
        return results[0] if self._has_one_result else results

    def operands(self, inputs: Sequence[Any], seed: Tensor | None) -> tuple[Any, ...]:
        return (*inputs, *(() if seed is None else seed.unbind()), *self._absent)

    def _record_for_fx(
        self, proxy: Proxy, inputs: Sequence[Any], params: Sequence[Any], options: Mapping[str, Any]
    ) -> Proxy:
        """Records a call of the op's function, whose checks then run with the graph."""
        numbers, choices = dict(zip(self._spec.params, params, strict=True)), list(self._choices)
        keywords = {}
        # After the inputs, the function takes the params in the schema's order, and then its options.
        for name in list(inspect.signature(self._public.function).parameters)[len(inputs) :]:
            if name in numbers:
                keywords[name] = numbers[name]
            elif choices:
                keywords[name] = choices.pop(0)
            else:
                keywords[name] = False if name == "indices" else options[name.removeprefix("_")]
        return proxy.tracer.create_proxy("call_function", self._public.function, tuple(inputs), keywords)

    def _checked_inputs(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """A tensor, a float or None for each input."""
        checked: list[Any] = []
        for read, value in zip(self._spec.inputs, inputs, strict=True):
            if isinstance(value, Tensor):
                checked.append(value.detach() if value.dtype in FLOAT8 else value)
            elif value is None and read.default is not None:
                checked.append(None)
            elif read.kind is InputKind.PLAIN and read.default is None and isinstance(value, (int, float)):
                checked.append(self._number(read.name, value))
            else:
                raise TypeError(f"{self._name}: {read.name} must be a torch.Tensor, got {kind_of(value)}")
        if not any(isinstance(value, Tensor) for value in checked):
            first = self._spec.inputs[0].name
            raise TypeError(f"{self._name}: {first} must be a torch.Tensor, got {kind_of(inputs[0])}")
        return tuple(checked)

    def _checked_params(self, params: Sequence[Any]) -> tuple[float, ...]:
        return tuple(
            [self._number(name, value) for name, value in zip(self._spec.params, params, strict=True)]
        )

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

    def _checked_options(
        self,
        inputs: Sequence[Any],
        params: Sequence[float],
        dim: Any,
        keepdim: bool,
        dtype: Any,
        reduction: Any,
        reverse: bool,
    ) -> dict[str, Any]:
        if self._spec.axis and type(dim) is not int:
            dim = self._checked_dim(inputs, dim)
        if self._is_last_dim_only and dim != -1:
            dim = self._last_dim(inputs, dim)
        if self._same_shaped:
            self._require_one_shape(inputs)
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"{self._name}: dtype must be PyTorch's {FLOAT_NAMES}, got {dtype!r}")
        check_reduction(self._name, reduction)
        return options_of(self._spec, params, dim, bool(keepdim), dtype, reduction, reverse)

    def _checked_dim(self, inputs: Sequence[Any], dim: Any) -> int | tuple[int, ...] | None:
        axis = self._spec.axis
        if dim is not None:
            dim = plain_axes(self._name, "dim", dim, may_be_several=axis is not Axis.LAST)
            if dim == ():  # PyTorch takes that for all dims, and NumPy for none
                for_all = ", or be None for all" if axis is Axis.ANY else ""
                raise ValueError(f"{self._name}: dim must name a dim{for_all}, got {dim!r}")
        if dim is not None or axis in (Axis.ANY, Axis.TIME):
            return dim
        for slot in self._need_dim:
            if isinstance(value := inputs[slot], Tensor) and value.ndim > 2:
                raise ValueError(
                    f"{self._name}: dim must be given when {self._spec.inputs[slot].name} has more than 2 "
                    f"dims, got shape {tuple(value.shape)}; PyTorch's default there is not the last dim"
                )
        for slot in self._row_weights:
            if (weight := inputs[slot]) is not None and weight.ndim > 1:
                raise ValueError(
                    f"{self._name}: dim=-1 must be given when {self._spec.inputs[slot].name} has more than 1 "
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
                roles = self._spec.inputs
                raise ValueError(
                    f"{self._name}: {roles[slot].name} must have the shape of {roles[first].name}, "
                    f"{tuple(inputs[first].shape)}, got shape {tuple(value.shape)}; expand it to broadcast"
                )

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


class RecurrenceOperator(Operator):
    _spec: RecurrenceSpec

    def call_with_state(
        self,
        inputs: tuple[Any, ...],
        params: tuple[Any, ...],
        state: Any,
        return_state: bool,
        reverse: Any,
        **options: Any,
    ) -> Any:
        operands = (*inputs, *self._spec.each_state("state", state))
        results = self.call(operands, params, reverse=check_flag(self._name, "reverse", reverse), **options)
        return self._spec.returned(results, return_state)

    def _checked_inputs(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """A first state that is a number becomes a tensor, with the digits that the state will have."""
        checked, tensors = list(inputs), [value for value in inputs if isinstance(value, Tensor)]
        dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
        for slot, (read, value) in enumerate(zip(self._spec.inputs, inputs, strict=True)):
            if read.kind is InputKind.FIRST and isinstance(value, (int, float)) and tensors:
                checked[slot] = tensors[0].new_full((), self._number(read.name, value), dtype=dtype)
        return super()._checked_inputs(checked)

    def _record_for_fx(
        self, proxy: Proxy, inputs: Sequence[Any], params: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        results, states = len(self._spec.outputs), len(self._spec.states)
        state = inputs[-1] if states == 1 else tuple(inputs[-states:])
        node: Any = super()._record_for_fx(
            proxy, inputs[:-states], params, {**options, "state": state, "return_state": True}
        )
        parts = (node[0], results), (node[1], states)
        return [part if count == 1 else part[index] for part, count in parts for index in range(count)]
