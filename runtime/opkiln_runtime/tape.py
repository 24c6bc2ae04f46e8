"""The gradient tape, and the functions with which ops record themselves on it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import numpy as np

from . import anomaly, dtypes, guards, plumbing, trees
from .arguments import plain_operand
from .arrays import common_device, full, is_array
from .description import Input, kind_of
from .traced import Traced, traced

Keys = tuple[object | None, ...]

# A context variable, so that tapes belong to their thread or task.
_open: ContextVar[tuple[GradientTape, ...]] = ContextVar("opkiln_tapes", default=())
_new = tuple.__new__


class Record(NamedTuple):
    name: str
    inputs: Keys
    outputs: Keys
    # `backward(grad, wanted, *saved)` gives a gradient for each input; for one input, that gradient will do.
    # It gets arrays, or Tensors while another tape is recording. With several outputs `grad` is a tuple.
    backward: Callable[..., Any]
    saved: Sequence[Any]  # in the order of the inputs, and then anything else
    guard: object
    site: str | None  # the user's line, under `detect_anomaly`


def is_recording() -> bool:
    # A task that was started inside a tape's block still lists that tape after the block.
    for tape in _open.get():  # noqa: SIM110 - a generator would cost more than the op
        if tape._recording:
            return True
    return False


def snapshot(value: Any) -> Any:
    """An operand as a tape may keep it: a Tensor's array, and a copy of a list."""
    if isinstance(value, Traced):
        return value.data
    return copy.deepcopy(value) if isinstance(value, list | tuple) and not hasattr(value, "dtype") else value


def unwrap(op: str, operands: Sequence[Any], out: Any = None) -> tuple[list[Any], Keys | None]:
    """The operands' arrays, and their keys if the call is to be recorded."""
    arrays, keys, recorded = [], [], False
    for value in operands:
        if isinstance(value, Traced):
            arrays.append(value.data)
            keys.append(value._key)
            recorded = recorded or value._key is not None
        else:
            arrays.append(snapshot(value))
            keys.append(None)
    if not (recorded and is_recording()):
        return arrays, None
    if out is not None:
        raise ValueError(f"{op}: out cannot be used while a tape records the call; its result has a history")
    return arrays, tuple(keys)


def record(
    cls: type[Traced], name: str, keys: Keys, result: Any, saved: Sequence[Any], backward: Callable[..., Any]
) -> Any:
    """Notes a call on every open tape, and gives its result as Tensors."""
    if type(result) is tuple:
        outputs: Keys = tuple([object() for _ in result])
        tensors: Any = tuple([traced(cls, *pair) for pair in zip(result, outputs, strict=True)])
        result = result[0]
    else:
        outputs = (object(),)
        tensors = traced(cls, result, outputs[0])
    site = anomaly.call_site() if anomaly.open_blocks and anomaly.is_watching() else None
    guard = guards.hold(result, saved) if saved else None
    entry = _new(Record, (name, keys, outputs, backward, saved, guard, site))
    for tape in _open.get():
        if tape._recording:
            tape._records.append(entry)
    return tensors


def forwarding(backward: Callable[..., Any], places: Sequence[int]) -> Callable[..., Any]:
    """For inputs whose gradient is the incoming one: unless they were broadcast, no kernel need run."""

    def forwarded(grad: Any, wanted: tuple[bool, ...], *saved: Any) -> Any:
        passed = [place for place in places if wanted[place] and saved[place].shape == grad.shape]
        rest = tuple([flag and place not in passed for place, flag in enumerate(wanted)])
        grads = backward(grad, rest, *saved) if True in rest else rest
        grads = list(grads) if type(grads) is tuple else [grads]
        for place in passed:
            grads[place] = grad
        return grads

    return forwarded


class GradientTape:
    """Records the ops on Tensors inside its ``with`` block, so that ``gradient`` can run them backwards.

    A tape gives one gradient and is then spent, unless it is ``persistent``.
    """

    __slots__ = ("__weakref__", "_recording", "_records", "_spent", "persistent")

    def __init__(self, persistent: bool = False) -> None:
        self.persistent = persistent
        self._records: list[Record] = []
        self._recording = False
        self._spent: str | None = None  # why it can give no gradient

    def __enter__(self) -> Self:
        if self._recording or self._spent:
            raise RuntimeError(f"GradientTape: {self._spent or 'this tape is already open'}")
        self._recording = True
        _open.set((*_open.get(), self))
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._recording = False
        _open.set(tuple([tape for tape in _open.get() if tape is not self]))
        if error is not None:
            self._spend("an exception left this tape's block, so it has let go of what it recorded")

    def gradient(self, target: Any, sources: Any, grad: Any = None) -> Any:
        """The gradient of ``target`` in a Tensor, or in each Tensor of a list, tuple or dict.

        It is None for a source that the target does not depend on. ``grad`` is the gradient of the target
        itself, which one that is not a single number needs.
        """
        if self._spent:
            raise RuntimeError(f"gradient: {self._spent}")
        if isinstance(sources, Traced):
            return self._gradients(target, [sources], grad)[0]
        leaves, rebuild = trees.flatten(sources)
        return rebuild(self._gradients(target, leaves, grad))

    def _spend(self, why: str) -> None:
        self._spent = why
        self._records = []
        self._recording = False

    def _gradients(self, target: Any, sources: list[Any], grad: Any) -> list[Any]:
        keys = _source_keys(sources)
        seed = _seed(target, grad)
        path = _path(self._records, keys)
        if not self.persistent:
            self._spend("this tape has given its gradient; use GradientTape(persistent=True) for several")
        cls = type(target)
        recorded = is_recording()
        if recorded:
            seed = grad if isinstance(grad, Traced) else traced(cls, seed)
        try:
            found = _run_backwards(path, {target._key: seed}, keys, cls if recorded else None)
        finally:
            path.clear()  # a traceback would keep it, and with it the guards
        grads = [found.get(source._key) for source in sources]
        if recorded:
            pairs = zip(grads, sources, strict=True)
            return [g if g is None or g.dtype == s.dtype else g.astype(s.dtype) for g, s in pairs]
        return [
            g if g is None else traced(cls, g) for g in _owned(grads, sources, None if grad is None else seed)
        ]


def _source_keys(sources: Iterable[Any]) -> set[object]:
    keys = set()
    for source in sources:
        if not isinstance(source, Traced):
            raise TypeError(f"gradient: a source must be a Tensor, got {kind_of(source)}")
        if source._key is None:
            raise ValueError(
                "gradient: a source must have requires_grad=True, or be computed from one in a tape"
            )
        keys.add(source._key)
    return keys


def _seed(target: Any, grad: Any) -> Any:
    if not isinstance(target, Traced):
        raise TypeError(f"gradient: target must be a Tensor, got {kind_of(target)}")
    data = target.data
    if grad is None:
        if data.size != 1:
            raise ValueError(f"gradient: a target of shape {data.shape} needs grad, an array of that shape")
        return full(data, data.shape, 1, data.dtype)
    if type(grad) is np.ndarray is type(data) and grad.dtype == data.dtype and grad.shape == data.shape:
        return grad
    seed = plain_operand("gradient", Input("grad"), grad, on_gpu=not isinstance(data, np.ndarray))
    common_device("gradient", [("target", data), ("grad", seed)])
    if getattr(seed, "shape", ()) != data.shape:
        raise ValueError(
            f"gradient: grad must have the target's shape {data.shape}, got {getattr(seed, 'shape', ())}"
        )
    if not is_array(seed):
        return full(data, (), seed, dtypes.arithmetic(data.dtype))
    return seed if dtypes.is_float(seed.dtype) else plumbing.convert(seed, dtypes.arithmetic(data.dtype))


def _path(records: Iterable[Record], sources: set[object]) -> list[tuple[Record, tuple[bool, ...]]]:
    """The records that depend on a source, each with which of its inputs do."""
    dependent, path = set(sources), []
    for entry in records:
        wanted = tuple(map(dependent.__contains__, entry.inputs))
        if True in wanted:
            dependent.update(entry.outputs)
            path.append((entry, wanted))
    return path


def _run_backwards(
    path: list[tuple[Record, tuple[bool, ...]]], grads: dict[object, Any], sources: set[object], cls: Any
) -> dict[object, Any]:
    """Consumes the path, and leaves in `grads` those of the sources. `cls` is Tensor if this is recorded."""
    while path:
        (name, inputs, outputs, backward, saved, _, site), wanted = path.pop()
        del _
        incoming = [grads.get(key) if key in sources else grads.pop(key, None) for key in outputs]
        if incoming[0] is None and all(grad is None for grad in incoming):
            continue
        if cls:
            keys = (*inputs, *[None] * len(saved))
            saved = [traced(cls, v, key) if is_array(v) else v for v, key in zip(saved, keys, strict=False)]
        grad = incoming[0] if len(incoming) == 1 else tuple(incoming)
        if site or anomaly.open_blocks:
            parts = _checked(name, site, backward, grad, wanted, saved)
        else:
            parts = backward(grad, wanted, *saved)
        if not isinstance(parts, tuple | list):
            parts = (parts,)
        for key, is_wanted, part in zip(inputs, wanted, parts, strict=True):
            if is_wanted and part is not None:
                earlier = grads.get(key)
                grads[key] = (
                    part if earlier is None else earlier + part if cls else plumbing.add(earlier, part)
                )
    return grads


def _checked(
    name: str, site: str | None, backward: Any, grad: Any, wanted: Sequence[bool], saved: Any
) -> Any:
    with anomaly.watching(False):  # the kernel's own check would name the line that asked for the gradient
        parts = backward(grad, wanted, *saved)
    if site or anomaly.is_watching():
        pairs = zip(parts if isinstance(parts, tuple | list) else [parts], wanted, strict=True)
        anomaly.check(name, "gradient", [part for part, is_wanted in pairs if is_wanted], site)
    return parts


def _owned(grads: list[Any], sources: Sequence[Traced], seed: Any) -> list[Any]:
    """Each gradient in its source's dtype, and in memory that neither another nor the caller's `grad` has."""
    owners = {id(_owner(seed))}
    owned = []
    for grad, source in zip(grads, sources, strict=True):
        if grad is not None:
            dtype = source.data.dtype
            is_shared = id(_owner(grad)) in owners or (type(grad) is np.ndarray and not grad.flags.writeable)
            if is_shared or grad.dtype.type is not dtype.type:
                grad = plumbing.convert(grad, np.dtype(dtype.type))
            owners.add(id(_owner(grad)))
        owned.append(grad)
    return owned


def _owner(array: Any) -> Any:
    base = getattr(array, "base", None)
    return array if base is None else base
