"""Generates a schema's package and imports it, with no step in between: for notebooks, tests and `verify`.

Another process cannot import such a package, so its pickles carry the schema, and generate it again.
"""

import importlib.util
import sys
import threading
import warnings
from functools import lru_cache
from pathlib import Path
from types import ModuleType

from opkiln_runtime.core.cache.store import scratch_folder

from .generate import Package, generate
from .output import compare, write
from .schema.names import BUILTIN_PACKAGE
from .schema.read import NamedText, SchemaSource, named_text

_lock = threading.RLock()
_generate = lru_cache(maxsize=64)(generate)  # a worker gets the same pickle with each task


def load(schema: SchemaSource) -> ModuleType:
    """The package of a schema, given as a path, as JSON or YAML text, or as a dict.

    Loading a changed schema gives a new module and leaves the old one working. The module pickles, and so do
    its functions and optimisers.
    """
    return load_text(named_text(schema))


load.__module__ = __package__  # the name that pickles hold


def load_text(schema: NamedText) -> ModuleType:
    """Warnings point at the caller's caller."""
    package = _generate(schema)
    for problem in package.warnings:
        warnings.warn(str(problem), stacklevel=3)
    module = import_package(package)
    if package.name != BUILTIN_PACKAGE:
        _make_picklable(module)
    return module


def import_package(package: Package) -> ModuleType:
    if package.name == BUILTIN_PACKAGE:
        return _builtin(package)
    name = f"{package.name.replace('.', '_')}_{package.digest[:12]}"
    with _lock:
        if name not in sys.modules:
            _import(name, package)
        return sys.modules[name]


def _import(name: str, package: Package) -> None:
    folder = scratch_folder() / name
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


class _ModuleName(str):
    """The name of a module in a loaded package. Unpickling it loads that package.

    Pickle stores a function or a class as its `__module__` and its name. With this as their `__module__`,
    they pickle and yet stay plain functions and classes, with no wrapper to call through.
    """

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (sys.modules[self], "__name__")


class _Module(ModuleType):
    def __reduce__(self) -> tuple[object, ...]:
        parent, _, name = self.__name__.rpartition(".")
        if parent:
            return getattr, (sys.modules[parent], name)
        return load, (importlib.import_module(f"{name}._schema").SCHEMA,)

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


def _restore(file: str, text: str, submodule: str) -> str:
    """Pickles of 0.2 call this."""
    return load_text(NamedText(file, text)).__name__ + submodule
