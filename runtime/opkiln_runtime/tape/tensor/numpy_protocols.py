"""What NumPy's own functions do with a Tensor. One with no counterpart raises, so no gradient is lost."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ...core.dispatch import guards
from ...core.dispatch.arrays import device_context, is_array, is_cupy
from ...core.spec import dtypes
from ..autograd import trees
from ..autograd.traced import Traced, data_of, wrap

# Where NumPy's or SciPy's name is not that of the op, or of the entry in `FUNCTIONS`.
_RENAMED = {"subtract": "sub", "multiply": "mul", "divide": "div", "remainder": "mod", "negative": "neg"}
_RENAMED |= {"power": "pow", "absolute": "abs", "fabs": "abs", "rint": "round", "around": "round"}
_RENAMED |= {"amax": "max", "amin": "min", "radians": "deg2rad", "degrees": "rad2deg"}
_RENAMED |= {f"linalg.{name}": name for name in ("matmul", "outer", "tensordot", "matrix_transpose")}
_RENAMED |= {"expit": "sigmoid", "log_expit": "log_sigmoid", "gammaln": "lgamma", "psi": "digamma"}
_RENAMED |= {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
# These ask about values or shapes. Their answers have no gradient, so the bare arrays can give them.
_COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "isfinite", "isinf"}
_COMPARISONS |= {"isnan", "signbit", "logical_and", "logical_or", "logical_xor", "logical_not"}
_COMPARISONS |= {"bitwise_and", "bitwise_or", "bitwise_xor", "invert"}
_QUERIES = {"shape", "ndim", "size", "result_type", "argmax", "argmin", "argsort", "nonzero", "any", "all"}
_QUERIES |= {"allclose", "isclose", "array_equal", "zeros_like", "ones_like", "empty_like"}
_QUERIES |= {"argwhere", "flatnonzero", "count_nonzero", "argpartition", "searchsorted", "digitize"}
_QUERIES |= {"iscomplexobj", "isrealobj", "triu_indices_from", "tril_indices_from", "diag_indices_from"}

# An op would make floats of integers and booleans, which these are often given as indices or masks.
_EXACT = {"diff", "prod", "cumprod", "pad", "hstack", "vstack", "column_stack", "append"}
_signature = functools.cache(inspect.signature)


def dispatch(
    cls: Any, name: str, original: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """Answers NumPy's call of `original`, whose name is `name`, with a Tensor of class `cls` in `args`."""
    if options:
        options = {key: x for key, x in options.items() if x is not None or key not in ("out", "dtype")}
        if type(options.get("out")) is tuple:  # a ufunc's form
            options["out"] = options["out"][0]
    is_query = name in _QUERIES or (name == "where" and len(args) == 1)
    if name in _COMPARISONS:
        result = _on_arrays(original, args, options)
        result = wrap(cls, result if is_array(result) else np.asarray(result))
    elif is_query or (name in _EXACT and not _has_floats(args, options)):
        return _on_arrays(original, args, options)
    elif function := _counterpart(cls._ops, _RENAMED.get(name, name)):
        if not _accepts(function, args, options):
            given = ", ".join([f"{len(args)} positional", *(f"{option}=" for option in options)])
            raise TypeError(f"np.{name} takes a Tensor, but not with these arguments: {given}")
        result = function(*args, **options)
    elif not _has_floats(args, options):
        return _on_arrays(original, args, options)  # integers and booleans have no gradient to lose
    else:
        label = f"np.{name}" if hasattr(np, name.partition(".")[0]) else name
        raise TypeError(
            f"{label} does not take a Tensor, because it would lose the gradient; "
            "write it with opkiln's ops, or wrap it with opkiln.custom_gradient"
        )
    # So that `array += tensor` leaves an array.
    return options.get("out", result)


def _has_floats(*arguments: object) -> bool:
    return any(isinstance(x, Traced) and dtypes.is_float(x.data.dtype) for x in trees.present(arguments))


def _on_arrays(function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if "out" in options:
        guards.check_writable(f"np.{function.__name__}", "out", data_of(options["out"]))
    arrays = trees.map_leaves(data_of, args)
    with device_context(next(filter(is_cupy, arrays), np.empty(0))):
        return function(*arrays, **trees.map_leaves(data_of, options))


@functools.cache
def _counterpart(ops: ModuleType, name: str) -> Callable[..., Any] | None:
    from .numpy_table import FUNCTIONS  # loaded on first use, to keep the import of opkiln light

    return FUNCTIONS.get(name) or (getattr(ops, name) if hasattr(ops, f"{name}_backward") else None)


def _accepts(function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    if not options and len(args) == function.__code__.co_argcount:
        return True
    try:
        _signature(function).bind(*args, **options)
    except TypeError:
        return False
    return True
