"""Breaks the long lines of generated Python at their brackets, so that templates need not."""

import re
from collections.abc import Iterator

WIDTH = 110
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|\'(?:[^\'\\]|\\.)*\'|[][(){},]')


def wrap_code(text: str) -> str:
    """Also drops each line that holds only indentation, which is where a template had nothing to say."""
    lines, in_docstring = [], False
    for line in text.split("\n"):
        is_code = not (in_docstring or '"""' in line or line.startswith("#"))
        in_docstring ^= line.count('"""') % 2 == 1
        if not line.isspace():
            lines += _wrap(line) if is_code else [line]
    return "\n".join(lines)


def _wrap(line: str) -> list[str]:
    marks = max(_brackets(line), key=lambda marks: marks[-1] - marks[0], default=None)
    if len(line) <= WIDTH or marks is None:
        return [line]
    margin = " " * (len(line) - len(line.lstrip()))
    items = [line[start + 1 : end].strip() for start, end in zip(marks, marks[1:], strict=False)]  # noqa: RUF007
    head = line[: marks[0] + 1]
    together = f"{margin}    {line[marks[0] + 1 : marks[-1]]}"
    if len(together) <= WIDTH and not head.lstrip().startswith("from "):  # linters want one import a line
        return [head, together, margin + line[marks[-1] :]]
    # A comma would make a tuple of a subscript, or of an expression in parentheses.
    keeps_meaning = len(items) > 1 or re.search(r"\w\($|[^\w\])]\[$|\{$", head)
    inner = [
        part for item in items if item for part in _wrap(f"{margin}    {item}{',' if keeps_meaning else ''}")
    ]
    return [head, *inner, margin + line[marks[-1] :]]


def _brackets(line: str) -> Iterator[list[int]]:
    """For each outermost pair of brackets: where it opens, where its own commas are, and where it closes."""
    depth = 0
    marks: list[int] = []
    for token in _TOKEN.finditer(line):
        if token[0] in ("(", "[", "{"):
            depth += 1
            marks = [token.start()] if depth == 1 else marks
        elif depth == 1 and token[0] == ",":
            marks.append(token.start())
        elif token[0] in (")", "]", "}"):
            depth -= 1
            if depth == 0:
                yield [*marks, token.start()]
