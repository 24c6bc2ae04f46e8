"""Checks a document's shape against opkiln.schema.json, and says what is wrong in plain sentences."""

import functools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jsonschema

from .document import DataNode, Keys, quoted, subject_of
from .problems import Location, Problem, suggestion

_TYPES = {
    "string": "text",
    "number": "a number",
    "boolean": "true or false",
    "array": "a list",
    "object": "a mapping",
}


def data_file(name: str) -> Path:
    """A wheel carries the schema files beside this module; a checkout has them in schema/."""
    here = Path(__file__).resolve().parent
    return here / name if (here / name).is_file() else here.parents[2] / "schema" / name


@functools.cache
def _validator() -> jsonschema.Draft202012Validator:
    return jsonschema.Draft202012Validator(json.loads(data_file("opkiln.schema.json").read_bytes()))


def validate(root: DataNode) -> list[Problem]:
    """Report the values of the wrong shape and take them out, so that the rest can still be checked."""
    problems = []
    rejected = set()
    data: Any = root.plain()
    for error in _validator().iter_errors(data):
        if error.validator == "pattern":  # for editors; `names` says more exactly what is wrong
            continue
        keys = tuple(error.absolute_path)
        node = root
        for key in keys:
            node = node.fields[key] if isinstance(key, str) else node.items[key]
        if error.validator == "additionalProperties":
            found = _unknown_fields(node, keys, error.schema)
        elif error.validator == "required":
            found = _missing_fields(node, keys, error.schema)
            rejected |= {node} if keys and isinstance(keys[-1], int) else set()
        else:
            found = iter([(node.location, f"{_label(keys)} {_complaint(node, keys, error)}")])
            rejected.add(node)
        problems += [Problem(location, subject_of(keys), message) for location, message in found]
    _prune(root, rejected)
    return problems


def _prune(node: DataNode, rejected: set[DataNode]) -> None:
    if isinstance(node.value, dict):
        node.value = {key: child for key, child in node.value.items() if child not in rejected}
    elif isinstance(node.value, list):
        node.value = [child for child in node.value if child not in rejected]
    for child in (*node.fields.values(), *node.items):
        _prune(child, rejected)


def _label(keys: Keys) -> str:
    """How a message names a value: `"params.eps"`, `"inputs[1].kind"`."""
    inner = keys[2:] if subject_of(keys) else keys
    if not inner:
        return "the entry" if keys else "the schema"
    return quoted("".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in inner)[1:])


def _within(keys: Keys) -> str:
    return f" in {_label(keys)}" if len(keys) > 2 else ""


def _unknown_fields(node: DataNode, keys: Keys, rule: Any) -> Iterator[tuple[Location, str]]:
    known = rule["properties"]
    for key, child in node.fields.items():
        if key in known:
            continue
        if ":" in key:
            hint = '; YAML needs a space after ":"'
        elif not keys and "formula" in child.fields:
            hint = '; an op belongs inside "ops"'
        else:
            hint = suggestion(key.lower(), known) or f"; the fields are {', '.join(known)}"
        yield child.key_location, f"unknown field {quoted(key)}{_within(keys)}{hint}"


def _missing_fields(node: DataNode, keys: Keys, rule: Any) -> Iterator[tuple[Location, str]]:
    known = rule["properties"]
    # A misspelt field is one mistake, and has its message already.
    meant = {suggestion(key.lower(), known) for key in node.fields if key not in known}
    for key in rule["required"]:
        if key not in node.fields and suggestion(key, known) not in meant:
            hint = "; add schema_version: 1" if key == "schema_version" else ""
            yield node.key_location, f'the field "{key}" is missing{_within(keys)}{hint}'


def _complaint(node: DataNode, keys: Keys, error: jsonschema.ValidationError) -> str:
    rule: Any = error.validator_value
    if error.validator == "type":
        types = [rule] if isinstance(rule, str) else [name for name in rule if name != "null"]
        expected = _either(_TYPES[name] for name in types)
        return f"must be {expected}, got {_describe(node)}{_type_hint(node, keys, types)}"
    if error.validator == "enum":
        words = [choice for choice in rule if isinstance(choice, str)]
        hint = suggestion(node.value.lower(), words) if isinstance(node.value, str) else ""
        return f"must be {_either(map(json.dumps, rule))}, got {_describe(node)}{hint}"
    if error.validator == "minItems":
        hint = "; leave it out for one result" if keys[-1] == "outputs" else ""
        return "is empty" if rule == 1 else f"needs at least {rule} entries, got {len(node.items)}{hint}"
    if error.validator == "uniqueItems":
        return "holds the same value twice"
    return f"is not valid: {error.message}"


def _either(options: Iterable[str]) -> str:
    *others, last = options
    return f"{', '.join(others)} or {last}" if others else last


def _describe(node: DataNode) -> str:
    match node.value:
        case None:
            return "nothing"
        case bool(value):
            return json.dumps(value)
        case float(value):
            return f"the number {value:g}"
        case str(value):
            return f"the text {quoted(value)}"
    return "a list" if isinstance(node.value, list) else "a mapping"


def _type_hint(node: DataNode, keys: Keys, types: list[str]) -> str:
    is_param = len(keys) == 4 and keys[2] == "params"
    if node.value is None and is_param:
        return "; write {} for a param that the caller must give"
    if isinstance(node.value, str):
        if "number" in types and _is_number(node.value):
            return "; write it as a finite number, with no quotes"
        if "boolean" in types and node.value.lower() in ("yes", "no", "on", "off", "true", "false"):
            return "; write true or false, with no quotes"
        if is_param:
            return "; a param that takes text is written {default: ..., choices: [...]}"
        if types == ["array"]:
            return "; put it in [...]"
        if len(keys) == 2 and keys[0] == "ops":
            return '; a formula goes in the field "formula"'
    elif "string" in types and any("[" in key for key in node.fields):
        return '; YAML reads ": " as a mapping, so write a slice with no space after its colon'
    elif "string" in types and isinstance(node.value, bool | float):
        return "; put it in quotes"
    return ""


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
