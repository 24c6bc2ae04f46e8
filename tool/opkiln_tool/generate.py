"""From a schema to the text of every file in its package."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from .emit import bindings, kernels, optimizers, package, recurrence, steps, torch_bindings
from .emit.text import header
from .graph.analysis import Analysis, analyse
from .graph.updates import UpdateAnalysis, analyse_update
from .schema import load
from .schema.digest import digest
from .schema.model import Op, Optimizer, Schema
from .schema.names import BUILTIN_PACKAGE
from .schema.problems import Problem, SchemaError
from .schema.read import SchemaSource
from .schema.unused import unused_locals


@dataclass(frozen=True)
class Analysed:
    schema: Schema
    ops: Mapping[str, Analysis]
    optimizers: Mapping[str, UpdateAnalysis]


@dataclass(frozen=True)
class Package:
    name: str
    files: dict[str, str]  # by path inside the package's folder
    warnings: list[Problem]
    digest: str  # of its schema


def analyse_schema(source: SchemaSource, only: str | None = None) -> Analysed:
    """Reads a schema and analyses its entries, or `only` one. Raises SchemaError with all of its problems."""
    schema, problems, broken = load.load_partly(source)
    library = schema if schema.package == BUILTIN_PACKAGE else load.builtin()
    ops: dict[str, Analysis] = {}
    optimizers: dict[str, UpdateAnalysis] = {}
    entries: list[Op | Optimizer] = [*schema.ops.values(), *schema.optimizers.values()]
    for entry in (entry for entry in entries if only in (None, entry.name)):
        try:
            if isinstance(entry, Op):
                ops[entry.name] = analyse(entry, schema, library)
            else:
                optimizers[entry.name] = analyse_update(entry, schema, library)
        except SchemaError as error:
            problems += _not_caused_by(broken, error.problems)
        except RecursionError:
            problems.append(
                Problem(entry.location, entry.subject, "nested too deeply once its calls are inlined")
            )
    if problems:
        raise SchemaError(problems)
    return Analysed(schema, ops, optimizers)


def generate(source: SchemaSource) -> Package:
    return emit(analyse_schema(source))


def emit(analysed: Analysed) -> Package:
    schema = analysed.schema
    builtin = schema.package == BUILTIN_PACKAGE
    lines = header(schema, "", digest(schema))
    files = package.emit(schema, list(analysed.ops.values()), lines, builtin)
    files |= torch_bindings.emit_package(schema, lines, builtin)
    for name, op in analysed.ops.items():
        lines = op_header(analysed, name)
        files |= bindings.emit(op, lines) | torch_bindings.emit_op(op, lines, _op_digest(analysed, name))
        if op.op.runs_in_stages:
            files |= recurrence.emit(op, lines)
        else:
            programs = [program for case in op.cases for program in case.programs.values()]
            files |= steps.emit(op, lines) | kernels.emit(name, lines, op.op.formula, programs)
    for name, rule in analysed.optimizers.items():
        lines = header(schema, f"#/optimizers/{name}", digest(rule.optimizer, *rule.inlined))
        files |= torch_bindings.emit_optimizer(rule, lines)
        programs = [case.program for case in rule.cases]
        files |= optimizers.emit(rule, lines) | kernels.emit(name, lines, rule.optimizer.update, programs)
    return Package(schema.package, dict(sorted(files.items())), sorted(unused_locals(schema)), digest(schema))


def op_header(analysed: Analysed, name: str) -> list[str]:
    return header(analysed.schema, f"#/ops/{name}", _op_digest(analysed, name))


def _op_digest(analysed: Analysed, name: str) -> str:
    return digest(analysed.schema.ops[name], *analysed.ops[name].inlined)


def _not_caused_by(broken: Iterable[str], problems: Iterable[Problem]) -> list[Problem]:
    """Suppresses follow-on errors: the calls of an op that failed to parse."""
    echoes = tuple(f'{kind} function "{name}"' for name in broken for kind in ("unknown", "unsupported"))
    return [problem for problem in problems if not problem.message.startswith(echoes)]
