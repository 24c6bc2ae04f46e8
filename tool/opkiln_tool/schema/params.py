"""Reads a param: its default, its choices and its limit."""

import ast
import itertools
import math
import operator
from collections.abc import Callable

from .document import DataNode, quoted
from .formulas import parse_formula
from .model import Choice, Line, Param
from .problems import Report, suggestion

_COMPARE: dict[type[ast.cmpop], Callable[[float, float], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def read_param(name: str, node: DataNode, report: Report, *, whole: bool) -> Param:
    default = node.scalar_of("default") if isinstance(node.value, dict | list) else node.value
    default_location = node.fields.get("default", node).location
    choices: tuple[Choice, ...] = tuple(
        item.value for item in node.items_of("choices") if isinstance(item.value, str | bool)
    )
    if isinstance(default, bool) and not choices:
        choices = (False, True)

    label = f"param {quoted(name)}"
    words = [choice for choice in choices if isinstance(choice, str)]
    if not whole:
        pass  # validation may have taken choices out, and has said why
    elif 0 < len(words) < len(choices):
        report(node.fields["choices"].location, f"the choices of {label} must be all text, or false and true")
    elif not all(word.isprintable() for word in words):
        report(node.fields["choices"].location, f"the choices of {label} must be printable text")
    elif choices and default is not None and (isinstance(default, float) or default not in choices):
        hint = suggestion(str(default), words)
        report(default_location, f"the default of {label} is not one of its choices{hint}")
    elif isinstance(default, str) and not choices:
        report(
            default_location, f'the default of {label} is text, so it needs "choices"; a number has no quotes'
        )

    limit = None
    if node.has("limit") and choices:
        report(node.fields["limit"].key_location, f'{label} has choices, so it takes no "limit"')
    elif node.has("limit"):
        limit = read_limit(name, node.fields["limit"], report)
    if limit and isinstance(default, float) and math.isfinite(default) and not _holds(limit.tree, default):
        report(default_location, f'the default {default:g} of {label} breaks its limit "{limit}"')
    return Param(name, default, choices, limit, node.key_location)


def read_limit(
    name: str, node: DataNode, report: Report, what: str = "a limit compares its param"
) -> Line | None:
    lines = parse_formula(node, report)
    if lines is None:
        return None
    if len(lines) == 1 and not lines[0].target and _is_limit(lines[0].tree, name):
        return lines[0]
    example = quoted(f"0 <= {name} < 1")
    report(lines[0].location, f'{what} with numbers, as in {example}, joined by "and"')
    return None


def _number(tree: ast.expr) -> float | None:
    match tree:
        case ast.Constant(value=int(value) | float(value)) if not isinstance(value, bool):
            return float(value)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd()) if (size := _number(tree.operand)) is not None:
            return -size if isinstance(tree.op, ast.USub) else size
    return None


def _is_limit(tree: ast.expr, name: str) -> bool:
    if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And):
        return all(_is_limit(part, name) for part in tree.values)
    if not isinstance(tree, ast.Compare):
        return False
    return all(
        any(isinstance(side, ast.Name) and side.id == name for side in pair)
        and any(_number(side) is not None for side in pair)
        for pair in itertools.pairwise([tree.left, *tree.comparators])
    )


def _holds(limit: ast.expr, value: float) -> bool:
    for tree in ast.walk(limit):
        if isinstance(tree, ast.Compare):
            sides = [value if side is None else side for side in map(_number, [tree.left, *tree.comparators])]
            pairs = zip(tree.ops, itertools.pairwise(sides), strict=True)
            if not all(_COMPARE[type(comparison)](*pair) for comparison, pair in pairs):
                return False
    return True
