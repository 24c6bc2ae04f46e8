"""The kernel cache, for every target.

An entry is `<name>-<key>/<compiler>-<checksum><suffix>`. The key covers the sources, the headers, the flags
and the processor. It leaves out the compiler, so a machine that has none can use any compiler's entry.
"""

import atexit
import contextlib
import hashlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path

from .folder import folder, note_stored

_QUIET_SECONDS = 2.0  # how long a compile runs before a terminal gets a notice

_lock = threading.Lock()
_private: Path | None = None


class CompileError(RuntimeError):
    """A kernel could not be compiled."""


def fingerprint(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        digest.update(b"%d:%b" % (len(data), data))
    return digest.hexdigest()[:24]


def fetch(
    name: str, key: Iterable[str | bytes], compiler: str | None, suffix: str, build: Callable[[], bytes]
) -> Path:
    """The path of an intact entry, which `build` makes if need be. With no `compiler`, any one's will do."""
    entry = f"{name[:80]}-{fingerprint(*key)}"
    prefix = "" if compiler is None else fingerprint(compiler)[:12]
    for root in (folder(), _private):
        if root and root.is_absolute() and (path := _find(root / entry, prefix, suffix)):
            return path
    with _notice_if_slow(name):
        content = build()
    file_name = f"{prefix}-{fingerprint(content)}{suffix}"
    try:
        path = _store(folder(), entry, file_name, content)
    except OSError as error:
        try:
            return _store(_private_folder(error), entry, file_name, content)
        except OSError as again:
            raise CompileError(f"opkiln has nowhere to keep a compiled kernel: {again}") from None
    note_stored(path)
    return path


@contextlib.contextmanager
def _notice_if_slow(name: str) -> Iterator[None]:
    notice = f"opkiln: compiling the kernel {name}, which will then be cached\n"
    timer = threading.Timer(_QUIET_SECONDS, lambda: print(notice, end="", file=sys.stderr, flush=True))
    try:
        # There may be no stderr or a closed one, and no thread starts while Python exits.
        with contextlib.suppress(AttributeError, ValueError, RuntimeError):
            if sys.stderr.isatty():
                timer.start()
        yield
    finally:
        timer.cancel()


def _find(entry: Path, prefix: str, suffix: str) -> Path | None:
    try:
        _check_owner(entry.parent)
        paths = sorted(entry.iterdir())
    except OSError:
        return None
    for path in paths:
        if path.name.startswith(prefix) and path.name.endswith(suffix):
            with contextlib.suppress(OSError):
                if path.name.endswith(f"-{fingerprint(path.read_bytes())}{suffix}"):
                    return path
                path.unlink()
    return None


def _check_owner(root: Path) -> None:
    """Entries are run as code, so the folder must not be world-writable. Group access is allowed."""
    if hasattr(os, "geteuid"):
        status = root.stat()
        if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o002:
            raise PermissionError(0, "other users can write to it")


def _store(root: Path, entry: str, name: str, content: bytes) -> Path:
    if not root.is_absolute():
        raise FileNotFoundError(0, "there is no such home folder")
    root.mkdir(0o700, parents=True, exist_ok=True)
    _check_owner(root)
    path = root / entry / name
    path.parent.mkdir(0o755, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755), "wb") as file:  # noqa: PTH123
            file.write(content)
        return draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _private_folder(error: OSError) -> Path:
    global _private
    with _lock:
        if _private is None:
            warnings.warn(
                f"opkiln cannot use its kernel cache {folder()} ({error.strerror}), so this process compiles "
                "its kernels privately; set OPKILN_CACHE_DIR to a folder of your own",
                RuntimeWarning,
                stacklevel=2,
            )
            _private = scratch_folder()
    return _private


def scratch_folder() -> Path:
    """A new private folder, which is deleted when this process ends, or the one that it was forked from."""
    import tempfile

    return Path(tempfile.mkdtemp(dir=_scratch_root()))


@cache
def _scratch_root() -> str:
    import shutil
    import tempfile

    path, owner = tempfile.mkdtemp(prefix="opkiln-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(path, True) if os.getpid() == owner else None)
    return path
