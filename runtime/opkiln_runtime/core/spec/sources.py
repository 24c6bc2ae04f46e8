"""Keeps a generated module and its kernel sources together, even if the package is generated again.

A module's schema hash is noted when it is imported. Its sources are read much later, and must have that hash.
"""

import os
import sys
from pathlib import Path

GENERATOR_VERSIONS = (1, 2)  # those whose packages this runtime can serve

_HEADER_BYTES = 4096
_package_hashes: dict[str, bytes] = {}


def require_generator(package: str, version: int) -> None:
    """A generated package calls this before it imports its ops."""
    if version not in GENERATOR_VERSIONS:
        newer = version > max(GENERATOR_VERSIONS)
        raise ImportError(
            f"{package} was made by version {version} of opkiln's generator, which this opkiln cannot run; "
            + ("upgrade opkiln, or " if newer else "")
            + "run `opkiln generate` on its schema again"
        )
    names = vars(sys.modules[package])
    current = schema_hash(names["__file__"])
    if _package_hashes.get(package, current) != current:
        # `importlib.reload` runs only `__init__`, which would find the old ops.
        for name in [name for name in sys.modules if name.startswith(f"{package}.")]:
            del sys.modules[name]
            names.pop(name.removeprefix(f"{package}."), None)
        for name in names.get("__all__", ()):
            names.pop(name, None)
    _package_hashes[package] = current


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
