"""write a schema's Python package, or check that it is up to date"""

import argparse
import shlex
import sys
from pathlib import Path

from ..output import compare, write
from . import CHECK_FAILED, DEFAULT_SCHEMA, OK, CommandError

_DEFAULT_OUT = Path("generated")


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "schema",
        nargs="?",
        type=Path,
        default=DEFAULT_SCHEMA,
        metavar="SCHEMA",
        help="a JSON or YAML schema (default: %(default)s)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=_DEFAULT_OUT,
        metavar="DIR",
        help="the package is written to DIR/<package>/, and a.b to DIR/a/b/ (default: %(default)s)",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="write nothing; list missing, stale and orphaned files, and exit 1 if there is one",
    )


def run(arguments: argparse.Namespace) -> int:
    from ..generate import generate

    if arguments.schema == DEFAULT_SCHEMA and not DEFAULT_SCHEMA.exists():
        raise CommandError(f"there is no {DEFAULT_SCHEMA} here; name a schema: `opkiln generate ops.yaml`")
    package = generate(arguments.schema)
    for problem in package.warnings:
        print(problem, file=sys.stderr)
    folder = arguments.out.joinpath(*package.name.split("."))
    differences = compare(package.files, folder) if arguments.check else write(package.files, folder)
    if not differences:
        print(f"{folder} is up to date ({len(package.files)} files)")
        return OK
    if not arguments.check:
        written = len(differences.missing) + len(differences.stale)
        unchanged = len(package.files) - written
        print(f"{folder}: {written} written, {unchanged} unchanged, {len(differences.orphaned)} removed")
        return OK
    for state, names in vars(differences).items():
        for name in names:
            print(f"{state}: {folder / name}")
    command = shlex.join(["opkiln", "generate", str(arguments.schema), "--out", str(arguments.out)])
    print(f"{folder} is out of date; run: {command}")
    return CHECK_FAILED
