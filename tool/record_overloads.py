"""Adds the built-in ops' overloads to schema/released_overloads.json. Run it for each release.

Exported PyTorch programs name these overloads. The generator keeps each one in that file registered, however
its op changes later. Ops that draw random numbers or run over `linear` are left out, since the runtime cannot
yet translate their calls. A test fails if one of their overloads changes.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import torch

import opkiln.torch  # noqa: F401
from opkiln_tool.generate import analyse_schema
from opkiln_tool.graph.analysis import Analysis
from opkiln_tool.schema.validate import data_file

FILE = Path(__file__).parent.parent / "schema" / "released_overloads.json"


def records(analysis: Analysis) -> Iterator[dict[str, object]]:
    """One for each combination of the op's choices."""
    op = analysis.op
    packet = getattr(torch.ops.opkiln, op.name)
    own_kernel = torch.DispatchKey.CompositeExplicitAutograd  # an earlier release's overload has none
    names = [name for name in packet if getattr(packet, name).has_kernel_for_dispatch_key(own_kernel)]
    for case in analysis.cases:
        pattern = f"(forward|backward|backward_saved|count){case.suffix}_[0-9a-f]{{8}}"
        overloads = {match[1]: name for name in sorted(names) if (match := re.fullmatch(pattern, name))}
        returns = getattr(packet, overloads["forward"])._schema.returns
        yield {
            "op": op.name,
            "choices": dict(case.choices),
            "inputs": len(op.inputs),
            "params": [param.name for param in op.params if not param.choices],
            "statistics": len(returns) - max(len(op.outputs), 1),
            "overloads": overloads,
        }


def main() -> None:
    known = json.loads(FILE.read_text())
    analyses = analyse_schema(data_file("ml_training.json")).ops.values()
    ops = [analysis for analysis in analyses if not (analysis.is_random or analysis.linear)]
    known += [record for op in ops for record in records(op) if record not in known]
    FILE.write_text("[\n" + ",\n".join(f"  {json.dumps(record)}" for record in known) + "\n]\n")


if __name__ == "__main__":
    main()
