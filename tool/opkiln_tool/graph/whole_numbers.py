"""Keeps positions and indices exact, and rounds results to the dtypes that a schema can ask for.

float32 holds whole numbers only up to 2^24. So where one is compared or stored, its steps run in float64.
"""

import math

from ..schema.model import ResultDType
from .nodes import KEEP_WHOLE, WIDTH, DType, Node, make, position, reduction, remake, walk, where

_COUNTS = ("position", "index", "width", "size", "whole")
_INTEGER_BITS = {ResultDType.INT8: 8, ResultDType.INT32: 32, ResultDType.INT64: 64}
# The bits of the fraction, the least normal exponent and the largest value.
_FLOAT8 = {ResultDType.FLOAT8_E4M3FN: (3, -6, 448), ResultDType.FLOAT8_E5M2: (2, -14, 57344)}


def exact(value: Node) -> Node:
    """The value in float64. A whole number is computed in it too."""
    steps = walk([value])
    stop = {node for node in steps if node.dtype is not DType.WHOLE or node.op not in KEEP_WHOLE}
    done: dict[Node, Node] = {}
    for node in walk([value], stop):
        if node in stop:
            done[node] = node if node.is_condition else make("exact", node)
        elif node.op in ("mod", "floor_divide"):  # exact below 2^53, and a target needs only floor for it
            a, b = map(done.__getitem__, node.args)
            quotient = make("floor", a / b)
            done[node] = a - b * quotient if node.op == "mod" else quotient
        else:
            done[node] = remake(node, [done[arg] for arg in node.args])
    return done[value]


def compare(op: str, a: Node, b: Node) -> Node:
    if not (a.dtype is b.dtype is DType.WHOLE and any(node.op in _COUNTS for node in walk([a, b]))):
        return make(op, a, b)
    if op in ("eq", "ne") and position(WIDTH) in (a, b) and "index" in (a.op, b.op):
        picked = make("picked", a if a.op == "index" else b)
        return picked if op == "eq" else ~picked
    # Rounding keeps the order, so a count that is read as it is compares rightly with a small constant.
    is_simple = any(x.op == "const" and abs(x.value) < 2**24 and not y.args for x, y in ((a, b), (b, a)))
    return make(op, a, b) if is_simple else make(op, exact(a), exact(b))


def first_extreme(op: str, value: Node, length: Node) -> Node:
    """The first position of the max or the min, or of a NaN."""
    is_there = make("eq", value, reduction(op, value, length)) | make("ne", value, value)
    return make("whole", reduction("min", where(is_there, position(length), math.inf), length))


def rounded(value: Node, dtype: ResultDType | None) -> Node:
    """The value as that dtype holds it, with no gradient, unless the dtype is one of the four floats."""
    if dtype is None or dtype.has_gradient:
        return value
    if dtype is ResultDType.BOOL:
        return where(make("ne", value, 0), 1, 0)
    if dtype in _FLOAT8:
        bits, least, largest = _FLOAT8[dtype]
        return make(
            "stop_gradient",
            make("round_to_bits", make("clip", value, -largest, largest), 2.0**-bits, 2.0**least),
        )
    if dtype.is_wide_integer and value.dtype is DType.WHOLE:
        return value
    high = 256 if dtype is ResultDType.UINT8 else 2 ** (_INTEGER_BITS[dtype] - 1)
    clipped = make("clip", make("round", value), 0 if dtype is ResultDType.UINT8 else -high, high - 1)
    return make("stop_gradient", where(make("eq", value, value), clipped, 0))
