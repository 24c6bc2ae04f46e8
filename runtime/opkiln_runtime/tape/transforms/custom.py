"""Functions of plain arrays whose backward is written by hand, on arrays or on Tensors."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.dispatch.arguments import plain_operand
from ...core.dispatch.arrays import common_device, full, is_array, is_cupy
from ...core.spec import dtypes
from ...core.spec.description import InputSpec, kind_of
from ...core.spec.hints import Array, Tree
from ..array_ops import structure
from ..autograd import aliases, trees
from ..autograd.tape import record, unwrap
from ..autograd.traced import Traced, any_tensor, bare, data_of, escapes, is_recorded, traced, wrap

Function = Callable[..., Any]


def custom_gradient(cls: type[Traced], f: Function, on_tensors: Function | None = None) -> Function:
    if not callable(f):
        raise TypeError(f"custom_gradient: f must be a function, got {kind_of(f)}")
    if not (on_tensors is None or callable(on_tensors)):
        raise TypeError(f"custom_gradient: backward must be a function, got {kind_of(on_tensors)}")
    name = getattr(f, "__name__", "custom_gradient")

    @functools.wraps(f)
    def differentiable(*args: Any, **options: Any) -> Any:
        _, keys = unwrap(name, [value if isinstance(value, Traced) else None for value in args])
        arrays = [bare(value) if isinstance(value, Traced) else _constant(name, value) for value in args]
        options = _constant(name, options)
        answer = f(*arrays, **options)
        result, backward = (
            (answer, functools.partial(on_tensors, **options)) if on_tensors else _pair(name, answer)
        )
        result = _as_results(name, result, arrays)
        if keys is None:
            tensors = trees.map_leaves(functools.partial(wrap, cls), result)
            return _note_views(tensors, args) if any_tensor(*args) else result
        # The backward may read any argument or result, so all are guarded.
        saved = [*arrays, *_parts(result)]
        captured = trees.present([options, *(x for x in saved if not (on_tensors and is_array(x)))])
        layout = trees.map_leaves(lambda _: 0, result)
        adapter = _Backward(cls, name, backward, len(args), on_tensors is not None, layout, [])
        tensors = record(cls, name, keys, _parts(result), saved, adapter.__call__, captured)
        for tensor in tensors:
            tensor.requires_grad = dtypes.is_float(tensor.dtype)
            adapter.result_keys.append(tensor._key)
        return _note_views(trees.refill(layout, tensors), args)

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
    return trees.map_leaves(bare, value) if tensors else value


def _pair(name: str, answer: Any) -> tuple[Any, Function]:
    if not (isinstance(answer, tuple) and len(answer) == 2 and callable(answer[1])):
        raise TypeError(
            f"{name}: a custom_gradient function must return (result, backward), got {kind_of(answer)}"
        )
    return answer


def _as_results(name: str, result: Any, args: Sequence[Any]) -> Any:
    reference = next(filter(is_array, args), None)
    arrays = tuple(_as_array(name, "the result", part, reference) for part in _parts(result))
    for array in arrays:
        structure.check_anomaly(name, array)
    return getattr(result, "_make", tuple)(arrays) if isinstance(result, tuple) else arrays[0]


class _Backward(NamedTuple):
    """The user's backward, in the form that a tape calls."""

    cls: type[Traced]
    name: str
    function: Function
    arguments: int
    takes_tensors: bool
    layout: Tree  # of the result, which may be a tuple or a named tuple
    result_keys: list[object]

    def __call__(self, grad: Any, wanted: Sequence[bool], *saved: Any) -> list[Any]:
        inputs, results = saved[: self.arguments], [*map(data_of, saved[self.arguments :])]
        incoming = _parts(grad)
        given = [*map(_private_grad, incoming, results)]
        if self.takes_tensors:
            outputs = [traced(self.cls, *pair) for pair in zip(results, self.result_keys, strict=True)]
            packed = [trees.refill(self.layout, parts) for parts in (wrap(self.cls, tuple(given)), outputs)]
            operands = [traced(self.cls, x) if is_array(x) else x for x in inputs]
            escaped: list[Any] = []
            token = escapes.set(escaped)
            try:
                answer = self.function(*packed, *operands)
            finally:
                escapes.reset(token)
        else:
            answer = self.function(trees.refill(self.layout, map(data_of, given)))
            escaped = [*incoming, *inputs]
        grads = [
            self._checked(slot, part, data_of(inputs[slot])) if is_wanted and part is not None else None
            for slot, (part, is_wanted) in enumerate(zip(self._one_each(answer), wanted, strict=True))
        ]
        if not any_tensor(*incoming):
            return [*map(data_of, grads)]
        # Another tape is recording. It must not miss what these gradients owe to the arrays that were read.
        return [
            g if g is None else structure.derived(self.name, [g, *escaped], g._data, self._unless_escaped)
            for g in wrap(self.cls, tuple(grads))
        ]

    def _one_each(self, answer: Any) -> Sequence[Any]:
        answers = answer if isinstance(answer, tuple | list) else [answer]
        if len(answers) != self.arguments:
            raise ValueError(
                f"{self.name}: the backward must give {self.arguments} gradient(s), "
                f"one for each argument, got {len(answers)}"
            )
        return answers

    def _checked(self, slot: int, answer: Any, argument: Array) -> Any:
        name, what = self.name, f"gradient {slot}"
        keeps_history = self.takes_tensors and isinstance(answer, Traced)
        gradient = answer if keeps_history else _as_array(name, what, answer, argument)
        common_device(name, [("its argument", argument), (what, data_of(gradient))])
        if gradient.shape != argument.shape:
            raise ValueError(f"{name}: {what} must have shape {argument.shape}, got {gradient.shape}")
        # A copy, because the user may keep this array, and the caller of `gradient` may change its result.
        dtype = gradient.dtype if dtypes.is_float(gradient.dtype) else dtypes.arithmetic(argument.dtype)
        return structure.astype(gradient, dtype)

    def _unless_escaped(self, grad: Any, wanted: Sequence[bool]) -> list[Any]:
        if any(wanted[1:]):
            raise TypeError(
                f"{self.name}: this backward reads plain arrays, so it has no gradient itself; write it as "
                "custom_gradient(f, backward), on Tensors and without their data, numpy(), item() or detach()"
            )
        return [grad, *[None] * len(wanted[1:])]


def _private_grad(grad: Any, result: Array) -> Any:
    """A result's gradient, which the backward may change in place: the tape shares its own between ops."""
    if grad is None:
        return full(result, result.shape, 0, result.dtype)
    return structure.astype(grad, result.dtype)


def _as_array(name: str, what: str, value: Any, reference: Array | None) -> Array:
    """An array, or a number as an array on the reference's device."""
    if is_recorded(value):
        raise TypeError(
            f"{name}: {what} comes from a Tensor that is not an argument, whose gradient would be lost"
        )
    value = plain_operand(name, InputSpec(what), data_of(value), on_gpu=is_cupy(reference))
    if is_array(value):
        return value
    return full(np.empty(0) if reference is None else reference, (), value, dtypes.FLOAT64)


def _parts(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple) else (value,)
