"""Runs the programs that 0.1 and 0.2 exported, which call an overload for each of an op's kernels.

Such an overload's name ends in a hash of the op's schema entry, such as ``gelu.forward_tanh_4d832cda``. It is
defined when a program first asks for it, as a composite op that calls today's. overloads.json has what the
built-in ops took and saved in those releases, and never changes. Any other op is taken as it is today.
"""

import json
import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..torch import exported, library
from ..torch.call import Call

_SIGNATURE = "float[] numbers, int[]? dim, bool keepdim, ScalarType? dtype, str reduction, int[] wanted"
_ORDERS = {"count": 0, "forward": 0, "backward": 1, "backward_saved": 1, "backward2": 2, "backward3": 3}


class _Released(NamedTuple):
    op: str
    choices: dict[str, Any]
    inputs: int
    params: Sequence[str]
    statistics: int
    overloads: Sequence[str]


@cache
def _built_in() -> list[_Released]:
    return [_Released(**row) for row in json.loads(Path(__file__).with_name("overloads.json").read_bytes())]


def resolve(name: str, overload: str) -> object:
    match = re.fullmatch(rf"({'|'.join(reversed(_ORDERS))})(_\w+)?_[0-9a-f]{{8}}", overload)
    if match is None:
        return None
    kind, ops = match[1], exported.named(name)
    row = next((row for row in _built_in() if row.op == name and overload in row.overloads), None)
    ops = [op for op in ops if (op.package == "opkiln") == (row is not None)]
    if len(ops) > 1:
        packages = " and ".join(op.package for op in ops)
        raise RuntimeError(f"{name}: this program does not say whether it calls {packages}; import only one")
    row = row or (_as_it_is(ops[0], match[2] or "") if ops else None)
    return ops and row and _define(ops[0], row, kind, overload)


def _as_it_is(public: exported.PublicOp, suffix: str) -> _Released | None:
    """The overload's suffix lists the case's choices, or else gives its number."""
    spec, cases = public.spec, [*public.cases.map(lambda *case: case).table.values()]
    by_suffix = {f"_{number}": case for number, case in enumerate(cases)}
    by_suffix |= {"".join(f"_{choice}" for choice in case[0]): case for case in cases}
    if suffix not in by_suffix:
        return None
    choices, operator = by_suffix[suffix]
    op = operator.root.op
    statistics = len(op.saving.steps[-1].writes) - len(spec.results)
    named = dict(zip(public.cases.names, choices, strict=True))
    return _Released(spec.name, named, len(spec.inputs), spec.params, statistics, ())


def _define(public: exported.PublicOp, row: _Released, kind: str, overload: str) -> Any:
    """Each read its inputs, then a backward's grads, a loss's count, a seed, and statistics or cotangents."""
    spec, order = public.spec, _ORDERS[kind]
    is_linear = next(iter(public.cases.table.values())).root.op.steps[-1].multiplies_matrices
    slots = [write.slot for write in spec.gradients if write.slot < row.inputs]
    results = len(spec.results)
    seed = row.inputs + results * bool(order) + (spec.loss and kind != "count" and not is_linear)
    reads = seed + len(spec.seed)
    differentiated: list[list[int]] = []  # for each order, the operands whose gradients it writes
    added = range(row.inputs, row.inputs + results)
    for number in range(1, order + 1):
        if number > 1:
            slots, added, reads = [*slots, *added], range(reads, reads + len(slots)), reads + len(slots)
        differentiated.append(slots)
    reads += row.statistics * (kind == "backward_saved" or (is_linear and kind == "backward"))
    writes = len(slots) if order else 1 if kind == "count" else results + row.statistics

    def forward(operands: Sequence[Any], call: Call) -> Sequence[Any]:
        names = [*(read.name for read in spec.inputs[: row.inputs]), *row.params]
        given = dict(zip(names, [*operands[: row.inputs], *call.numbers[row.inputs :]], strict=True))
        given |= row.choices | ({"_seed": torch.stack([*operands[seed : seed + 2]])} if spec.seed else {})
        op, *arguments = public.bind(given, call._replace(numbers=call.numbers[: row.inputs], wanted=[]))
        return op(*arguments)

    def derivative(number: int, operands: Sequence[Any], call: Call) -> Sequence[Any]:
        """Of order `number`, with None for an operand that has no gradient."""
        if number == 0:
            return forward(operands, call)
        cotangents = operands[row.inputs : row.inputs + results]
        if number > 1:
            count = len(differentiated[number - 2])
            operands, cotangents = operands[:-count], operands[-count:]
        present = (slot for slot in differentiated[number - 1] if operands[slot] is not None)
        sources = {slot: operands[slot] for slot in present if operands[slot].is_floating_point()}

        def lower(values: dict[int, Any]) -> Any:
            found = derivative(number - 1, [values.get(*pair) for pair in enumerate(operands)], call)
            pairs = zip(found, cotangents, strict=True)
            return sum((y * c).sum() for y, c in pairs if y is not None and c is not None)

        return [*map(torch.func.grad(lower)(sources).get, differentiated[number - 1])]

    def run(*arguments: Any) -> Any:
        # Counts and statistics only passed between these overloads. Today's op finds its own.
        found = () if kind == "count" else derivative(order, arguments[:reads], Call(*arguments[reads:]))
        empty = partial(next(x for x in arguments if x is not None).new_empty, 0, dtype=torch.float32)
        filled = [empty() if y is None else y for y in (*found, *[None] * (writes - len(found)))]
        return tuple(filled) if writes > 1 else filled[0]

    operands = ", ".join(f"Tensor? operand{slot}" for slot in range(reads))
    keys = dict.fromkeys(("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"), run)
    return library.define(
        spec.name, overload, f"({operands}, {_SIGNATURE}) -> {library.returns(writes)}", keys
    )
