"""An optimiser's params, each with its state, and the checks that run before a step changes anything."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from ..core.dispatch import plumbing
from ..core.dispatch.arguments import plain_operand
from ..core.dispatch.arrays import common_device, device_context, device_of, extent, full, is_array, overlap
from ..core.dispatch.guards import check_writable
from ..core.spec import dtypes
from ..core.spec.buffers import is_broadcast
from ..core.spec.description import InputSpec, kind_of
from ..core.spec.hints import Array, Tree
from ..tape.autograd import trees
from ..tape.autograd.traced import data_of
from .rule import Prepared


class Slot:
    """One param with its state. `op` is the optimiser's name, for errors."""

    def __init__(self, op: str, index: int, path: trees.Path, param: Any) -> None:
        self.op, self.index, self.path, self.label = op, index, path, _label(path)
        self.param = param
        self.step = 0
        data = self.data
        self._check_param(data)
        self.shape = data.shape
        self.on_host: Array = data if type(data) is np.ndarray and data.base is None else None
        self.state: dict[str, Array] = {}

    @property
    def data(self) -> Array:
        """Read anew each time, because a Tensor's `data` may have been replaced."""
        return data_of(self.param)

    def allocate(self, prepared: Prepared) -> None:
        """Adds the state that the settings need and the slot lacks."""
        data = data_of(self.param)
        for name in prepared.state(data):
            if name not in self.state:
                self.state[name] = full(data, self.shape, 0, dtypes.arithmetic(data.dtype))
                if name not in prepared.update.state:  # the master weights
                    plumbing.convert(data, dtypes.FLOAT32, self.state[name])

    def validate(self, grad: Any) -> Array:
        """The gradient as the kernel takes it. Once this returns, the kernel has nothing left to refuse."""
        op, what, data, grad = self.op, f"param {self.label}", self.data, data_of(grad)
        self._check_param(data)
        if data.shape != self.shape:
            raise ValueError(f"{op}: {what} must keep its shape {self.shape}, got {data.shape}")
        if not (type(grad) is type(data) and grad.dtype == data.dtype):
            grad = plain_operand(op, InputSpec(f"the gradient of {what}"), grad)
        if (shape := getattr(grad, "shape", ())) != self.shape:
            raise ValueError(f"{op}: the gradient of {what} must have shape {self.shape}, got {shape}")
        state = next(iter(self.state.values()), data)
        if not type(data) is type(grad) is type(state) is np.ndarray:
            common_device(op, [(what, data), ("its gradient", grad), ("its state", state)])
        check_writable(op, what, data)
        return grad

    def _check_param(self, data: Any) -> None:
        if not (is_array(data) and dtypes.is_float(data.dtype) and data.dtype.isnative):
            got = f"dtype {data.dtype}" if is_array(data) else kind_of(data)
            raise TypeError(
                f"{self.op}: param {self.label} must be an array or Tensor of {dtypes.FLOAT_NAMES}, got {got}"
            )
        if type(data) is not np.ndarray and isinstance(data, np.ndarray):
            plain_operand(self.op, InputSpec(f"param {self.label}"), data)  # refuses what a kernel would
        if is_broadcast(data.shape, data.strides):
            raise ValueError(
                f"{self.op}: param {self.label} must have memory for each element, got a broadcast array"
            )


def make_slots(op: str, params: Tree) -> tuple[list[Slot], set[trees.Path]]:
    """A slot for each param, and the paths that hold None, such as a layer's absent bias."""
    leaves = dict(trees.items(trees.listed(params)))
    present = ((path, param) for path, param in leaves.items() if param is not None)
    slots = [Slot(op, index, *pair) for index, pair in enumerate(present)]
    if not slots:
        raise ValueError(f"{op}: params must hold at least one array or Tensor, got none")
    if len({slot.label for slot in slots}) < len(slots):
        raise ValueError(f"{op}: the params' keys must differ once they are joined with dots")
    _check_disjoint(slots)
    return slots, {path for path, param in leaves.items() if param is None}


def _check_disjoint(slots: Sequence[Slot]) -> None:
    # In the order of their addresses, a param can overlap only those that have not yet ended.
    unfinished: list[tuple[tuple[int, int], Slot]] = []
    for slot in sorted(slots, key=lambda slot: (device_of(slot.data), extent(slot.data))):
        device, (low, high) = device_of(slot.data), extent(slot.data)
        unfinished = [(end, other) for end, other in unfinished if end > (device, low)]
        for _, other in unfinished:
            if overlap(slot.data, other.data):
                raise ValueError(
                    f"{slot.op}: params {other.label} and {slot.label} share memory; list a shared param once"
                )
        unfinished.append(((device, high), slot))


def match(op: str, slots: Sequence[Slot], absent: Set[trees.Path], grads: Tree) -> list[Any]:
    """A gradient or None for each slot, from a tree with the params' structure or from a flat list."""
    if type(grads) is list and len(grads) == len(slots) and trees.are_leaves(grads):
        return grads
    grads = trees.listed(grads)
    given = dict(trees.items(grads))
    is_flat = not isinstance(grads, Mapping) and all(len(path) <= 1 for path in given)
    if is_flat and len(given) == len(slots):
        return list(given.values())
    paths = dict.fromkeys(slot.path for slot in slots)
    missing = [path for path in paths if path not in given]
    extra = [path for path in given if path not in paths and (path not in absent or given[path] is not None)]
    if not (missing or extra):
        return [given[path] for path in paths]
    if not is_flat:
        problem = f"lacks {_label(missing[0])}" if missing else f"has an extra {_label(extra[0])}"
        raise ValueError(f"{op}: grads must have the params' structure, but {problem}")
    raise ValueError(f"{op}: grads must have {len(slots)} entries, one for each param, got {len(given)}")


Work = list[tuple[Slot, Array, Array]]  # each slot that has a gradient: the slot, its param, its gradient


def validate(slots: Sequence[Slot], grads: Sequence[Any]) -> Work:
    valid = {slot: slot.validate(grad) for slot, grad in zip(slots, grads, strict=True) if grad is not None}
    params = [slot.data for slot in valid]
    return list(zip(valid, params, _unaliased(params, [*valid.values()]), strict=True))


def fast_validate(slots: Sequence[Slot], grads: Sequence[Any]) -> Work | None:
    """The usual case, at a fraction of the cost of `validate`: NumPy params that own their memory.

    Such a param is read-only while any part of it is saved, and only a view of it can overlap it.
    """
    work, params, owners = [], set(), set()
    for slot, grad in zip(slots, grads, strict=True):
        param, grad = data_of(slot.param), data_of(grad)
        if not (param is slot.on_host and type(grad) is np.ndarray and param.flags.writeable):
            return None
        owner = grad if grad.base is None else grad.base
        if not (grad.dtype is param.dtype and grad.shape == param.shape == slot.shape):
            return None
        if type(owner) is not np.ndarray or owner.base is not None:
            return None
        params.add(id(param))
        owners.add(id(owner))
        work.append((slot, param, grad))
    return work if params.isdisjoint(owners) else None


def _unaliased(params: Sequence[Array], grads: Sequence[Any]) -> list[Any]:
    """The gradients, with a copy for each that a step would overwrite before reading it."""
    owners = {None, *map(_owner, params)}  # None: another library's memory, which may alias anything
    is_foreign = any(_owner(param) is None for param in params)
    if not is_foreign and not any(_owner(grad) in owners for grad in grads if is_array(grad)):
        return list(grads)
    lows, highs = np.array(list(map(extent, params)), np.uint64).T

    def is_a_param(grad: Array) -> bool:
        low, high = extent(grad)
        near = [params[index] for index in np.flatnonzero((lows < high) & (low < highs)).tolist()]
        return any(device_of(param) == device_of(grad) and overlap(param, grad) for param in near)

    return [_copy(grad) if is_array(grad) and is_a_param(grad) else grad for grad in grads]


def _owner(array: Array) -> int | None:
    """The identity of the array that owns this one's memory, if an array does."""
    while is_array(array.base):
        array = array.base
    return id(array) if array.base is None else None


def _copy(array: Array) -> Array:
    with device_context(array):
        return array.copy()


def _label(path: trees.Path) -> str:
    return ".".join(map(str, path)) or "0"
