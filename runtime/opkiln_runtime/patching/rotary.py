"""Rotary embeddings, which attention modules apply through a function of their Python module.

Replacing that function would change every model of the family. Instead the subclass's `forward` is a copy of
the original's bytecode, which looks that one global up under another name.
"""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakTensorKeyDictionary

from ..torch.layout import FLOATS
from ..torch.private import is_eager, version_of
from .forms import (
    NOT_PLAIN,
    Form,
    Op,
    Ops,
    Unrecognised,
    call_in_layout,
    is_hooked,
    is_plain_float,
    note_fallback,
    require_own_forward,
)
from .probing import ARITHMETIC, CASTS, AllowOnly, agree, attempt, gradients_agree, probing, sample

_ALLOWED = ARITHMETIC | CASTS | {"shape", "getitem", "chunk", "split", "cat", "stack", "flatten", "unsqueeze"}
_ALLOWED |= {"repeat_interleave", "repeat"}
_SIGNATURES = [["q", "k", "cos", "sin", "unsqueeze_dim"], ["x", "cos", "sin", "unsqueeze_dim"]]


class _Tables(Enum):
    """What a row of cos or sin holds. `rope` takes the first kind."""

    PER_PAIR = auto()
    PER_ELEMENT = auto()  # most families repeat each angle, but that is up to the function's caller
    FIRST_HALF = auto()  # an angle for each pair, and as many values that are not read


class _Variant(NamedTuple):
    tables: _Tables
    is_interleaved: bool

    def span(self, length: int) -> int:
        """How many elements of a row are rotated, by tables with rows of this length."""
        return 2 * length if self.tables is _Tables.PER_PAIR else length

    def pairs(self, span: int) -> tuple[slice, slice]:
        if self.is_interleaved:
            return slice(0, span, 2), slice(1, span, 2)
        return slice(0, span // 2), slice(span // 2, span)

    def angles(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """The entries for the first element of each pair, and those for the second."""
        span = self.span(table.shape[-1])
        first, second = self.pairs(span) if self.tables is _Tables.PER_ELEMENT else [slice(span // 2)] * 2
        return table[..., first], table[..., second]

    def reference(self, x: Tensor, cos: Tensor, sin: Tensor, dim: int) -> Tensor:
        first, second = self.pairs(self.span(cos.shape[-1]))
        cosines, sines = self.angles(cos.unsqueeze(dim)), self.angles(sin.unsqueeze(dim))
        x = x.double()
        y = x.clone()
        y[..., first] = x[..., first] * cosines[0] - x[..., second] * sines[0]
        y[..., second] = x[..., second] * cosines[1] + x[..., first] * sines[1]
        return y


# For each table that was compared: whether it repeats its angles, by its version and by how it is paired.
_repeats: Any = WeakTensorKeyDictionary()


def _table_fallback_reason(variant: _Variant, table: Tensor) -> str | None:
    """Checks that both elements of a pair have one angle. That waits for a GPU, so it is cached."""
    if variant.tables is not _Tables.PER_ELEMENT:
        return None
    if table.requires_grad:
        return "the tables are trained"
    if table.is_inference() or not is_eager() or (table.is_cuda and torch.cuda.is_current_stream_capturing()):
        return "the tables cannot be checked in inference mode, a trace or a transform"
    known, key = _repeats.setdefault(table, {}), (version_of(table), variant.is_interleaved)
    if key not in known:
        known[key] = torch.equal(*variant.angles(table))
    return None if known[key] else "the two elements of a pair have different angles"


@dataclass(frozen=True, eq=False)
class Rotary(Form):
    name: str  # of the global
    stock: Callable[..., Any]
    variant: _Variant
    count: int  # of the tensors that it rotates
    default_dim: int
    # By the dtypes of x and the tables, and whether rows are rotated in part: the result's dtype, and whether
    # it is contiguous whatever the layout of x.
    results: Mapping[tuple[torch.dtype, torch.dtype, bool], tuple[torch.dtype, bool]]

    def members(self, base: type[Module]) -> dict[str, object]:
        original = base.forward
        namespace, alias = inspect.unwrap(original).__globals__, f"_opkiln_{self.name}_{id(self)}"

        def rotate(*args: Any, **keywords: Any) -> Any:
            current = namespace[self.name]
            is_stock = current is self.stock and not (isinstance(current, Module) and is_hooked(current))
            reason = self._fallback_reason(args, keywords) if is_stock else "it was replaced"
            if reason is None:
                return self._run(*args, **keywords)
            caller = sys._getframe(1)
            note_fallback(caller.f_locals[caller.f_code.co_varnames[0]], f"{self.name}: {reason}")
            return current(*args, **keywords)

        namespace[alias] = rotate
        renamed = _with_global_renamed(original, self.name, alias)

        @functools.wraps(original)
        def forward(module: Module, /, *args: Any, **keywords: Any) -> Any:
            if torch.compiler.is_compiling() or base.forward is not original:  # a compiler fuses it itself
                return base.forward(module, *args, **keywords)
            return renamed(module, *args, **keywords)

        return {"forward": forward}

    def _fallback_reason(self, args: tuple[Any, ...], keywords: Mapping[str, object]) -> str | None:
        if len(args) != self.count + 2 or keywords.keys() - {"unsqueeze_dim"}:
            return "not called with positional tensors"
        if not all(map(is_plain_float, args)):
            return f"an input is {NOT_PLAIN}"
        *xs, cos, sin = args
        span = self.variant.span(cos.shape[-1])
        if (
            cos.shape != sin.shape
            or span % 2
            or any(x.shape[-1] < span or x.ndim != cos.ndim + 1 for x in xs)
        ):
            return "the tables have other shapes"
        if cos.dtype != sin.dtype or any(
            (x.dtype, cos.dtype, x.shape[-1] > span) not in self.results for x in xs
        ):
            return "the original treats these dtypes or widths differently"
        return _table_fallback_reason(self.variant, cos) or _table_fallback_reason(self.variant, sin)

    def _run(self, *args: Tensor, unsqueeze_dim: int | None = None) -> Tensor | tuple[Tensor, ...]:
        *xs, cos, sin = args
        dim = self.default_dim if unsqueeze_dim is None else unsqueeze_dim
        span = self.variant.span(cos.shape[-1])
        tables = [self.variant.angles(table)[0].unsqueeze(dim) for table in (cos, sin)]
        ys = []
        for x in xs:
            dtype, is_contiguous = self.results[x.dtype, cos.dtype, x.shape[-1] > span]
            y = call_in_layout(self.op, is_contiguous, x, *tables, interleaved=self.variant.is_interleaved)
            ys.append(y.to(dtype))
        return ys[0] if self.count == 1 else tuple(ys)


def _with_global_renamed(function: Any, name: str, alias: str) -> Callable[..., Any]:
    """A copy of a function, and of the decorators' wrappers around it."""
    code, cells = function.__code__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        if not any(cell.cell_contents is inner for cell in cells or ()):
            raise Unrecognised("its forward has a decorator that cannot be copied")
        renamed = CellType(_with_global_renamed(inner, name, alias))
        cells = tuple(renamed if cell.cell_contents is inner else cell for cell in cells)
    else:
        code = code.replace(co_names=tuple(alias if other == name else other for other in code.co_names))
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def recognise(module: Module, ops: Ops) -> Rotary | None:
    forward = inspect.unwrap(type(module).forward)
    for name in _rotating_globals(forward.__code__) if isinstance(forward, FunctionType) else ():
        if callable(stock := forward.__globals__.get(name)):
            require_own_forward(module)
            form = _probe(name, stock, ops["rope"])
            with probing():
                _with_global_renamed(type(module).forward, name, name)
            return form
    return None


@functools.cache
def _rotating_globals(code: CodeType) -> list[str]:
    """The globals to probe. A name also used for an attribute is left out: renaming would change both."""
    uses = [use for use in dis.get_instructions(code) if use.opcode in dis.hasname]
    names = {use.argval for use in uses} - {use.argval for use in uses if use.opname != "LOAD_GLOBAL"}
    return sorted(name for name in names if "rotary" in name or "rope" in name.split("_"))


@functools.cache
def _probe(name: str, stock: Callable[..., Any], op: Op) -> Rotary:
    with probing():
        # The `kernels` package makes a module of such a function.
        parameters = inspect.signature(stock.forward if isinstance(stock, Module) else stock).parameters
        if list(parameters) not in _SIGNATURES:
            raise Unrecognised(f"{name} has other arguments than tensors, cos, sin and unsqueeze_dim")
        count, default_dim = len(parameters) - 3, parameters["unsqueeze_dim"].default

        def check(
            variant: _Variant, dtypes: tuple[torch.dtype, ...], span: int, width: int, dim: int = 1
        ) -> Any:
            """The results' dtype and contiguity, if they are right."""
            xs = [sample(2, 3, 3, width, dtype=dtypes[0]).requires_grad_() for _ in range(count)]
            length = span // variant.span(1)
            cos, sin = [sample(2, 3, length, dtype=dtypes[1]).requires_grad_() for _ in range(2)]
            views = [x.transpose(1, 2) for x in xs]
            with AllowOnly(_ALLOWED):
                found: Any = attempt(stock, *views, cos, sin, unsqueeze_dim=dim)
            ys, expected = (
                [found] if count == 1 else found,
                [variant.reference(x, cos, sin, dim) for x in views],
            )
            if found is None or not all(agree(*pair, *dtypes) for pair in zip(ys, expected, strict=True)):
                return None
            is_exact = dtypes == (torch.float32, torch.float32)
            if is_exact and not gradients_agree(ys, [y.float() for y in expected], [*xs, cos, sin]):
                return None
            kinds = {(y.dtype, y.is_contiguous()) for y in ys}
            return kinds.pop() if len(kinds) == 1 else None

        floats = torch.float32, torch.float32
        for variant in itertools.starmap(_Variant, itertools.product(_Tables, (False, True))):
            if check(variant, floats, 8, 8) and check(variant, floats, 20, 20, dim=2):
                results = {
                    (dtypes[0], dtypes[1], width > 8): result
                    for dtypes in itertools.product(FLOATS, repeat=2)
                    for width in (8, 14)
                    if (result := check(variant, dtypes, 8, width))
                }
                return Rotary(op, name, stock, variant, count, default_dim, results)
    raise Unrecognised(f"{name} is not a rotation that rope can replace")
