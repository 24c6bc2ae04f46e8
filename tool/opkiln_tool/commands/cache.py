"""show the kernel cache, or clear it"""

import argparse
from collections import Counter

from . import OK, CommandError


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=["show", "list", "clear"],
        default="show",
        help="show its folder and size (the default), list its kernels, or delete them",
    )


def run(arguments: argparse.Namespace) -> int:
    from opkiln_runtime.core.cache import folder as cache_folder

    folder, files = cache_folder.folder(), cache_folder.contents()
    if arguments.action == "clear":
        if cache_folder.clear():
            raise CommandError(f"{folder}: some kernels could not be deleted; is the folder read-only?")
        print(f"{folder}: deleted {len(files)} kernels, {_size(sum(file.size for file in files))}")
        return OK
    if arguments.action == "list":
        kernels = Counter((file.path.parent.name.rpartition("-")[0], file.path.suffix) for file in files)
        for (name, suffix), count in sorted(kernels.items()):
            print(f"{name}{suffix}: {count} variant{'s' if count > 1 else ''}")
    try:
        print(summary())
    except ValueError as error:
        raise CommandError(str(error)) from None
    return OK


def summary() -> str:
    from opkiln_runtime.core.cache import folder as cache_folder

    files = cache_folder.contents()
    used, cap = _size(sum(file.size for file in files)), _size(cache_folder.cap())
    return f"{cache_folder.folder()}: {len(files)} kernels, {used} of at most {cap}"


def _size(count: int) -> str:
    return f"{count / 2**20:.1f} MB"
