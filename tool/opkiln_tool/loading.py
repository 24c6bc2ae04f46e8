"""Generates a schema's package and imports it, with no step in between: for notebooks, tests and `verify`."""

import atexit
import hashlib
import importlib.util
import os
import shutil
import sys
import tempfile
import threading
import warnings
from functools import cache
from pathlib import Path
from types import ModuleType

from .generate import BUILTIN_PACKAGE, Package, generate
from .output import compare, write
from .schema.read import SchemaSource

_lock = threading.RLock()


def load(schema: SchemaSource) -> ModuleType:
    """The package of a schema, given as a path, as JSON or YAML text, or as a dict.

    Loading a changed schema gives a new module and leaves the old one working.
    """
    package = generate(schema)
    for problem in package.warnings:
        warnings.warn(str(problem), stacklevel=2)
    return import_package(package)


def import_package(package: Package) -> ModuleType:
    if package.name == BUILTIN_PACKAGE:
        return _builtin(package)
    content = "\0".join(part for item in package.files.items() for part in item)
    name = f"{package.name}_{hashlib.sha256(content.encode()).hexdigest()[:12]}"
    with _lock:
        if name not in sys.modules:
            _import(name, package)
        return sys.modules[name]


def _import(name: str, package: Package) -> None:
    folder = _scratch_folder() / name
    write(package.files, folder)
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _builtin(package: Package) -> ModuleType:
    """There is one Tensor class in a process, so there can be only one built-in package."""
    module = importlib.import_module(BUILTIN_PACKAGE)
    if compare(package.files, Path(module.__path__[0])):
        raise ImportError("the installed opkiln package was not made from this schema; run `opkiln generate`")
    return module


@cache
def _scratch_folder() -> Path:
    folder, owner = Path(tempfile.mkdtemp(prefix="opkiln-packages-")), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, True) if os.getpid() == owner else None)
    return folder
