"""Keeps a generated module and its kernel sources together, even if the package is generated again.

A module's schema hash is noted when it is imported. Its sources are read much later, and must have that hash.
"""

import os
from pathlib import Path

_HEADER_BYTES = 4096


def schema_hash(module: str) -> bytes:
    """The hash in a generated module's header. Empty if it has none, as when only bytecode is shipped."""
    try:
        file = os.open(module, os.O_RDONLY)  # `open` would add a millisecond to `import opkiln`
    except OSError:
        return b""
    try:
        return _hash_in(os.read(file, _HEADER_BYTES))
    finally:
        os.close(file)


def _hash_in(text: bytes) -> bytes:
    return text.partition(b" schema_sha256=")[2][:64]


def read(path: Path, expected_hash: bytes) -> bytes:
    """The text of a kernel source, for a module that has that hash."""
    try:
        text = path.read_bytes()
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{path.stem}: its kernel source {path} is missing. If the package was installed, ship its "
            "_cpu/*.cpp and _cuda/*.cu files as package data; otherwise run `opkiln generate` again"
        ) from None
    if expected_hash and _hash_in(text) != expected_hash:
        raise regenerated(path.stem, path.parent.parent)
    return text


def regenerated(op: str, folder: Path) -> RuntimeError:
    return RuntimeError(
        f"{op}: the package in {folder} has been generated again since this op was imported; "
        "reload it with importlib.reload and take the op from it again, or restart Python"
    )
