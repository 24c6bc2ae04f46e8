"""Keeps a backward from reading a saved value that has changed since the forward.

A write is refused where it can be seen: opkiln's own on any device, and NumPy's by the read-only flag. Any
other is found by the backward, from a fingerprint. A private array, whose memory only Tensors and tapes can
reach, needs no fingerprint until a Tensor hands it out.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from sys import getrefcount
from typing import Any, NoReturn

import numpy as np

from ..backends.cpu import native
from ..spec.hints import Array
from .arrays import aligned, device_of, is_cupy, namespace, overlap

SMALL_ON_HOST = 1 << 14  # up to so many bytes, a fingerprint costs less than noting that an array is private
_SMALL_ON_GPU = 1 << 18  # up to so many are copied instead, since reading a fingerprint waits for the GPU

# Both are keyed by the id of an allocation.
private: dict[int, object] = {}  # each value is a weak reference that removes its entry
_device_guards: "weakref.WeakValueDictionary[int, weakref.WeakSet[_DeviceGuard]]" = (
    weakref.WeakValueDictionary()
)

Differences = list[tuple[str, Array]]  # an op, and a number on a GPU that is 0 unless its value has changed


class _DeviceGuard:
    def __init__(self, saved: Sequence[Any], captured: Sequence[Any]) -> None:
        self.arrays = {id(value): value for value in (*saved, *captured) if is_cupy(value) and value.size}
        self._captured = set(map(id, captured))
        self._copies: dict[int, Array] = {}
        self._fingerprints: dict[int, Array] = {}
        self._groups = []  # they stay in `_device_guards` while any of their members lives
        for memory in {id(allocation(array)) for array in self.arrays.values()}:
            self._groups.append(_device_guards.setdefault(memory, weakref.WeakSet()))
            self._groups[-1].add(self)
            if memory not in private:
                self.protect(memory)

    def protect(self, memory: int) -> None:
        from ..backends.cuda import fingerprints

        for key, array in self.arrays.items():
            if id(allocation(array)) == memory:
                with array.device:  # a CUDA graph cannot wait, so under capture any size is copied
                    in_graph = namespace(array).cuda.get_current_stream().is_capturing()
                    if in_graph or (array.nbytes <= _SMALL_ON_GPU and key not in self._captured):
                        self._copies[key] = aligned(array).copy("K")
                    else:
                        self._fingerprints[key] = fingerprints.take(array)

    def checked(self, op: str, saved: Sequence[Any], differences: Differences) -> Sequence[Any]:
        from ..backends.cuda import fingerprints

        for key, before in self._fingerprints.items():
            differences.append((op, fingerprints.difference(self.arrays[key], before)))
        return [self._copies.get(id(value), value) for value in saved]


def hold(result: Array, saved: Sequence[Any], captured: Sequence[Any]) -> object:
    """An object that guards the arrays among these values, which are on the result's device, while it lives.

    The backward reaches those in `captured` by itself, so a copy of them would not help.
    """
    if type(result) is not np.ndarray and is_cupy(result):
        return _DeviceGuard(saved, captured)
    values = {id(value): value for value in (*saved, *captured)}.values() if captured else saved
    return (native.loaded or native.load()).hold(values, private)


def checked(op: str, guard: object, saved: Sequence[Any], differences: Differences) -> Sequence[Any]:
    """The saved values, for the backward to read now. The caller owes a call of `check_differences`."""
    if type(guard) is _DeviceGuard:
        return guard.checked(op, saved, differences)
    return saved if native.loaded.is_intact(guard) else _refuse(op)


def check_differences(differences: Differences) -> None:
    """Waits once for each GPU."""
    for device in {device_of(number) for _, number in differences}:
        ops, numbers = zip(*(pair for pair in differences if device_of(pair[1]) == device), strict=True)
        with numbers[0].device:
            for index in namespace(*numbers).concatenate(numbers).get().nonzero()[0]:
                _refuse(ops[index])


def _refuse(op: str) -> NoReturn:
    raise RuntimeError(
        f"gradient: a value that {op} saved for its backward has changed since the forward; "
        "give the op a copy, or take the gradient before writing to that memory"
    )


def note_private(array: Array) -> None:
    """Takes an array that its caller alone holds, and will hand only to Tensors and tapes."""
    on_host = isinstance(array, np.ndarray)
    qualifies = (array.nbytes > SMALL_ON_HOST and array.flags.owndata) if on_host else _owns_gpu_memory(array)
    if qualifies and (key := id(allocation(array))) not in private:
        private[key] = weakref.ref(array, partial(private.pop, key))


def _owns_gpu_memory(array: Array) -> bool:
    """Even with no `base`, a CuPy array may have another library's memory, or another array's pointer."""
    is_cupys = array.base is None and type(array.data.mem).__name__ in ("Memory", "PooledMemory")
    return is_cupys and getrefcount(array.data) == getrefcount(array.data.mem) == 2


def expose(array: Array) -> None:
    """Notes that code which may write to an array is about to get it."""
    memory = allocation(array)
    if private.pop(id(memory), None):
        for guard in _device_guards.get(id(memory), ()):
            guard.protect(id(memory))
        if isinstance(memory, np.ndarray) and native.loaded:
            native.loaded.expose(memory)


def allocation(array: Array) -> object:
    """The object that holds an array's memory."""
    if not isinstance(array, np.ndarray):
        return array.data.mem
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return array


def any_on_device() -> bool:
    return bool(_device_guards)


def may_be_saved(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return not array.flags.writeable or _is_saved(array)
    return id(allocation(array)) in _device_guards


def check_writable(op: str, name: str, array: Array) -> None:
    if _is_saved(array):
        raise ValueError(
            f"{op}: {name} holds a value that a tape has saved for its backward; "
            "take the gradient first, or drop the tape"
        )
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError(f"{op}: {name} must be writeable, got a read-only array")


def _is_saved(array: Array) -> bool:
    if not isinstance(array, np.ndarray):
        guards = _device_guards.get(id(allocation(array)), ())
        arrays = (saved for guard in guards for saved in guard.arrays.values())
        return any(device_of(saved) == device_of(array) and overlap(array, saved) for saved in arrays)
    near, read_only = native.loaded.saved_near(array) if native.loaded else [], not array.flags.writeable
    return any(overlap(array, saved) or (read_only and _base(array) is _base(saved)) for saved in near)


def _base(array: Array) -> Array:
    return array if array.base is None else array.base
