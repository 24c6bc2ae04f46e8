"""How a generated module describes its op to the runtime."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, StrEnum, auto
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from .sources import schema_hash

T = TypeVar("T")
U = TypeVar("U")


class InputKind(StrEnum):
    """What a kernel reads. The first six are the schema's kinds of input."""

    PLAIN = "plain"
    WEIGHT = "weight"
    CHANNEL = "channel"
    INDEX = "index"
    ROW = "row"
    INDICES = "indices"
    FIRST = "first"  # a recurrence's state before its first step
    GRAD = "grad"  # the gradient of a result
    COTANGENT = "cotangent"  # the gradient of an input's gradient, which has that input's shape
    COUNT = "count"  # what a loss divides by
    STATISTIC = "statistic"  # what the forward saved: a per-row value, or a state's checkpoints
    TEMPORARY = "temporary"  # whole rows that an earlier step wrote
    STATE = "state"  # an optimiser's array, with its param's shape
    SEED = "seed"  # 32 bits of a seed
    NUMBERING = "numbering"  # has no memory: its value is the element's index in C order, or the row's

    @property
    def is_integer(self) -> bool:
        return self in (InputKind.INDEX, InputKind.INDICES)


class Axis(StrEnum):
    """Which axes a call may choose as an op's row."""

    ONE = "one"
    LAST = "last"
    ANY = "any"
    GROUPS = "groups"  # a group of the channels on axis 1, with all later axes
    NAMED = "named"  # the op's `row`
    TIME = "time"  # no row: the call's `axis` is the one that a recurrence steps along


class Reduction(StrEnum):
    MEAN = "mean"
    SUM = "sum"
    NONE = "none"


class InputSpec(NamedTuple):
    """An operand that a kernel reads."""

    name: str
    kind: InputKind = InputKind.PLAIN
    default: float | None = None
    broadcast: bool = True
    per_row: bool = False  # it has one value for each row
    optional: bool = False  # it may be None, even with no default
    result: int = 0  # a grad's result, a cotangent's input, or the index of a temporary's length
    axes: str | None = None  # the names of its last axes, with spaces between


class OutputKind(Enum):
    """What a kernel writes, which decides its shape and dtype."""

    RESULT = auto()
    LAST = auto()  # a recurrence's state after its last step
    STATISTIC = auto()
    TEMPORARY = auto()
    COUNT = auto()
    GRADIENT = auto()  # of an input, or in a higher derivative of any operand
    UPDATE = auto()  # the new value of an input
    COPY = auto()  # in the `dtype` and summed to the `shape` that the call asks for


class OutputSpec(NamedTuple):
    """An operand that a kernel writes."""

    kind: OutputKind
    slot: int = 0  # a result's index, the operand of a gradient or an update, or a temporary's length
    per_row: bool = False
    dtype: str | None = None  # if the schema fixes it
    axes: str | None = None

    @property
    def has_gradient(self) -> bool:
        return self.dtype in (None, "float16", "bfloat16", "float32", "float64")


SAVE = [OutputSpec(OutputKind.STATISTIC, per_row=True)]
SAVED = [InputSpec("statistic", InputKind.STATISTIC, per_row=True)]
_SEED = [InputSpec("seed", InputKind.SEED)] * 2
SEED_FOR_ELEMENTS = [*_SEED, InputSpec("numbering", InputKind.NUMBERING, optional=True)]
SEED_FOR_ROWS = [*_SEED, InputSpec("numbering", InputKind.NUMBERING, per_row=True, optional=True)]


class Entry(NamedTuple):
    """One kernel in an op's sources."""

    name: str
    passes: int  # over a row
    keeps: int  # values for each element that one pass keeps for another
    cost: int  # roughly, in additions for each element
    terms: int  # the most reductions that one pass makes at once
    unread: tuple[int, ...]  # the slots of the operands that it ignores
    merged: int = 0  # how many fewer passes its CUDA source has
    needs: tuple[tuple[int, ...], ...] = ()  # in a backward, the inputs that each gradient reads


class OpSpec:
    def __init__(
        self,
        name: str,
        file: str,
        inputs: Sequence[InputSpec],
        results: Sequence[OutputSpec],
        params: Sequence[str] = (),
        size_params: Sequence[str] = (),
        axis: Axis | None = None,
        loss: bool = False,
        longest_float32_row: int | None = None,
        spreading: Sequence[int] = (),
        default_dtype: str | None = None,
        has_argmax: bool = False,
        computes_indices: bool = False,
        seed: Sequence[InputSpec] = (),
        row: str | None = None,
        space_type: Any = None,
    ) -> None:
        """`file` is the op's module, and `axis` is None if it is elementwise.

        Shapes depend on the `size_params`. A reduction that gives a whole number runs in float64 on rows
        beyond the `longest_float32_row`. Only the `spreading` inputs make a loss as wide as its rows.
        """
        self.name, self.file, self.schema_hash = name, file, schema_hash(file)
        self.inputs, self.results, self.params, self.size_params = inputs, results, params, size_params
        self.axis, self.loss, self.longest_float32_row = axis, loss, longest_float32_row
        self.spreading, self.has_argmax = spreading, has_argmax
        self.default_dtype = default_dtype  # what `dtype=None` stands for, if not the inputs' dtype
        self.checks_indices = computes_indices or any(read.kind.is_integer for read in inputs)
        self.seed = seed  # the operands that follow the inputs, if it draws random numbers
        self.row, self.space_type = row, space_type  # of an op with named axes

    @cached_property
    def grads(self) -> list[InputSpec]:
        """What a backward reads for each result."""
        name = "upstream" if "grad" in (*(read.name for read in self.inputs), *self.params) else "grad"
        several = len(self.results) > 1
        return [
            InputSpec(f"{name}[{k}]" if several else name, InputKind.GRAD, None, True, y.per_row, several, k)
            for k, y in enumerate(self.results)
        ]

    @cached_property
    def gradients(self) -> list[OutputSpec]:
        """What a backward writes."""
        floats = [(slot, read) for slot, read in enumerate(self.inputs) if not read.kind.is_integer]
        return [OutputSpec(OutputKind.GRADIENT, slot, read.per_row) for slot, read in floats]

    @property
    def count(self) -> list[InputSpec]:
        """What a loss divides by. If that is None, it is the number of results."""
        return [InputSpec("count", InputKind.COUNT, per_row=self.results[0].per_row, optional=True)]

    @property
    def counted(self) -> list[OutputSpec]:
        return [OutputSpec(OutputKind.COUNT, per_row=self.results[0].per_row)]

    def check_grads(self, grads: Any) -> Sequence[Any]:
        if not isinstance(grads, tuple | list):
            raise TypeError(f"{self.name}: grad must be a tuple, one for each result, got {kind_of(grads)}")
        if len(grads) != len(self.results):
            raise ValueError(f"{self.name}: grad must have {len(self.results)} entries, got {len(grads)}")
        return grads


def kind_of(value: object) -> str:
    cls = type(value)
    if value is None or cls.__module__ == "builtins":
        return "None" if value is None else cls.__name__
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


def as_number(op: str, name: str, value: Any) -> float:
    # A tuple, because torch.compile traces this and cannot make a union of NumPy's types.
    is_scalar = isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0
    if not (isinstance(value, numbers.Real) or (is_scalar and np.can_cast(value.dtype, np.float64))):
        raise TypeError(f"{op}: {name} must be a number, got {kind_of(value)}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{op}: {name} is too large for a float") from None


def whole_number(op: str, name: str, value: Any) -> int:
    if not as_number(op, name, value).is_integer():
        raise ValueError(f"{op}: {name} must be a whole number, got {value}")
    return int(value)


def limit(op: str, name: str, text: str, holds: Callable[[float], bool]) -> Callable[[Any], None]:
    """The check of one param's limit."""

    def check(value: Any) -> None:
        number = value
        if type(value) is not float:
            # PyTorch's functions take a tensor of rank 0 too.
            is_scalar = not isinstance(value, int) and getattr(value, "shape", None) == ()
            number = as_number(op, name, value.item() if is_scalar else value)
        if not holds(number):
            raise ValueError(f"{op}: {name} must meet {text}, got {value}")

    return check


class Choices(Generic[T]):
    """What to run for each value, or tuple of values, of an op's params that have choices."""

    def __init__(self, op: str, names: Sequence[str], table: Mapping[Any, T]) -> None:
        self._op, self.names, self.table = op, names, table

    def map(self, function: Callable[[tuple[Any, ...], T], U]) -> "Choices[U]":
        """`function` gets the choices as a tuple, and what the table has for them."""
        table = {
            key: function(key if type(key) is tuple else (key,), item) for key, item in self.table.items()
        }
        return Choices(self._op, self.names, table)

    def __getitem__(self, key: Any) -> T:
        try:
            return self.table[key]
        except (KeyError, TypeError):
            pass
        several = len(self.names) > 1
        for index, (name, value) in enumerate(zip(self.names, key if several else [key], strict=True)):
            known = list(dict.fromkeys(choice[index] if several else choice for choice in self.table))
            if not isinstance(value, str | int) or value not in known:
                raise ValueError(f"{self._op}: {name} must be {' or '.join(map(repr, known))}, got {value!r}")
        raise AssertionError("every combination of choices has its kernels")
