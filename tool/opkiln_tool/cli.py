"""The `opkiln` command."""

import argparse
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence

from . import commands
from .commands import BAD_INPUT, OK, CommandError
from .output import OutputError
from .schema.problems import SchemaError

_INTERRUPTED = 130
_PIPE_CLOSED = 141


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
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for _, name, _ in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{name}")
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.declare(subparser)
        subparser.set_defaults(run=command.run)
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
    except (SchemaError, OutputError, CommandError) as error:
        print(error, file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # As under `| head`. Python flushes again at exit, which must not fail a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return status
