"""What is generated while a program runs, from the schema that a package carries.

That is the whole package, if another version of the generator made it, and any derivative past the first.
Both are kept in the kernel cache, so only the first process that needs one imports the generator.
"""

import copy
import importlib.util
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from ..cache import store
from ..spec.description import OpSpec
from ..spec.kernel import Step
from ..spec.sources import schema_hash

GENERATOR_VERSION = 3

_package_hashes: dict[str, bytes] = {}


def require_generator(package: str, version: int) -> bool:
    """Whether a generated package may import its own ops. If not, this has given it new ones.

    This call, `_schema.SCHEMA` and `_schema.generate(request)` are all that a package shares with other
    versions of opkiln.
    """
    module = sys.modules[package]
    _forget_other_schema(module)
    if version == GENERATOR_VERSION:
        return True
    if importlib.util.find_spec(f"{package}._schema") is None:
        raise ImportError(
            f"{package} was made by version {version} of opkiln's generator, and does not carry its schema; "
            "run `opkiln generate` on that schema again"
        )
    folder = _generated(importlib.import_module(f"{package}._schema"), package, None)
    del sys.modules[f"{package}._schema"], module._schema
    module.__path__ = [str(folder), *module.__path__]  # the user's own modules stay where they are
    start = folder / "__init__.py"
    exec(compile(start.read_bytes(), start, "exec"), vars(module))
    return False


def _forget_other_schema(module: ModuleType) -> None:
    """`importlib.reload` runs only `__init__`, which would find the old ops."""
    package, names = module.__name__, vars(module)
    current = schema_hash(names["__file__"])
    if _package_hashes.setdefault(package, current) != current:
        for name in [name for name in sys.modules if name.startswith(f"{package}.")]:
            del sys.modules[name]
            names.pop(name.removeprefix(f"{package}."), None)
        for name in names.get("__all__", ()):
            names.pop(name, None)
        _package_hashes[package] = current


def derivatives(schema: ModuleType, spec: OpSpec, case: int) -> Callable[[Any], Sequence[Step]]:
    """The function from a `Path` to the steps of that derivative, for one case of an op."""

    def steps(path: Any) -> Sequence[Step]:
        file = _generated(schema, f"{spec.name}-derivative", (spec.name, case, path)) / "_steps" / "steps.py"
        moved = copy.copy(spec)
        moved.file, moved.schema_hash = str(file), schema_hash(str(file))
        names: dict[str, Any] = {}
        exec(compile(file.read_bytes(), file, "exec"), names)
        return names["build"](moved)

    return steps


def _generated(schema: ModuleType, name: str, request: object) -> Path:
    """A folder of this process's own, with the files that the schema's generator gives for a request."""
    import json

    key = [_generator(), repr(schema.SCHEMA), repr(request)]
    entry = store.fetch(name, key, None, ".json", lambda: json.dumps(schema.generate(request)).encode())
    folder = store.scratch_folder()
    for file, text in json.loads(entry.read_bytes()).items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(text, "utf-8")
    return folder


@cache
def _generator() -> str:
    """A fingerprint of the installed generator and of the built-in ops, which formulas call."""
    specs = map(importlib.util.find_spec, ("opkiln_tool", "opkiln"))  # which imports neither
    tool, builtin = (Path(getattr(spec, "origin", "")) for spec in specs)
    files = sorted(path for pattern in ("*.py", "*.jinja") for path in tool.parent.rglob(pattern))
    return store.fingerprint(schema_hash(str(builtin)), *map(Path.read_bytes, files))


def publish(module: str, *public: Any) -> None:
    """Gives functions and classes their public module, named relative to their own. Pickles then name it."""
    for item in public:
        item.__module__ = importlib.util.resolve_name(module, item.__module__.rpartition(".")[0])
