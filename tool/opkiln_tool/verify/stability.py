"""Knows the forms that lose their digits or overflow, and what to write in their place."""

from collections.abc import Iterable

from ..graph.nodes import ONE, WIDTH, Node, walk

_ONE_MINUS = {
    "exp": "1 - exp(u) cancels near u = 0; write -expm1(u)",
    "sigmoid": "1 - sigmoid(u) cancels for large u; write sigmoid(-u)",
    "erf": "1 - erf(u) cancels for large u; write erfc(u)",
    "erfc": "1 - erfc(u) cancels near u = 0; write erf(u)",
    "ndtr": "1 - ndtr(u) cancels for large u; write ndtr(-u)",
    "tanh": "1 - tanh(u) cancels for large u; write 2 * sigmoid(-2 * u)",
    "cos": "1 - cos(u) cancels near u = 0; write 2 * sin(u / 2) ** 2",
}
_ONE_PLUS = {
    "erf": "1 + erf(u) cancels for negative u; write erfc(-u), or ndtr(x) for (1 + erf(x / sqrt(2))) / 2",
    "tanh": "1 + tanh(u) cancels for negative u; write 2 * sigmoid(2 * u)",
}
_LOG_OF = {
    "sigmoid": "log(sigmoid(u)) underflows for negative u and cancels for positive u; write log_sigmoid(u)",
    "ndtr": "log(ndtr(u)) underflows for negative u and cancels for positive u; write log_ndtr(u)",
    "cosh": "log(cosh(u)) overflows for large u; write logaddexp(u, -u) - log(2) there",
}


def advice(nodes: Iterable[Node]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(_advise, nodes))))


def _advise(node: Node) -> str | None:
    if not node.args or node.is_uniform:
        return None
    a, b = node.args[0], node.args[-1]
    if node.op == "log1p" and a.op == "exp":
        return "log1p(exp(u)) overflows for large u; write softplus(u)"
    if node.op == "log":
        return _advise_log(a)
    if node.op == "sub":
        return _advise_difference(a, b)
    if rest := _beside_one(node):
        return _ONE_PLUS.get(rest.op)
    if node.op == "div" and (rest := _beside_one(b)) and rest.op == "exp":
        return "dividing by 1 + exp(-u) overflows for negative u, in the gradient first; write sigmoid(u)"
    if node.op == "div" and _is_unshifted_total(b):
        return "exp(u) / sum(exp(u)) overflows; write softmax(u), which subtracts stop_gradient(max(u)) first"
    return None


def _advise_log(inner: Node) -> str | None:
    if rest := _beside_one(inner):
        if rest.op == "exp":
            return "log(1 + exp(u)) cancels for negative u and overflows for large u; write softplus(u)"
        return "log(1 + u) loses the digits of a small u; write log1p(u)"
    if inner.op == "add" and all(term.op == "exp" for term in inner.args):
        return "log(exp(u) + exp(v)) overflows; write logaddexp(u, v)"
    if inner.op == "sub" and inner.args[0] is ONE:
        return "log(1 - u) loses the digits of a small u; write log1p(-u)"
    if _is_unshifted_total(inner):
        return "log(sum(exp(u))) overflows; write logsumexp(u), which subtracts stop_gradient(max(u)) first"
    if inner.op in ("mul", "div") and inner.args[0].op == "exp" and _has(inner.args[1], "sum"):
        return "log(softmax(u)) is -inf once a probability underflows; write log_softmax(u)"
    return _LOG_OF.get(inner.op)


def _advise_difference(a: Node, b: Node) -> str | None:
    if a.op == "exp" and b is ONE:
        return "exp(u) - 1 cancels near u = 0; write expm1(u)"
    if a.op == "cosh" and b is ONE:
        return "cosh(u) - 1 cancels near u = 0; write 2 * sinh(u / 2) ** 2"
    if a.op == b.op == "exp" and b.args[0] is -a.args[0]:
        return "exp(u) - exp(-u) cancels near u = 0; write 2 * sinh(u)"
    if a is ONE and (root := _root(b)) and root.op == "tanh":
        return "1 - tanh(u) ** 2 cancels for large u; write 4 * sigmoid(2 * u) * sigmoid(-2 * u)"
    if a is ONE:
        return _ONE_MINUS.get(b.op)
    if a.op == "sqrt" and b is ONE and _beside_one(a.args[0]):
        return "sqrt(1 + u) - 1 cancels near u = 0; write u / (sqrt(1 + u) + 1)"
    values = _root(_averaged(a))
    if values and values is _averaged(_root(b)) and not _has(values, "sum"):
        return "mean(u * u) - mean(u) ** 2 cancels when the mean is large; write mean((u - mean(u)) ** 2)"
    return None


def _beside_one(node: Node) -> Node | None:
    """The u of 1 + u."""
    return node.args[node.args[0] is ONE] if node.op == "add" and ONE in node.args else None


def _root(node: Node | None) -> Node | None:
    """The u of u * u or u ** 2."""
    if node and node.op in ("mul", "pow"):
        a, b = node.args
        return a if (a is b if node.op == "mul" else b.op == "const" and b.value == 2) else None
    return None


def _averaged(node: Node | None) -> Node | None:
    """The u of mean(u)."""
    is_mean = node and node.op == "div" and node.args[1] is WIDTH and node.args[0].op == "sum"
    return node.args[0].args[0] if node and is_mean else None


def _has(node: Node, op: str) -> bool:
    return any(step.op == op for step in walk([node]))


def _is_unshifted_total(node: Node) -> bool:
    terms = node.args[0] if node.op == "sum" else _averaged(node)
    return terms is not None and terms.op == "exp" and not _has(terms, "max")
