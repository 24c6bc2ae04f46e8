"""What is wrong with a schema, and where."""

import difflib
from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Location:
    """A place in a schema file. Lines and columns count from 1."""

    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


Report = Callable[[Location, str], None]


@dataclass(frozen=True, order=True)
class Problem:
    location: Location
    subject: str  # such as 'op "gelu"'; empty for the schema as a whole
    message: str

    def __str__(self) -> str:
        return ": ".join(part for part in (str(self.location), self.subject, self.message) if part)


class SchemaError(ValueError):
    """Every problem found in a schema, one to a line, in the order of the file."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = sorted(set(problems))
        super().__init__("\n".join(map(str, self.problems)))


def suggestion(word: str, known: Iterable[str]) -> str:
    """The tail of a message about an unknown word: its nearest neighbour, if there is one."""
    near = difflib.get_close_matches(word, sorted(known), n=1)
    return f'; did you mean "{near[0]}"?' if near else ""
