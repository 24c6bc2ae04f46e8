"""The `opkiln` command.

A subcommand is a function that declares its arguments, listed in `_SUBCOMMANDS`, and one that runs
it. The second imports what it needs itself, so that `--help` is quick and `generate` works while
the generated package is missing or broken.
"""

import argparse
import io
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from .output import OutputError, compare, write
from .schema.problems import SchemaError

OK = 0
CHECK_FAILED = 1
BAD_INPUT = 2
_INTERRUPTED = 130
_PIPE_CLOSED = 141

_DEFAULT_SCHEMA = Path("schema/ml_training.json")
_DEFAULT_OUT = Path("generated")


def _declare_generate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "schema",
        nargs="?",
        type=Path,
        default=_DEFAULT_SCHEMA,
        metavar="SCHEMA",
        help="a JSON or YAML schema (default: %(default)s)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=_DEFAULT_OUT,
        metavar="DIR",
        help="the package is written to DIR/<package>/ (default: %(default)s)",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="write nothing; list missing, stale and orphaned files, and exit 1 if there is one",
    )
    parser.set_defaults(run=_generate)


def _generate(arguments: argparse.Namespace) -> int:
    from .generate import generate

    package = generate(arguments.schema)
    folder = arguments.out / package.name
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


_SUBCOMMANDS: dict[str, tuple[str, Callable[[argparse.ArgumentParser], None]]] = {
    "generate": ("write a schema's Python package, or check that it is up to date", _declare_generate),
}


def _version() -> str:
    from importlib import metadata

    try:
        return metadata.version("opkiln")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="opkiln", description="Fused CPU and CUDA kernels, gradients and typed bindings from formulas."
    )
    parser.add_argument("--version", action="version", version=f"opkiln {_version()}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (summary, declare) in _SUBCOMMANDS.items():
        declare(commands.add_parser(name, help=summary, description=summary))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and give its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path may hold what the console cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = _parser().parse_args(argv)
    except SystemExit as stop:  # argparse has printed the help, the version or the mistake
        return BAD_INPUT if stop.code else OK
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except (SchemaError, OutputError) as error:
        print(error, file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # As under `| head`. Python flushes again at exit, which must not fail a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return status
