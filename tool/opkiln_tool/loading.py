"""Generates a schema's package and imports it, with no step in between: for notebooks, tests and `verify`.

Another process cannot import such a package, so its pickles carry the schema, and generate it again.
"""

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

from .generate import Package, generate
from .output import compare, write
from .schema.names import BUILTIN_PACKAGE
from .schema.read import NamedText, SchemaSource, named_text

_lock = threading.RLock()
_schemas: dict[str, NamedText] = {}  # by the name of their package's module


def load(schema: SchemaSource) -> ModuleType:
    """The package of a schema, given as a path, as JSON or YAML text, or as a dict.

    Loading a changed schema gives a new module and leaves the old one working. The module pickles, and so do
    its functions and optimisers.
    """
    return load_text(named_text(schema))


def load_text(schema: NamedText) -> ModuleType:
    """Warnings point at the caller's caller."""
    package = generate(schema)
    for problem in package.warnings:
        warnings.warn(str(problem), stacklevel=3)
    module = import_package(package)
    if package.name != BUILTIN_PACKAGE:
        _schemas[module.__name__] = schema
        _make_picklable(module)
    return module


def import_package(package: Package) -> ModuleType:
    if package.name == BUILTIN_PACKAGE:
        return _builtin(package)
    content = "\0".join(part for item in package.files.items() for part in item)
    name = f"{package.name.replace('.', '_')}_{hashlib.sha256(content.encode()).hexdigest()[:12]}"
    with _lock:
        if name not in sys.modules:
            _import(name, package)
        return sys.modules[name]


def _import(name: str, package: Package) -> None:
    folder = _scratch_folder() / str(os.getpid()) / name  # forked workers may all write one package at once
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


class _ModuleName(str):
    """The name of a module in a loaded package. Unpickling it loads that package.

    Pickle stores a function or a class as its `__module__` and its name. With this as their `__module__`,
    they pickle and yet stay plain functions and classes, with no wrapper to call through.
    """

    def __reduce__(self) -> tuple[object, ...]:
        package = self.partition(".")[0]
        return _restore, (*_schemas[package], self.removeprefix(package))


class _Module(ModuleType):
    def __reduce__(self) -> tuple[object, ...]:
        return importlib.import_module, (_ModuleName(self.__name__),)

    def __setattr__(self, name: str, value: object) -> None:
        """Python sets a submodule on its parent after importing it, which for `torch` is at its first use."""
        if isinstance(value, ModuleType) and value.__name__ == f"{self.__name__}.{name}":
            _make_picklable(value)
        super().__setattr__(name, value)


def _make_picklable(module: ModuleType) -> None:
    module.__class__ = _Module
    for name in vars(module).get("__all__", ()):
        value = getattr(module, name)
        if isinstance(value, ModuleType):
            _make_picklable(value)
        else:
            value.__module__ = _ModuleName(value.__module__)


@cache  # a worker gets the same pickle with each task
def _restore(file: str, text: str, submodule: str) -> str:
    """Stored pickles call this, so its name and its arguments must stay."""
    return load_text(NamedText(file, text)).__name__ + submodule
