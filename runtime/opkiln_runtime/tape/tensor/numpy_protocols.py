"""What NumPy's own functions do with a Tensor. One with no counterpart raises, so no gradient is lost."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ...core.dispatch import guards
from ...core.dispatch.arrays import device_context, is_array, is_cupy
from ..autograd import trees
from ..autograd.traced import Traced, bare, data_of, traced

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

signature = functools.cache(inspect.signature)


def dispatch(
    cls: Any, name: str, original: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """Answers NumPy's call of `original`, whose name is `name`, with a Tensor of class `cls` in `args`."""
    if options:
        options = {key: x for key, x in options.items() if x is not None or key not in ("out", "dtype")}
        if type(options.get("out")) is tuple:  # a ufunc's form
            options["out"] = options["out"][0]
    function = _counterpart(cls._ops, _RENAMED.get(name, name))
    if name in _QUERIES or (name == "where" and len(args) == 1):
        return _on_arrays(original, args, options)
    if name in _COMPARISONS or (function and not (has_floats(args) or has_floats(options.values()))):
        return without_gradient(cls, original, args, options)
    if not function:
        if not has_floats(x for x in trees.present((args, options)) if isinstance(x, Traced)):
            # Integers and booleans have no gradient to lose. The function may return a view of them.
            return _on_arrays(original, trees.map_leaves(bare, args), options)
        label = f"np.{name}" if hasattr(np, name.partition(".")[0]) else name
        raise TypeError(
            f"{label} does not take a Tensor, because it would lose the gradient; "
            "write it with opkiln's ops, or wrap it with opkiln.custom_gradient"
        )
    if not _accepts(function, len(args), *options):
        given = ", ".join([f"{len(args)} positional", *(f"{option}=" for option in options)])
        raise TypeError(f"np.{name} takes a Tensor, but not with these arguments: {given}")
    result = function(*args, **options)
    return options.get("out", result)  # so that `array += tensor` leaves an array


def has_floats(values: Iterable[Any]) -> bool:
    """Whether any of these numbers, arrays, Tensors and lists of them is neither integer nor boolean."""
    for value in map(data_of, values):
        if is_array(value) or isinstance(value, np.generic):
            if value.dtype.kind not in "biu":
                return True
        elif isinstance(value, float) or (isinstance(value, list | tuple) and has_floats(value)):
            return True
    return False


def without_gradient(
    cls: Any, function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """What `function` gives for the bare arrays, as Tensors."""
    result = _on_arrays(function, args, options)
    if options.get("out") is not None:
        return options["out"]
    return trees.map_leaves(lambda x: traced(cls, x if is_array(x) else np.asarray(x)), result)


def _on_arrays(function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if options.get("out") is not None:
        guards.check_writable(f"np.{function.__name__}", "out", data_of(options["out"]))
    arrays = trees.map_leaves(data_of, args)
    with device_context(next(filter(is_cupy, arrays), np.empty(0))):
        return function(*arrays, **(options and trees.map_leaves(data_of, options)))


@functools.cache
def _counterpart(ops: ModuleType, name: str) -> Callable[..., Any] | None:
    from .numpy_table import FUNCTIONS  # loaded on first use, to keep the import of opkiln light

    return FUNCTIONS.get(name) or (getattr(ops, name) if hasattr(ops, f"{name}_backward") else None)


@functools.lru_cache(1024)
def _accepts(function: Callable[..., Any], count: int, *names: str) -> bool:
    try:
        signature(function).bind(*range(count), **dict.fromkeys(names))
    except TypeError:
        return False
    return True
