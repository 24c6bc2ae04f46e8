"""Gradients as functions of plain arrays, and backwards written by hand."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import dtypes, structure, trees
from .arguments import plain_operand
from .arrays import Like, full, is_array, like
from .description import Input, kind_of
from .tape import GradientTape, is_recording, record, unwrap
from .traced import Traced, any_tensor, data_of, traced, wrap

Function = Callable[..., Any]


def value_and_grad(cls: Any, f: Function, argnums: int | Sequence[int], has_aux: bool) -> Function:
    if not callable(f):
        raise TypeError(f"grad: f must be a function, got {kind_of(f)}")
    several = isinstance(argnums, Sequence)
    places = [operator.index(place) for place in (argnums if isinstance(argnums, Sequence) else [argnums])]

    @functools.wraps(f)
    def differentiated(*args: Any, **options: Any) -> Any:
        if not all(-len(args) <= place < len(args) for place in places):
            raise ValueError(f"grad: argnums is {argnums}, but f got {len(args)} positional argument(s)")
        arguments = list(args)
        chosen = [place % len(args) for place in places]
        for place in dict.fromkeys(chosen):
            arguments[place] = trees.map_leaves(lambda leaf: _source(cls, leaf), args[place])
        # Flattened first, because f may change the lists and dicts that it is given.
        sources, rebuild = trees.flatten(trees.map_leaves(lambda leaf: leaf, [arguments[p] for p in chosen]))
        with GradientTape() as tape:
            result = f(*arguments, **options)
            value = _scalar(cls, result, has_aux)
        found = iter(tape.gradient(value, [source for source in sources if source is not None]))
        grads = rebuild([None if source is None else _or_zeros(next(found), source) for source in sources])
        answer = ((value, result[1]) if has_aux else value, tuple(grads) if several else grads[0])
        given = (leaf for place in chosen for _, leaf in trees.items(args[place]))
        return answer if is_recording() or any_tensor(*given) else _without_tensors(answer)

    return differentiated


def grad(cls: Any, f: Function, argnums: int | Sequence[int], has_aux: bool) -> Function:
    both = value_and_grad(cls, f, argnums, has_aux)

    @functools.wraps(f)
    def differentiated(*args: Any, **options: Any) -> Any:
        value, grads = both(*args, **options)
        return (grads, value[1]) if has_aux else grads

    return differentiated


def _source(cls: Any, leaf: Any) -> Any:
    """A Tensor of its own for this differentiation, so that an enclosing one is not confused with it."""
    if leaf is None:
        return None
    source = (
        structure.identity(leaf)
        if isinstance(leaf, Traced)
        else cls(plain_operand("grad", Input("an argument"), leaf))
    )
    if not dtypes.is_float(source.dtype):
        raise TypeError(
            f"grad: an argument in argnums must be {dtypes.FLOAT_NAMES}, got dtype {source.dtype}"
        )
    source.requires_grad = True
    return source


def _scalar(cls: Any, result: Any, has_aux: bool) -> Any:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"grad: with has_aux, f must return a pair (value, aux), got {kind_of(result)}")
    value = result[0] if has_aux else result
    if not (isinstance(value, Traced | float | int | np.generic) or is_array(value)):
        raise TypeError(f"grad: f must return one number, got {kind_of(value)}")
    if np.shape(value) != ():
        raise ValueError(
            f"grad: f must return one number, got shape {np.shape(value)}; take its sum() or mean()"
        )
    return value if isinstance(value, Traced) else cls(value)


def _or_zeros(gradient: Any, source: Any) -> Any:
    if gradient is not None:
        return gradient
    return traced(type(source), full(source.data, source.shape, 0, source.dtype))


def _without_tensors(tree: Any) -> Any:
    return trees.map_leaves(data_of, tree)


def custom_gradient(cls: Any, f: Function) -> Function:
    name = getattr(f, "__name__", "custom_gradient")

    @functools.wraps(f)
    def differentiable(*args: Any, **options: Any) -> Any:
        hidden = [options, *(value for value in args if not isinstance(value, Traced))]
        if any(isinstance(leaf, Traced) and leaf._key for _, leaf in trees.items(hidden)) and is_recording():
            raise TypeError(f"{name}: a Tensor that has a gradient must be a positional argument of its own")
        arrays, keys = (
            list(map(data_of, args)),
            unwrap(name, [a if isinstance(a, Traced) else None for a in args])[1],
        )
        result, backward = _call(name, f, arrays, options)
        if keys is None:
            return wrap(cls, result) if any_tensor(*args) else result
        results = result if type(result) is tuple else (result,)
        for part in results:
            structure.check_anomaly(name, part)
        outlines = list(map(like, results))

        def run_backward(grad: Any, wanted: Sequence[bool], *saved: Any) -> list[Any]:
            inputs = saved[: len(args)]
            incoming = grad if type(grad) is tuple else (grad,)
            given = next(part for part in incoming if part is not None)
            zeros = (full(data_of(given), o.shape, 0, o.dtype) for o in outlines)
            filled = (
                tuple(
                    zero if part is None else data_of(part)
                    for part, zero in zip(incoming, zeros, strict=True)
                )
                if len(incoming) > 1
                else data_of(grad)
            )
            grads = _checked_grads(name, backward(filled), wanted, [like(data_of(value)) for value in inputs])
            if not isinstance(given, Traced):
                return grads
            return [
                g if g is None else structure.derived(name, [*incoming, *inputs], g, _refusal(name))
                for g in grads
            ]

        # The backward may have closed over any of these, so all are guarded.
        return record(cls, name, keys, result, [*arrays, *results], run_backward)

    return differentiable


def _call(name: str, f: Function, arrays: Sequence[Any], options: Any) -> tuple[Any, Function]:
    answer = f(*arrays, **options)
    if not (isinstance(answer, tuple) and len(answer) == 2 and callable(answer[1])):
        raise TypeError(
            f"{name}: a custom_gradient function must return (result, backward), got {kind_of(answer)}"
        )
    result, backward = answer
    return tuple(_array(name, part) for part in result) if isinstance(result, tuple) else _array(
        name, result
    ), backward


def _array(name: str, value: Any, what: str = "the result") -> Any:
    if isinstance(value, Traced) and value._key is not None:
        raise TypeError(
            f"{name}: {what} comes from a Tensor that is not an argument, whose gradient would be lost"
        )
    value = plain_operand(name, Input(what), value)
    return value if is_array(value) else np.asarray(value)


def _checked_grads(name: str, grads: Any, wanted: Sequence[bool], inputs: Sequence[Like]) -> list[Any]:
    grads = grads if isinstance(grads, tuple | list) else [grads]
    if len(grads) != len(inputs):
        raise ValueError(
            f"{name}: the backward must give {len(inputs)} gradient(s), one for each argument, "
            f"got {len(grads)}"
        )
    checked = [
        _array(name, g, "a gradient") if flag and g is not None else None
        for g, flag in zip(grads, wanted, strict=True)
    ]
    for place, (gradient, outline) in enumerate(zip(checked, inputs, strict=True)):
        if gradient is not None and gradient.shape != outline.shape:
            raise ValueError(
                f"{name}: gradient {place} must have shape {outline.shape}, got {gradient.shape}"
            )
    return checked


def _refusal(name: str) -> Function:
    def backward(*_: Any) -> None:
        raise TypeError(
            f"{name}: a custom_gradient's backward works on plain arrays, so it has no gradient itself"
        )

    return backward
