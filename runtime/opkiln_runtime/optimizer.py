"""What every generated optimiser shares: its params, its state and the checks around a step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from . import dtypes, trees
from .arguments import plain_operand
from .arrays import common_device, device_of, extent, full, is_array, overlap, to_device, to_host
from .description import Choices, Entry, Input, Op, Result, as_number, kind_of
from .guards import check_writable
from .hints import Array, Tree
from .job import Output
from .kernel import Kernel, Options
from .shapes import Space
from .traced import data_of

FORMAT_VERSION = 1  # of `state_dict`

Scalars = Callable[..., Sequence[Any]]


class Update(Kernel):
    """Reads a param, its gradient and its state, and writes the param and the state."""

    def __init__(self, name: str, file: str, state: Sequence[str], entry: Entry, scalars: int) -> None:
        reads = [Input("the param"), *(Input(item, "state") for item in ("the gradient", *state))]
        op = Op(name, file, reads, [Result("p")], [f"scalar {place}" for place in range(scalars)])
        super().__init__(op, entry, reads, 1 + len(state))

    def outputs(self, space: Space, operands: Sequence[Any], options: Options) -> list[Output | None]:
        return [Output(space.whole, array.dtype) for array in (operands[0], *operands[2:])]


class Rule:
    """An optimiser as its generated module describes it."""

    def __init__(
        self,
        name: str,
        file: str,
        state: Sequence[str],
        numbers: Sequence[str],
        limits: Mapping[str, Callable[[Any], None]],
        switches: Sequence[str],
        variants: Mapping[Any, tuple[Entry, int, Scalars]],
    ) -> None:
        self.name, self.state, self.numbers, self.limits, self.switches = (
            name,
            state,
            numbers,
            limits,
            switches,
        )
        kernels = {
            key: (Update(name, file, state, entry, count), f) for key, (entry, count, f) in variants.items()
        }
        self.variants = Choices(name, switches, kernels)

    def prepare(self, settings: Mapping[str, Any]) -> tuple[Update, Callable[[int], tuple[float, ...]]]:
        """Checks the settings. Gives the kernel, and its params as a function of the step's number."""
        numbers = [np.float64(as_number(self.name, name, settings[name])) for name in self.numbers]
        for name, check in self.limits.items():
            check(settings[name])
        choices = tuple(settings[name] for name in self.switches)
        kernel, scalars = self.variants[choices[0] if len(choices) == 1 else choices]
        known: dict[int, tuple[float, ...]] = {}

        def at_step(step: int) -> tuple[float, ...]:
            if step not in known:
                with np.errstate(all="ignore"):
                    known[step] = tuple(map(float, scalars(np.float64(step), *numbers)))
            return known[step]

        return kernel, at_step


class _Slot:
    """One param with its state."""

    def __init__(self, label: str, param: Any, state: Sequence[str]) -> None:
        data = data_of(param)
        self.label, self.param, self.step = label, param, 0
        self.state = [full(data, data.shape, 0, dtypes.arithmetic(data.dtype)) for _ in state]


class Optimizer:
    """Updates params in place. Its settings, such as ``lr``, are attributes that may change between steps."""

    _rule: ClassVar[Rule]

    def __init__(self, params: Tree) -> None:
        rule = self._rule
        rule.prepare(vars(self))
        found = dict(trees.items(trees.listed(params)))
        if not found:
            raise ValueError(f"{rule.name}: params must hold at least one array or Tensor, got none")
        self._slots: dict[trees.Path, _Slot] = {}
        for path, param in found.items():
            label, data = ".".join(map(str, path)) or "0", data_of(param)
            if not (is_array(data) and dtypes.is_float(data.dtype) and data.dtype.isnative):
                got = f"dtype {data.dtype}" if is_array(data) else kind_of(data)
                raise TypeError(
                    f"{rule.name}: param {label} must be an array or Tensor of {dtypes.FLOAT_NAMES}, "
                    f"got {got}"
                )
            self._slots[path] = _Slot(label, param, rule.state)
        self._check_distinct()

    def step(self, grads: Tree) -> None:
        """Takes one step. ``grads`` has the params' structure, or is a flat list; a None skips its param.

        A step that is refused changes nothing.
        """
        kernel, scalars = self._rule.prepare(vars(self))
        pairs = zip(self._slots.values(), self._matched(grads), strict=True)
        work = [(slot, *self._checked(slot, grad)) for slot, grad in pairs if grad is not None]
        for slot, param, grad in work:
            written = (param, *slot.state) if slot.state else param
            kernel.run((param, grad, *slot.state), scalars(slot.step + 1), written)
            slot.step += 1

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings and the state, as a flat dict of arrays for ``numpy.savez``."""
        rule = self._rule
        saved = {"format_version": np.array(FORMAT_VERSION), "optimizer": np.array(rule.name)}
        saved |= {f"setting.{name}": np.array(float(getattr(self, name))) for name in rule.numbers}
        saved |= {f"setting.{name}": np.array(getattr(self, name)) for name in rule.switches}
        for slot in self._slots.values():
            saved[f"step.{slot.label}"] = np.array(slot.step)
            for name, array in zip(rule.state, slot.state, strict=True):
                saved[f"state.{name}.{slot.label}"] = np.array(to_host(array))
        return saved

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores what ``state_dict`` gave, settings included. A state that is refused changes nothing."""
        rule, slots = self._rule, self._slots.values()
        self._check_keys(state)
        settings = {
            name: np.asarray(state[f"setting.{name}"]).item() for name in (*rule.numbers, *rule.switches)
        }
        rule.prepare(settings)
        steps = [self._saved_step(state, slot) for slot in slots]
        arrays = [
            [self._saved_array(state, slot, *pair) for pair in zip(rule.state, slot.state, strict=True)]
            for slot in slots
        ]
        vars(self).update(settings)
        for slot, step, restored in zip(slots, steps, arrays, strict=True):
            slot.step, slot.state = step, restored

    def _check_distinct(self) -> None:
        slots = list(self._slots.values())
        if len({slot.label for slot in slots}) < len(slots):
            raise ValueError(
                f"{self._rule.name}: the params' keys must differ once they are joined with dots"
            )
        spans = sorted(
            (device_of(data_of(s.param)), *extent(data_of(s.param)), place) for place, s in enumerate(slots)
        )
        for number, (device, _, high, place) in enumerate(spans):
            for other_device, low, _, other in spans[number + 1 :]:
                if other_device != device or low >= high:
                    break
                if overlap(data_of(slots[place].param), data_of(slots[other].param)):
                    first, second = slots[place].label, slots[other].label
                    raise ValueError(
                        f"{self._rule.name}: params {first} and {second} share memory; "
                        "list a shared param once"
                    )

    def _matched(self, grads: Tree) -> list[Any]:
        """The gradients in the params' order."""
        grads = trees.listed(grads)
        found = dict(trees.items(grads))
        if found.keys() == self._slots.keys():
            return [found[path] for path in self._slots]
        is_flat = all(len(path) <= 1 for path in found) and not isinstance(grads, Mapping)
        if is_flat and len(found) == len(self._slots):
            return list(found.values())
        if is_flat:
            raise ValueError(
                f"{self._rule.name}: grads must have {len(self._slots)} entries, one for each param, "
                f"got {len(found)}"
            )
        odd = next(path for path in (*self._slots, *found) if (path in found) != (path in self._slots))
        problem = "has an extra" if odd in found else "lacks"
        raise ValueError(
            f"{self._rule.name}: grads must have the params' structure, "
            f"but {problem} {'.'.join(map(str, odd))}"
        )

    def _checked(self, slot: _Slot, grad: Any) -> tuple[Array, Array]:
        name, param, grad = self._rule.name, data_of(slot.param), data_of(grad)
        what = f"param {slot.label}"
        if not (type(grad) is type(param) and grad.dtype == param.dtype):
            grad = plain_operand(name, Input(f"the gradient of {what}"), grad)
        if np.shape(grad) != param.shape:
            raise ValueError(
                f"{name}: the gradient of {what} must have shape {param.shape}, got {np.shape(grad)}"
            )
        if slot.state and slot.state[0].shape != param.shape:
            raise ValueError(f"{name}: {what} must keep its shape {slot.state[0].shape}, got {param.shape}")
        if not (type(param) is type(grad) is np.ndarray and all(type(s) is np.ndarray for s in slot.state)):
            common_device(
                name, [(what, param), ("its gradient", grad), *(("its state", s) for s in slot.state)]
            )
        check_writable(name, what, param)
        return param, grad

    def _check_keys(self, state: Mapping[str, Any]) -> None:
        rule = self._rule
        if not isinstance(state, Mapping):
            raise TypeError(f"{rule.name}: state must be a dict of arrays, got {kind_of(state)}")
        for key, expected in (("format_version", FORMAT_VERSION), ("optimizer", rule.name)):
            got = np.asarray(state[key]).tolist() if key in state else None
            if got != expected:
                raise ValueError(f"{rule.name}: the state's {key} must be {expected!r}, got {got!r}")
        keys = {
            "format_version",
            "optimizer",
            *(f"setting.{name}" for name in (*rule.numbers, *rule.switches)),
        }
        for slot in self._slots.values():
            keys |= {f"step.{slot.label}", *(f"state.{name}.{slot.label}" for name in rule.state)}
        if odd := sorted(keys ^ set(state)):
            problem = "lacks" if odd[0] in keys else "has an extra"
            raise ValueError(f"{rule.name}: the state must be of the same params, but {problem} {odd[0]}")

    def _saved_step(self, state: Mapping[str, Any], slot: _Slot) -> int:
        step = np.asarray(state[f"step.{slot.label}"])
        if step.shape != () or step.dtype.kind not in "iu" or step < 0:
            raise ValueError(f"{self._rule.name}: step.{slot.label} must be a count, got {step}")
        return int(step)

    def _saved_array(self, state: Mapping[str, Any], slot: _Slot, name: str, current: Array) -> Array:
        key = f"state.{name}.{slot.label}"
        array = state[key] if is_array(state[key]) else np.asarray(state[key])
        if array.shape != current.shape or not dtypes.is_float(array.dtype):
            raise ValueError(
                f"{self._rule.name}: {key} must be floats of shape {current.shape}, "
                f"got {array.dtype} of shape {array.shape}"
            )
        return to_device(np.array(to_host(array), current.dtype), device_of(current))
