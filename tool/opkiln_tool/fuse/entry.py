"""Writes one op as a schema entry, and says how its operands and results line up with its space."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch

from . import private
from .axes import Dim, Dims, flat, resolved, size_of
from .formula import Formula, Term, arguments, as_formula
from .names import Names
from .nodes import Along, Array, Leaf, Node, Number, Product, Value, walk
from .origins import FuseError
from .rules.elementwise import DROPOUT
from .stages import Call

# The dtypes that a kernel stores as PyTorch would. It saturates float8, and gives that no gradient.
_STORED = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_STORED |= {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}


@dataclass
class Operand:
    name: str
    leaf: Leaf
    kind: str  # an input's kind in the schema, or "factor" for an input of `linear`
    dims: Dims = ()  # that it is viewed with
    expanded: Dims = ()  # that it is then expanded to, unless there are none


@dataclass
class Result:
    name: str
    dims: Dims
    dtype: torch.dtype
    has_gradient: bool


class Context(NamedTuple):
    """What an entry needs to know of the whole function."""

    key: Callable[[Array], Hashable]  # is the same for equal arrays
    is_read_once: Callable[[Array], bool]
    # For a schema that a user will keep, the function's own numbers. Its params then have defaults, and what
    # Python works out from them is in the formula. Otherwise Python works that out, in float64.
    numbers: Sequence[tuple[str, Any]] | None


class Entry:
    def __init__(self, name: str, call: Call, context: Context) -> None:
        self._call, self._layout, self._key, self._numbers = call, call.layout, context.key, context.numbers
        self._roots = [value.node for value in self._layout.values]
        self._nodes = walk(self._roots)
        self._space = self._layout.space()
        forms = (form for node in self._nodes for form in (node.form, getattr(node, "last_axis_form", "")))
        self._names = Names.for_formula(name, forms)
        self.name = name
        self.operands: dict[Hashable, Operand] = {}
        self.params: dict[Hashable, tuple[str, Any]] = {}  # each one's name and number

        self._kinds = self._input_kinds()
        self._drawn = self._drawn_in_kernel(context.is_read_once)
        self._line_up()
        self.results = self._results()
        self._lines, self._ignore = self._write_formula()

    @property
    def has_product(self) -> bool:
        return any(isinstance(node, Product) for node in self._layout.steps)

    @property
    def is_autocast(self) -> bool:
        device = self._call.results[0].device.type
        return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)

    @property
    def dim(self) -> int | tuple[int, ...] | None:
        """The op's argument."""
        places = [at - len(self._space) for at, dim in enumerate(self._space) if {*dim} & {*self._layout.row}]
        return places[0] if len(places) == 1 else tuple(places) or None

    @property
    def takes_dim(self) -> bool:
        """An op that always runs along the last axis has the argument only where PyTorch may mean another."""
        if self.dim is None or self.has_product:
            return False
        is_pinned = any(self._form(node) == node.last_axis_form for node in self._layout.steps)
        is_ambiguous = any(operand.kind in ("index", "weight") for operand in self.operands.values())
        return not is_pinned or (is_ambiguous and not self._layout.has_parts)

    def fields(self) -> dict[str, Any]:
        kinds = {"factor": "plain"}
        inputs = [
            {"name": item.name, "kind": kinds.get(item.kind, item.kind)} for item in self.operands.values()
        ]
        fields: dict[str, Any] = {
            "inputs": [item["name"] if item["kind"] == "plain" else item for item in inputs]
        }
        if self.params:
            fields["params"] = {name: self._default(value) for name, value in self.params.values()}
        is_usual = not self.is_autocast or self.has_product
        dtypes = [
            {}
            if is_usual and result.dtype == self._usual_dtype()
            else {"dtype": str(result.dtype).split(".")[1]}
            for result in self.results
        ]
        if len(dtypes) == 1:
            fields |= dtypes[0]
        else:
            pairs = zip(self.results, dtypes, strict=True)
            fields["outputs"] = [
                {"name": result.name, **dtype} if dtype else result.name for result, dtype in pairs
            ]
        if self._call.reduction:
            fields["loss"] = {"ignore": self._ignore} if self._ignore else True
        return {**fields, "formula": self._lines}

    def detached(self) -> set[Array]:
        """The arrays that no gradient reaches. PyTorch gives those None, where an op would give zeros."""
        reached = {self._key(leaf.array) for leaf in _differentiated(self._roots)}
        arrays = (operand.leaf.array for operand in self.operands.values())
        return {array for array in arrays if _requires_grad(array) and self._key(array) not in reached}

    # Operands

    def _input_kinds(self) -> dict[Leaf, str]:
        kinds = {node: "plain" for node in self._nodes if isinstance(node, Leaf)}
        picks = [node for node in self._layout.steps if node.index_kind]
        per_row = [value.node for value in self._layout.values if self._layout.is_per_row(value)]
        per_row += [node.args[1] for node in picks if node.index_kind == "index"]
        kinds |= {node: "row" for node in _outside_steps(per_row) if isinstance(node, Leaf)}
        kinds |= {node.args[1]: node.index_kind for node in picks if isinstance(node.args[1], Leaf)}
        indices = {self._identity(leaf) for leaf, kind in kinds.items() if kind == "index"}
        kinds |= {leaf: "index" for leaf in kinds if self._identity(leaf) in indices}
        products = (node for node in self._layout.steps if isinstance(node, Product))
        return kinds | {leaf: "factor" for node in products for leaf in node.args if isinstance(leaf, Leaf)}

    def _identity(self, leaf: Leaf) -> Hashable:
        return self._key(leaf.array), flat(leaf.dims)

    def _drawn_in_kernel(self, is_read_once: Callable[[Array], bool]) -> set[Leaf]:
        """A kernel draws a number for each element of its space, which its other inputs must span."""
        plain = [leaf for leaf, kind in self._kinds.items() if kind == "plain"]
        spanned = {
            axis for leaf in plain if leaf.array.function is not torch.rand for axis in flat(leaf.dims)
        }
        if self.has_product or not spanned or not spanned.issuperset(self._axes_beside_parts()):
            return set()
        if self._layout.has_parts:  # only `dropout` draws for the length of its own argument
            dropped = {node.args[2] for node in self._nodes if node.form == DROPOUT}
            plain = [leaf for leaf in plain if leaf in dropped and {*flat(leaf.dims)} & {*self._layout.row}]
        return {
            leaf
            for leaf in plain
            if leaf.array.function is torch.rand
            and is_read_once(leaf.array)
            and self._axes_beside_parts() <= {*flat(leaf.dims)}
        }

    def _axes_beside_parts(self) -> set[Any]:
        return {*flat(self._space)}.difference(self._layout.row if self._layout.has_parts else ())

    def _placed(self, axes: Dim) -> Dims:
        """The space's dims as an array with these axes has them."""
        row = {*self._layout.row} if self._layout.has_parts else set()
        own = tuple(axis for axis in axes if axis in row)
        return tuple(own if row & {*dim} else dim if {*dim} <= {*axes} else () for dim in self._space)

    def _per_row(self, dims: Dims) -> Dims:
        return tuple(
            dim for dim, own in zip(dims, self._space, strict=True) if not {*own} & {*self._layout.row}
        )

    def _line_up(self) -> None:
        leaves = sorted(
            (leaf for leaf in self._kinds if leaf not in self._drawn), key=lambda leaf: leaf.array.position
        )
        for leaf in leaves:
            key = self._operand_key(leaf)
            if key not in self.operands:
                self.operands[key] = Operand(self._names.new(leaf.array.name, "x"), leaf, self._kinds[leaf])
        plain = [operand for operand in self.operands.values() if operand.kind == "plain"]
        plain.sort(key=lambda operand: -len(operand.leaf.dims))
        if not self.has_product:  # leading dims of size 1 that no input has would only cost views
            rank = len(plain[0].leaf.dims)
            while len(self._space) > rank and not self._space[0]:
                self._space = self._space[1:]
        for operand in self.operands.values():
            operand.dims = self._placed(flat(operand.leaf.dims))
            if operand.kind in ("row", "index"):
                operand.dims, operand.expanded = self._per_row(operand.dims), self._per_row(self._space)
        factors = [node for node in self._layout.steps if isinstance(node, Product)]
        for product in factors:
            left, right = (self.operands[self._operand_key(leaf)] for leaf in product.args)
            left.dims = (*self._per_row(self._placed(flat(left.leaf.dims))), resolved(product.sources[0]))
            right.dims = (product.row, resolved(product.sources[1]))
        self._span(plain, [self.operands[self._operand_key(product.args[0])] for product in factors])

    def _span(self, plain: list[Operand], lefts: list[Operand]) -> None:
        """The plain inputs must broadcast to the whole space. Those of a loss must each have its shape."""
        first = [*lefts, *plain][0]
        needed = self._axes_beside_parts().difference(self._layout.row if lefts else ())
        spanning = [first] if self._call.reduction else [*lefts, *plain]
        if not needed <= {*flat(dim for operand in spanning for dim in operand.dims)}:
            whole = self._per_row(self._space) if lefts else self._placed((*needed, *flat(first.dims)))
            first.expanded = (*whole, *first.dims[len(whole) :])
        for operand in plain:
            if operand is not first:
                if self._call.reduction and flat(operand.dims) != flat(first.expanded or first.dims):
                    operand.kind = "weight"
                if operand.kind == "weight" or not self._call.reduction:
                    while len(operand.dims) > len(operand.leaf.dims) and not operand.dims[0]:
                        operand.dims = operand.dims[1:]

    def _operand_key(self, leaf: Any) -> Hashable:
        return self._identity(leaf), self._kinds[leaf]

    # Results

    def _usual_dtype(self) -> torch.dtype:
        """That of a result for which the entry names none."""
        dtypes = [item.leaf.dtype for item in self.operands.values() if item.kind in ("plain", "factor")]
        floats = [dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1]
        if not floats:
            return torch.float32 if any(dtype.is_floating_point for dtype in dtypes) else torch.float64
        return reduce(torch.promote_types, floats, torch.float32 if self.has_product else floats[0])

    def _results(self) -> list[Result]:
        for node in self._nodes:
            for arg in node.args:
                if arg.dtype.is_floating_point and arg.dtype.itemsize == 1 and arg.args:
                    raise FuseError(
                        "only a result can be rounded to float8; return it, and go on outside", arg.origin
                    )
        needs_float64 = any(node.needs_float64 or node.dtype == torch.float64 for node in self._nodes)
        dtypes = [value.dtype for value in self._call.results]
        if needs_float64 and torch.float64 not in [*dtypes, *(leaf.dtype for leaf in self._kinds)]:
            dtypes = [torch.float64] * len(dtypes)  # a kernel computes in float64 only for such an operand
        elif self.has_product:
            dtypes = [self._usual_dtype() if dtype.is_floating_point else dtype for dtype in dtypes]
        return [
            Result(
                self._names.new(value.node.name, "y") if len(dtypes) > 1 else "",
                () if self._call.reduction else self._result_dims(value),
                dtype if dtype in _STORED else torch.float32,
                _requires_grad(value.node),
            )
            for value, dtype in zip(self._layout.values, dtypes, strict=False)
        ]

    def _result_dims(self, value: Value) -> Dims:
        dims = self._placed(flat(value.dims))
        is_part = any(isinstance(node, Along) and node.is_part for node in _outside_steps([value.node]))
        return self._per_row(dims) if self._layout.is_per_row(value) and not is_part else dims

    # The formula

    def _write_formula(self) -> tuple[list[str], str]:
        """The lines, and a loss's condition for ignoring."""
        formula, terms = Formula(self._names), dict[Node, Term]()

        def term_of(node: Node) -> Term:
            if node not in terms:
                terms[node] = formula.term(self._atom(node), is_unique=node in self._drawn)
            return terms[node]

        for node in self._nodes:
            if not isinstance(node, Leaf | Number):
                form, is_random = self._form(node), not self._drawn.isdisjoint(node.args)
                used = {name: term_of(arg) for name, arg in arguments(form, node.args).items()}
                terms[node] = formula.term(form, used, node.name, is_random)
        results = [
            (result.name, term_of(root)) for result, root in zip(self.results, self._roots, strict=False)
        ]
        return formula.written(results, [*map(term_of, self._roots[len(results) :])])

    def _form(self, node: Node) -> str:
        if node.form == DROPOUT and node.args[2] in self._drawn:
            return "dropout(a, b)"
        if not isinstance(node, Along) or self.dim != -1:
            return node.form
        has_computed_index = node.index_kind and not isinstance(node.args[1], Leaf)
        return node.form if has_computed_index else node.last_axis_form or node.form

    def _atom(self, node: Node) -> str:
        if not isinstance(node, Number):
            return "rand()" if node in self._drawn else self.operands[self._operand_key(node)].name
        if not node.is_param:
            return _literal(node.value)
        return self._spelt_out(node.value) or self._param(node.name, node.value, node)

    def _param(self, wish: str, value: Any, key: Hashable = None) -> str:
        key = private.expression(value) if private.symbols(value) else key
        if key not in self.params:
            self.params[key] = self._names.new(wish, "c"), value
        return self.params[key][0]

    def _spelt_out(self, value: Any) -> str:
        """The number in terms of the function's own and the row's width, if a formula can say it so."""
        if self._numbers is None or not (symbols := private.symbols(value)):
            return ""
        width = size_of(self._layout.row) if not self._layout.has_parts else 1
        known = dict.fromkeys(private.forms_of(width), "width")
        own = [(name, number) for name, number in self._numbers if symbols & private.symbols(number)]
        placeholders = {form: "width" for _, number in own for form in private.forms_of(number)}
        if not as_formula(private.python_text(value, placeholders | known)):
            return ""
        known |= {
            form: self._param(name, number) for name, number in own for form in private.forms_of(number)
        }
        return as_formula(private.python_text(value, known), known.values())

    def _default(self, value: Any) -> float:
        """One that the op never uses only tells the generator whether the param is a whole number."""
        is_float, value = isinstance(value, float | torch.SymFloat), private.hint(value)
        return value + 0 if self._numbers is not None and math.isfinite(value) else 0.5 if is_float else 1


def _outside_steps(roots: Iterable[Node]) -> list[Node]:
    return walk(roots, lambda node: isinstance(node, Along))


def _differentiated(roots: Iterable[Node]) -> list[Leaf]:
    def is_cut(node: Node) -> bool:
        return not node.dtype.is_floating_point or node.form.startswith("stop_gradient(")

    return [node for node in walk(roots, is_cut) if isinstance(node, Leaf) and not is_cut(node)]


def _requires_grad(item: Node | Array) -> bool:
    if isinstance(item, Node):
        return any(_requires_grad(leaf.array) for leaf in _differentiated([item]))
    sources = [item.stage[item.index].node] if item.stage else private.leaves(item.args)
    return item.requires_grad or any(
        _requires_grad(source) for source in sources if isinstance(source, Node | Array)
    )


def _literal(value: float) -> str:
    if math.isnan(value):
        return "inf - inf"
    return repr(int(value) if isinstance(value, bool) else value).removesuffix(".0")
