"""Runs a kernel on tensors, without a copy, into results from PyTorch's allocator."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..arrays import Like
from ..dtypes import DType
from ..hints import Array, Shape
from ..job import Output, dense_strides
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

_MOST_PLANS = 512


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
    followers: dict["Launcher", "_Plan"]  # a count's: the plans of the losses that read it


class Launcher:
    """Checks and plans a call once for each layout of its operands."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = _Direct(kernel)
        self._plans: dict[tuple[Any, ...], _Plan] = {}

    def run(
        self, operands: Sequence[Any], params: tuple[float, ...], settings: Settings, wanted: Wanted = None
    ) -> list[Any]:
        """A tensor or None for each result. An operand is a tensor, a float, a `Like` or None."""
        plan = self._plan(operands, settings, wanted)
        arrays = self._views(plan, operands)
        if arrays is None:
            return self.run(self._in_memory(operands), params, settings, wanted)
        return self._into_new(plan, arrays, params)[0]

    def run_counted(
        self, counter: "Launcher", inputs: Sequence[Any], params: tuple[float, ...], settings: Settings
    ) -> tuple[Any, list[Any]]:
        """A loss's count, and its results. The two kernels share one look at the inputs."""
        first = counter._plan(inputs, settings, None)
        arrays = counter._views(first, inputs)
        if arrays is None:
            return self.run_counted(counter, counter._in_memory(inputs), params, settings)
        (count,), outs = counter._into_new(first, arrays, params)
        plan = first.followers.get(self)
        if plan is None:
            plan = first.followers[self] = self._plan((*inputs, count), settings, None)
        return count, self._into_new(plan, arrays + outs, params)[0]

    def update(self, operands: Sequence[Any], params: tuple[float, ...], written: Sequence[int]) -> None:
        """Runs an elementwise kernel whose results replace the operands in the slots `written`.

        The caller has passed each to `require_memory`, so that it can refuse before its first update.
        """
        device, kind, tensors, _, options, _ = self._plan(operands, (None, False, None, "none"), None)
        if kind != "meta":
            view = host_view if kind == "cpu" else device_view
            arrays = [
                view(operands[slot], shape, strides, dtype) for slot, shape, strides, dtype, _ in tensors
            ]
            self._launch(device, kind, arrays, params, [arrays[slot] for slot in written], options)

    def _views(self, plan: _Plan, operands: Sequence[Any]) -> list[Any] | None:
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
        return arrays

    def _in_memory(self, operands: Sequence[Any]) -> list[Any]:
        """The operands with their values in memory. PyTorch keeps some negatives as a flag."""
        real = list(operands)
        for slot, value in enumerate(operands):
            if type(value) not in NOT_TENSORS:
                tensor = with_zeros_in_memory(value)
                require_memory(self.kernel.op.name, self.kernel.reads[slot].name, tensor)
                real[slot] = tensor.resolve_neg()
        return real

    def _into_new(self, plan: _Plan, arrays: list[Any], params: Any) -> tuple[list[Any], list[Any]]:
        """Launches into new tensors. Gives them, and their views."""
        device, kind, _, buffers, options, _ = plan
        view = host_view if kind == "cpu" else device_view
        results: list[Any] = []
        outs: list[Any] = []
        for buffer in buffers:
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
        if kind != "meta":
            self._launch(device, kind, arrays, params, outs, options)
        return results, outs

    def _launch(
        self,
        device: torch.device,
        kind: str,
        arrays: list[Any],
        params: Any,
        outs: list[Any],
        options: Options,
    ) -> None:
        out = tuple(outs) if len(outs) > 1 else outs[0]
        if out is None:
            return
        if kind == "cpu":
            self.kernel.run(tuple(arrays), params, out, **options)
        else:
            with on_current_stream(self.kernel.op.name, device):
                self.kernel.run(tuple(arrays), params, out, **options)

    def _plan(self, operands: Sequence[Any], settings: Settings, wanted: Wanted) -> _Plan:
        parts: list[Any] = [settings, wanted]
        try:
            for value in operands:
                cls = type(value)
                if cls in NOT_TENSORS:
                    parts.append(value if cls is Like else cls)
                else:
                    parts.append((value.shape, value.stride(), value.dtype, value.device))
        except RuntimeError:  # a tensor that has no strides
            common_device(self.kernel, operands)
            raise
        key = tuple(parts)
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._make_plan(operands, kernel_options(self.kernel, settings, wanted))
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
        return _Plan(device, device.type, tensors, results, options, {})
