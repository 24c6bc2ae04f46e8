"""Knows the forms that lose their digits or overflow, and what to write in their place."""

from collections.abc import Iterable

from ..graph.nodes import ONE, Node, size, walk
from ..graph.opcodes import Opcode

_ONE_MINUS = {
    Opcode.EXP: "1 - exp(u) cancels near u = 0; write -expm1(u)",
    Opcode.SIGMOID: "1 - sigmoid(u) cancels for large u; write sigmoid(-u)",
    Opcode.ERF: "1 - erf(u) cancels for large u; write erfc(u)",
    Opcode.ERFC: "1 - erfc(u) cancels near u = 0; write erf(u)",
    Opcode.NDTR: "1 - ndtr(u) cancels for large u; write ndtr(-u)",
    Opcode.TANH: "1 - tanh(u) cancels for large u; write 2 * sigmoid(-2 * u)",
    Opcode.COS: "1 - cos(u) cancels near u = 0; write 2 * sin(u / 2) ** 2",
}
_ONE_PLUS = {
    Opcode.ERF: "1 + erf(u) cancels for negative u; write erfc(-u), "
    "or ndtr(x) for (1 + erf(x / sqrt(2))) / 2",
    Opcode.TANH: "1 + tanh(u) cancels for negative u; write 2 * sigmoid(2 * u)",
}
_LOG_OF = {
    Opcode.SIGMOID: "log(sigmoid(u)) underflows for negative u and cancels for positive u; "
    "write log_sigmoid(u)",
    Opcode.NDTR: "log(ndtr(u)) underflows for negative u and cancels for positive u; write log_ndtr(u)",
    Opcode.COSH: "log(cosh(u)) overflows for large u; write logaddexp(u, -u) - log(2) there",
}
_STRAIGHT_THROUGH = (
    "u + stop_gradient(v - u) loses v beside a large u; write stop_gradient(v) + (u - stop_gradient(u))"
)


def advice(nodes: Iterable[Node]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(_advise, nodes))))


def _advise(node: Node) -> str | None:
    if not node.args or node.is_uniform:
        return None
    a, b = node.args[0], node.args[-1]
    if node.op == Opcode.LOG1P and a.op == Opcode.EXP:
        return "log1p(exp(u)) overflows for large u; write softplus(u)"
    if node.op == Opcode.LOG:
        return _advise_log(a)
    if node.op == Opcode.SUB:
        return _advise_difference(a, b)
    if node.op == Opcode.ADD and any(_is_straight_through(*pair) for pair in ((a, b), (b, a))):
        return _STRAIGHT_THROUGH
    if rest := _beside_one(node):
        return _ONE_PLUS.get(rest.op)
    if node.op == Opcode.DIV and (rest := _beside_one(b)) and rest.op == Opcode.EXP:
        return "dividing by 1 + exp(-u) overflows for negative u, in the gradient first; write sigmoid(u)"
    if node.op == Opcode.DIV and _is_unshifted_total(b):
        return "exp(u) / sum(exp(u)) overflows; write softmax(u), which subtracts stop_gradient(max(u)) first"
    return None


def _advise_log(inner: Node) -> str | None:
    if rest := _beside_one(inner):
        if rest.op == Opcode.EXP:
            return "log(1 + exp(u)) cancels for negative u and overflows for large u; write softplus(u)"
        return "log(1 + u) loses the digits of a small u; write log1p(u)"
    if inner.op == Opcode.ADD and all(term.op == Opcode.EXP for term in inner.args):
        return "log(exp(u) + exp(v)) overflows; write logaddexp(u, v)"
    if inner.op == Opcode.SUB and inner.args[0] is ONE:
        return "log(1 - u) loses the digits of a small u; write log1p(-u)"
    if _is_unshifted_total(inner):
        return "log(sum(exp(u))) overflows; write logsumexp(u), which subtracts stop_gradient(max(u)) first"
    if (
        inner.op in (Opcode.MUL, Opcode.DIV)
        and inner.args[0].op == Opcode.EXP
        and _has(inner.args[1], Opcode.SUM)
    ):
        return "log(softmax(u)) is -inf once a probability underflows; write log_softmax(u)"
    return _LOG_OF.get(inner.op)


def _advise_difference(a: Node, b: Node) -> str | None:
    if a.op == Opcode.EXP and b is ONE:
        return "exp(u) - 1 cancels near u = 0; write expm1(u)"
    if a.op == Opcode.COSH and b is ONE:
        return "cosh(u) - 1 cancels near u = 0; write 2 * sinh(u / 2) ** 2"
    if a.op == b.op == Opcode.EXP and b.args[0] is -a.args[0]:
        return "exp(u) - exp(-u) cancels near u = 0; write 2 * sinh(u)"
    if a is ONE and (root := _root(b)) and root.op == Opcode.TANH:
        return "1 - tanh(u) ** 2 cancels for large u; write 4 * sigmoid(2 * u) * sigmoid(-2 * u)"
    if a is ONE:
        return _ONE_MINUS.get(b.op)
    if a.op == Opcode.SQRT and b is ONE and _beside_one(a.args[0]):
        return "sqrt(1 + u) - 1 cancels near u = 0; write u / (sqrt(1 + u) + 1)"
    values = _root(_averaged(a))
    if values and values is _averaged(_root(b)) and not _has(values, Opcode.SUM):
        return "mean(u * u) - mean(u) ** 2 cancels when the mean is large; write var(u)"
    return None


def _is_straight_through(value: Node, rest: Node) -> bool:
    """Whether the sum is u + stop_gradient(v - u). It is exact where v is u rounded."""
    if rest.op != Opcode.STOP_GRADIENT or rest.args[0].op != Opcode.SUB:
        return False
    target, subtracted = rest.args[0].args
    return subtracted is value and not (target.op == Opcode.ROUND and target.args[0] is value)


def _beside_one(node: Node) -> Node | None:
    """The u of 1 + u."""
    if node.op != Opcode.ADD or ONE not in node.args:
        return None
    a, b = node.args
    return b if a is ONE else a


def _root(node: Node | None) -> Node | None:
    """The u of u * u or u ** 2."""
    if node and node.op in (Opcode.MUL, Opcode.POW):
        a, b = node.args
        return a if (a is b if node.op == Opcode.MUL else b.op == Opcode.CONST and b.value == 2) else None
    return None


def _averaged(node: Node | None) -> Node | None:
    """The u of mean(u)."""
    is_mean = (
        node
        and node.op == Opcode.DIV
        and node.args[0].op == Opcode.SUM
        and node.args[1] is size(node.args[0].value)
    )
    return node.args[0].args[0] if node and is_mean else None


def _has(node: Node, op: Opcode) -> bool:
    return any(step.op == op for step in walk([node]))


def _is_unshifted_total(node: Node) -> bool:
    terms = node.args[0] if node.op == Opcode.SUM else _averaged(node)
    return terms is not None and terms.op == Opcode.EXP and not _has(terms, Opcode.MAX)
