"""YAML text to located data.

PyYAML only parses here. Its own types are YAML 1.1's, where `1e-5` is text and `on` is true, so
scalars are typed below as in YAML 1.2, which agrees with JSON.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import yaml

from .document import DataNode, Keys, Reader, Scalar, quoted

_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")
_CONSTANTS: dict[str, Scalar] = {
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
}
_CORE_TAG = "tag:yaml.org,2002:"
_TAGS = {None, *(_CORE_TAG + name for name in ("str", "int", "float", "bool", "null", "seq", "map"))}
_HINTS = {
    "'\\t'": "YAML is indented with spaces, not tabs",
    "mapping values are not allowed": 'check the indentation, and put text that holds ": " in quotes',
    "sequence entries are not allowed": 'put a value that starts with "- " in quotes',
    "scanning an alias": 'put a value that starts with "*" in quotes',
    "cannot start any token": "put the value in quotes",
    "unknown escape": "use single quotes around text with backslashes",
    "parsing a flow": "inside [...] or {...}, put formulas and text in quotes",
    "parsing a block": "check the indentation, and that quotes go around a whole value",
}


def _typed(text: str) -> Scalar:
    if _NUMBER.fullmatch(text):
        return float(text)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return _CONSTANTS.get(text, text)


def _open_brackets(text: str) -> int:
    return text.count("(") - text.count(")")


class _Loader(yaml.SafeLoader):
    """Takes a tab between tokens or words as a space, as YAML does and PyYAML does not."""

    def scan_to_next_token(self) -> None:
        scanner: Any = super()
        scanner.scan_to_next_token()
        while scanner.peek() == "\t" and not self._in_indentation():
            while scanner.peek() in " \t":
                scanner.forward()
            scanner.scan_to_next_token()

    def scan_plain_spaces(self, indent: int, start_mark: yaml.Mark) -> list[str] | None:
        scanner: Any = super()
        blanks = []
        while scanner.peek() in " \t":
            blanks.append(scanner.peek())
            scanner.forward()
        breaks = scanner.scan_plain_spaces(indent, start_mark)
        return blanks if breaks == [] else breaks

    def _in_indentation(self) -> bool:
        if self.flow_level:
            return False
        before = self.buffer[self.pointer - self.column : self.pointer]
        after = self.buffer[self.pointer : self.pointer + 200].lstrip(" \t")
        return not before.strip() and after[:1] not in "\n\0#"


@dataclass
class YamlReader(Reader):
    _anchors: dict[str, DataNode] = field(default_factory=dict)
    _events: Iterator[Any] = field(init=False)
    _next: Any = None
    _offset: int = 0

    def read(self) -> DataNode:
        self._events = yaml.parse(self.source.text, Loader=_Loader)
        while not isinstance(self._next, yaml.NodeEvent):
            if isinstance(self._take(()), yaml.StreamEndEvent):
                self.stop(0, (), "the schema is empty")
        root = self._value(())
        while not isinstance(self._next, yaml.StreamEndEvent):
            event = self._take(())
            # A closing `---` begins a document that holds nothing.
            if isinstance(event, yaml.NodeEvent) and getattr(event, "value", None) != "":
                self.stop(self._offset, (), 'a schema is one YAML document, but a second follows "---"')
        return root

    def _take(self, keys: Keys) -> Any:
        event = self._next
        if event is not None:
            self._offset = event.start_mark.index
        try:
            self._next = next(self._events, None)
        except yaml.MarkedYAMLError as error:
            cause = ", ".join(filter(None, (error.context, error.problem)))
            hint = next((f"; {hint}" for sign, hint in _HINTS.items() if sign in cause), "")
            unclosed = error.context_mark and "end of stream" in cause
            mark = error.context_mark if unclosed else error.problem_mark
            offset = mark.index if mark else self._offset
            if "\u00a0" in self.source.text[self._offset : offset + 2]:
                hint = "; the text here holds a no-break space (U+00A0), which YAML does not take as a space"
            self.stop(offset, keys, f"not valid YAML: {cause}{hint}")
        except yaml.reader.ReaderError as error:
            self.stop(error.position, keys, f"YAML does not allow the character U+{error.character:04X}")
        except (ValueError, OverflowError):  # PyYAML converts escapes and versions without checking them
            self.stop(self._offset, keys, "not valid YAML: an escape or a number after here is out of range")
        return event

    def _value(self, keys: Keys, in_flow: bool = False) -> DataNode:
        event = self._take(keys)
        start = self._offset
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self.stop(start, keys, f"the alias *{event.anchor} needs a finished &{event.anchor} above it")
            return self._copy(self._anchors[event.anchor], start, keys)
        self.count(start, keys)
        if event.tag not in _TAGS:
            self.stop(start, keys, 'a schema takes no YAML tags; put a value that starts with "!" in quotes')
        if isinstance(event, yaml.MappingStartEvent):
            node = DataNode(self._fields(keys, bool(event.flow_style)), self.source, start)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = DataNode(self._items(keys, bool(event.flow_style)), self.source, start)
        else:
            node = self._scalar(event, keys, in_flow)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _scalar(self, event: Any, keys: Keys, in_flow: bool) -> DataNode:
        start, end = event.start_mark.index, event.end_mark.index
        if event.style or event.tag == _CORE_TAG + "str":
            quote = event.style if event.style in ("'", '"') else ""
            return self.scalar(event.value, start, end, keys, quote)
        if in_flow and _open_brackets(event.value) > 0 and self.source.text.startswith(",", end):
            return self._rejoin(event, keys)
        return self.scalar(_typed(event.value), start, end, keys)

    def _rejoin(self, event: Any, keys: Keys) -> DataNode:
        """Report text that `[...]` or `{...}` split, and go on with what was meant."""
        start, end = event.start_mark.index, event.end_mark.index
        message = (
            f"YAML split {quoted(event.value + ', ...')} at its comma, because it stands inside"
            " [...] or {...}; put it in quotes, or on a line of its own"
        )
        self.report(end, keys, message)
        depth = _open_brackets(event.value)
        # In a mapping each piece became a key, with an empty value after it.
        while isinstance(self._next, yaml.ScalarEvent) and (depth > 0 or not self._next.value):
            piece = self._take(keys)
            depth += _open_brackets(piece.value)
            end = piece.end_mark.index if piece.value else end
        if depth > 0 or not isinstance(self._next, yaml.ScalarEvent | yaml.CollectionEndEvent):
            self.stop(event.end_mark.index, keys, message)
        return self.scalar(self.source.text[start:end], start, end, keys)

    def _items(self, keys: Keys, in_flow: bool) -> list[DataNode]:
        items: list[DataNode] = []
        while not isinstance(self._next, yaml.SequenceEndEvent):
            items.append(self._value((*keys, len(items)), in_flow))
        self._take(keys)
        return items

    def _fields(self, keys: Keys, in_flow: bool) -> dict[str, DataNode]:
        fields: dict[str, DataNode] = {}
        merged: dict[str, DataNode] = {}
        while not isinstance(self._next, yaml.MappingEndEvent):
            key = self._take(keys)
            key_start = self._offset
            if not isinstance(key, yaml.ScalarEvent):
                self.stop(key_start, keys, 'a key must be a name; put text that starts with "{" in quotes')
            if isinstance(self._next, yaml.MappingEndEvent):
                self.stop(key_start, keys, f"the key {quoted(key.value)} has no value")
            child = self._value((*keys, key.value), in_flow)
            if key.value != "<<":
                self.put(fields, key.value, key_start, child, keys)
                continue
            for base in child.items or [child]:
                if not isinstance(base.value, dict):
                    self.report(key_start, keys, '"<<" merges a mapping, or a list of mappings')
                merged |= {name: node for name, node in base.fields.items() if name not in merged}
        self._take(keys)
        return merged | fields

    def _copy(self, node: DataNode, alias: int, keys: Keys) -> DataNode:
        """Write an alias out, so that it counts against the limits and later steps see a tree."""
        self.count(alias, keys, len(node.value) if isinstance(node.value, str) else 0)
        if isinstance(node.value, dict):
            fields = {key: self._copy(child, alias, (*keys, key)) for key, child in node.value.items()}
            return replace(node, value=fields)
        if isinstance(node.value, list):
            items = [self._copy(child, alias, (*keys, index)) for index, child in enumerate(node.value)]
            return replace(node, value=items)
        return replace(node)
