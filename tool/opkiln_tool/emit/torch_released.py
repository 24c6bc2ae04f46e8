"""The module that keeps earlier releases' `torch.library` overloads registered."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..schema.model import Choice, Op, Schema
from ..schema.validate import data_file
from .text import _import_order, literal, render


class _Record(NamedTuple):
    """An op as a release had it, for one combination of its choices."""

    op: str
    choices: Mapping[str, Choice]
    inputs: int
    params: Sequence[str]
    statistics: int
    overloads: Mapping[str, str]  # by kind of kernel


def emit(schema: Schema, header: list[str]) -> dict[str, str]:
    records = [_Record(**fields) for fields in json.loads(data_file("released_overloads.json").read_bytes())]
    records = [record for record in records if _still_fits(record, schema.ops.get(record.op))]
    if not records:
        return {}
    modules = _import_order({record.op for record in records})
    calls = [_arguments(record, schema.ops[record.op]) for record in records]
    return {"torch/_released.py": render("torch_released.py", header=header, modules=modules, calls=calls)}


def _still_fits(record: _Record, op: Op | None) -> bool:
    """Whether the op has gained nothing but optional arguments, and lost none."""
    if op is None or len(op.inputs) < record.inputs:
        return False
    params = {param.name: param for param in op.params}
    old = {*record.params, *record.choices}
    return (
        old <= params.keys()
        and all(choice in params[name].choices for name, choice in record.choices.items())
        and all(params[name].default is not None for name in params.keys() - old)
        and all(item.default is not None for item in op.inputs[record.inputs :])
    )


def _arguments(record: _Record, op: Op) -> list[str]:
    choices = [literal(record.choices.get(param.name, param.default)) for param in op.params if param.choices]
    new_params = {p.name: p.default for p in op.params if not p.choices and p.name not in record.params}
    options = {"params": record.params, "statistics": record.statistics, "new_params": new_params}
    return [
        f"{op.name}._OPERATOR[{', '.join(choices)}]" if choices else f"{op.name}._OPERATOR",
        f"inputs={record.inputs}",
        *(f"{name}={json.dumps(value)}" for name, value in options.items() if value),
        *(f"{kind}={literal(overload)}" for kind, overload in record.overloads.items()),
    ]
