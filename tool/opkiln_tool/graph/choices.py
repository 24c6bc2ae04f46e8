"""An entry's params: its numbers, which kernels take, and its choices, each with kernels of its own."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

from ..schema import limits
from ..schema.model import Choice, Op, Optimizer, Param
from ..schema.problems import Problem, SchemaError
from .build import allows
from .expressions import Builder, Value, choice_value
from .nodes import UNIFORM, ZERO, DType, Node, leaf
from .opcodes import Opcode


def param_values(
    builder: Builder, params: Sequence[Param], choices: Mapping[str, Choice]
) -> tuple[list[Node], dict[str, Value]]:
    """The leaves of the params that kernels take, and what every param's name means in the formula."""
    leaves = {param.name: _leaf(builder, param) for param in params if not param.choices}
    switches = {param.name: choice_value(param, choices[param.name]) for param in params if param.choices}
    return [*leaves.values()], {**leaves, **switches}


def _leaf(builder: Builder, param: Param) -> Node:
    is_fraction = isinstance(param.default, float) and not param.default.is_integer()
    op = Opcode.PARAM if allows(builder, param, ZERO) else Opcode.NONZERO_PARAM
    return leaf(op, param.name, UNIFORM, DType.REAL if is_fraction else DType.WHOLE)


def combinations(entry: Op | Optimizer, builder: Builder) -> Iterator[tuple[dict[str, Choice], str]]:
    """Each combination of choices, with the suffix of its kernels' names."""
    switches = {param.name: param.choices for param in entry.params if param.choices}
    if math.prod(map(len, switches.values())) > limits.COMBINATIONS:
        refuse(builder, entry, f"its params' choices make more than {limits.COMBINATIONS} combinations")
    words = [str(choice) for choices in switches.values() for choice in choices]
    readable = all(word.isascii() and word.isalnum() and len(word) < 20 for word in words)
    readable &= "saved" not in words  # backward_saved is taken
    for number, combination in enumerate(itertools.product(*switches.values())):
        suffix = "".join(f"_{choice}" for choice in combination) if readable else f"_{number}"
        builder.steps = builder.streams = 0
        builder.names = {}
        yield dict(zip(switches, combination, strict=True)), suffix


def refuse(builder: Builder, entry: Op | Optimizer, message: str) -> NoReturn:
    raise SchemaError([*builder.problems, Problem(entry.location, entry.subject, message)])
