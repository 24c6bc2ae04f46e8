"""Runs a kernel on CuPy arrays, and gives calls that were planned before a short cut."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .. import anomaly, guards
from ..arrays import Like, extent, is_cupy
from ..cpu import native
from ..job import keep_plan
from . import devices
from .alignment import aligned, assign, is_unaligned
from .plans import Plan

if TYPE_CHECKING:
    from ..kernel import Kernel

_NUMBERS = frozenset((float, int))

# Two places among a call's operands and `out` arrays, the open range of the distance between their
# addresses in which they overlap, and whether they are the same elements at a distance of 0.
_Hazard = tuple[int, int, int, int, bool]


def launch(
    kernel: Kernel,
    device: int,
    operands: tuple[Any, ...],
    params: tuple[float, ...],
    outs: tuple[Any, ...],
    options: Mapping[str, Any],
) -> tuple[Any, ...]:
    """Runs a kernel on plain arguments. Gives a result or None for each of `outs`."""
    ndarray = devices.load_cupy().ndarray
    given = outs if any(array is not None for array in outs) else ()
    # A subclass is planned as the array that it is, but takes no short cut.
    arrays = [value.view(type=ndarray) if is_cupy(value) else value for value in (*operands, *given)]
    key, values = _read(arrays, options, ndarray)
    entry = kernel.plans.get(key)
    if entry is None:
        if any(map(is_unaligned, arrays)):
            return _launch_on_copies(kernel, device, operands, params, outs, options)
        misaligned = {slot for slot, value in enumerate(arrays) if is_cupy(value) and value.data.ptr % 16}
        job = kernel.job(operands, outs, options)
        plan = Plan(job, kernel.reads, device, misaligned)
        presets = [(slot, plan.presets[slot]) for slot, value in enumerate(operands) if value is None]
        entry = plan, presets, _hazards(arrays, len(operands), job.allows_in_place)
        keep_plan(kernel.plans, key, entry)
        _open_short_cut(kernel, ndarray)
    plan, presets, _ = entry
    for slot, number in presets:
        values[slot] = number
    return tuple(plan.execute(values[: len(operands)], params, outs))


def _launch_on_copies(
    kernel: Kernel,
    device: int,
    operands: tuple[Any, ...],
    params: tuple[float, ...],
    outs: tuple[Any, ...],
    options: Mapping[str, Any],
) -> tuple[Any, ...]:
    """Only the copies get a plan. Its key has strides and addresses' low bits, so it serves no others."""
    direct = tuple(None if is_unaligned(out) else out for out in outs)
    results = launch(kernel, device, tuple(map(aligned, operands)), params, direct, options)
    for out, result in zip(outs, results, strict=True):
        if out is not None and out is not result:
            assign(out, result)
    return tuple(result if out is None else out for out, result in zip(outs, results, strict=True))


def _read(arguments: Sequence[Any], options: Mapping[str, Any], ndarray: type[Any]) -> tuple[Any, list[Any]]:
    """A call's key, which is None unless it is in its plainest form, and its addresses and numbers."""
    key: list[Any] = [*options.items(), *map(type, options.values())] if options else []
    values: list[Any] = []
    for value in arguments:
        kind = type(value)
        if kind is ndarray:
            data = value.data
            address = data.ptr
            key += value.shape, value.strides, value.dtype, data.device_id, address & 15
            values.append(address)
        elif value is None or kind is Like:
            key.append(value)
            values.append(0)
        elif kind is float or (kind is int and abs(value) < 1 << 63):
            key.append(float)
            values.append(value)
        else:
            return None, values
    return tuple(key), values


def _hazards(arrays: Sequence[Any], operands: int, in_place: bool) -> list[_Hazard]:
    """Each way in which an `out` array could overlap another argument."""
    reaches = {
        place: [end - array.data.ptr for end in extent(array)]
        for place, array in enumerate(arrays)
        if is_cupy(array) and array.size
    }
    layouts = {p: (arrays[p].shape, arrays[p].strides, arrays[p].itemsize) for p in reaches}
    return [
        (
            out,
            other,
            start - high,
            end - low,
            in_place and other < operands and layouts[out] == layouts[other],
        )
        for out, (low, high) in reaches.items()
        for other, (start, end) in reaches.items()
        if other < out >= operands
    ]


def _open_short_cut(kernel: Kernel, ndarray: type[Any]) -> None:
    """The CPU's short cut stays in front: it is C, and turns a CuPy array away at a glance."""
    if kernel.general == kernel.check_and_run:
        kernel.general = _short_cut(kernel, ndarray)
        loaded = native.loaded
        kernel.run = loaded.bind((kernel.plans, kernel.general)) if loaded else kernel.general


def _short_cut(kernel: Kernel, ndarray: type[Any]) -> Callable[..., Any]:
    plans, check_and_run, single = kernel.plans, kernel.check_and_run, kernel.writes == 1
    no_outs = (None,) * kernel.writes

    def run(operands: Sequence[Any], params: Sequence[Any], out: Any, **options: Any) -> Any:
        outs = no_outs if out is None else (out,) if single else out
        if anomaly.open_blocks or (out is not None and (type(outs) is not tuple or guards.any_on_device())):
            return check_and_run(operands, params, out, **options)
        key, values = _read(operands if out is None else (*operands, *outs), options, ndarray)
        try:
            plan, presets, hazards = plans[key]
            numbers = [float(param) for param in params if type(param) in _NUMBERS] if params else params
        except (KeyError, TypeError, OverflowError):  # not planned yet, or not plain
            plan = None
        if plan is None or len(numbers) != len(params) or not outs:
            return check_and_run(operands, params, out, **options)
        if out is not None:
            for place, other, low, high, may_coincide in hazards:
                apart = values[place] - values[other]
                if low < apart < high and (apart or not may_coincide):
                    return check_and_run(operands, params, out, **options)
            del values[len(operands) :]
        for slot, number in presets:
            values[slot] = number
        results = plan.execute(values, numbers, outs)
        return results[0] if single else tuple(results)

    return run
