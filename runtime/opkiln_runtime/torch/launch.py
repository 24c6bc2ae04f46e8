"""Runs a kernel on tensors, without a copy, into results from PyTorch's allocator."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..arrays import Like
from ..cpu import kept_plan
from ..dtypes import DType
from ..hints import Array, Shape
from ..job import Output, dense_strides, keep_plan
from ..kernel import Kernel, Options
from ..shapes import Space
from .layout import NOT_TENSORS, Settings, Wanted, common_device, kernel_options, result_layouts, to_numpy
from .memory import (
    HUGE_PAGE,
    ask_for_huge_pages,
    device_view,
    host_view,
    on_current_stream,
    reach_of,
    require_memory,
    with_zeros_in_memory,
)
from .shortcut import Shortcut


class _Direct(Kernel):
    """A kernel that writes straight into `out` even where an index may be bad: nobody sees it if so."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel.op, kernel.entry, kernel.reads, kernel.writes)
        self._kernel, self.divides_sums, self.what = kernel, kernel.divides_sums, kernel.what

    def outputs(self, space: Space, operands: Sequence[Any], options: Options) -> list[Output | None]:
        return self._kernel.outputs(space, operands, options)

    def visible(self, results: Sequence[Array]) -> Sequence[Array]:
        return self._kernel.visible(results)

    def _can_write_directly(self, array: Array | None, operands: Sequence[Any], in_place: bool) -> bool:
        has_index = any(role.kind == "index" for role in self.reads)
        return array is not None if has_index else super()._can_write_directly(array, operands, in_place)


class _Buffer(NamedTuple):
    """A tensor's layout, in PyTorch's terms and in NumPy's."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    byte_strides: Shape
    array_dtype: DType
    is_large: bool

    @classmethod
    def of(cls, shape: Shape, strides: Shape, dtype: torch.dtype) -> "_Buffer":
        size = dtype.itemsize
        is_large = math.prod(shape) * size >= 2 * HUGE_PAGE
        return cls(
            shape, strides, dtype, tuple(stride * size for stride in strides), to_numpy(dtype), is_large
        )


class _Plan(NamedTuple):
    device: torch.device
    kind: str  # of the device
    # Each tensor's slot, the layout of its view, and how many elements it spans.
    operands: list[tuple[int, Shape, Shape, DType, int]]
    results: list[_Buffer | None]
    options: dict[str, Any]
    takes_short_cut: bool  # a large result gains nothing from it, and needs its huge pages


def _as_out(views: Sequence[Any]) -> Any:
    return tuple(views) if len(views) > 1 else views[0]


class Launcher:
    """Checks and plans a call once for each layout of its operands."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = _Direct(kernel)
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self._shortcut: Shortcut | None = None
        self.run: Callable[..., list[Any]] = self._plan_and_run

    def _plan_and_run(
        self, operands: Sequence[Any], params: tuple[float, ...], settings: Settings, wanted: Wanted = None
    ) -> list[Any]:
        """A tensor or None for each result. An operand is a tensor, a float, a `Like` or None."""
        plan = self._plan(operands, settings, wanted)
        arrays = self._views(plan, operands)
        if arrays is None:
            return self._plan_and_run(self._in_memory(operands), params, settings, wanted)
        results, out = self._allocate(plan)
        self._launch(plan, arrays, params, out)
        if plan.takes_short_cut and (steps := kept_plan(self.kernel, arrays, out, plan.options)):
            self._shortcut = self._shortcut or Shortcut(self._plan_and_run)
            self._shortcut.learn(operands, settings, wanted, steps, results)
            self.run = self._shortcut.run
        return results

    def update(self, operands: Sequence[Any], params: tuple[float, ...], written: Sequence[int]) -> None:
        """Runs an elementwise kernel whose results replace the operands in the slots `written`.

        The caller has passed each to `require_memory`, so that it can refuse before its first update.
        """
        plan = self._plan(operands, (None, False, None, "none"), None)
        if plan.kind != "meta":
            view = host_view if plan.kind == "cpu" else device_view
            arrays = [
                view(operands[slot], shape, steps, dtype) for slot, shape, steps, dtype, _ in plan.operands
            ]
            self._launch(plan, tuple(arrays), params, _as_out([arrays[slot] for slot in written]))

    def _views(self, plan: _Plan, operands: Sequence[Any]) -> tuple[Any, ...] | None:
        """The operands with arrays for tensors, or None if the values of one are not in its memory."""
        arrays = list(operands)
        if plan.kind != "meta":
            view = host_view if plan.kind == "cpu" else device_view
            for slot, shape, byte_strides, dtype, reach in plan.operands:
                tensor = arrays[slot]
                if reach and (
                    tensor.is_neg()
                    or tensor._is_zerotensor()
                    or not tensor.data_ptr()
                    or (tensor.storage_offset() + reach) * dtype.itemsize > tensor.untyped_storage().nbytes()
                ):
                    return None
                arrays[slot] = view(tensor, shape, byte_strides, dtype)
        return tuple(arrays)

    def _in_memory(self, operands: Sequence[Any]) -> list[Any]:
        """The operands with their values in memory. PyTorch keeps some negatives as a flag."""
        real = list(operands)
        for slot, value in enumerate(operands):
            if type(value) not in NOT_TENSORS:
                tensor = with_zeros_in_memory(value)
                require_memory(self.kernel.op.name, self.kernel.reads[slot].name, tensor)
                real[slot] = tensor.resolve_neg()
        return real

    def _allocate(self, plan: _Plan) -> tuple[list[Any], Any]:
        """New tensors for the results, and their views as a kernel's `out`."""
        device, kind = plan.device, plan.kind
        view = host_view if kind == "cpu" else device_view
        results: list[Any] = []
        outs: list[Any] = []
        for buffer in plan.results:
            result = out = None
            if buffer is not None:
                shape, strides, dtype, byte_strides, array_dtype, is_large = buffer
                result = torch.empty_strided(shape, strides, dtype=dtype, device=device)
                if kind != "meta":
                    out = view(result, shape, byte_strides, array_dtype)
                if is_large and kind == "cpu":
                    ask_for_huge_pages(result)
            results.append(result)
            outs.append(out)
        return results, _as_out(outs)

    def _launch(self, plan: _Plan, arrays: tuple[Any, ...], params: tuple[float, ...], out: Any) -> None:
        if out is None or plan.kind == "meta":
            return
        if plan.kind == "cpu":
            self.kernel.run(arrays, params, out, **plan.options)
        else:
            with on_current_stream(self.kernel.op.name, plan.device):
                self.kernel.run(arrays, params, out, **plan.options)

    def _plan(self, operands: Sequence[Any], settings: Settings, wanted: Wanted) -> _Plan:
        parts: list[Any] = [settings, wanted]
        try:
            for value in operands:
                cls = type(value)
                if cls in NOT_TENSORS:
                    parts.append(value if cls is Like else cls)
                else:
                    parts.append((value.shape, value.stride(), value.dtype, value.device, value.layout))
        except RuntimeError:  # a tensor that has no strides
            common_device(self.kernel, operands)
            raise
        key = tuple(parts)
        plan = self._plans.get(key)
        if plan is None:
            plan = self._make_plan(operands, kernel_options(self.kernel, settings, wanted))
            keep_plan(self._plans, key, plan)
        return plan

    def _make_plan(self, operands: Sequence[Any], options: dict[str, Any]) -> _Plan:
        device = common_device(self.kernel, operands)
        results = [
            layout and _Buffer.of(layout.shape, dense_strides(layout.shape, 1, layout.order), layout.dtype)
            for layout in result_layouts(self.kernel, operands, options)
        ]
        tensors = []
        for slot, value in enumerate(operands):
            if type(value) not in NOT_TENSORS:
                buffer = _Buffer.of(tuple(value.shape), value.stride(), value.dtype)
                reach = reach_of(buffer.shape, buffer.strides)
                tensors.append((slot, buffer.shape, buffer.byte_strides, buffer.array_dtype, reach))
        is_small = not any(result and result.is_large for result in results)
        return _Plan(device, device.type, tensors, results, options, is_small and device.type == "cpu")
