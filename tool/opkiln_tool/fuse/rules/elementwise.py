"""Elementwise operations, casts, new tensors and random numbers.

Each form has PyTorch's gradient at its kinks, which for `leaky_relu` and `prelu` is not the built-in op's.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..nodes import Array, Number, Value
from ..origins import FuseError
from ..values import broadcast, filled, fits_float32, leaf, literal, number, spread, step

_SAME_NAME = """abs acos acosh asin asinh atan atanh ceil cos cosh digamma erf erfc exp exp2 expm1 floor
    hardsigmoid hardswish lgamma log log10 log1p log2 mish relu rsqrt sigmoid silu sin sinh sqrt tan tanh"""
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
DROPOUT = "where(c < b, 0 * a, a / (1 - b))"
_TRUNCATED = "where(a < 0, ceil(a), floor(a))"

FORMS = {
    **{name: f"{name}(a)" for name in _SAME_NAME.split()},
    **{name: f"{name}(a, b)" for name in ("atan2", "logaddexp", "maximum", "minimum", "xlogy")},
    **dict.fromkeys(["sign", "sgn"], "where(a == a, sign(a), 0)"),
    "neg": "-a",
    "mul": "a * b",
    "reciprocal": "1 / a",
    "floor_divide": "a // b",
    "remainder": "a % b",
    "fmod": "where(a < 0, -(-a % abs(b)), a % abs(b))",
    "trunc": _TRUNCATED,
    "frac": f"a - {_TRUNCATED}",
    "lerp": "where(abs(c) < 0.5, a + c * (b - a), b - (b - a) * (1 - c))",
    "addcmul": "a + d * b * c",
    "addcdiv": "a + d * b / c",
    "special_log_ndtr": "log_ndtr(a)",
    "isnan": "a != a",
    "isinf": "abs(a) == inf",
    "logical_not": "not a",
    "logical_and": "a and b",
    "logical_or": "a or b",
    "logical_xor": "(a != 0) != (b != 0)",
    "where": "where(a, b, c)",
    "clamp_min": "clip(a, b, None)",
    "clamp_max": "clip(a, None, b)",
    "hardtanh": "where(a <= b, b, where(a >= c, c, a))",
    "threshold": "where(a <= b, c, a)",
    "hardshrink": "where(abs(a) <= b, 0, a)",
    "softshrink": "where(abs(a) <= b, 0, a - sign(a) * b)",
    "leaky_relu": "where(a > 0, a, b * a)",
    "_prelu_kernel": "where(a > 0, a, b * a)",
    "celu": "celu(a, b)",
}
_BITWISE = {f"bitwise_{name}": f"logical_{name}" for name in ("not", "and", "or", "xor")}
_CANNOT_OVERFLOW = ("where(", "clip(", "maximum(", "minimum(")


def pointwise(form: str, like: torch.Tensor, *operands: Any) -> Value:
    is_integer = not like.dtype.is_floating_point and like.dtype != torch.bool
    if is_integer and like.dtype.itemsize < 4 and not form.startswith(_CANNOT_OVERFLOW):
        raise FuseError(f"arithmetic in {like.dtype} wraps around, and a formula's does not; cast afterwards")
    value = step(form, *operands, dtype=like.dtype)
    if is_integer:
        value.node.needs_float64 = not (
            form.startswith(_CANNOT_OVERFLOW) and all(map(fits_float32, operands))
        )
    elif like.dtype == torch.bool:
        value.node.needs_float64 = len(operands) > 1 and not any(map(fits_float32, operands))
    return value


def _is(operand: Any, constant: float) -> bool:
    """Whether it is that literal, so that a form may leave it out."""
    return isinstance(operand, int | float) and operand == constant and not number(operand).is_param


def _compare(form: str, like: torch.Tensor, a: Value, b: Any) -> Value:
    """PyTorch first rounds a number to the tensor's dtype, so a bfloat16 mask of -1e4 equals -1e4.

    A computed value is not rounded here, and so neither is the number that it meets.
    """
    is_stored_half = a.array and a.node.dtype == a.dtype and a.dtype in (torch.float16, torch.bfloat16)
    if is_stored_half and not isinstance(b, Value) and not _is(b, 0):
        wide = Array([], torch.float64, a.device, "c", torch.full, [[], b], {"dtype": torch.float64})
        rounded = wide.view([], torch.ops.aten.to.device, a.device, a.dtype)
        b = leaf(replace(rounded, dtype=a.dtype))
    return pointwise(form, like, a, b)


def _add(like: torch.Tensor, a: Any, b: Any, alpha: Any = 1, *, sign: str = "+") -> Value:
    if like.dtype == torch.bool:
        return step("a or b and c", a, b, alpha, dtype=like.dtype)
    return (
        pointwise(f"a {sign} b", like, a, b)
        if _is(alpha, 1)
        else pointwise(f"a {sign} c * b", like, a, b, alpha)
    )


def _divide(like: torch.Tensor, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    if not rounding_mode and isinstance(b, Value) and b.node.form == "sqrt(a)":
        # Written so, a norm would divide once for each element, and not once for each row.
        inverse = replace(b, node=replace(b.node, form="rsqrt(a)", name=""))
        return pointwise("a * b", like, a, inverse)
    if rounding_mode == "trunc":
        return pointwise("sign(a) * sign(b) * (abs(a) // abs(b))", like, a, b)
    return pointwise("a // b" if rounding_mode else "a / b", like, a, b)


def _power(like: torch.Tensor, a: Any, b: Any) -> Value:
    """A whole exponent stays a constant, since the kernel then multiplies."""
    return pointwise("a ** b", like, a, literal(b) if type(b) is int else b)


def _round(like: torch.Tensor, a: Value, decimals: int = 0) -> Value:
    if decimals:
        return pointwise("round(a * b) / b", like, a, literal(10.0**decimals))
    return pointwise("round(a)", like, a)


def _clamp(like: torch.Tensor, a: Value, low: Any, high: Any) -> Value:
    if low is None or high is None:
        return pointwise(
            FORMS["clamp_max" if low is None else "clamp_min"], like, a, high if low is None else low
        )
    return pointwise("clip(a, b, c)", like, a, low, high)


def _elu(like: torch.Tensor, a: Value, alpha: Any, scale: Any, input_scale: Any) -> Value:
    if _is(scale, 1) and _is(input_scale, 1):
        return step("elu(a, b)", a, alpha)
    return step("c * where(a > 0, a, b * expm1(d * a))", a, alpha, scale, input_scale)


def _softplus(like: torch.Tensor, a: Value, beta: Any, threshold: Any) -> Value:
    if _is(beta, 1):
        return step("where(a > b, a, softplus(a))", a, threshold)
    return step("where(b * a > c, a, softplus(b * a) / b)", a, beta, threshold)


def _logit(like: torch.Tensor, a: Value, eps: float | None) -> Value:
    p = a if eps is None else pointwise("clip(a, b, 1 - b)", like, a, number(eps, "eps"))
    return pointwise("log(a / (1 - a))", like, p)


def _nan_to_num(like: torch.Tensor, a: Value, nan: Any, high: Any, low: Any) -> Value:
    if not a.dtype.is_floating_point:
        return a
    most = torch.finfo(a.dtype).max
    ends = [
        literal(default) if end is None else end for end, default in ((nan, 0), (high, most), (low, -most))
    ]
    return step("where(a != a, b, where(a == inf, c, where(a == -inf, d, a)))", a, *ends)


def _bitwise(form: str, like: torch.Tensor, *operands: Any) -> Value:
    if like.dtype != torch.bool:
        raise FuseError("a formula has no operations on the bits of integers")
    return pointwise(form, like, *operands)


def cast(like: Any, a: Value, *options: Any) -> Value:
    """Between floats it rounds nothing."""
    old, new = a.dtype, like.dtype
    if like.device != a.device and not isinstance(a.node, Number) and a.dims:
        raise FuseError(f"it moves a computed tensor from {a.device} to {like.device}; move it outside")
    if new == torch.bool and old != new:
        a = step("a != 0", a, dtype=new)
    elif new.is_floating_point:
        if new.itemsize in (1, 8) and old != new:
            a = step("a", a, dtype=new)  # these two matter, so the graph shows them
    elif old.is_floating_point:
        a = step(f"stop_gradient({_TRUNCATED})", a, dtype=new)
    elif new.itemsize < 4 and old not in (new, torch.bool):
        raise FuseError(f"a cast from {old} to {new} wraps around, and a formula's does not")
    return Value(a.node, a.dims, new, like.device)


def _draws(like: torch.Tensor) -> Value:
    """Numbers in [0, 1). The kernel draws them where it can, and otherwise PyTorch does."""
    options = {"dtype": torch.float32, "device": like.device}
    array = Array([*like.shape], torch.float32, like.device, "uniform", torch.rand, [[*like.shape]], options)
    return replace(leaf(array), array=None)


def _uniform(like: torch.Tensor, a: Value, low: float, high: float, generator: Any) -> Value:
    return step("b + (c - b) * a", _draws(like), low, high, dtype=like.dtype)


def _bernoulli(like: torch.Tensor, a: Value, *rest: Any) -> Value:
    """The last of the rest is the generator. Without a number before it, `a` has the probabilities."""
    return step("a < b", _draws(like), *(rest[:-1] or [a]), dtype=like.dtype)


def _dropout(results: Any, a: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    like, mask = results
    if train is False:
        return a, filled(mask, literal(1))
    draws, rate = _draws(like), number(p, "p")
    return step(DROPOUT, spread(a), rate, draws), step("a >= b", draws, rate, dtype=torch.bool)


def _full(index: int, like: torch.Tensor, *args: Any) -> Value:
    fill = args[index]
    if isinstance(fill, Value):
        value = cast(like, fill)
        return value.viewed(broadcast([filled(like, literal(0)), value]))
    if like.dtype.is_floating_point or (isinstance(fill, torch.SymInt) and like.dtype != torch.bool):
        return filled(like, fill)
    return filled(like, bool(fill) if like.dtype == torch.bool else int(fill))


def _constant(value: int, like: torch.Tensor, *args: Any) -> Value:
    return filled(like, literal(value))


RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(pointwise, form) for name, form in FORMS.items()},
    **{name: partial(_bitwise, FORMS[logical]) for name, logical in _BITWISE.items()},
    **{name: partial(_compare, f"a {sign} b") for name, sign in COMPARISONS.items()},
    "add": _add,
    "sub": partial(_add, sign="-"),
    "rsub": lambda like, a, b, alpha: _add(like, b, a, alpha, sign="-"),
    "div": _divide,
    "pow": _power,
    "round": _round,
    "clamp": _clamp,
    "gelu": lambda like, a, approximate: step("gelu(a, 'tanh')" if approximate == "tanh" else "gelu(a)", a),
    "elu": _elu,
    "softplus": _softplus,
    "log_sigmoid_forward": lambda results, a: [step("log_sigmoid(a)", a)] * 2,
    "logit": _logit,
    "nan_to_num": _nan_to_num,
    **dict.fromkeys(["_to_copy", "prims::convert_element_type", "clone"], cast),
    **dict.fromkeys(["rand", "rand_like"], lambda like, *options: _draws(like)),
    "uniform": _uniform,
    "bernoulli": _bernoulli,
    "native_dropout": _dropout,
    **dict.fromkeys(["ones", "ones_like", "new_ones"], partial(_constant, 1)),
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero"], partial(_constant, 0)),
    **dict.fromkeys(["empty", "empty_like", "new_empty", "empty_strided"], partial(_constant, 0)),
    **dict.fromkeys(["full", "full_like", "fill"], partial(_full, 1)),
    "new_full": partial(_full, 2),
    "scalar_tensor": partial(_full, 0),
    "copy": lambda like, old, new, non_blocking: _full(0, like, new),
    "masked_fill": lambda like, a, mask, fill: pointwise(
        "where(a, b, c)", like, mask, _full(0, like, fill), a
    ),
}
