"""Generates for a running program, from the schema that a package carries. `_schema.py` calls this."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from .emit import kernels, steps
from .generate import Analysed, analyse_schema, emit, op_header
from .graph.higher import derivative
from .schema.problems import SchemaError
from .schema.read import NamedText


def generate(schema: Mapping[str, Any], request: Any) -> dict[str, str]:
    """The files of the whole package, for None, or of the derivative at `(op, case, path)`."""
    text = json.dumps(schema, indent=2)
    try:
        analysed = _analysed(text, request and request[0])
    except SchemaError as error:
        raise ImportError(
            f"{schema.get('package')} has a schema that needs a later opkiln; upgrade opkiln\n{error}"
        ) from None
    if request is None:
        return emit(analysed).files
    name, number, path = request
    analysis, header = analysed.ops[name], op_header(analysed, name)
    found = derivative(analysis, analysis.cases[number], path)
    files = kernels.emit(name, header, analysis.op.formula, found.programs)
    return files | {"_steps/steps.py": steps.emit_derivative(analysis, analysis.cases[number], found, header)}


@lru_cache(maxsize=16)
def _analysed(text: str, only: str | None) -> Analysed:
    return analyse_schema(NamedText("_schema.json", text), only)
