"""Adds the built-in ops' overloads to schema/released_overloads.json. Run it for each release.

Exported PyTorch programs name these overloads. The generator keeps each one in that file registered, however
its op changes later.
"""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

import torch

import opkiln.torch  # noqa: F401
from opkiln_tool.schema.load import builtin
from opkiln_tool.schema.model import Op

FILE = Path(__file__).parent.parent / "schema" / "released_overloads.json"


def records(op: Op) -> Iterator[dict[str, object]]:
    """One for each combination of the op's choices."""
    packet = getattr(torch.ops.opkiln, op.name)
    own_kernel = torch.DispatchKey.CompositeExplicitAutograd  # an earlier release's overload has none
    names = [name for name in packet if getattr(packet, name).has_kernel_for_dispatch_key(own_kernel)]
    switches = {param.name: param.choices for param in op.params if param.choices}
    for choices in itertools.product(*switches.values()):
        suffix = "".join(f"_{choice}" for choice in choices)
        pattern = f"(forward|backward|backward_saved|count){suffix}_[0-9a-f]{{8}}"
        overloads = {match[1]: name for name in sorted(names) if (match := re.fullmatch(pattern, name))}
        returns = getattr(packet, overloads["forward"])._schema.returns
        yield {
            "op": op.name,
            "choices": dict(zip(switches, choices, strict=True)),
            "inputs": len(op.inputs),
            "params": [param.name for param in op.params if not param.choices],
            "statistics": len(returns) - max(len(op.outputs), 1),
            "overloads": overloads,
        }


def main() -> None:
    known = json.loads(FILE.read_text())
    known += [record for op in builtin().ops.values() for record in records(op) if record not in known]
    FILE.write_text("[\n" + ",\n".join(f"  {json.dumps(record)}" for record in known) + "\n]\n")


if __name__ == "__main__":
    main()
