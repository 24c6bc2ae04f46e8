"""From steps to the lines of a formula. A step gets a line if it has a name, is read twice, or is long."""

import ast
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from .names import Names
from .nodes import argument_name

_LONGEST_EXPRESSION = 60
T = TypeVar("T")


@dataclass(eq=False)
class Term:
    form: str
    args: Mapping[str, "Term"] = field(default_factory=dict)
    name: str = ""
    is_atom: bool = False


def _names_in(form: str) -> list[str]:
    return [tree.id for tree in ast.walk(ast.parse(form)) if isinstance(tree, ast.Name)]


def arguments(form: str, given: Sequence[T]) -> dict[str, T]:
    """Those that the form reads, by their names in it."""
    read = _names_in(form)
    return {argument_name(index): value for index, value in enumerate(given) if argument_name(index) in read}


def as_formula(python: str, names: Iterable[str] = ("width",)) -> str:
    """An expression of SymPy's printing in the formula language, or "" if it needs more than these names."""
    text = re.sub(r"\bmath\.|\b(torch\.sym_)?float(?=\()|\.0\b", "", python).replace("(-1)*", "-")
    text = ast.unparse(ast.parse(text)).replace("+ -", "- ")
    return text if {*_names_in(text)} <= {*names, "sqrt", "exp", "log", "floor", "ceil", "abs"} else ""


class Formula:
    def __init__(self, names: Names) -> None:
        self._names = names
        self._terms: dict[Hashable, Term] = {}  # each after its arguments

    def term(self, form: str, args: Mapping[str, Term] = {}, name: str = "", is_unique: bool = False) -> Term:
        """Equal terms are one, unless they are unique, as draws are."""
        if args and form == "a":
            return args["a"]
        key = object() if is_unique else (form, *args.items())
        term = self._terms.setdefault(key, Term(form, args, is_atom=not (args or is_unique)))
        term.name = term.name or name
        return term

    def written(
        self, results: Sequence[tuple[str, Term]], conditions: Sequence[Term]
    ) -> tuple[list[str], str]:
        """The lines, and the text of the condition. A result with no name is the last line."""
        uses = Counter([*(term for _, term in results), *conditions])
        for term in reversed(self._terms.values()):
            if uses[term]:
                uses.update(term.args[name] for name in _names_in(term.form) if name in term.args)
        given = {term: name for name, term in reversed(results) if not term.is_atom}
        lines, texts = [], dict[Term, str]()
        for term in filter(uses.get, self._terms.values()):
            texts[term] = text = _substituted(
                term.form, {name: texts[arg] for name, arg in term.args.items()}
            )
            is_last = uses[term] == 1 and (term in given or term in conditions)
            wants_line = uses[term] > 1 or term.name or len(text) > _LONGEST_EXPRESSION
            if given.get(term) or (wants_line and not is_last and not term.is_atom):
                texts[term] = given.get(term) or self._names.new(term.name, "t")
                lines.append(f"{texts[term]} = {text}")
        lines += [
            f"{name} = {texts[term]}" if name else texts[term]
            for name, term in results
            if name != texts[term]
        ]
        return lines, "".join(texts[term] for term in conditions)


def _substituted(form: str, texts: Mapping[str, str]) -> str:
    class Substitution(ast.NodeTransformer):
        def visit_Name(self, tree: ast.Name) -> ast.expr:
            return ast.parse(texts[tree.id], mode="eval").body if tree.id in texts else tree

    return ast.unparse(Substitution().visit(ast.parse(form, mode="eval")))
