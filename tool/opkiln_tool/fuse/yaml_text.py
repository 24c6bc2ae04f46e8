"""A schema as one would write it in YAML."""

import math
from collections.abc import Mapping
from typing import Any

import yaml


def as_yaml(schema: Mapping[str, Any]) -> str:
    return yaml.dump(schema, Dumper=_Dumper, sort_keys=False, width=math.inf)


class _Dumper(yaml.SafeDumper):
    """Writes a formula as a block of lines, and an op's other fields on one line each."""

    def serialize_node(self, node: yaml.Node, parent: yaml.Node | None, index: Any) -> None:
        field = getattr(index, "value", None)
        if isinstance(node, yaml.CollectionNode) and field in ("inputs", "params", "outputs", "loss"):
            node.flow_style = True
        super().serialize_node(node, parent, index)

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)
