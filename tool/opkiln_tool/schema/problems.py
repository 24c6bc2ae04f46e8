"""What is wrong with a schema, and where."""

import difflib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True, order=True)
class Location:
    """A place in a schema file. Lines and columns count from 1, and are 0 where there are none."""

    file: str
    line: int
    column: int
    text: str = field(default="", compare=False)  # the line itself, where no editor can open the file

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}" if self.line else self.file

    @property
    def excerpt(self) -> str:
        """The line with a caret under the column, to end a message."""
        line, column = self.text.expandtabs(1), self.column - 1
        start = max(len(line) - len(line.lstrip()), column - 60)
        return f"\n    {line[start : start + 100]}\n    {' ' * (column - start)}^" if line.strip() else ""


Report = Callable[[Location, str], None]


@dataclass(frozen=True, order=True)
class Problem:
    location: Location
    subject: str  # such as 'op "gelu"'; empty for the schema as a whole
    message: str

    def __str__(self) -> str:
        parts = str(self.location), self.subject, self.message
        return ": ".join(filter(None, parts)) + self.location.excerpt


class SchemaError(ValueError):
    """Every problem found in a schema, in the order of the file."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = sorted(set(problems))
        super().__init__("\n".join(map(str, self.problems)))


def suggestion(word: str, known: Iterable[str]) -> str:
    """The tail of a message about an unknown word: its nearest neighbour, if there is one."""
    near = difflib.get_close_matches(word, sorted(known), n=1)
    return f'; did you mean "{near[0]}"?' if near else ""
