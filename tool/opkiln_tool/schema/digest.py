"""The hash in the header of generated files: of what a schema says, not of how it is written."""

import ast
import dataclasses
import hashlib
import json
from collections.abc import Mapping

from .model import Op, Optimizer, Schema

_LOCATIONS = frozenset({"location", "locate", "file_name"})
# Named here because the fields of `ast` nodes, and so `ast.dump`, change with Python's version.
_SYNTAX_FIELDS: dict[type[ast.AST], tuple[str, ...]] = {
    ast.Constant: ("value",),
    ast.Name: ("id",),
    ast.BinOp: ("op", "left", "right"),
    ast.UnaryOp: ("op", "operand"),
    ast.BoolOp: ("op", "values"),
    ast.Compare: ("left", "ops", "comparators"),
    ast.IfExp: ("test", "body", "orelse"),
    ast.Call: ("func", "args", "keywords"),
    ast.keyword: ("arg", "value"),
    ast.Subscript: ("value", "slice"),
    ast.Slice: ("lower", "upper", "step"),
    ast.Tuple: ("elts",),
}


def digest(*entries: Op | Optimizer | Schema) -> str:
    """The SHA-256, in hex, of the entries' parsed content. Their order does not matter."""
    texts = {json.dumps(_content(entry), sort_keys=True) for entry in entries}
    return hashlib.sha256("\n".join(sorted(texts)).encode()).hexdigest()


def _content(value: object) -> object:
    if isinstance(value, ast.AST):
        parts = (getattr(value, name) for name in _SYNTAX_FIELDS.get(type(value), ()))
        return [type(value).__name__, *map(_content, parts)]
    if dataclasses.is_dataclass(value):
        # A field at its default is left out, so that one added to the model changes no stored hash.
        fields = (field for field in dataclasses.fields(value) if field.name not in _LOCATIONS)
        names = (field.name for field in fields if getattr(value, field.name) is not field.default)
        return {name: _content(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {key: _content(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_content(item) for item in value]
    if isinstance(value, int) and not isinstance(value, bool):
        return float(value)
    return value
