"""fill the kernel cache ahead of time, for this CPU or for a GPU that need not be here"""

import argparse
import re
import sys

from . import OK, CommandError


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        default="cpu",
        metavar="ARCH",
        help="cpu, or a GPU's architecture such as sm_90 (default: %(default)s)",
    )
    parser.add_argument(
        "--package",
        metavar="P",
        help="the name of a generated package that can be imported (default: opkiln)",
    )
    parser.add_argument(
        "--op", action="append", metavar="NAME", help="only this op or optimiser; may be repeated"
    )
    parser.add_argument(
        "--dtype",
        action="append",
        choices=["float32", "bfloat16", "float16", "float64"],
        help="only this dtype; may be repeated (default: all on the CPU, and float32 and bfloat16 on a GPU)",
    )
    parser.add_argument(
        "--length",
        action="append",
        type=_length,
        default=[],
        metavar="AXIS=N",
        help="the length of a named axis, which an op needs for its row; may be repeated",
    )
    parser.add_argument("--thorough", action="store_true", help="also rare calls, and every dtype on a GPU")
    parser.add_argument(
        "--run",
        dest="run_command",  # `run` is the subcommand
        nargs=argparse.REMAINDER,
        help="compile what a program calls: a Python file, or -m and a module, and then its arguments; "
        "all that follows goes to the program, so give --arch first",
    )


def _length(text: str) -> tuple[str, int]:
    if found := re.fullmatch(r"(\w+)=([1-9]\d{0,8})", text):
        return found[1], int(found[2])
    raise argparse.ArgumentTypeError(f"must be an axis and a positive length, such as n=16, got {text!r}")


def run(arguments: argparse.Namespace) -> int:
    from opkiln_runtime.core.cache import folder as cache_folder
    from opkiln_runtime.core.cache import store as cache

    from .. import precompile
    from ..ordinary_calls import PrecompileError

    if not re.fullmatch(r"cpu|sm_\d{1,4}", arguments.arch):
        raise CommandError(f"precompile: --arch must be cpu or such as sm_90, got {arguments.arch!r}")
    if arguments.run_command is not None and (
        arguments.package or arguments.op or arguments.dtype or arguments.length or arguments.thorough
    ):
        raise CommandError(
            "precompile: --run compiles what the program calls, so it takes no option but --arch"
        )
    left_out: dict[str, str] = {}
    try:
        if arguments.run_command is None:
            subject = arguments.package or "opkiln"
            lengths: dict[str, list[int]] = {}
            for axis, length in arguments.length:
                lengths.setdefault(axis, []).append(length)
            builds = precompile.for_package(
                subject, arguments.op, arguments.arch, arguments.dtype, arguments.thorough, lengths, left_out
            )
        else:
            subject = " ".join(arguments.run_command)
            builds = precompile.for_program(arguments.run_command, arguments.arch)
        is_live = sys.stderr.isatty()
        for done, _ in enumerate(precompile.in_parallel(builds), 1):
            # A log gets a line for each tenth; a terminal gets one line that counts.
            if is_live or done * 10 // len(builds) > (done - 1) * 10 // len(builds):
                end = "\r" if is_live and done < len(builds) else "\n"
                print(f"{done}/{len(builds)} kernels", end=end, file=sys.stderr, flush=True)
    except (PrecompileError, cache.CompileError) as error:
        raise CommandError(f"precompile: {error}") from None
    print(f"{len(builds)} kernels of {subject} for {arguments.arch} are in {cache_folder.folder()}")
    for name, axis in left_out.items():
        print(f"{name} was left out; give --length {axis}=N, the length of its row", file=sys.stderr)
    return OK
