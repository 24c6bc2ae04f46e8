"""One step of an optimiser, on any library's arrays: checked, clipped, and then taken whole."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import itemgetter
from typing import Any, NamedTuple

from ..core.dispatch import anomaly
from ..core.dispatch.arrays import device_name
from ..core.dispatch.batches import Batcher, Call, Extent, Launch, overwritten
from ..core.dispatch.plumbing import SQUARED_NORM
from ..core.spec import dtypes
from ..core.spec.buffers import HOST, is_broadcast, span
from ..core.spec.hints import Array
from ..core.spec.kernel import Kernel
from .options import MASTER, NORM_EPS
from .rule import Prepared, Rule
from .signals import uninterrupted

State = dict[str, Any]  # a param's count of steps under "step", and its arrays


class Item(NamedTuple):
    """A param that has a gradient."""

    owner: Any  # the param as its optimiser knows it
    state: State
    stream: int  # with the step's number, what its roundings are drawn from, so a resumed run repeats them
    # What the kernel reads: on this rank, for a param that is sharded.
    param: Array
    grad: Array
    arrays: State


Work = list[tuple[Prepared, list[Item]]]  # for each group of settings
Place = tuple[int, dtypes.DType]  # an array's device, and the dtype of arithmetic on it


def require_distinct(op: str, params: Sequence[object]) -> None:
    if len(set(params)) < len(params):
        raise ValueError(f"{op}: each param must be listed once, got one of them twice")


def _getter(keys: Sequence[str | None]) -> Callable[[State], tuple[Any, ...]]:
    """What gives the values of those keys, and None for None."""
    if len(keys) > 1 and all(keys):
        return itemgetter(*keys)
    return lambda state: tuple([key and state[key] for key in keys])


class Step(ABC):
    """A subclass adapts it to a library's arrays."""

    batcher: Callable[[Kernel], Batcher]

    def __init__(self, rule: Rule, keys: Mapping[str, str], is_scaled: bool = False) -> None:
        """`keys` renames state arrays. If the step `is_scaled`, even unclipped gradients have a `factor`."""
        self.rule, self.keys, self.is_scaled = rule, keys, is_scaled
        self._scales: dict[tuple[float | None, Place], Array] = {}

    @abstractmethod
    def label(self, item: Item) -> str: ...

    @abstractmethod
    def plain(self, item: Item) -> Item:
        """Refuses what no kernel can read, and converts the rest."""

    @abstractmethod
    def allocate(self, item: Item, keys: Sequence[str]) -> None:
        """Adds those arrays to the state."""

    @abstractmethod
    def place(self, array: Array) -> Place: ...

    @abstractmethod
    def empty(self, like: Array, shape: tuple[int, ...]) -> Array:
        """In the place of `like`."""

    @abstractmethod
    def copy(self, array: Array, like: Array) -> Array:
        """On the device of `like`."""

    @abstractmethod
    def total(self, sums: Array, item: Item) -> Array:
        """Their sum in float64, over all the ranks that have a shard of that param."""

    @abstractmethod
    def is_capturing(self, work: Work) -> bool: ...

    def sharding(self, item: Item) -> object:
        return None

    def on_device(self, array: Array) -> AbstractContextManager[Any]:
        return nullcontext()

    def factor(self, limit: float | None, norm: Array) -> Array:
        """What the gradients are multiplied by. include/updates.h skips the step if it is negative."""
        return (limit / (norm + NORM_EPS)).clip(None, 1)

    def finish(self, items: Sequence[Item]) -> None:
        for item in items:
            item.state["step"] += 1

    def take(self, work: Work) -> None:
        if self.is_capturing(work):
            self._require_replayable(work)
        is_watched = anomaly.is_watching()
        # A layout has a plan only once it has passed the checks, so they are needed only for a new one.
        launches = None if is_watched else self._launches(work, Batcher.prepare)
        if launches is None:
            work = self._checked(work)
            if is_watched:
                self._check_finite(work, "gradient", lambda item: [item.grad])
            launches = self._launches(work, Batcher.plan)
        if self._scales:
            self._fill_scales(work)
        uninterrupted(self._commit, launches, [item for _, items in work for item in items])
        if is_watched:
            self._check_finite(work, "result", lambda item: [item.param, *self.held(item).values()])

    def _commit(self, launches: Sequence[Launch], items: Sequence[Item]) -> None:
        for launch in launches:
            launch()
        self.finish(items)

    def _launches(self, work: Work, arrange: Callable[..., Launch | None]) -> list[Launch] | None:
        """Nothing runs yet. None if a param lacks state, or if `arrange` gives None."""
        calls: dict[Kernel, list[Call]] = {}
        self._scales.clear()
        for prepared, items in work:
            state_of = _getter([name and self.keys.get(name, name) for name in prepared.state])
            _, scalars, _, has_masters, rounds, limit = prepared
            add, is_scaled = calls.setdefault(prepared.update.kernel, []).append, limit or self.is_scaled
            for _, state, stream, param, grad, arrays in items:
                is_half = param.itemsize == 2
                try:
                    step = state["step"] + 1
                    held = state_of(arrays) + ((arrays[MASTER],) if is_half and has_masters else (None,))
                except KeyError:
                    return None
                scale = self._scale(limit, param) if is_scaled else None
                seed = (float(step), float(stream)) if is_half and rounds else (None, None)
                # As in `update_kernel`. Joining tuples is faster than unpacking them.
                operands = (param, grad) + held + (scale,) + seed + (None,)  # noqa: RUF005
                add((operands, scalars(step), (param,) + held))  # noqa: RUF005
        launches = [arrange(self.batcher(kernel), own) for kernel, own in calls.items()]
        return None if None in launches else [*filter(None, launches)]

    def _checked(self, work: Work) -> Work:
        require_distinct(self.rule.name, [item.owner for _, items in work for item in items])
        work = [(prepared, [self._check(prepared, item) for item in items]) for prepared, items in work]
        params = sorted(self._extent(item.param) for _, items in work for item in items)
        flags = iter(overwritten([self._extent(item.grad) for _, items in work for item in items], params))
        for _, items in work:  # a gradient may be a param, which the step could change before reading it
            items[:] = [i._replace(grad=self.copy(i.grad, i.grad)) if next(flags) else i for i in items]
        return work

    def _check(self, prepared: Prepared, item: Item) -> Item:
        op, what = self.rule.name, f"param {self.label(item)}"
        item = self.plain(item)
        written = {what: item.param} | {f"the state {key} of {what}": x for key, x in self.held(item).items()}
        _, device, _, shape, _ = self._describe(item.param)
        for name, array in (*written.items(), (f"the gradient of {what}", item.grad)):
            _, own_device, _, own_shape, strides = self._describe(array)
            if own_shape != shape:
                shapes = tuple(shape), tuple(own_shape)
                if name in written:
                    raise ValueError(f"{op}: {what} must keep its shape {shapes[1]}, got {shapes[0]}")
                raise ValueError(f"{op}: {name} must have shape {shapes[0]}, got {shapes[1]}")
            if own_device != device:
                raise ValueError(
                    f"{op}: {name} must be on {device_name(device)}, as that param is, "
                    f"got an array on {device_name(own_device)}"
                )
            if name in written and is_broadcast(shape, strides):
                raise ValueError(f"{op}: {name} must have memory for each element, got a broadcast array")
        self.allocate(item, self._missing(prepared, item))
        return item

    def held(self, item: Item) -> dict[str, Array]:
        """The state's arrays, without what a user may keep beside them."""
        keys = (self.keys.get(name, name) for name in self.rule.arrays)
        return {key: item.arrays[key] for key in keys if key in item.arrays}

    def _missing(self, prepared: Prepared, item: Item) -> list[str]:
        keys = (self.keys.get(name, name) for name in prepared.needs(item.param))
        return [key for key in keys if key not in item.state]

    def _describe(self, array: Array) -> Any:
        return self.batcher(SQUARED_NORM).launcher.describe(array)

    def _extent(self, array: Array) -> Extent:
        address, _, _, shape, strides = self._describe(array)
        low, high = span(shape, strides, array.itemsize)
        return address + low, address + high

    def _check_finite(self, work: Work, what: str, arrays: Callable[[Item], list[Array]]) -> None:
        to_numpy = self.batcher(SQUARED_NORM).launcher.to_numpy
        for item in (item for _, items in work for item in items):
            anomaly.check(self.rule.name, f"{what} of param {self.label(item)}", map(to_numpy, arrays(item)))

    def _require_replayable(self, work: Work) -> None:
        """A CUDA graph holds scalars by value, and would also replay the zeroing of new state."""
        op, pairs = self.rule.name, [(prepared, item) for prepared, items in work for item in items]
        if any(prepared.reads_step(item.param) for prepared, item in pairs):
            raise RuntimeError(
                f"{op}: a step cannot be captured in a CUDA graph, because every replay would repeat its "
                "step number, which the update or stochastic_rounding reads; call step() after the graph"
            )
        if any(self._missing(*pair) for pair in pairs):
            raise RuntimeError(
                f"{op}: a param's first step cannot be captured in a CUDA graph, because every replay "
                "would reset its state; take one step before the capture"
            )

    def _scale(self, limit: float | None, param: Array) -> Array:
        """The array that will hold that param's `factor`, once the gradients have passed their checks."""
        key = limit, self.place(param)
        if key not in self._scales:
            self._scales[key] = self.empty(param, ())
        return self._scales[key]

    def _fill_scales(self, work: Work) -> None:
        groups: dict[object, list[Item]] = {}
        for item in (item for prepared, items in work if prepared.max_grad_norm for item in items):
            groups.setdefault((self.place(item.param), self.sharding(item)), []).append(item)
        scales, assign = self._scales, self.batcher(SQUARED_NORM).launcher.assign
        home = scales[max(scales, key=lambda key: key[1][0] != HOST)]  # a GPU, if there is one
        with self.on_device(home):
            norm = sum(self.copy(self._squared_norm(group), home) for group in groups.values()) ** 0.5
            for (limit, _), scale in scales.items():
                assign(scale, self.copy(self.factor(limit, norm), scale))

    def _squared_norm(self, group: Sequence[Item]) -> Array:
        sums, batcher = self.empty(group[0].param, (len(group),)), self.batcher(SQUARED_NORM)
        calls: list[Call] = [((item.grad,), (), sums[index, ...]) for index, item in enumerate(group)]
        options = {"shape": (), "dtype": self.place(sums)[1]}
        (batcher.prepare(calls, **options) or batcher.plan(calls, **options))()
        return self.total(sums, group[0])
