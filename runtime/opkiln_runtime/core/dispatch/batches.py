"""Many calls of one kernel that share launches, as an optimiser's do. Each has an `out` for every result.

All of them are looked at before any runs, so a failure leaves every array as it was. For buffers on the
host, launcher/batches.h does the steps of `prepare` in C++.
"""

from bisect import bisect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ..backends.cpu import native, structs
from ..backends.executable import Batch, Executable
from ..spec.buffers import HOST, span
from ..spec.description import OutputKind
from .arrays import is_unaligned
from .launcher import Launcher, Values
from .plan import Plan, overlaps

_MOST_PLANS = 1 << 16  # far more than the shapes of any model's params

Call = tuple[tuple[Any, ...], tuple[float, ...], Any]  # the operands, params and `out` of `Launcher.run`
Extent = tuple[int, int]  # an array's lowest address, and the one past its highest
Launch = Callable[[], None]


class _Member(NamedTuple):
    """A plan in a batch. launcher/batches.h reads the first four fields, of which three are the plan's."""

    native: bytes | None
    allocators: object
    packed_hazards: bytes
    packed_spans: bytes
    spans: list[Extent]  # of an update's param and gradient, from their addresses
    plan: Plan


class Batcher:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self._members: dict[object, _Member] = {}
        self._updated = [write.slot for write in launcher.kernel.writes if write.kind is OutputKind.UPDATE]
        self._prepare_on_host: Callable[..., Launch | None] | None = None

    def prepare(self, calls: list[Call], **options: Any) -> Launch | None:
        """What runs the calls, if `plan` has seen all their layouts and none overwrites another's operand."""
        if self._prepare_on_host and (launch := self._prepare_on_host(calls, **options)):
            return launch
        ready, params, grads = [], list[Extent](), list[Extent]()
        for call in calls:
            key, values = self._describe(call, options)
            member = self._members.get(key)
            if not (member and self.launcher.may_overwrite(member.plan.device)):
                return None
            if overlaps(member.plan.hazards, values):
                return None
            for extents, address, (low, high) in zip((params, grads), values, member.spans, strict=False):
                extents.append((address + low, address + high))
            ready.append((member.plan, values, call[1], self.launcher._complete(member.plan, values)))
        params.sort()
        if any(end > start for (_, end), (start, _) in pairwise(params)) or any(overwritten(grads, params)):
            return None
        return partial(self._launch, ready, calls)

    def plan(self, calls: list[Call], **options: Any) -> Launch:
        """What runs calls that have been checked: together if they can, and otherwise in turn."""
        launcher = self.launcher
        if len(self._members) > _MOST_PLANS:
            self._members.clear()
        for call in calls:
            (operands, _, out), key = call, self._describe(call, options)[0]
            if key is None or key in self._members or any(map(is_unaligned, operands)):
                continue
            outs = out if type(out) is tuple else (out,)
            whole_key = launcher._describe((*operands, *outs), options)[0]
            plan = launcher._plan(whole_key, operands, outs, options)
            layouts = launcher.outline(operands[:2])[0] if self._updated else []
            spans = [span(each.shape, each.strides, each.dtype.itemsize) for each in layouts if each.bytes]
            member = _Member(*plan[:3], structs.pack(*spans), spans, plan)
            self._members[key] = self._members[whole_key] = member
            if plan.device == HOST and not self._prepare_on_host:
                parts = self._members, None, launcher.native_reader, launcher.no_outs
                self._prepare_on_host = native.load().bind_many(parts)

        def run_in_turn() -> None:
            for call in calls:
                launcher.run(*call, **options)

        return self.prepare(calls, **options) or run_in_turn

    def _describe(self, call: Call, options: dict[str, Any]) -> tuple[object, Values]:
        """An update writes to its own operands, so those are described only once."""
        operands, _, out = call
        key, values = self.launcher._describe(operands if self._updated else (*operands, out), options)
        return key, values + [values[slot] for slot in self._updated if key]

    def _launch(self, ready: Sequence[tuple[Plan, Values, tuple[float, ...], Any]], _owners: object) -> None:
        """`ready` holds each call's workspace, and `_owners` its arrays, until the kernels are queued."""
        batches: dict[tuple[Batch, tuple[float, ...]], list[tuple[Executable, Values]]] = {}
        for plan, values, params, _ in ready:
            if batch := plan.executable.batch:
                batches.setdefault((batch, params), []).append((plan.executable, values))
            else:
                plan.executable.run(values, params, self.launcher.stream(plan.device))
        for (batch, params), members in batches.items():
            batch.run(members, params, self.launcher.stream(batch.device))


def overwritten(reads: Sequence[Extent], writes: Sequence[Extent]) -> list[bool]:
    """Whether each read overlaps any of the writes, which are sorted."""
    reach = [0, *accumulate((high for _, high in writes), max)]
    return [reach[bisect(writes, (high,))] > low for low, high in reads]
