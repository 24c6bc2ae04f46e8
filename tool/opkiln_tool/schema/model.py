"""A schema after parsing. Nothing later in the generator sees a raw dict."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from .problems import Location

InputKind = Literal["plain", "weight", "channel", "index"]
Choice = str | bool


@dataclass(frozen=True)
class Line:
    """`target = tree`, or a bare expression. The tree holds only syntax that formulas allow."""

    target: str | None
    tree: ast.expr
    location: Location
    locate: Callable[[ast.expr], Location]  # where a node of the tree stands in the file

    def __str__(self) -> str:
        text = ast.unparse(self.tree)
        return f"{self.target} = {text}" if self.target else text


Formula = tuple[Line, ...]


@dataclass(frozen=True)
class Input:
    name: str
    kind: InputKind
    default: float | None  # makes the input optional
    location: Location
    broadcast: bool = True


@dataclass(frozen=True)
class Param:
    """A number that kernels take at run time or, with `choices`, a switch between formulas."""

    name: str
    default: float | Choice | None  # None: the caller must give it
    choices: tuple[Choice, ...]
    limit: Line | None  # comparisons of this param with numbers, such as `0 <= beta1 < 1`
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
    axis: Literal["one", "last", "any"]  # `axis=-1`; pinned; NumPy's `axis=None, keepdims=False`
    dtype_argument: bool
    operator: str | None  # the Tensor operator that calls it: + - * / // % ** neg abs
    location: Location

    @property
    def subject(self) -> str:
        return f'op "{self.name}"'

    @property
    def grad_name(self) -> str:
        """What the incoming gradient is called."""
        names = [*(item.name for item in self.inputs), *(param.name for param in self.params)]
        return "upstream" if "grad" in names else "grad"


@dataclass(frozen=True)
class Optimizer:
    name: str
    doc: str
    params: tuple[Param, ...]
    state: tuple[str, ...]
    update: Formula
    location: Location

    @property
    def subject(self) -> str:
        return f'optimizer "{self.name}"'


@dataclass(frozen=True)
class Schema:
    file_name: str  # without its folder
    version: int
    package: str
    doc: str
    ops: Mapping[str, Op]
    optimizers: Mapping[str, Optimizer]
