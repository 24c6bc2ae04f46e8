"""Keeps positions and indices exact, and rounds results to the dtypes that a schema can ask for.

float32 holds whole numbers only up to 2^24. So where one is compared or stored, its steps run in float64.
"""

import math

from ..schema.model import ResultDType
from .nodes import KEEP_WHOLE, ONE, WIDTH, ZERO, DType, Node, make, position, reduction, remake, walk, where
from .opcodes import Opcode

_COUNTS = (Opcode.POSITION, Opcode.INDEX, Opcode.WIDTH, Opcode.SIZE, Opcode.WHOLE)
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
            done[node] = node if node.is_condition else make(Opcode.EXACT, node)
        elif node.op in (
            Opcode.MOD,
            Opcode.FLOOR_DIVIDE,
        ):  # exact below 2^53, and a target needs only floor for it
            a, b = map(done.__getitem__, node.args)
            quotient = make(Opcode.FLOOR, a / b)
            done[node] = a - b * quotient if node.op == Opcode.MOD else quotient
        else:
            done[node] = remake(node, [done[arg] for arg in node.args])
    return done[value]


def compare(op: Opcode, a: Node, b: Node) -> Node:
    if op == Opcode.NE and b is ZERO and a.op == Opcode.WHERE and a.args[1:] == (ONE, ZERO):
        return a.args[0]  # a condition that was passed as a number
    if not (a.dtype is b.dtype is DType.WHOLE and any(node.op in _COUNTS for node in walk([a, b]))):
        return make(op, a, b)
    if op in (Opcode.EQ, Opcode.NE) and position(WIDTH) in (a, b) and Opcode.INDEX in (a.op, b.op):
        picked = make(Opcode.PICKED, a if a.op == Opcode.INDEX else b)
        return picked if op == Opcode.EQ else ~picked
    # Rounding keeps the order, so a count that is read as it is compares rightly with a small constant.
    is_simple = any(x.op == Opcode.CONST and abs(x.value) < 2**24 and not y.args for x, y in ((a, b), (b, a)))
    return make(op, a, b) if is_simple else make(op, exact(a), exact(b))


def first_extreme(op: Opcode, value: Node, length: Node) -> Node:
    """The first position of the max or the min, or of a NaN."""
    is_there = make(Opcode.EQ, value, reduction(op, value, length)) | make(Opcode.NE, value, value)
    return make(Opcode.WHOLE, reduction(Opcode.MIN, where(is_there, position(length), math.inf), length))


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
    if dtype.is_wide_integer and value.dtype is DType.WHOLE:
        return value
    high = 256 if dtype is ResultDType.UINT8 else 2 ** (_INTEGER_BITS[dtype] - 1)
    clipped = make(
        Opcode.CLIP, make(Opcode.ROUND, value), 0 if dtype is ResultDType.UINT8 else -high, high - 1
    )
    return make(Opcode.STOP_GRADIENT, where(make(Opcode.EQ, value, value), clipped, 0))
