"""The Python signatures of an op: which arguments it takes, in which order, with which types."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..graph.analysis import Analysis
from ..schema.model import Axis, Choice, Input, Optimizer, Param
from .python import AMBIGUOUS
from .text import literal


class Words:
    """The names that generated code needs for itself, spelled so that no name in the schema hides them."""

    _BUILTINS = ("AttributeError", "bool", "float", "int", "tuple")

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self.needs_builtins = self._needs_literal = False  # until one is asked for
        self.ambiguous = not self._taken.isdisjoint(AMBIGUOUS)

    def hides(self, word: str) -> bool:
        return word in self._taken

    def __getitem__(self, word: str) -> str:
        if word not in self._taken:
            return word
        self.needs_builtins |= word in self._BUILTINS
        return f"_builtins.{word}" if word in self._BUILTINS else f"_{word}"

    def one_of(self, choices: Iterable[Choice]) -> str:
        """The type of an argument that takes only these values."""
        self._needs_literal = True
        return f"{self['Literal']}[{', '.join(map(literal, choices))}]"

    @property
    def standard_imports(self) -> list[str]:
        """With the blank line after them. Read it last, once every word has been asked for."""
        imports = ["import builtins as _builtins"] if self.needs_builtins else []
        imports += [f"from typing import {self.imported('Literal')}"] if self._needs_literal else []
        return [*imports, ""] if imports else []

    def preamble(self, ambiguous_rules: str, imports: Iterable[str]) -> str:
        """A module's first lines. Call it last, once every word has been asked for."""
        noqa = [f"# ruff: noqa: {ambiguous_rules}"] if self.ambiguous else []
        return "\n".join([*noqa, *self.standard_imports, *imports])

    def imported(self, *words: str) -> str:
        return ", ".join(word if self[word] == word else f"{word} as {self[word]}" for word in words)


@dataclass(frozen=True)
class Argument:
    name: str
    type: str
    default: str | None = None

    def __str__(self) -> str:
        return f"{self.name}: {self.type}" + ("" if self.default is None else f" = {self.default}")

    @property
    def by_keyword(self) -> str:
        return f"{self.name}={self.name}"


_STATE = Argument("state", "_rt.Dynamic", "None")


def param_argument(param: Param, words: Words, whole: bool = False, is_size: bool = False) -> Argument:
    default = param.default
    if (whole or is_size) and isinstance(default, float) and default.is_integer():
        default = int(default)
    if not param.choices:
        kind = words["int" if is_size else "float"]
    else:
        kind = words["bool"] if isinstance(param.choices[0], bool) else words.one_of(param.choices)
    return Argument(param.name, kind, None if default is None else literal(default))


def reduction_argument(words: Words) -> Argument:
    return Argument("reduction", words.one_of(["mean", "sum", "none"]), '"mean"')


def optimizer_options(optimizer: Optimizer, words: Words) -> list[Argument]:
    """The settings that the runtime gives to every optimiser. A name in the schema takes the place of one."""
    options = [
        Argument("master_weights", words["bool"], "False"),
        Argument("stochastic_rounding", f"{words['bool']} | None", "None"),
        Argument("max_grad_norm", f"{words['float']} | None", "None"),
    ]
    return [option for option in options if not optimizer.uses(option.name)]


class Signature:
    def __init__(self, analysis: Analysis, words: Words | None = None) -> None:
        op = self.op = analysis.declared
        self.words = words = words or Words(
            [op.name, *(i.name for i in op.inputs), *(p.name for p in op.params)]
        )
        self.array = words["ArrayT"]
        self._mixed = f"{words['Mixed']}[{self.array}]"
        products = analysis.linear.products if analysis.linear else ()
        self.factors = [op.inputs[slot] for pair in products for slot in pair]
        self.floats = [item.name for item in op.inputs if not item.kind.is_integer]
        self.inputs = [self._input(item) for item in op.inputs]
        # A param that a loss compares with its targets is a class index, and reads best as one.
        ignore = op.loss.ignore if op.loss else None
        indices = {node.id for node in ast.walk(ignore.tree) if isinstance(node, ast.Name)} if ignore else ()
        sizes = analysis.size_params
        self.params = [param_argument(p, words, p.name in indices, p.name in sizes) for p in op.params]
        self.options = self._options(analysis.axis, analysis.has_parts)
        self.settings = [*self.params, *self.options]
        self.seed = [Argument("seed", f"{words['int']} | None", "None")] if analysis.is_random else []
        self.direction = [Argument("reverse", words["bool"], "False")] if op.state else []
        self.carried = (
            [_STATE, Argument("return_state", words["bool"], "False"), *self.direction] if op.state else []
        )
        self.keywords = [*self.settings, *self.carried, *self.seed]
        self.result = self._tuple(self.array, len(op.outputs))
        self.gradient = self._tuple(self.array if len(self.floats) == 1 else "_rt.Dynamic", len(self.floats))
        if op.state:  # `return_state` and `state` decide what comes back
            self.result = self.gradient = "_rt.Dynamic"

    @property
    def has_mixed(self) -> bool:
        """Whether an argument has the type `Mixed`, as the `grad` of a single result does."""
        return not self.op.outputs or any(self._mixed in item.type for item in self.inputs)

    def _input(self, item: Input) -> Argument:
        if item.kind.is_integer:
            return Argument(item.name, "_rt.Operand")
        if item.default is not None:
            return Argument(item.name, f"{self._mixed} | None", "None")
        return Argument(item.name, self._mixed if len(self.floats) > 1 else self.array)

    def _options(self, axis: Axis | None, has_parts: bool) -> list[Argument]:
        words, options = self.words, []
        if axis is Axis.ONE:
            options.append(Argument("axis", words["int"] if has_parts else "_rt.RowAxes", "-1"))
        if axis is Axis.TIME:
            options.append(Argument("axis", f"{words['int']} | None", "None"))
        if axis is Axis.ANY:
            options += [Argument("axis", "_rt.Axes", "None"), Argument("keepdims", words["bool"], "False")]
        if self.op.dtype_argument:
            options.append(Argument("dtype", "_rt.DTypeLike", "None"))
        if self.op.loss:
            options.append(reduction_argument(words))
        return options

    def _tuple(self, item: str, count: int) -> str:
        return f"{self.words['tuple']}[{', '.join([item] * count)}]" if count > 1 else item

    def _out(self, count: int) -> Argument:
        return Argument("out", f"{self.array} | None" if count < 2 else "_rt.Operands | None", "None")

    @property
    def forward(self) -> list[str]:
        """Params are keyword-only, unless the op has one input."""
        positional = len(self.settings) if len(self.inputs) == 1 else 0
        keyword_only = [*self.keywords[positional:], self._out(len(self.op.outputs))]
        return [*map(str, [*self.inputs, *self.settings[:positional]]), "*", *map(str, keyword_only)]

    @property
    def method(self) -> list[str]:
        return ["self", *(text.replace(self.array, "Tensor") for text in self.forward[1:])]

    @property
    def backward(self) -> list[str]:
        grad = Argument(self.op.grad_name, "_rt.Operands" if self.op.outputs else self._mixed)
        positional = [*(replace(item, default=None) for item in self.inputs), grad]
        seed = [Argument("seed", self.words["int"]) for _ in self.seed]
        count = len(self.floats) + len(self.op.state)
        wanted = [Argument("wanted", "_rt.Wanted | None", "None")] if count > 1 else []
        states = [_STATE, replace(_STATE, name="grad_state"), *self.direction] if self.op.state else []
        out = Argument("out", "_rt.Dynamic", "None") if self.op.state else self._out(count)
        keywords = [*self.settings, *states, *seed, *wanted, out]
        return [*map(str, positional), "*", *map(str, keywords)]

    @property
    def record(self) -> list[str]:
        untyped = [Argument(item.name, "_rt.Dynamic") for item in (*self.inputs, self._out(1))]
        return [
            *map(str, untyped[:-1]),
            *(str(replace(s, default=None)) for s in self.keywords),
            str(untyped[-1]),
        ]
