"""The files that belong to a package as a whole."""

from collections.abc import Sequence

from ..graph.analysis import Analysis
from ..schema.dump import dump
from ..schema.model import Schema
from .signature import Signature, Words
from .text import render

_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "**": "pow", "neg": "neg", "abs": "abs"}
_OPERATORS |= {"%": "mod", "//": "floordiv"}


def emit(schema: Schema, analyses: Sequence[Analysis], header: list[str], builtin: bool) -> dict[str, str]:
    values = {"header": header, "schema": schema, "builtin": builtin}
    exported = [
        *schema.ops,
        *(f"{name}_backward" for name in schema.ops),
        *(["optim"] if schema.optimizers else []),
    ]
    files = {
        "__init__.py": render("package.py", w=Words(schema.ops), exported=exported, **values),
        "_ops/__init__.py": render("header.py", **values),
        "_steps/__init__.py": render("header.py", **values),
        "_schema.py": render("schema", data=dump(schema), **values),
        "py.typed": render("header.py", **values),
    }
    if schema.optimizers:
        files["optim.py"] = render("optim.py", **values)
    if builtin:
        unary = sorted(
            (a for a in analyses if len(a.declared.inputs) == 1), key=lambda analysis: analysis.op.name
        )
        words = Words(analysis.op.name for analysis in unary)
        operators = {_OPERATORS[op.operator]: op for op in schema.ops.values() if op.operator}
        methods = [Signature(analysis, words) for analysis in unary]
        files["_tensor.py"] = render("tensor.py", methods=methods, operators=operators, w=words, **values)
        files["_autodiff.py"] = render("autodiff.py", **values)
    return files
