"""RMS and layer norms over the last dim, scaled by `weight` or by `1 + weight`."""

import inspect
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..torch.layout import FLOATS
from .forms import (
    NOT_PLAIN,
    OTHER_DTYPES,
    Ops,
    UnaryForm,
    Unfit,
    Unrecognised,
    call_in_layout,
    changed_attribute,
    is_autocast,
    is_plain_float,
    require_own_forward,
)
from .probing import (
    ARITHMETIC,
    CASTS,
    AllowOnly,
    ModuleProxy,
    agree,
    attempt,
    autocast_as_on,
    gradients_agree,
    probing,
    require_one_input,
    sample,
)

_ALLOWED = ARITHMETIC | CASTS | {"pow", "square", "sqrt", "rsqrt", "reciprocal", "mean", "sum", "var"}
_ALLOWED |= {"norm", "layer_norm", "rms_norm"}
# The dtypes of the input and of the params, and the type of device on which autocast is on.
_Case = tuple[torch.dtype, torch.dtype, str | None]


class _Variant(NamedTuple):
    is_centred: bool
    adds_one: bool
    eps: float | None  # None is a machine epsilon, as in `nn.RMSNorm`

    def eps_for(self, x: Tensor) -> float:
        if self.eps is not None:
            return self.eps
        return torch.finfo(torch.float64 if x.dtype == torch.float64 else torch.float32).eps

    def reference(self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        y = x.double()
        if self.is_centred:
            y = y - y.mean(-1, keepdim=True)
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + self.eps_for(x))
        if weight is not None:
            y = y * (weight.double() + self.adds_one)
        return y if bias is None else y + bias


@dataclass(frozen=True, eq=False)
class Norm(UnaryForm):
    variant: _Variant
    params: tuple[str, ...]  # the weight's name, then the bias's
    width: int | None
    dtypes: Mapping[_Case, torch.dtype]  # the result's, wherever the module agreed with the reference
    is_contiguous: bool  # whether the result is, whatever the input's layout

    def run(self, module: Module, x: Tensor) -> Tensor:
        params = [getattr(module, name) for name in self.params]
        if x.ndim == 0 or (self.width is not None and x.shape[-1] != self.width):
            raise Unfit("the input has another width")
        for param in params:
            if not is_plain_float(param):
                raise Unfit(f"a param is {NOT_PLAIN}")
            if param.shape != (self.width,) or param.dtype != params[0].dtype:
                raise Unfit("a param has another shape or dtype")
        dtype, eps = self.dtypes.get(_case(x, params)), self.variant.eps_for(x)
        if dtype is None:
            raise Unfit(OTHER_DTYPES)
        if self.variant.adds_one:
            params[0] = 1 + params[0].to(torch.promote_types(params[0].dtype, torch.float32))
        if dtype != x.dtype and not (params and params[0].dtype == dtype):
            x = x.to(dtype)
        y = call_in_layout(self.op, self.is_contiguous, x, *params, eps=eps)
        return y if y.dtype == dtype else y.to(dtype)

    def saves_launches(self, base: type[Module]) -> bool:
        return not issubclass(base, torch.nn.LayerNorm)


def _case(x: Tensor, params: list[Tensor]) -> _Case:
    return x.dtype, params[0].dtype if params else x.dtype, x.device.type if is_autocast(x) else None


_known: dict[tuple[object, ...], list[Norm]] = {}


def recognise(module: Module, ops: Ops) -> Norm | None:
    params = dict(module.named_parameters(recurse=False))
    is_leaf = next(module.children(), None) is None
    try:
        if not is_leaf or len(params) > 2 or any(len(_shape(param)) != 1 for param in params.values()):
            raise Unrecognised("it holds more than a weight and a bias of one dim")
        require_own_forward(module)
        shape = [*map(_shape, params.values()), getattr(module, "normalized_shape", None)][0]
        width = shape[-1] if isinstance(shape, tuple) and shape else None
        known = _known.setdefault((type(module), type(module).forward, width, *params), [])
        for form in known:
            if not changed_attribute(module, form.attributes):
                return form
        with probing():
            require_one_input(module)
            known.append(_probe(module, ops, tuple(params), width))
        return known[-1]
    except Unrecognised:
        pattern = "(?i)norm(?!ed)" if is_leaf else "Norm(Gated)?$"
        if re.search(pattern, type(module).__name__):  # the name only decides what is worth reporting
            raise
        return None


def _shape(param: Tensor) -> tuple[int, ...]:
    return () if torch.nn.parameter.is_lazy(param) else tuple(param.shape)


def _probe(module: Module, ops: Ops, names: tuple[str, ...], width: int | None) -> Norm:
    proxy = ModuleProxy(module)

    def call(x: Tensor, params: list[Tensor], autocast: str | None = None, training: bool = True) -> object:
        with autocast_as_on(autocast), AllowOnly(_ALLOWED):
            return proxy(x, training=training, **dict(zip(names, params, strict=True)))

    def operands(*shape: int, dtypes: tuple[torch.dtype, ...]) -> tuple[Tensor, list[Tensor]]:
        return sample(*shape, dtype=dtypes[0]), [sample(shape[-1], dtype=dtypes[-1]) for _ in names]

    # Rows of every size, so that some are dominated by eps, whatever it is.
    x, params = operands(2, 12, width or 8, dtypes=(torch.float32,))
    x = x * torch.logspace(-9, 2, 12, dtype=x.dtype)[:, None]
    found = call(x, params)
    for variant in _candidates(module, proxy):
        if agree(found, variant.reference(x, *params)) and (variant.is_centred or len(names) < 2):
            break
    else:
        raise Unrecognised("its values are not those of an RMS or layer norm over the last dim")

    # Another rank and width, evaluation, and a layout that is not contiguous.
    x, params = operands(2, 3, 5, width or 11, dtypes=(torch.float32,))
    inputs = [tensor.requires_grad_() for tensor in (x, *params)]
    x = x.transpose(1, 2)
    found, expected = call(x, params, training=False), variant.reference(x, *params).float()
    if not (isinstance(found, Tensor) and agree(found, expected)):
        raise Unrecognised("its values depend on the input's shape, or on training")
    if not gradients_agree([found], [expected], inputs):
        raise Unrecognised("its gradient is not that of its values")

    dtypes: dict[_Case, torch.dtype] = {}
    for pair in itertools.product(FLOATS, repeat=2 if names else 1):
        x, params = operands(2, 3, width or 8, dtypes=pair)
        expected = variant.reference(x, *params)
        for autocast in (None, "cpu", "cuda"):
            result = attempt(call, x, params, autocast)
            if isinstance(result, Tensor) and agree(result, expected, *pair):
                dtypes[pair[0], pair[-1], autocast] = result.dtype
    if any(dtype != dtypes.get((*case[:2], None)) for case, dtype in dtypes.items() if case[2] == "cpu"):
        # It asks autocast for a dtype, which may be another one when the time comes.
        dtypes = {case: dtype for case, dtype in dtypes.items() if case[2] is None}
    op = ops["layer_norm" if variant.is_centred else "rms_norm"]
    return Norm(op, proxy.attributes, variant, names, width, dtypes, found.is_contiguous())


def _candidates(module: Module, proxy: ModuleProxy) -> Iterator[_Variant]:
    """eps is among the attributes that the `forward` read, or among its literals."""
    literals = inspect.unwrap(type(module).forward).__code__.co_consts
    numbers = [*(value for _, value in proxy.attributes), *literals]
    for eps in [*(float(number) for number in numbers if isinstance(number, (int, float))), None]:
        for is_centred, adds_one in itertools.product((False, True), repeat=2):
            yield _Variant(is_centred, adds_one, eps)
