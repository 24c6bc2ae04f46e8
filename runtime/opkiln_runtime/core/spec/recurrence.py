"""How a generated module describes a recurrence, or any other op that runs in stages."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from .description import InputKind, InputSpec, OpSpec, kind_of
from .parts import Measures

TIME = "time"
CHUNK = 32  # steps from one checkpoint to the next
LONGEST_ROW = 1024


class Stage(NamedTuple):
    """A kernel that runs through the whole sequence, on the axes of its results. Arrays are known by name."""

    entry: str
    inputs: Sequence[str]  # the op's, and what earlier stages wrote
    results: Sequence[str]
    cost: int  # of a step, roughly, in additions for each element
    states: Sequence[str] = ()
    kept: int = 0  # the reductions that the replay of a step keeps for its backward
    recalled: tuple[int, int] = (0, 0)  # the costly values that it may keep too: single ones, and rows
    spans_row: bool = True  # if not, it is elementwise, and a row that its inputs broadcast stays of length 1
    draws: bool = False


class Stages(NamedTuple):
    stages: Sequence[Stage]
    temporaries: Mapping[str, str] = {}  # the axes of each
    # Of `Rows`, the row's length and the size params. The results' and the states' lengths come first.
    measure: Callable[..., Measures] | None = None


class RecurrenceSpec(OpSpec):
    """The first states are its last inputs, and the last states its last results.

    Its methods lead from a call's arguments to those flat lists and back. Dynamo traces them.
    """

    def __init__(self, *arguments: Any, outputs: Sequence[str], **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.outputs = outputs
        self.states = [read.name for read in self.inputs if read.kind is InputKind.FIRST]

    @cached_property
    def grads(self) -> list[InputSpec]:
        grads = super().grads
        name = grads[0].name.partition("[")[0]
        names = [*_each(name, len(self.outputs)), *_each("grad_state", len(self.states))]
        return [grad._replace(name=name) for grad, name in zip(grads, names, strict=True)]

    def each_state(self, name: str, value: Any) -> tuple[Any, ...]:
        return (None,) * len(self.states) if value is None else self._listed(name, value, self.states)

    def each_result(self, name: str, value: Any) -> tuple[Any, ...]:
        return self._listed(name, value, self.outputs)

    def outs(self, out: Any) -> tuple[Any, ...] | None:
        return None if out is None else (*self.each_result("out", out), *self.each_state("out", None))

    def returned(self, results: Any, return_state: bool) -> Any:
        count = len(self.outputs)
        found = results[0] if count == 1 else tuple(results[:count])
        if not return_state:
            return found
        return found, results[count] if len(self.states) == 1 else tuple(results[count:])

    def run_backward(
        self, run: Callable[..., Any], operands: Any, params: Any, out: Any, has_state: bool, **options: Any
    ) -> Any:
        """Gives the gradients of the inputs, and then those of the first states if the call has any."""
        names = [self.inputs[write.slot].name for write in self.gradients]
        names, absent = (names, ()) if has_state else (names[: -len(self.states)], (None,) * len(self.states))
        if (wanted := options.pop("wanted")) is not None:
            options["wanted"] = (*self._listed("wanted", wanted, names, may_be_one=False), *absent)
        outs = None if out is None else (*self._listed("out", out, names), *absent)
        grads = run(operands, params, outs, **options)
        return grads[: len(names)] if len(names) > 1 else grads[0]

    def _listed(
        self, name: str, value: Any, owners: Sequence[str], may_be_one: bool = True
    ) -> tuple[Any, ...]:
        if may_be_one and len(owners) == 1 and not isinstance(value, tuple):
            return (value,)
        if not isinstance(value, (tuple, list)):
            raise TypeError(
                f"{self.name}: {name} must be a tuple, for {', '.join(owners)}, got {kind_of(value)}"
            )
        if len(value) != len(owners):
            raise ValueError(
                f"{self.name}: {name} must have an entry for each of {', '.join(owners)}, got {len(value)}"
            )
        return tuple(value)


def _each(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}[{index}]" for index in range(count)]
