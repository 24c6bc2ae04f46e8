"""One op straight from its formula, with no schema to write."""

import argparse
import ast
import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NoReturn

from opkiln_runtime import Dynamic

from .commands import OK
from .commands import verify as verify_command
from .explain import explain_op
from .generate import analyse_schema
from .graph.expressions import CONSTANTS
from .loading import load_text
from .schema.formulas import parse_formula
from .schema.load import SCHEMA_VERSION
from .schema.read import NamedText, keywords_text, read


def op(formula: str | Sequence[str], *, name: str = "op", **fields: object) -> "Function":
    """The function of a formula. The keywords are the other fields of an op in a schema.

    Without `inputs`, they are the formula's free names, in the order in which they first appear.
    """
    if callable(formula):
        raise TypeError(
            f"op: formula must be text, got a callable {type(formula).__name__}; "
            "for a PyTorch function or module, use opkiln.torch.fuse"
        )
    entry = {"formula": formula, **fields}
    data = {"schema_version": SCHEMA_VERSION, "package": "notebook", "ops": {name: entry}}
    if entry.get("inputs") is None:
        entry["inputs"] = _free_names(keywords_text(data)) or None
    schema = keywords_text(data)
    return Function(load_text(schema), name, schema)


op.__module__ = __package__  # the name that pickles hold


def _free_names(schema: NamedText) -> list[str]:
    """Mistakes are passed over here, since loading the op reports them."""
    [node] = read(schema)[0].fields_of("ops").values()
    states = (str(item.fields.get("name", item).value) for item in node.items_of("state"))
    bound = {*CONSTANTS, *node.fields_of("params"), *states}
    free: list[str] = []
    for line in parse_formula(node.fields["formula"], lambda location, message: None) or ():
        trees = list(ast.walk(line.tree))
        called = [tree.func for tree in trees if isinstance(tree, ast.Call)]
        names = [tree for tree in trees if isinstance(tree, ast.Name) and tree not in called]
        free += [tree.id for tree in sorted(names, key=line.locate) if tree.id not in bound]
        bound.update(line.targets)
    return list(dict.fromkeys(free))


class _Text(str):
    """A notebook shows it as it would be printed."""

    def __repr__(self) -> str:
        return str(self)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{self.prog}: {message}")


class Function:
    """What `op` returns: it is called as the op, and has the op's signature and docstring."""

    __wrapped__: Callable[..., Dynamic]

    def __init__(self, package: ModuleType, name: str, schema: NamedText) -> None:
        self._package, self._name, self._schema = package, name, schema
        self.backward: Callable[..., Dynamic] = getattr(package, f"{name}_backward")
        functools.update_wrapper(self, getattr(package, name))

    def __call__(self, /, *arguments: Dynamic, **keywords: Dynamic) -> Dynamic:
        return self.__wrapped__(*arguments, **keywords)

    @property
    def torch(self) -> Callable[..., Dynamic]:
        """The op on PyTorch's tensors."""
        function: Callable[..., Dynamic] = getattr(self._package.torch, self._name)
        return function

    def explain(self) -> str:
        """What `opkiln explain` says: the derived backward, what the tape saves, and the kernels' traffic."""
        return _Text("\n".join(explain_op(analyse_schema(self._schema).ops[self._name])).strip())

    def verify(self, **options: object) -> bool:
        """Runs `opkiln verify`, which prints its table, and says whether the op passed.

        The keywords are the command's options, such as `dtype="float32"`; a list repeats one.
        """
        parser = _Parser(prog="verify", add_help=False, allow_abbrev=False)
        verify_command.declare(parser)
        flags = [
            f"--{option}" if value is True else f"--{option}={value}"
            for option, values in options.items()
            for value in (values if isinstance(values, list | tuple) else [values])
            if value is not None and value is not False
        ]
        arguments = parser.parse_args(flags)
        arguments.schema = self._schema
        return verify_command.run(arguments) == OK

    def __reduce__(self) -> tuple[object, ...]:
        entry = importlib.import_module("._schema", self._package.__name__).SCHEMA["ops"][self._name]
        return functools.partial(op, name=self._name, **entry), ()

    def __repr__(self) -> str:
        return f"<opkiln op {self._name}>"


def _restore(package: ModuleType, name: str, file: str, text: str) -> Function:
    """Pickles of 0.2 call this."""
    return Function(package, name, NamedText(file, text))
