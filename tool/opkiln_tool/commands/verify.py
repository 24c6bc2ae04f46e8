"""run a schema's compiled ops against their formulas in high precision"""

import argparse
import importlib.util
import itertools
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from ..schema.problems import suggestion
from . import CHECK_FAILED, DEFAULT_SCHEMA, OK, CommandError

_DEVICES = ("cpu", "cuda")
_DTYPES = ("float16", "bfloat16", "float32", "float64")


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "schema",
        nargs="?",
        type=Path,
        metavar="SCHEMA",
        help=f"a JSON or YAML schema (default: {DEFAULT_SCHEMA}, or else the built-in ops)",
    )
    again = "; may be given more than once"
    parser.add_argument("--op", action="append", metavar="NAME", help=f"only this op or optimiser{again}")
    parser.add_argument("--device", action="append", choices=_DEVICES, help=f"only this device{again}")
    parser.add_argument("--dtype", action="append", choices=_DTYPES, help=f"only this dtype{again}")
    parser.add_argument(
        "--rtol",
        type=_tolerance,
        default=0.0,
        metavar="R",
        help="also allow an error of R times the exact result, such as 1e-4 (default: only the limits)",
    )
    parser.add_argument(
        "--plot",
        nargs="?",
        type=Path,
        const=Path("plots"),
        metavar="DIR",
        help="draw each op's value, gradient and error in DIR (default: %(const)s); needs matplotlib",
    )


def _tolerance(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number from 0 to below 1, got {text!r}")


def run(arguments: argparse.Namespace) -> int:
    from ..generate import analyse_schema, emit
    from ..loading import import_package
    from ..schema.validate import data_file
    from ..verify import report
    from ..verify.batches import NoCallError
    from ..verify.check import Outcome, check, has_values
    from ..verify.measure import Verdict, named_dtype
    from ..verify.subjects import subjects

    default = DEFAULT_SCHEMA if DEFAULT_SCHEMA.exists() else data_file(DEFAULT_SCHEMA.name)
    analysed = analyse_schema(arguments.schema or default)
    names = _names(arguments.op, [*analysed.ops, *analysed.optimizers], analysed.schema.file_name)
    devices = _devices(arguments.device)
    dtypes = [named_dtype(name) for name in _DTYPES if name in (arguments.dtype or _DTYPES)]
    if arguments.plot:
        _prepare_plots(arguments.plot)
    try:
        package = import_package(emit(analysed))
    except ImportError as error:
        raise CommandError(f"verify: {error}") from None

    chosen = [subject for name in names for subject in subjects(analysed, name)]
    table, steps = report.ErrorTable([subject.label for subject in chosen]), itertools.count(1)
    print(table.header)
    outcomes: list[Outcome] = []
    notes: list[str] = []
    for subject in chosen:
        own: list[Outcome] = []
        for dtype in dtypes:
            _show(f"[{next(steps)}/{len(chosen) * len(dtypes)}] {subject.label}, {dtype.name}")
            try:
                if has_values(subject, dtype):
                    own += check(package, subject, dtype, devices, arguments.rtol)
                else:
                    notes.append(
                        f"{subject.label} is not checked in {dtype.name}, which has no value in a domain"
                    )
            # RuntimeError: no compiler or no driver. ValueError: a written backward has the wrong length.
            except (NoCallError, RuntimeError, ValueError) as error:
                raise CommandError(f"verify: cannot run {subject.entry.subject}: {error}") from None
            finally:
                _show("")
        if not own:
            names, entry = [dtype.name for dtype in dtypes], subject.entry
            problem = f"an input's domain has no value in {' or '.join(names)}"
            raise CommandError(f"{entry.location}: {entry.subject}: {problem}")
        print(*(row for outcome in own for row in table.rows(outcome)), sep="\n", flush=True)
        notes += report.notes(own)
        outcomes += own
        if arguments.plot:
            from ..verify.plot import draw

            shown = max(
                own, key=lambda outcome: (outcome.verdict is Verdict.FAIL, outcome.dtype.name == "float32")
            )
            path = arguments.plot / (re.sub(r"\W+", "-", subject.label).strip("-") + ".png")
            try:
                draw(package, subject, shown.dtype, shown.device, devices[shown.device], path)
            except OSError as error:
                raise CommandError(f"verify: cannot write {path}: {error.strerror}") from None
    if arguments.plot:
        notes.append(f"plots are in {arguments.plot}")
    print("", *notes, report.summary(outcomes), sep="\n")
    return CHECK_FAILED if any(outcome.verdict is Verdict.FAIL for outcome in outcomes) else OK


def _names(asked: Sequence[str] | None, known: Sequence[str], file: str) -> list[str]:
    for name in asked or ():
        if name not in known:
            raise CommandError(f'verify: {file} has no op or optimizer "{name}"{suggestion(name, known)}')
    return list(dict.fromkeys(asked or known))


def _devices(asked: Sequence[str] | None) -> dict[str, ModuleType]:
    from ..verify.running import find_device

    found = {}
    for name in asked or _DEVICES:
        try:
            found[name] = find_device(name)
        except LookupError as reason:
            if asked:
                raise CommandError(f"verify: --device {name} is not available: {reason}") from None
            print(f"{name} is not checked: {reason}")
    return found


def _prepare_plots(folder: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise CommandError("verify: --plot needs matplotlib; install it with: pip install matplotlib")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CommandError(f"verify: --plot needs a folder, got {folder}: {error.strerror}") from None


def _show(progress: str) -> None:
    """One line that is written over. In a log, the table's own rows are the progress."""
    if sys.stderr.isatty():
        width = shutil.get_terminal_size().columns - 1
        print(f"\r{progress[:width]:{width}}\r", end="", file=sys.stderr, flush=True)
