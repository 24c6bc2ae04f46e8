"""Names for a formula and for the Python that calls it, as near to the function's own as is allowed."""

import builtins
import itertools
import keyword
import re
import unicodedata
from collections.abc import Iterable

from ..graph.build import FUNCTIONS
from ..graph.expressions import CONSTANTS
from ..schema import load

_ARGUMENTS = ("out", "axis", "dim", "wanted", "upstream", "seed", "reduction", "grad")


def identifier(text: str, otherwise: str) -> str:
    """Greek letters are spelt out."""
    words = (unicodedata.name(c, "_").split()[-1].lower() if c > "~" else c for c in text)
    name = re.sub(r"^[\d_]+", "", re.sub(r"\W", "_", "".join(words), flags=re.ASCII))[:48].rstrip("_")
    return name or otherwise


class Names:
    """Hands out each name once."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._reserved, self._taken = {*reserved, *keyword.kwlist}, set[str]()

    @classmethod
    def for_ops(cls, count: int) -> "Names":
        """An op of a schema hides the built-in one of its name from the other ops."""
        return cls(["torch", "optim", *([*FUNCTIONS, *load.builtin().ops] if count > 1 else [])])

    @classmethod
    def for_formula(cls, op: str, forms: Iterable[str]) -> "Names":
        called = (name for form in forms for name in re.findall(r"(\w+)\(", form))
        return cls([*called, *CONSTANTS, *_ARGUMENTS, "rand", "dropout", f"{op}_backward", f"record_{op}"])

    @classmethod
    def for_python(cls) -> "Names":
        return cls(["torch", "math", "ops", *vars(builtins)])

    def new(self, wish: str, otherwise: str) -> str:
        name = identifier(wish, otherwise)
        name += "_" * (name in self._reserved)
        numbered = (f"{name}{count}" for count in itertools.count(2))
        name = next(
            name for name in itertools.chain([name], numbered) if name not in self._taken | self._reserved
        )
        self._taken.add(name)
        return name
