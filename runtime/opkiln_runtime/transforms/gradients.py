"""Gradients as functions of plain arrays, as in JAX."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..array_ops import structure
from ..autograd import aliases, trees
from ..autograd.tape import GradientTape
from ..autograd.traced import Traced, any_tensor, data_of, is_recording, traced
from ..dispatch.arguments import plain_operand
from ..dispatch.arrays import full, is_array, is_cupy
from ..spec import dtypes
from ..spec.description import Input, kind_of
from ..spec.hints import Tree
from ..tensor import in_place
from ..tensor.base import TensorBase

Function = Callable[..., Any]


def grad(cls: type[TensorBase], f: Function, argnums: int | Sequence[int], has_aux: bool) -> Function:
    both = value_and_grad(cls, f, argnums, has_aux)

    @functools.wraps(f)
    def differentiated(*args: Any, **options: Any) -> Any:
        value, grads = both(*args, **options)
        return (grads, value[1]) if has_aux else grads

    return differentiated


def value_and_grad(
    cls: type[TensorBase], f: Function, argnums: int | Sequence[int], has_aux: bool
) -> Function:
    if not callable(f):
        raise TypeError(f"grad: f must be a function, got {kind_of(f)}")
    positions = _positions(argnums)

    @functools.wraps(f)
    def differentiated(*args: Any, **options: Any) -> Any:
        if not all(-len(args) <= position < len(args) for position in positions):
            raise ValueError(f"grad: argnums is {argnums}, but f got {len(args)} positional argument(s)")
        chosen = [position % len(args) for position in positions]
        arguments = list(args)
        for position in set(chosen):
            arguments[position] = trees.map_leaves(
                functools.partial(_source, cls, (args, options)), args[position]
            )
        # A copy, because f may change the lists, dicts and Tensors that it is given.
        sources, rebuild = trees.flatten(
            trees.map_leaves(_shallow_copy, [arguments[position] for position in chosen])
        )
        given, _ = trees.flatten([args[position] for position in chosen])
        has_tensors = any_tensor(*given)
        tape = GradientTape()
        tape._for_numpy = not (has_tensors or any(map(is_cupy, given)))
        tape._matrices = {
            s._key for s, leaf in zip(sources, given, strict=True) if isinstance(leaf, np.matrix)
        }
        try:
            with tape:
                result = f(*arguments, **options)
                value = _scalar(cls, result, has_aux)
            grads = rebuild(_gradients(tape, value, sources))
        finally:
            tape._records.clear()  # a traceback would keep the tape, and with it the guards

        answer = (
            (value, result[1]) if has_aux else value,
            tuple(grads) if isinstance(argnums, Sequence) else grads[0],
        )
        return answer if is_recording() or has_tensors else trees.map_leaves(data_of, answer)

    return differentiated


def _positions(argnums: Any) -> list[int]:
    positions = argnums if isinstance(argnums, Sequence) else [argnums]
    if not all(
        isinstance(position, int | np.integer) and not isinstance(position, bool) for position in positions
    ):
        raise TypeError(f"grad: argnums must be an integer or a tuple of integers, got {argnums!r}")
    return list(map(operator.index, positions))


def _shallow_copy(tensor: Any) -> Any:
    return tensor if tensor is None else traced(type(tensor), tensor.data, tensor._key)


def _source(cls: type[TensorBase], arguments: Tree, leaf: Any) -> Any:
    """A Tensor of its own for this differentiation, so that an enclosing one is not confused with it."""
    if leaf is None:
        return None
    if isinstance(leaf, Traced):
        source = structure.identity(leaf)
    else:
        source = cls(plain_operand("grad", Input("an argument in argnums"), leaf))
    if not dtypes.is_float(source.dtype):
        raise TypeError(
            f"grad: an argument in argnums must be {dtypes.FLOAT_NAMES}, got dtype {source.dtype}"
        )
    source._key = source._key or object()  # no Leaf, so f may use `+=` on it, as it could on an array
    if is_array(leaf) or (isinstance(leaf, Traced) and not in_place.may_be_scalar(leaf)):
        aliases.views_of(source).memory.arguments = arguments
    return source


def _scalar(cls: type[TensorBase], result: Any, has_aux: bool) -> Any:
    """The number that f returned, as a Tensor."""
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"grad: with has_aux, f must return a pair (value, aux), got {kind_of(result)}")
    value = result[0] if has_aux else result
    if not (isinstance(value, Traced | float | int | np.generic) or is_array(value)):
        raise TypeError(f"grad: f must return one number, got {kind_of(value)}")
    if (shape := np.shape(data_of(value))) != ():
        raise ValueError(f"grad: f must return one number, got shape {shape}; take its sum() or mean()")
    return value if isinstance(value, Traced) else cls(value)


def _gradients(tape: GradientTape, value: Any, sources: Sequence[Any]) -> list[Any]:
    """A gradient for each source, with zeros for one that is unused. A None stays None."""
    found = iter(tape.gradient(value, [source for source in sources if source is not None]))

    def gradient_of(source: Any) -> Any:
        if source is None:
            return None
        if (gradient := next(found)) is not None:
            return gradient
        return traced(type(source), full(source.data, source.shape, 0, source.dtype))

    return list(map(gradient_of, sources))
