"""JSON or YAML data in which every value remembers where it was written."""

import bisect
import functools
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from . import limits
from .problems import Location, Problem, SchemaError

Scalar = str | float | bool | None
Keys = tuple[str | int, ...]  # the way from the top of the document to a value

_SURROGATE = re.compile("[\ud800-\udfff]")
_VISIBLE = {
    '"': re.compile(r"\\(?:u\w{4}|x\w{2}|U\w{8}|.)|\S", re.DOTALL),
    "'": re.compile(r"''|\S"),
    "": re.compile(r"\S"),
}
_ESCAPED_SPACE = re.compile(r"\\(?:[nrtfv\s]|(?:u00|x)(?:20|0[9a-dA-D]))")


def quoted(text: str) -> str:
    """A user's text, shortened and escaped for a one-line message."""
    shown = text if len(text) <= 70 else text[:67] + "..."
    return json.dumps(shown, ensure_ascii=not shown.isprintable())


def subject_of(keys: Sequence[str | int]) -> str:
    """The op or optimiser that a value belongs to, as messages name it."""
    kinds: dict[str | int, str] = {"ops": "op", "optimizers": "optimizer"}
    if len(keys) >= 2 and keys[0] in kinds and isinstance(keys[1], str):
        return f"{kinds[keys[0]]} {quoted(keys[1])}"
    return ""


class SchemaFile:
    """A schema's text, with LF line ends."""

    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.text = text
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text))]

    def locate(self, offset: int) -> Location:
        line = bisect.bisect_right(self._line_starts, offset)
        return Location(self.name, line, offset - self._line_starts[line - 1] + 1)


@dataclass(eq=False)
class DataNode:
    value: "Scalar | list[DataNode] | dict[str, DataNode]"
    source: SchemaFile
    start: int
    end: int = 0  # of a scalar, with its closing quote
    quote: str = ""
    key_start: int | None = None

    @property
    def location(self) -> Location:
        return self.source.locate(self.start)

    @property
    def key_location(self) -> Location:
        """Where the value's key stands or, if it has none, the value."""
        return self.source.locate(self.start if self.key_start is None else self.key_start)

    @property
    def fields(self) -> dict[str, "DataNode"]:
        return self.value if isinstance(self.value, dict) else {}

    @property
    def items(self) -> list["DataNode"]:
        return self.value if isinstance(self.value, list) else []

    def has(self, key: str) -> bool:
        """Whether the field is there and not empty."""
        return key in self.fields and self.fields[key].value is not None

    def fields_of(self, key: str) -> dict[str, "DataNode"]:
        return self.fields[key].fields if key in self.fields else {}

    def items_of(self, key: str) -> list["DataNode"]:
        return self.fields[key].items if key in self.fields else []

    def scalar_of(self, key: str) -> Scalar:
        value = self.fields[key].value if key in self.fields else None
        return None if isinstance(value, list | dict) else value

    def plain(self) -> object:
        """The data without its locations."""
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def locate(self, index: int) -> Location:
        """Where the string's character at `index`, or the next visible one, stands in the file."""
        indices, offsets = self._visible
        remaining = max(1, len(indices) - bisect.bisect_left(indices, index))
        return self.source.locate(offsets[-remaining]) if remaining <= len(offsets) else self.location

    @functools.cached_property
    def _visible(self) -> tuple[list[int], list[int]]:
        """The offsets of the visible characters in the string, and in the file.

        Folding and indentation change only white space, so the two pair off one to one. Count
        from the end: an anchor or a block's header may come first in the file.
        """
        if not isinstance(self.value, str):
            return [], []
        margin = len(self.quote)
        written = _VISIBLE[self.quote].finditer(self.source.text, self.start + margin, self.end - margin)
        return (
            [index for index, character in enumerate(self.value) if not character.isspace()],
            [match.start() for match in written if not _ESCAPED_SPACE.fullmatch(match[0])],
        )


@dataclass
class Reader:
    """What the JSON and YAML readers share: the limits, and the rules for keys and scalars."""

    source: SchemaFile
    problems: list[Problem] = field(default_factory=list)
    _values: int = 0
    _characters: int = 0

    def report(self, offset: int, keys: Keys, message: str) -> None:
        self.problems.append(Problem(self.source.locate(offset), subject_of(keys), message))

    def stop(self, offset: int, keys: Keys, message: str) -> NoReturn:
        self.report(offset, keys, message)
        raise SchemaError(self.problems)

    def count(self, offset: int, keys: Keys, characters: int = 0) -> None:
        self._values += 1
        self._characters += characters
        if len(keys) > limits.NESTING:
            self.stop(offset, keys, f"the data is nested more than {limits.NESTING} deep")
        if self._values > limits.VALUES or self._characters > limits.FILE_BYTES:
            self.stop(
                offset,
                keys,
                f"the schema holds more than {limits.VALUES:,} values or {limits.FILE_BYTES:,} characters,"
                " counting every use of an alias; split it into several packages",
            )

    def scalar(self, value: Scalar, start: int, end: int, keys: Keys, quote: str = "") -> DataNode:
        if isinstance(value, float) and not math.isfinite(value):
            written = quoted(self.source.text[start:end])
            self.report(start, keys, f"a number must be finite and below 1.8e308 in size, got {written}")
        if isinstance(value, str) and _SURROGATE.search(value):
            try:
                value = value.encode("utf-16", "surrogatepass").decode("utf-16")
            except UnicodeDecodeError:
                self.report(start, keys, "the text holds half of a surrogate pair, which is no character")
                value = _SURROGATE.sub("?", value)
        return DataNode(value, self.source, start, end, quote)

    def put(self, fields: dict[str, DataNode], key: str, key_start: int, child: DataNode, keys: Keys) -> None:
        child.key_start = key_start
        first = fields.setdefault(key, child)
        if first is not child:
            message = f"duplicate key {quoted(key)}; it is also on line {first.key_location.line}"
            self.report(key_start, (*keys, key), message)
