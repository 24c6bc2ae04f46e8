"""Keeps positions and indices exact, and rounds results to the dtypes that a schema can ask for.

float32 holds whole numbers only up to 2^24. So where one is compared or stored, its steps run in float64.
A param counts as whole if its default is, but a call may still give it a fraction.
"""

import math
from collections.abc import Sequence

from ..schema.model import ResultDType
from .nodes import (
    KEEP_WHOLE,
    ONE,
    PARAMS,
    REDUCTIONS,
    TRUE,
    UNIFORM,
    WIDTH,
    ZERO,
    DType,
    Node,
    const,
    intern,
    leaf,
    make,
    position,
    reduction,
    remake,
    size,
    walk,
    where,
)
from .opcodes import Opcode

_COUNTS = {Opcode.POSITION, Opcode.INDEX, Opcode.WIDTH, Opcode.SIZE, Opcode.WHOLE}
_ROUNDINGS = {Opcode.FLOOR, Opcode.ROUND, Opcode.FLOOR_DIVIDE, Opcode.SIGN}
_NO_SOURCES = (DType.BOOL, DType.EXACT)  # what only chooses a value: conditions, and a gather's indices
# What an index that is out of range gives on CUDA. It leaves a whole number whole.
OUT_OF_RANGE = leaf(Opcode.CONST, math.nan, UNIFORM, DType.WHOLE)
FLOAT32_WHOLES = 2**24
_INTEGER_BITS = {ResultDType.INT8: 8, ResultDType.INT32: 32, ResultDType.INT64: 64}
# The bits of the fraction, the least normal exponent and the largest value.
_FLOAT8 = {ResultDType.FLOAT8_E4M3FN: (3, -6, 448), ResultDType.FLOAT8_E5M2: (2, -14, 57344)}


def _sources(value: Node) -> set[Node]:
    """The nodes under a value that are not steps on whole numbers."""
    return {node for node in walk([value]) if node.dtype is not DType.WHOLE or node.op not in KEEP_WHOLE}


def _made_of(value: Node) -> set[Opcode]:
    """What a whole number is computed from, apart from the conditions that choose it."""
    if value.dtype is not DType.WHOLE:
        return set()
    return {node.op for node in walk([value], _sources(value)) if node.dtype is DType.WHOLE}


def whole_sources(value: Node) -> set[Opcode] | None:
    """What a whole number is made from, by reductions and rounded floats too. None if it is not whole."""

    def is_source(node: Node) -> bool:
        is_rounded_float = node.op in _ROUNDINGS and node.dtype is not DType.WHOLE
        return is_rounded_float or node.dtype in _NO_SOURCES or node.op not in (*KEEP_WHOLE, *REDUCTIONS)

    stop = set(filter(is_source, walk([value])))
    sources = [node for node in walk([value], stop) if node in stop and node.dtype not in _NO_SOURCES]
    is_whole = all(node.dtype is DType.WHOLE or node.op in _ROUNDINGS for node in sources)
    return {node.op for node in sources} if is_whole else None


def exact(value: Node) -> Node:
    """The value in float64. A whole number is computed in it too."""
    sources = _sources(value)
    done: dict[Node, Node] = {}
    for node in walk([value], sources):
        if node in sources:
            done[node] = node if node.dtype in _NO_SOURCES else make(Opcode.EXACT, node)
        else:
            done[node] = _exact_step(node, [done[arg] for arg in node.args])
    return done[value]


def _exact_step(node: Node, args: list[Node]) -> Node:
    """Exact below 2^53, and with no rounding step but `floor`, which is all that a target provides."""
    if node.op in (Opcode.MOD, Opcode.FLOOR_DIVIDE):
        a, b = args
        quotient = make(Opcode.FLOOR, a / b)
        return a - b * quotient if node.op == Opcode.MOD else quotient
    if node.op == Opcode.ROUND and not PARAMS.isdisjoint(_made_of(node)):
        half, two = exact(const(0.5)), exact(const(2))
        below = make(Opcode.FLOOR, args[0])
        even = two * make(Opcode.FLOOR, below / two + half)  # `below`, or the next even number
        rest = args[0] - below
        return where(rest > half, below + exact(ONE), where(rest < half, below, even))
    return args[0] if node.op == Opcode.ROUND else remake(node, args)


def compare(op: Opcode, a: Node, b: Node) -> Node:
    if op == Opcode.NE and b is ZERO and a.op == Opcode.WHERE and a.args[1:] == (ONE, ZERO):
        return a.args[0]  # a condition that was passed as a number
    if op in (Opcode.EQ, Opcode.NE) and position(WIDTH) in (a, b) and Opcode.INDEX in (a.op, b.op):
        picked = make(Opcode.PICKED, a if a.op == Opcode.INDEX else b)
        return picked if op == Opcode.EQ else ~picked
    is_exact = _needs_float64(a, b) or _needs_float64(b, a)
    return make(op, exact(a), exact(b)) if is_exact else make(op, a, b)


def _needs_float64(value: Node, other: Node) -> bool:
    """Whether `value` is a whole number that float32 could compare wrongly with `other`."""
    if not value.args and other.op == Opcode.CONST and abs(other.value) < FLOAT32_WHOLES:
        return False  # rounding keeps the order
    if {value.op, other.op} == {Opcode.POSITION, Opcode.WHOLE}:
        return False  # an op with an argmax takes rows too long for float32 in float64
    parts = _made_of(value)
    if PARAMS.isdisjoint(parts):
        return not _COUNTS.isdisjoint(parts)
    return other.dtype is DType.WHOLE  # beside a float, a param has the floats' precision


def longest_float32_row(results: Sequence[Node], dtypes: Sequence[ResultDType | None]) -> int | None:
    """Reductions run in the call's precision. On longer rows float32 could round a whole-number one."""
    integers = [node for node, dtype in zip(results, dtypes, strict=True) if dtype and dtype.is_wide_integer]
    terms = (node.args[0] for node in walk(integers) if node.op in REDUCTIONS)
    if any(_made_of(term) & (_COUNTS | PARAMS) for term in terms):
        return 0
    return FLOAT32_WHOLES if integers or any(node.op == Opcode.WHOLE for node in walk(results)) else None


def first_extreme(op: Opcode, value: Node, length: Node) -> Node:
    """The first position of the max or the min, or of a NaN."""
    is_there = make(Opcode.EQ, value, reduction(op, value, length)) | make(Opcode.NE, value, value)
    return make(Opcode.WHOLE, reduction(Opcode.MIN, where(is_there, position(length), math.inf), length))


def in_row(index: Node, length: Node) -> Node:
    """Whether an index lies in a row of that length. A call on the CPU fails if one that is used does not."""
    if index.op == Opcode.WHOLE and index.args[0].value is length:  # the row's own argmax
        return TRUE
    if {*PARAMS, Opcode.ARGUMENT} & (whole_sources(index) or set()):  # a call may give a param a fraction
        index = where(compare(Opcode.EQ, make(Opcode.FLOOR, index), index), index, -1)
    return intern(Opcode.IN_ROW, (index,), length, index.axes._replace(rows=True))


def is_within(index: Node, length: Node) -> Node:
    """`in_row`, as comparisons."""
    if index.dtype is DType.EXACT:
        return make(Opcode.GE, index, exact(ZERO)) & (index < exact(size(length)))
    return make(Opcode.GE, index, 0) & compare(Opcode.LT, index, size(length))


def rounded(value: Node, dtype: ResultDType | None) -> Node:
    """The value as that dtype holds it, with no gradient, unless the dtype is one of the four floats."""
    if dtype is None or dtype.has_gradient:
        return value
    if dtype is ResultDType.BOOL:
        return where(make(Opcode.NE, value, 0), 1, 0)
    if dtype in _FLOAT8:
        bits, least, largest = _FLOAT8[dtype]
        return make(
            Opcode.STOP_GRADIENT,
            make(Opcode.ROUND_TO_BITS, make(Opcode.CLIP, value, -largest, largest), 2.0**-bits, 2.0**least),
        )
    high = 256 if dtype is ResultDType.UINT8 else 2 ** (_INTEGER_BITS[dtype] - 1)
    clipped = make(
        Opcode.CLIP, make(Opcode.ROUND, value), 0 if dtype is ResultDType.UINT8 else -high, high - 1
    )
    return make(Opcode.STOP_GRADIENT, where(make(Opcode.EQ, value, value), clipped, 0))
