"""Functions of plain arrays whose backward is written by hand."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from ..array_ops import structure
from ..autograd import aliases, trees
from ..autograd.tape import record, unwrap
from ..autograd.traced import Traced, any_tensor, data_of, is_recorded, wrap
from ..dispatch import plumbing
from ..dispatch.arguments import plain_operand
from ..dispatch.arrays import common_device, full, is_array, is_cupy
from ..spec import dtypes
from ..spec.description import Input, kind_of
from ..spec.hints import Array, Tree

Function = Callable[..., Any]


def custom_gradient(cls: type[Traced], f: Function) -> Function:
    if not callable(f):
        raise TypeError(f"custom_gradient: f must be a function, got {kind_of(f)}")
    name = getattr(f, "__name__", "custom_gradient")

    @functools.wraps(f)
    def differentiable(*args: Any, **options: Any) -> Any:
        _, keys = unwrap(name, [value if isinstance(value, Traced) else None for value in args])
        arrays = [value.data if isinstance(value, Traced) else _constant(name, value) for value in args]
        result, backward = _forward(name, f, arrays, _constant(name, options))
        if keys is None:
            return _note_views(wrap(cls, result), args) if any_tensor(*args) else result
        # The backward may have closed over any argument or result, so all are guarded.
        saved = [*arrays, *_parts(result)]
        tensors = record(cls, name, keys, result, saved, _Backward(name, backward, len(args)))
        for tensor in _parts(tensors):
            tensor.requires_grad = dtypes.is_float(tensor.dtype)
        return _note_views(tensors, args)

    return differentiable


def _note_views(results: Any, args: Sequence[Any]) -> Any:
    """A function may return its argument, or a view of it."""
    for result, value in itertools.product(_parts(results), args):
        if isinstance(value, Traced) and not hasattr(result, "_views"):
            aliases.note_if_view(result, value)
    return results


def _constant(name: str, value: Tree) -> Tree:
    """An argument for which the backward gives no gradient, with arrays for its Tensors."""
    tensors = [leaf for _, leaf in trees.items(value) if isinstance(leaf, Traced)]
    if any(map(is_recorded, tensors)):
        raise TypeError(f"{name}: a Tensor that has a gradient must be a positional argument of its own")
    return trees.map_leaves(data_of, value) if tensors else value


def _forward(name: str, f: Function, args: Sequence[Any], options: Mapping[str, Any]) -> tuple[Any, Function]:
    answer = f(*args, **options)
    if not (isinstance(answer, tuple) and len(answer) == 2 and callable(answer[1])):
        raise TypeError(
            f"{name}: a custom_gradient function must return (result, backward), got {kind_of(answer)}"
        )
    result, backward = answer
    reference = next(filter(is_array, args), None)
    arrays = tuple(_as_array(name, "the result", part, reference) for part in _parts(result))
    for array in arrays:
        structure.check_anomaly(name, array)
    return arrays if isinstance(result, tuple) else arrays[0], backward


class _Backward:
    """The user's backward, in the form that a tape calls."""

    def __init__(self, name: str, function: Function, arguments: int) -> None:
        self._name, self._function, self._arguments = name, function, arguments

    def __call__(self, grad: Any, wanted: Sequence[bool], *saved: Any) -> list[Any]:
        inputs, results = saved[: self._arguments], saved[self._arguments :]
        incoming = _parts(grad)
        given = tuple(map(_private_grad, incoming, results))
        answers = self._one_each(self._function(given if len(given) > 1 else given[0]))
        grads = [
            self._checked(slot, answer, data_of(inputs[slot])) if is_wanted and answer is not None else None
            for slot, (answer, is_wanted) in enumerate(zip(answers, wanted, strict=True))
        ]
        if not any_tensor(*incoming):
            return grads
        # Another tape is recording. It must not take these gradients for constants.
        origins = [*incoming, *inputs]
        return [g if g is None else structure.derived(self._name, origins, g, self._refuse) for g in grads]

    def _one_each(self, answer: Any) -> Sequence[Any]:
        answers = answer if isinstance(answer, tuple | list) else [answer]
        if len(answers) != self._arguments:
            raise ValueError(
                f"{self._name}: the backward must give {self._arguments} gradient(s), "
                f"one for each argument, got {len(answers)}"
            )
        return answers

    def _checked(self, slot: int, answer: Any, argument: Array) -> Array:
        name, what = self._name, f"gradient {slot}"
        gradient = _as_array(name, what, answer, argument)
        common_device(name, [("its argument", argument), (what, gradient)])
        if gradient.shape != argument.shape:
            raise ValueError(f"{name}: {what} must have shape {argument.shape}, got {gradient.shape}")
        # A copy, because the user may keep this array, and the caller of `gradient` may change its result.
        dtype = gradient.dtype if dtypes.is_float(gradient.dtype) else dtypes.arithmetic(argument.dtype)
        return plumbing.convert(gradient, dtype)

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            f"{self._name}: a custom_gradient's backward works on plain arrays, so it has no gradient itself"
        )


def _private_grad(grad: Any, result: Any) -> Array:
    """A result's gradient, which the backward may change in place: the tape shares its own between ops."""
    result = data_of(result)
    if grad is None:
        return full(result, result.shape, 0, result.dtype)
    return plumbing.convert(data_of(grad), result.dtype)


def _as_array(name: str, what: str, value: Any, reference: Array | None) -> Array:
    """An array, or a number as an array on the reference's device."""
    if is_recorded(value):
        raise TypeError(
            f"{name}: {what} comes from a Tensor that is not an argument, whose gradient would be lost"
        )
    value = plain_operand(name, Input(what), data_of(value), on_gpu=is_cupy(reference))
    if is_array(value):
        return value
    return full(np.empty(0) if reference is None else reference, (), value, dtypes.FLOAT64)


def _parts(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
