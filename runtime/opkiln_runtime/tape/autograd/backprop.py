"""Runs a tape's records backwards.

For a small op this code takes longer than the kernels do, so it prefers plain loops and tuples.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.dispatch import anomaly, guards, plumbing
from ...core.dispatch.arguments import plain_operand
from ...core.dispatch.arrays import common_device, full, is_array
from ...core.spec import dtypes
from ...core.spec.buffers import ShapeDtype
from ...core.spec.description import InputSpec, kind_of
from ...core.spec.hints import Array, Operand, Wanted
from .traced import Traced, data_of, traced

Grads = dict[object, Any]  # by key
Keys = tuple[object | None, ...]


class Record(NamedTuple):
    """One call of an op."""

    name: str
    inputs: Keys
    outputs: Keys
    # `backward(grad, wanted, *saved)` gives a gradient for each input, or the bare gradient of an only input.
    # It gets arrays, or Tensors while another tape is recording. With several outputs `grad` is a tuple.
    backward: Callable[..., Any]
    saved: Sequence[Any]  # in the order of the inputs, and then anything else
    guard: object  # keeps the saved values from being overwritten
    site: str | None  # the user's line, under `detect_anomaly`


Path = list[tuple[Record, tuple[bool, ...]]]


class IndexedGrad(NamedTuple):
    """A gradient that is zero outside an index. Scattering many at once keeps a loop over rows linear."""

    values: Any
    index_parts: tuple[Any, ...]
    whole_size: int
    scatter: Callable[[Sequence["IndexedGrad"]], Any]  # the sum of such pieces, in new memory


class _Pending(list[IndexedGrad]):
    """The pieces of one value's gradient that are not yet added to it."""

    size = 0


def seed(target: object, grad: Operand) -> Array:
    """The array that the backward starts from."""
    if not isinstance(target, Traced):
        raise TypeError(f"gradient: target must be a Tensor, got {kind_of(target)}")
    data, grad = target._data, grad._data if isinstance(grad, Traced) else grad
    if grad is None:
        if data.size != 1:
            raise ValueError(f"gradient: a target of shape {data.shape} needs grad, an array of that shape")
        if type(data) is np.ndarray:
            return np.array(1, data.dtype, ndmin=data.ndim)
        return full(data, data.shape, 1, data.dtype)
    if type(grad) is np.ndarray is type(data) and grad.dtype is data.dtype and grad.shape == data.shape:
        return grad
    start = plain_operand("gradient", InputSpec("grad"), grad, on_gpu=not isinstance(data, np.ndarray))
    common_device("gradient", [("target", data), ("grad", start)])
    if getattr(start, "shape", ()) != data.shape:
        raise ValueError(
            f"gradient: grad must have the target's shape {data.shape}, got {getattr(start, 'shape', ())}"
        )
    if not is_array(start):
        return full(data, (), start, dtypes.arithmetic(data.dtype))
    return start if dtypes.is_float(start.dtype) else plumbing.convert(start, dtypes.arithmetic(data.dtype))


def path(records: Iterable[Record], sources: set[object]) -> Path:
    """The records that depend on a source, each with a flag for each input that does."""
    dependent, found = sources.copy(), []
    for entry in records:
        inputs = entry[1]
        wanted = (inputs[0] in dependent,) if len(inputs) == 1 else tuple(map(dependent.__contains__, inputs))
        if True in wanted:
            dependent.update(entry[2])
            found.append((entry, wanted))
    return found


def run(path: Path, grads: Grads, sources: set[object], cls: type[Traced] | None) -> None:
    """Consumes the path, and leaves the sources' gradients in `grads`. With `cls`, it runs on Tensors."""
    pending: dict[object, _Pending] = {}
    differences: guards.Differences = []
    while path:
        (name, inputs, outputs, backward, saved, guard, site), wanted = path.pop()
        if pending:
            for key in outputs:
                if key in pending:
                    _add_pieces(grads, key, pending.pop(key))
        if len(outputs) == 1:
            key = outputs[0]
            grad = grads.get(key) if key in sources else grads.pop(key, None)
            if grad is None:
                continue
        elif grads.keys().isdisjoint(outputs):
            continue
        else:
            grad = tuple(map(grads.get, outputs))
            for key in {*outputs} - sources:
                grads.pop(key, None)
        if guard:
            saved, guard = guards.checked(name, guard, saved, differences), None  # which releases it
        if cls:
            saved = _with_history(cls, saved, inputs)
        if site or anomaly.open_blocks:
            parts = _checked(name, site, backward, grad, wanted, saved)
        else:
            parts = backward(grad, wanted, *saved)
        if type(parts) is not tuple and type(parts) is not list:
            parts = (parts,)
        for slot, part in enumerate(parts):
            if part is not None and wanted[slot]:
                key = inputs[slot]
                if type(part) is IndexedGrad:
                    pieces = pending.setdefault(key, _Pending())
                    pieces.append(part)
                    pieces.size += part.values.size
                    if pieces.size >= part.whole_size:  # bounds the pieces' memory
                        _add_pieces(grads, key, pending.pop(key))
                elif key in grads:
                    grads[key] = grads[key] + part if cls else plumbing.add(grads[key], part)
                else:
                    grads[key] = part
    while pending:
        _add_pieces(grads, *pending.popitem())
    if differences:
        guards.check_differences(differences)


def _add_pieces(grads: Grads, key: object, pieces: Sequence[IndexedGrad]) -> None:
    total = pieces[0].scatter(pieces)
    grads[key] = add(grads[key], total, overwrite=True) if key in grads else total


def add(a: Any, b: Any, overwrite: bool = False) -> Any:
    """The sum of two gradients, which are both arrays or both Tensors."""
    return a + b if isinstance(a, Traced) else plumbing.add(a, b, overwrite)


def _with_history(cls: type[Traced], saved: Sequence[Any], inputs: Keys) -> list[Any]:
    values = [*saved]
    for slot, value in enumerate(values):
        kind = type(value)
        if kind is np.ndarray or (kind is not ShapeDtype and is_array(value)):
            values[slot] = traced(cls, value, inputs[slot] if slot < len(inputs) else None)
    return values


def _checked(
    name: str, site: str | None, backward: Callable[..., Any], grad: Any, wanted: Wanted, saved: Sequence[Any]
) -> Any:
    # The kernel's own check would report the line of `gradient`, not that of the forward call.
    parts = anomaly.unwatched(backward, grad, wanted, *saved)
    if site or anomaly.is_watching():
        pairs = zip(parts if isinstance(parts, tuple | list) else [parts], wanted, strict=True)
        values = [part.values if type(part) is IndexedGrad else part for part, flag in pairs if flag]
        anomaly.check(name, "gradient", map(data_of, values), site)
    return parts


def as_tensors(
    cls: type[Traced], found: Grads, sources: Sequence[Traced], given: Sequence[Array]
) -> list[Any]:
    """Each source's gradient in its dtype, copied if it shares memory with another or with one `given`."""
    owners = {id(array if array.base is None else array.base) for array in given} if given else set()
    tensors = []
    for source in sources:
        grad: Any = found.get(source._key)
        if grad is not None:
            grad = grad if isinstance(grad, Traced) else traced(cls, grad)
            array, dtype = grad._data, source._data.dtype
            owner = id(array if array.base is None else array.base)
            is_broadcast = array.base is not None and 0 in array.strides
            if owner in owners or is_broadcast or array.dtype.type is not dtype.type:
                grad = grad.astype(dtype)
            owners.add(owner)
        tensors.append(grad)
    return tensors
