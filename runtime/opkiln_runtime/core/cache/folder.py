"""Where the kernel cache is, what is in it, and how it is kept within its cap."""

import contextlib
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from .environment import whole_number

_DEFAULT_MEGABYTES = 1024
# The folder may hold other things too, and only what has these names is ever deleted.
_ENTRY = r".+-[0-9a-f]{24}"
_FILE = r"[0-9a-f]{0,12}-[0-9a-f]{24}\.\w+|\.[0-9a-f]{16}\.tmp"

_sizes: dict[Path, int] = {}  # as last counted, plus what this process has stored since


class Stored(NamedTuple):
    used: float
    size: int
    path: Path


def folder() -> Path:
    """An absolute path, unless it starts with the `~` of a user who has no home, as in some containers."""
    caches = "~/Library/Caches" if sys.platform == "darwin" else os.environ.get("XDG_CACHE_HOME")
    path = Path(os.environ.get("OPKILN_CACHE_DIR") or f"{caches or '~/.cache'}/opkiln")
    try:
        return path.expanduser().absolute()
    except RuntimeError:
        return path


def cap() -> int:
    megabytes = whole_number("OPKILN_CACHE_MB", least=1)
    return (megabytes or _DEFAULT_MEGABYTES) << 20


def contents() -> list[Stored]:
    """The cache's files, least recently used first."""
    found = []
    for entry in _matching(folder(), _ENTRY):
        for path in _matching(entry, _FILE):
            with contextlib.suppress(OSError):
                status = path.stat()
                found.append(Stored(max(status.st_atime, status.st_mtime), status.st_size, path))
    return sorted(found)


def note_stored(path: Path) -> None:
    """Makes room for a new file. A scan is slow, so it runs once and then only at the cap."""
    root = folder()
    with contextlib.suppress(OSError):
        _sizes[root] = _sizes.get(root, cap()) + path.stat().st_size
    if _sizes.get(root, 0) > cap():
        files = contents()
        size = sum(file.size for file in files)
        _sizes[root] = size if size <= cap() else _shrink(files, cap() * 3 // 4, spare=path)


def clear() -> int:
    """Deletes every entry that it can. Gives the bytes that are left."""
    return _shrink(contents(), -1, spare=None)


def _shrink(files: list[Stored], goal: int, spare: Path | None) -> int:
    size = sum(file.size for file in files)
    for file in files:
        if size > goal and file.path != spare:
            with contextlib.suppress(OSError):
                file.path.unlink(missing_ok=True)
                size -= file.size
                file.path.parent.rmdir()
    return size


def _matching(parent: Path, pattern: str) -> list[Path]:
    try:
        return [path for path in parent.iterdir() if re.fullmatch(pattern, path.name)]
    except OSError:
        return []
