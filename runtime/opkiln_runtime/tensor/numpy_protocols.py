"""What NumPy's own functions do with a Tensor. One with no counterpart raises, so no gradient is lost."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..array_ops import joining, products, structure
from ..autograd import trees
from ..autograd.traced import data_of, wrap
from ..dispatch import guards
from ..dispatch.arrays import device_context, is_array, is_cupy

# Where NumPy's name is not the op's. Any other name is looked up among the ops as it is.
_OPS = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "negative": "neg",
    "power": "pow",
    "absolute": "abs",
    "fabs": "abs",
    "rint": "round",
    "around": "round",
    "amax": "max",
    "amin": "min",
    "remainder": "mod",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
# What to write for functions of NumPy and SciPy that take no Tensor.
_SPELLINGS = {
    "expit": "opkiln.sigmoid(t)",
    "log_expit": "opkiln.log_sigmoid(t)",
    "logit": "np.log(t) - np.log1p(-t)",
    "logaddexp": "opkiln.logsumexp(opkiln.stack([a, b]), axis=0)",
    "add.reduce": "t.sum(axis)",
    "maximum.reduce": "t.max(axis)",
    "minimum.reduce": "t.min(axis)",
    "copy": "+t",
    "outer": "a[:, None] * b",
    **dict.fromkeys(("hstack", "vstack", "column_stack", "append"), "opkiln.concatenate or opkiln.stack"),
    **dict.fromkeys(("inner", "vdot", "tensordot", "einsum"), "the product with @"),
}
# These ask about values or shapes. Their answers have no gradient, so the bare arrays can give them.
_COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "isfinite", "isinf"}
_COMPARISONS |= {"isnan", "signbit", "logical_and", "logical_or", "logical_xor", "logical_not"}
_COMPARISONS |= {"bitwise_and", "bitwise_or", "bitwise_xor", "invert"}
_QUERIES = {"shape", "ndim", "size", "result_type", "argmax", "argmin", "argsort", "nonzero", "any", "all"}
_QUERIES |= {"allclose", "isclose", "array_equal", "zeros_like", "ones_like", "empty_like"}


def _dot(a: Any, b: Any) -> Any:
    if not (np.ndim(a) and 0 < np.ndim(b) <= 2):
        raise TypeError("np.dot takes a Tensor only where it is a matrix product; use @ or *")
    return products.matmul(a, b)


def _moveaxis(a: Any, source: int, destination: int) -> Any:
    order = list(range(a.ndim))
    moved = order.pop(structure.check_axis("moveaxis", source, a.ndim))
    order.insert(structure.check_axis("moveaxis", destination, a.ndim), moved)
    return a.transpose(order)


def _reshaped_by(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, *args, **options: a.reshape(function(a.data, *args, **options).shape)


def _clip(a: Any, a_min: Any = ..., a_max: Any = ..., *, min: Any = None, max: Any = None) -> Any:
    if (a_min is ...) != (a_max is ...) or (a_min is not ... and not (min is None and max is None)):
        raise TypeError("np.clip takes either both of a_min and a_max, or min and max")
    low, high = (min, max) if a_min is ... else (a_min, a_max)
    low, high = -np.inf if low is None else low, np.inf if high is None else high
    tensor = next(value for value in (a, low, high) if hasattr(value, "_ops"))
    return tensor._ops.clip(a, low, high)


def _round(a: Any, decimals: int = 0) -> Any:
    if decimals:
        raise TypeError("np.round takes a Tensor only with decimals=0")
    return a.round()


def _reduction(name: str) -> Callable[..., Any]:
    # NumPy's third positional argument is a dtype or an out, never keepdims.
    return lambda a, axis=None, *, keepdims=False: getattr(a, name)(axis, keepdims)


_REWRITES: dict[str, Callable[..., Any]] = {
    "matmul": products.matmul,
    "dot": _dot,
    "concatenate": joining.concatenate,
    "stack": joining.stack,
    "reshape": lambda a, shape: a.reshape(shape),
    "ravel": lambda a: a.ravel(),
    "transpose": lambda a, axes=None: a.transpose(axes),
    "swapaxes": lambda a, axis1, axis2: a.swapaxes(axis1, axis2),
    "matrix_transpose": lambda x: x.mT,
    "moveaxis": _moveaxis,
    "expand_dims": _reshaped_by(np.expand_dims),
    "squeeze": _reshaped_by(np.squeeze),
    "broadcast_to": lambda array, shape: structure.broadcast_to(array, np.broadcast_shapes(shape)),
    "astype": lambda x, dtype: x.astype(dtype),
    "clip": _clip,
    "round": _round,
    "positive": lambda x: +x,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    **{name: _reduction(name) for name in ("sum", "mean", "max", "min")},
}


def dispatch(
    cls: Any, name: str, original: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """Answers NumPy's call of `original`, whose name is `name`, with a Tensor of class `cls` in `args`."""
    if type(options.get("out")) is tuple:  # a ufunc's form
        options = {**options, "out": options["out"][0]}
    if name in _QUERIES:
        return _on_arrays(original, args, options)
    if name in _COMPARISONS:
        result = _on_arrays(original, args, options)
        result = wrap(cls, result if is_array(result) else np.asarray(result))
    else:
        function = _counterpart(cls, name)
        if not _accepts(function, args, options):
            given = ", ".join([f"{len(args)} positional", *(f"{option}=" for option in options)])
            raise TypeError(f"np.{name} takes a Tensor, but not with these arguments: {given}")
        result = function(*args, **options)
    # So that `array += tensor` leaves an array.
    return result if options.get("out") is None else options["out"]


def _on_arrays(function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if options.get("out") is not None:
        guards.check_writable(f"np.{function.__name__}", "out", data_of(options["out"]))
    arrays = trees.map_leaves(data_of, args)
    with device_context(next(filter(is_cupy, arrays), np.empty(0))):
        return function(*arrays, **trees.map_leaves(data_of, options))


def _counterpart(cls: Any, name: str) -> Callable[..., Any]:
    op = _OPS.get(name, name)
    is_op = op in cls._ops.__all__ and f"{op}_backward" in cls._ops.__all__
    function = _REWRITES.get(op) or (getattr(cls._ops, op) if is_op else None)
    if function is None:
        label = f"np.{name}" if hasattr(np, name.partition(".")[0]) else name
        advice = _SPELLINGS.get(name, "it with opkiln's ops, or wrap it with opkiln.custom_gradient")
        raise TypeError(f"{label} does not take a Tensor, because it would lose the gradient; write {advice}")
    return function


def _accepts(function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    import inspect

    if not options and len(args) == function.__code__.co_argcount:
        return True
    try:
        inspect.signature(function).bind(*args, **options)
    except TypeError:
        return False
    return True
