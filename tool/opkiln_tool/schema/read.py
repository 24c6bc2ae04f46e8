"""From a path, text or dict to located data: encodings, line ends and the choice of format."""

import json
import numbers
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from . import limits
from .document import DataNode, SchemaFile
from .keywords import KEYWORDS, KeywordsFile
from .problems import Location, Problem, SchemaError, suggestion
from .read_json import JsonReader

if TYPE_CHECKING:
    from .read_yaml import YamlReader


class NamedText(NamedTuple):
    """A schema that no longer depends on a file or a dict. Messages cite it by `name`."""

    name: str
    text: str


SchemaSource = Path | str | Mapping[str, Any] | NamedText

_LOOKS_LIKE_JSON = re.compile(r'\s*(?:\{\s*["/]|/[/*])')
_TOO_LARGE = f"the schema is larger than {limits.FILE_BYTES // 2**20} MiB; split it into several packages"


def named_text(source: SchemaSource) -> NamedText:
    if isinstance(source, NamedText):
        return source
    if isinstance(source, Mapping):
        return NamedText("<dict>", _dump(source, "<dict>"))
    if isinstance(source, str) and _is_text(source):
        return NamedText("<text>", source)
    if isinstance(source, str | os.PathLike):
        return NamedText(os.fspath(source), _read_file(Path(source)))
    raise TypeError(f"a schema is a path, its text or a dict, got {type(source).__name__}")


def keywords_text(schema: Mapping[str, Any]) -> NamedText:
    """The schema of one op, whose problems are located in the op's own fields."""
    return NamedText(KEYWORDS, _dump(schema, "op()"))


def read(source: SchemaSource) -> tuple[DataNode, list[Problem]]:
    """The data, and the problems that did not stop the reading."""
    name, text = named_text(source)
    if len(text) > limits.FILE_BYTES:
        _refuse(name, _TOO_LARGE)
    text = re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff"))
    if not text.strip():
        _refuse(name, "the schema is empty")
    if text.lstrip().startswith("```"):
        _refuse(name, "the schema is inside a Markdown code fence; remove the ``` lines")
    suffix = Path(name).suffix.lower()
    is_json = suffix == ".json" or (suffix not in (".yaml", ".yml") and _LOOKS_LIKE_JSON.match(text))
    file = (KeywordsFile if name == KEYWORDS else SchemaFile)(name, text)
    reader = (JsonReader if is_json else _yaml_reader())(file)
    return reader.read(), reader.problems


def _yaml_reader() -> "type[YamlReader]":
    """The built-in schema is JSON, and is read where there is no PyYAML."""
    from .read_yaml import YamlReader

    return YamlReader


def _refuse(name: str, message: str) -> NoReturn:
    raise SchemaError([Problem(Location(name, 1, 1), "", message)]) from None


def _is_text(source: str) -> bool:
    """A whole schema takes several lines, or braces; a path has neither."""
    return "\n" in source or "\r" in source or source.lstrip("\ufeff \t")[:1] in ("{", "")


def _read_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except FileNotFoundError:
        _refuse(str(path), "there is no such file" + suggestion(path.name, _neighbours(path)))
    except (OSError, ValueError) as error:
        _refuse(str(path), f"cannot read the schema: {getattr(error, 'strerror', None) or error}")
    if len(data) > limits.FILE_BYTES:
        _refuse(str(path), _TOO_LARGE)
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        before, byte = error.object[: error.start].decode(encoding, "replace"), error.object[error.start]
        message = f"the byte 0x{byte:02X} is not {error.encoding.upper()} text; save the file as UTF-8"
        raise SchemaError([Problem(SchemaFile(str(path), before).locate(len(before)), "", message)]) from None


def _neighbours(path: Path) -> list[str]:
    try:
        return [other.name for other in path.parent.iterdir()]
    except OSError:
        return []


def _dump(data: Mapping[str, Any], name: str) -> str:
    """A dict as indented JSON, which gives its values locations and holds it to the same rules."""
    pieces: list[str] = []
    size = 0
    try:
        for piece in json.JSONEncoder(indent=2, ensure_ascii=False, default=_as_json).iterencode(data):
            pieces.append(piece)
            size += len(piece)
            if size > limits.FILE_BYTES:
                break
    except RecursionError:
        _refuse(name, f"the data is nested more than {limits.NESTING} deep")
    except (TypeError, ValueError, OverflowError) as error:
        _refuse(name, f"the dict is not JSON data: {error}")
    return "".join(pieces)


def _as_json(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")
