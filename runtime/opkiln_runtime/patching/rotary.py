"""Rotary embeddings, which attention modules apply through a function of their Python module."""

import functools
import inspect
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..torch.layout import FLOATS
from ..torch.private import is_eager, version_of
from .forms import (
    NOT_PLAIN,
    Op,
    Ops,
    Unfit,
    Unrecognised,
    call_in_layout,
    is_plain_float,
)
from .functions import Function, Swap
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

    def entries(self, length: int) -> tuple[slice, slice]:
        """Those of a table's row for the first element of each pair, and those for the second."""
        span = self.span(length)
        return (
            self.pairs(span) if self.tables is _Tables.PER_ELEMENT else (slice(span // 2), slice(span // 2))
        )

    def angles(self, table: Tensor) -> tuple[Tensor, Tensor]:
        first, second = self.entries(table.shape[-1])
        return table[..., first], table[..., second]

    def reference(self, x: Tensor, cos: Tensor, sin: Tensor, dim: int) -> Tensor:
        first, second = self.pairs(self.span(cos.shape[-1]))
        cosines, sines = self.angles(cos.unsqueeze(dim)), self.angles(sin.unsqueeze(dim))
        x = x.double()
        y = x.clone()
        y[..., first] = x[..., first] * cosines[0] - x[..., second] * sines[0]
        y[..., second] = x[..., second] * cosines[1] + x[..., first] * sines[1]
        return y


class _Result(NamedTuple):
    dtype: torch.dtype
    is_contiguous: bool  # whatever the layout of x


# For each table that was compared: whether it repeats its angles, by its version and by how it is paired.
_repeats: Any = WeakTensorKeyDictionary()


def _version(table: Tensor) -> int | None:
    return None if table.is_inference() else version_of(table)


def _require_repeated_angles(variant: _Variant, table: Tensor) -> None:
    """Checks that both elements of a pair have one angle. That waits for a GPU, so it is cached."""
    if table.requires_grad:
        raise Unfit("the tables are trained")
    if not is_eager() or (table.is_cuda and torch.cuda.is_current_stream_capturing()):
        raise Unfit("the tables cannot be checked in a trace or a transform")
    known, key = _repeats.setdefault(table, {}), (_version(table), variant.is_interleaved)
    if key not in known:
        known[key] = torch.equal(*variant.angles(table))
    if not known[key]:
        raise Unfit("the two elements of a pair have different angles")


@dataclass(frozen=True, eq=False)
class _Rotation:
    op: Op
    variant: _Variant
    count: int  # of the tensors that it rotates
    default_dim: int
    # By the dtypes of x and the tables, and whether rows are rotated in part.
    results: Mapping[tuple[torch.dtype, torch.dtype, bool], _Result]

    def run(self, *args: Any, unsqueeze_dim: int | None = None, **others: Any) -> Tensor | tuple[Tensor, ...]:
        if len(args) != self.count + 2 or others:
            raise Unfit("not called with positional tensors")
        if not all(map(is_plain_float, args)):
            raise Unfit(f"an input is {NOT_PLAIN}")
        *xs, cos, sin = args
        span, *tables = self._tables(cos, sin, self.default_dim if unsqueeze_dim is None else unsqueeze_dim)
        cases = [(x.dtype, cos.dtype, x.shape[-1] > span) for x in xs]
        for x, case in zip(xs, cases, strict=True):
            if x.shape[-1] < span or x.ndim != cos.ndim + 1:
                raise Unfit("the tables have other shapes")
            if case not in self.results:
                raise Unfit("the original treats these dtypes or widths differently")
        ys = []
        for x, case in zip(xs, cases, strict=True):
            dtype, is_contiguous = self.results[case]
            y = call_in_layout(self.op, is_contiguous, x, *tables, interleaved=self.variant.is_interleaved)
            ys.append(y if y.dtype == dtype else y.to(dtype))
        return ys[0] if self.count == 1 else tuple(ys)

    def _tables(self, cos: Tensor, sin: Tensor, dim: int) -> tuple[int, Tensor, Tensor]:
        """How many elements they rotate, and the tables as the op takes them."""
        span = self.variant.span(cos.shape[-1])
        if cos.shape != sin.shape or cos.dtype != sin.dtype or span % 2:
            raise Unfit("the tables have other shapes or dtypes")
        if self.variant.tables is _Tables.PER_ELEMENT:
            _require_repeated_angles(self.variant, cos)
            _require_repeated_angles(self.variant, sin)
        first = self.variant.entries(cos.shape[-1])[0]
        return span, cos[..., first].unsqueeze(dim), sin[..., first].unsqueeze(dim)


def recognise(name: str, function: Function, ops: Ops) -> Swap | None:
    if "rotary" not in name and "rope" not in name.split("_"):
        return None
    return Swap("rope", _probe(name, function, ops["rope"]).run)


@functools.cache
def _probe(name: str, stock: Function, op: Op) -> _Rotation:
    with probing():
        parameters = inspect.signature(stock).parameters
        if list(parameters) not in _SIGNATURES:
            raise Unrecognised(f"{name} has other arguments than tensors, cos, sin and unsqueeze_dim")
        count, default_dim = len(parameters) - 3, parameters["unsqueeze_dim"].default
        for variant in itertools.starmap(_Variant, itertools.product(_Tables, (False, True))):
            compare = functools.partial(_compare, stock, count, variant)
            if compare(span=8, width=8) and compare(span=20, width=20, dim=2):
                results = {
                    (x_dtype, table_dtype, width > 8): result
                    for x_dtype, table_dtype, width in itertools.product(FLOATS, FLOATS, (8, 14))
                    if (result := compare(8, width, x_dtype, table_dtype))
                }
                return _Rotation(op, variant, count, default_dim, results)
    raise Unrecognised(f"{name} is not a rotation that rope can replace")


def _compare(
    stock: Function,
    count: int,
    variant: _Variant,
    span: int,
    width: int,
    x_dtype: torch.dtype = torch.float32,
    table_dtype: torch.dtype = torch.float32,
    dim: int = 1,
) -> _Result | None:
    """What the function returns, if it rotates `span` elements of rows of this width as the variant does."""
    leaves = [sample(2, 3, 3, width, dtype=x_dtype).requires_grad_() for _ in range(count)]
    xs = [leaf.transpose(1, 2) for leaf in leaves]  # as attention passes them
    cos, sin = [sample(2, 3, span // variant.span(1), dtype=table_dtype).requires_grad_() for _ in range(2)]
    with AllowOnly(_ALLOWED):
        returned: Any = attempt(stock, *xs, cos, sin, unsqueeze_dim=dim)
    if returned is None:
        return None

    found = [returned] if count == 1 else returned
    expected = [variant.reference(x, cos, sin, dim) for x in xs]
    if not all(agree(y, exact, x_dtype, table_dtype) for y, exact in zip(found, expected, strict=True)):
        return None
    is_float32 = x_dtype == table_dtype == torch.float32
    if is_float32 and not gradients_agree(found, [y.float() for y in expected], [*leaves, cos, sin]):
        return None
    results = {_Result(y.dtype, y.is_contiguous()) for y in found}
    return results.pop() if len(results) == 1 else None
