"""Loads a schema: read it, validate its shape, build its entries and check their names."""

import functools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from .document import DataNode, subject_of
from .entries import read_doc, read_op, read_optimizer
from .model import Op, Schema
from .names import clashes, package_fault
from .problems import Problem, Report, SchemaError
from .read import SchemaSource, read
from .validate import data_file, validate

SCHEMA_VERSION = 1


def load(source: SchemaSource) -> Schema:
    """The schema in a file, a text or a dict. Raises SchemaError with every problem in it."""
    schema, problems, _ = load_partly(source)
    if problems:
        raise SchemaError(problems)
    return schema


@functools.cache
def builtin() -> Schema:
    """The schema of the package `opkiln`, whose ops every formula may call."""
    return load(data_file("ml_training.json"))


def load_partly(source: SchemaSource) -> tuple[Schema, list[Problem], frozenset[str]]:
    """The valid entries, the problems, and the names of the ops that were left out for having one.

    Later steps can so add their own problems to the same report. Raises SchemaError only if
    nothing can be read.
    """
    root, problems = read(source)
    _check_version(root)
    # Taken before validation prunes the entries that are not even mappings.
    sections = {section: root.fields_of(section) for section in ("ops", "optimizers")}
    has_entries = any(map(root.has, sections))
    problems += validate(root)
    if not isinstance(root.value, dict):
        raise SchemaError(problems)
    if not has_entries and not problems:
        problems.append(Problem(root.location, "", 'the schema has no "ops" and no "optimizers"'))
    damaged = {problem.subject for problem in problems}

    def reporter(subject: str) -> Report:
        return lambda location, message: problems.append(Problem(location, subject, message))

    package = str(root.scalar_of("package") or "")
    if "package" in root.fields and (fault := package_fault(package)):
        problems.append(Problem(root.fields["package"].location, "", fault))
    problems += clashes(package, sections)

    ops = {}
    for name, node in root.fields_of("ops").items():
        subject = subject_of(("ops", name))
        ops[name] = read_op(name, node, package, reporter(subject), whole=subject not in damaged)
    optimizers = {}
    for name, node in root.fields_of("optimizers").items():
        subject = subject_of(("optimizers", name))
        optimizers[name] = read_optimizer(name, node, reporter(subject), whole=subject not in damaged)
    problems += _repeated_operators(ops)

    broken = {problem.subject for problem in problems}
    schema = Schema(
        file_name=_file_name(root.source.name),
        version=SCHEMA_VERSION,
        package=package,
        doc=read_doc(root),
        ops={name: op for name, op in ops.items() if subject_of(("ops", name)) not in broken},
        optimizers={
            name: entry
            for name, entry in optimizers.items()
            if subject_of(("optimizers", name)) not in broken
        },
    )
    return schema, sorted(set(problems)), frozenset(sections["ops"].keys() - schema.ops.keys())


def _check_version(root: DataNode) -> None:
    """A newer schema gets this one message, since its fields may mean anything."""
    version = root.scalar_of("schema_version")
    if isinstance(version, float) and version.is_integer() and version > SCHEMA_VERSION:
        message = (
            f"schema_version {version:g} is newer than this opkiln, which reads version {SCHEMA_VERSION};"
            " upgrade opkiln"
        )
        raise SchemaError([Problem(root.fields["schema_version"].location, "", message)])


def _repeated_operators(ops: Mapping[str, Op]) -> Iterator[Problem]:
    owners: dict[str, Op] = {}
    for op in ops.values():
        if op.operator and (owner := owners.setdefault(op.operator, op)) is not op:
            message = f'the operator "{op.operator}" already belongs to {subject_of(("ops", owner.name))}'
            yield Problem(op.location, subject_of(("ops", op.name)), message)


def _file_name(path: str) -> str:
    """The name goes into a comment in every generated file, which it must not be able to end."""
    return re.sub(r"[^\w .+<>()-]", "_", Path(path).name)
