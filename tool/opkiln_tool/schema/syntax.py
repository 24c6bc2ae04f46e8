"""The part of Python's expression syntax that formulas may use."""

import ast
import sys
from collections.abc import Iterator

from .document import quoted

_OPERATORS = (
    ast.Add,
    ast.Sub,
    ast.Mult,
    ast.Div,
    ast.FloorDiv,
    ast.Mod,
    ast.Pow,
    ast.UAdd,
    ast.USub,
    ast.Not,
)
_COMPARISONS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_REFUSED_OPERATORS: dict[type[ast.AST], tuple[str, str]] = {
    ast.BitXor: ("^", '; did you mean "**"?'),
    ast.BitAnd: ("&", '; did you mean "and"?'),
    ast.BitOr: ("|", '; did you mean "or"?'),
    ast.Invert: ("~", '; did you mean "not"?'),
    ast.MatMult: ("@", "; take matrix products outside the op"),
    ast.LShift: ("<<", ""),
    ast.RShift: (">>", ""),
}


def depth(tree: ast.expr) -> int:
    """Counted without recursion, since it is what makes recursion safe for every later step."""
    levels = 0
    level: list[ast.AST] = [tree]
    while level := [child for node in level for child in ast.iter_child_nodes(node)]:
        levels += 1
    return levels


def normalize_numbers(tree: ast.expr) -> None:
    """Give each constant one spelling, so that trees with one digest also print alike."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant):
            node.kind = None
            if isinstance(node.value, int | float) and not isinstance(node.value, bool):
                number = float(node.value)
                node.value = int(number) if number.is_integer() and number < 2**53 else number


def syntax_faults(tree: ast.expr, text: str) -> Iterator[tuple[int, str]]:
    """The byte offset in `text` and the message, for each thing that a formula may not hold."""
    children: list[ast.expr] = []
    fault = ""
    offset = tree.col_offset
    match tree:
        case ast.Name():
            pass
        case ast.Constant(value=value):
            fault = _constant_fault(value)
        case ast.BinOp() | ast.UnaryOp():
            children = [tree.left, tree.right] if isinstance(tree, ast.BinOp) else [tree.operand]
            if not isinstance(tree.op, _OPERATORS):
                symbol, hint = _REFUSED_OPERATORS[type(tree.op)]
                fault = f'a formula has no operator "{symbol}"{hint}'
                after = tree.left.end_col_offset if isinstance(tree, ast.BinOp) else offset
                offset = text.encode().index(symbol.encode(), after)
        case ast.Compare():
            children = [tree.left, *tree.comparators]
            if not all(isinstance(operator, _COMPARISONS) for operator in tree.ops):
                fault = 'a formula has no "is" or "in"; compare with "==" or "!="'
        case ast.BoolOp():
            children = tree.values
        case ast.IfExp():
            children = [tree.test, tree.body, tree.orelse]
        case ast.Call():
            arguments = [*tree.args, *(keyword.value for keyword in tree.keywords)]
            children = [argument for argument in arguments if not _is_none(argument)]
            fault = _call_fault(tree)
        case ast.Subscript(value=whole, slice=ast.Slice(lower, upper, step)):
            children = [part for part in (whole, lower, upper, step) if part and not _is_none(part)]
        case ast.Subscript(value=whole, slice=ast.Constant(value=index)) if (
            type(index) is int and index < 2**31
        ):
            children = [whole]
        case ast.Subscript():
            fault = 'a subscript is one slice along the row, as in "x[:n]" or "x[-1:]"; an index needs "pick"'
        case ast.Attribute(attr=name):
            fault = f'a formula has no attributes; did you mean "{name}" alone?'
        case ast.Tuple():
            children = tree.elts
        case _:
            fault = f"a formula cannot hold {quoted(ast.get_source_segment(text, tree) or text)}"
    if fault:
        yield offset, fault
    for child in children:
        yield from syntax_faults(child, text)


def _is_none(tree: ast.expr) -> bool:
    return isinstance(tree, ast.Constant) and tree.value is None


def _constant_fault(value: object) -> str:
    if isinstance(value, int | float):
        return 'the number is too large for a float; infinity is "inf"' if value > sys.float_info.max else ""
    if isinstance(value, str):
        return "" if value.isprintable() else "a string in a formula holds only printable characters"
    if value is None:
        return '"None" stands only for an absent input in a call'
    return f"a constant is a real number, a string, True or False, got {quoted(repr(value))}"


def _call_fault(call: ast.Call) -> str:
    if isinstance(call.func, ast.Attribute):
        return f'a function is called by its plain name; did you mean "{call.func.attr}(...)"?'
    if not isinstance(call.func, ast.Name):
        return 'only a name can be called; a product needs its "*"'
    names = [keyword.arg for keyword in call.keywords]
    if None in names:
        return 'a call takes no "**" argument'
    repeated = [name for name in names if names.count(name) > 1]
    return f'the argument "{repeated[0]}" is given twice' if repeated else ""
