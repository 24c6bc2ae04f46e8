"""A schema after parsing. Nothing later in the generator sees a raw dict."""

import ast
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum

from .problems import Location

Choice = str | bool
NamedAxes = tuple[tuple[str, tuple[str, ...]], ...]  # each array's name, and the names of its last axes

TIME = "time"  # the named axis that a recurrence steps along


class InputKind(StrEnum):
    PLAIN = "plain"
    WEIGHT = "weight"
    CHANNEL = "channel"
    INDEX = "index"
    ROW = "row"
    INDICES = "indices"

    @property
    def is_integer(self) -> bool:
        """Such an input has no gradient."""
        return self in (InputKind.INDEX, InputKind.INDICES)

    @property
    def is_per_row(self) -> bool:
        return self in (InputKind.INDEX, InputKind.ROW)


class Axis(StrEnum):
    """Which axes make an op's row."""

    ONE = "one"  # the call's `axis=-1`, which may be a tuple
    LAST = "last"
    ANY = "any"  # NumPy's `axis=None, keepdims=False`
    GROUPS = "groups"  # a group of channels, with every later axis
    NAMED = "named"  # the op's `row`
    TIME = "time"  # none: the call's `axis` is the one that a recurrence steps along


class ResultDType(StrEnum):
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    FLOAT8_E4M3FN = "float8_e4m3fn"
    FLOAT8_E5M2 = "float8_e5m2"
    INT8 = "int8"
    UINT8 = "uint8"
    INT32 = "int32"
    INT64 = "int64"
    BOOL = "bool"

    @property
    def has_gradient(self) -> bool:
        return self in (ResultDType.FLOAT16, ResultDType.BFLOAT16, ResultDType.FLOAT32, ResultDType.FLOAT64)

    @property
    def is_wide_integer(self) -> bool:
        return self in (ResultDType.INT32, ResultDType.INT64)


@dataclass(frozen=True)
class Line:
    """`target = tree`, or a bare expression. The tree holds only syntax that formulas allow."""

    target: str | tuple[str, ...] | None  # several names unpack the value
    tree: ast.expr
    location: Location
    locate: Callable[[ast.expr], Location]  # where a node of the tree stands in the file

    @property
    def targets(self) -> tuple[str, ...]:
        return (self.target,) if isinstance(self.target, str) else self.target or ()

    def __str__(self) -> str:
        values = self.tree.elts if isinstance(self.tree, ast.Tuple) and len(self.targets) > 1 else [self.tree]
        text = ", ".join(map(ast.unparse, values))
        return f"{', '.join(self.targets)} = {text}" if self.target else text


Formula = tuple[Line, ...]


@dataclass(frozen=True)
class Input:
    name: str
    kind: InputKind
    default: float | None  # makes the input optional
    location: Location
    broadcast: bool = True
    domain: Line | None = None  # where `verify` draws its values; it reads as a param's limit does

    @property
    def is_bound(self) -> bool:
        """Whether None stands for an infinity, as in `clip`. Generated functions pass that on as a number.

        The runtime takes such an input as required, since PyTorch's ops take numbers only for those.
        """
        return self.kind is InputKind.PLAIN and self.default in (math.inf, -math.inf)


@dataclass(frozen=True)
class Param:
    """A number that kernels take at run time or, with `choices`, a switch between formulas."""

    name: str
    default: float | Choice | None  # None: the caller must give it
    choices: tuple[Choice, ...]
    limit: Line | None  # comparisons of this param with numbers, such as `0 <= beta1 < 1`
    location: Location


@dataclass(frozen=True)
class State:
    """What a recurrence carries from step to step."""

    name: str
    default: float  # where it starts
    location: Location


@dataclass(frozen=True)
class Loss:
    ignore: Line | None


@dataclass(frozen=True)
class Op:
    name: str
    doc: str
    inputs: tuple[Input, ...]
    params: tuple[Param, ...]
    outputs: tuple[str, ...]  # empty for one result, which is the formula's last line
    formula: Formula
    backward: Mapping[str, Formula]  # by input; the gradients of the other inputs are derived
    loss: Loss | None
    axis: Axis
    dtype_argument: bool
    operator: str | None  # the Tensor operator that calls it: + - * / // % ** neg abs
    location: Location
    dtypes: tuple[ResultDType | None, ...] = ()  # for each result; empty if none is given
    groups: str | None = None  # the param that counts the groups of channels
    axes: NamedAxes = ()
    row: str | None = None  # the named axis that rows run along
    state: tuple[State, ...] = ()  # with any, the op is a recurrence and its formula one step

    def axes_of(self, array: str) -> tuple[str, ...]:
        """The named axes of an input, a state or a result."""
        return dict(self.axes).get(array, ())

    def is_per_row(self, item: Input) -> bool:
        return self.row not in self.axes_of(item.name) if self.row else item.kind.is_per_row

    @property
    def runs_in_stages(self) -> bool:
        """Whether it is more than a loop over rows: it has state, or a result lacks one of its axes."""
        named = {axis for _, axes in self.axes for axis in axes} - {self.row}
        return bool(self.state) or not all(named <= {*self.axes_of(name)} for name in self.result_names)

    @property
    def result_names(self) -> tuple[str, ...]:
        return self.outputs or ("result",)

    @property
    def array_names(self) -> tuple[str, ...]:
        """Of the inputs, the states and the results."""
        return *(item.name for item in self.inputs), *(state.name for state in self.state), *self.result_names

    @property
    def result_dtypes(self) -> tuple[ResultDType | None, ...]:
        return self.dtypes or (None,) * max(len(self.outputs), 1)

    @property
    def subject(self) -> str:
        return f'op "{self.name}"'

    @property
    def grad_name(self) -> str:
        """What the incoming gradient is called."""
        names = [*(item.name for item in self.inputs), *(param.name for param in self.params)]
        return "upstream" if "grad" in names else "grad"

    @property
    def grad_names(self) -> list[str]:
        """One for each result."""
        return [f"{self.grad_name}_{name}" for name in self.outputs] or [self.grad_name]


@dataclass(frozen=True)
class Optimizer:
    name: str
    doc: str
    params: tuple[Param, ...]
    state: tuple[str, ...]
    update: Formula
    location: Location
    added_params: tuple[str, ...] = ()  # those that earlier checkpoints lack
    pytorch_state: tuple[tuple[str, str], ...] = ()  # a state array's name, and PyTorch's for it

    @property
    def subject(self) -> str:
        return f'optimizer "{self.name}"'

    def uses(self, name: str) -> bool:
        return name in self.state or any(param.name == name for param in self.params)


@dataclass(frozen=True)
class Schema:
    file_name: str  # without its folder
    version: int
    package: str
    doc: str
    ops: Mapping[str, Op]
    optimizers: Mapping[str, Optimizer]
