"""A formula's text to located syntax trees. Python's parser reads it; nothing ever runs it."""

import ast
import re
import unicodedata
import warnings
from collections.abc import Sequence

from . import limits
from .document import DataNode, quoted
from .lines import STRING, RawLine, split_lines
from .model import Formula, Line
from .names import name_fault
from .problems import Location, Report
from .syntax import depth, normalize_numbers, syntax_faults

_FOREIGN = re.compile(rf"{STRING}|([^\t -~])")
_LOOKALIKES = {"\u2212": "-", "\u2013": "-", "\u00d7": "*", "\u00b7": "*", "\u00f7": "/", "\u00b2": "** 2"}
_LOOKALIKES |= {"\u2264": "<=", "\u2265": ">=", "\u2260": "!=", "\u03c0": "pi", "\u00a0": " "}
_HINTS = {
    r"&&": 'write "and"',
    r"\|\|": 'write "or"',
    r"!(?!=)": 'write "not"',
    r"\?": 'a choice is written "a if condition else b"',
    r"(?<![\w.])[\d.]+(?![eE][-+]?\d)[A-Za-z]": 'a product needs its "*"',
    r"\w = .*[\w)] +\w+ = ": 'put each assignment on a line of its own (in YAML, under "|" or in a list)',
}


def parse_formula(node: DataNode, report: Report) -> Formula | None:
    """The lines of a string, a number or a list of them; None if one was reported as wrong."""
    raw_lines = split_lines(node.items if isinstance(node.value, list) else [node], report)
    if not raw_lines:
        if node.value != []:  # `validate` reported whatever emptied a list
            report(node.location, "the formula is empty")
        return None
    if len(raw_lines) > limits.FORMULA_LINES:
        report(node.location, f"the formula has more than {limits.FORMULA_LINES} lines; split it into ops")
        return None
    lines = [_LineParser(raw, report).parse() for raw in raw_lines]
    return None if None in lines else tuple(line for line in lines if line)


class _LineParser:
    def __init__(self, raw: RawLine, report: Report) -> None:
        self._node, self._start, self._text = raw.node, raw.start, raw.text
        self._report = report
        self._failed = False

    def parse(self) -> Line | None:
        statement = self._statement()
        target: str | tuple[str, ...] | None
        match statement:
            case None:
                return None
            case ast.Expr(value=tree):
                target = None
            case ast.Assign(targets=[ast.Name(id=target)], value=tree):
                self._check_names([target])
            case ast.Assign(targets=[ast.Tuple(elts=[_, _, *_] as items)], value=tree) if all(
                isinstance(item, ast.Name) for item in items
            ):
                target = tuple(map(ast.unparse, items))
                self._check_names(target)
            case ast.AugAssign(target=ast.Name(id=name)):
                self._fail(0, f'a formula has no "+=" or the like; write "{name} = {name} + ..."')
                return None
            case _:
                self._fail(0, f'a line is an expression or "name = expression", got {quoted(self._text)}')
                return None
        if depth(tree) > limits.FORMULA_DEPTH:
            self._fail(0, f"the line is more than {limits.FORMULA_DEPTH} operations deep; name its parts")
            return None
        for byte, message in syntax_faults(tree, self._text):
            self._fail(self._character(byte), message)
        if self._failed:
            return None
        normalize_numbers(tree)
        return Line(target, tree, self._node.locate(self._start), self._locate)

    def _check_names(self, names: Sequence[str]) -> None:
        for name in names:
            # `_` takes a part that is not needed.
            if fault := name_fault(name) if name != "_" or len(names) == 1 else "":
                self._fail(0, fault)

    def _statement(self) -> ast.stmt | None:
        text = self._text
        if len(text) > limits.LINE_CHARACTERS:
            self._fail(0, f"the line is longer than {limits.LINE_CHARACTERS} characters; name its parts")
            return None
        # Python would quietly fold some of these into ASCII letters.
        if foreign := next((match for match in _FOREIGN.finditer(text) if match[1]), None):
            character = foreign[1]
            name = unicodedata.name(character, "a control character").lower()
            hint = f'; write "{_LOOKALIKES[character]}"' if character in _LOOKALIKES else ""
            self._fail(foreign.start(), f"a formula is ASCII, got U+{ord(character):04X} ({name}){hint}")
            return None
        try:
            with warnings.catch_warnings(action="ignore"):
                first, *others = ast.parse(text).body
        except (RecursionError, MemoryError):
            self._fail(0, f"the line is more than {limits.FORMULA_DEPTH} operations deep; name its parts")
            return None
        except (SyntaxError, ValueError) as error:
            hint = next((f"; {hint}" for sign, hint in _HINTS.items() if re.search(sign, text)), "")
            column = min(getattr(error, "offset", None) or len(text), len(text))
            self._fail(
                max(column - 1, 0), f"cannot read {quoted(text)}: {getattr(error, 'msg', error)}{hint}"
            )
            return None
        if others:
            self._fail(self._character(others[0].col_offset), 'start a new line instead of using ";"')
        return first

    def _character(self, byte: int) -> int:
        """Syntax trees count columns in UTF-8 bytes."""
        return len(self._text.encode()[:byte].decode(errors="ignore"))

    def _locate(self, tree: ast.expr) -> Location:
        return self._node.locate(self._start + self._character(getattr(tree, "col_offset", 0)))

    def _fail(self, index: int, message: str) -> None:
        self._failed = True
        self._report(self._node.locate(self._start + index), message)
