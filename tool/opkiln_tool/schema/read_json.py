"""JSON text to located data. The standard parser keeps no locations and lets duplicate keys pass."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from .document import DataNode, Keys, Reader, Scalar, quoted

_SPACE = re.compile(r"[ \t\n]*")
_COMMENT = re.compile(r"(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*+"')
_WORD = re.compile(r"[\w.+-]+|.")
_NUMBER = re.compile(r"-?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?|Infinity)|NaN")
_CONSTANTS: dict[str, Scalar] = {"true": True, "false": False, "null": None}
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


@dataclass
class JsonReader(Reader):
    _offset: int = 0

    def read(self) -> DataNode:
        root = self._value(())
        if self._peek(()):
            self._unexpected((), "the end of the file")
        return root

    def _peek(self, keys: Keys) -> str:
        """Move to the next token and give its first character, or "" at the end."""
        text = self.source.text
        while True:
            if space := _SPACE.match(text, self._offset):
                self._offset = space.end()
            comment = _COMMENT.match(text, self._offset)
            if not comment:
                return text[self._offset : self._offset + 1]
            self.report(self._offset, keys, 'JSON has no comments; use a "doc" field, or write YAML')
            self._offset = comment.end()

    def _value(self, keys: Keys) -> DataNode:
        first = self._peek(keys)
        start = self._offset
        self.count(start, keys)
        if first == "{":
            return DataNode(self._fields(keys), self.source, start)
        if first == "[":
            return DataNode(
                [self._value((*keys, index)) for index in self._members("]", keys)], self.source, start
            )
        if first == '"':
            text = self._string(keys)
            return self.scalar(text, start, self._offset, keys, quote='"')
        word = self._word()
        if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
            self._unexpected(keys, "a value")
        self._offset += len(word)
        return self.scalar(_CONSTANTS[word] if word in _CONSTANTS else float(word), start, self._offset, keys)

    def _fields(self, keys: Keys) -> dict[str, DataNode]:
        fields: dict[str, DataNode] = {}
        for _ in self._members("}", keys):
            if self._peek(keys) != '"':
                self._unexpected(keys, "a key in double quotes")
            key_start = self._offset
            key = self._string(keys)
            if self._peek(keys) != ":":
                self._unexpected(keys, '":"')
            self._offset += 1
            self.put(fields, key, key_start, self._value((*keys, key)), keys)
        return fields

    def _members(self, closer: str, keys: Keys) -> Iterator[int]:
        """Pass the brackets and commas, and pause at each member for the caller to read it."""
        self._offset += 1
        index = 0
        while self._peek(keys) != closer:
            if index:
                if self._peek(keys) != ",":
                    self._unexpected(keys, f'"," or "{closer}"')
                comma = self._offset
                self._offset += 1
                if self._peek(keys) == closer:
                    self.report(comma, keys, f'JSON allows no trailing comma before "{closer}"; remove it')
                    break
            yield index
            index += 1
        self._offset += 1

    def _string(self, keys: Keys) -> str:
        start = self._offset
        match = _STRING.match(self.source.text, start)
        if not match:
            self.stop(start, keys, "this string is not closed on its line; write a line break as \\n")
        self._offset = match.end()
        try:
            return str(json.loads(match[0], strict=False))
        except json.JSONDecodeError as error:
            self.stop(start + error.pos, keys, "JSON has no such escape; write a backslash as \\\\")

    def _word(self) -> str:
        match = _WORD.match(self.source.text, self._offset)
        return match[0] if match else ""

    def _unexpected(self, keys: Keys, expected: str) -> None:
        word = self._word()
        hint = ""
        if word in _PYTHON_CONSTANTS:
            hint = f"; JSON spells it {_PYTHON_CONSTANTS[word]}"
        elif word and word in "'\u2018\u2019\u201c\u201d":
            hint = "; JSON strings take straight double quotes"
        elif expected == "a value" and re.match(r"[+-]?[.\d]", word):
            hint = "; JSON numbers are written like 1, 0.5 and -1e-5"
        found = {"": "the end of the file", '"': "a string"}.get(word, quoted(word))
        self.stop(self._offset, keys, f"not valid JSON: expected {expected}, got {found}{hint}")
