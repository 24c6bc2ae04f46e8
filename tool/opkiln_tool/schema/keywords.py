"""Locations in the arguments of `opkiln_tool.op`, whose caller never sees the schema that is made of them."""

import functools
import json
from collections.abc import Iterator

from .document import DataNode, SchemaFile
from .problems import Location, SchemaError
from .read_json import JsonReader

KEYWORDS = "<op>"  # the name of such a schema


class KeywordsFile(SchemaFile):
    """A location's file is an argument, as in `backward['x']`. Its line and column are in that string."""

    def locate(self, offset: int) -> Location:
        before = [(name, node) for start, name, node in self._arguments if start <= offset]
        if not before:
            return Location("op()", 0, 0)
        name, node = before[-1]
        if not isinstance(node.value, str) or offset <= node.start:
            return Location(name, 0, 0)
        index = len(json.loads(self.text[node.start : min(offset, node.end - 1)] + '"'))
        location = SchemaFile(name, node.value).locate(index)
        return Location(name, location.line, location.column, node.value.split("\n")[location.line - 1])

    @functools.cached_property
    def _arguments(self) -> list[tuple[int, str, DataNode]]:
        """Each value in the order of the text, with the offset of its key."""
        try:
            [entry] = JsonReader(SchemaFile(self.name, self.text)).read().fields_of("ops").values()
        except SchemaError:  # it is past a limit, which is being reported
            return []
        values = [found for keyword, node in entry.fields.items() for found in _values(keyword, node)]
        return [(node.key_start or node.start, name, node) for name, node in [("name", entry), *values]]


def _values(name: str, node: DataNode) -> Iterator[tuple[str, DataNode]]:
    yield name, node
    for key, child in [*node.fields.items(), *enumerate(node.items)]:
        yield from _values(f"{name}[{key!r}]", child)
