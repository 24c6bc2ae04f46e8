"""Writes docs/ops.md, and its plot, from the built-in schema."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import opkiln as ok
from opkiln_tool.schema.load import builtin
from opkiln_tool.schema.model import Formula, Op

DOCS = Path(__file__).parent.parent / "docs"

INTRODUCTION = """\
<!-- Written by `nox -s generate` from schema/ml_training.json. -->

# Op reference

Each op `f` takes NumPy arrays, CuPy arrays or Tensors, and an `out=`. It comes with
`f_backward(*inputs, grad, **params)`, and with a method `Tensor.f` if it has one input.
`opkiln explain f` prints its derived backward. [Calling an op](calling.md) has the rules that all share.

![The value and the slope of each elementwise op of one input](images/ops.png)
"""


def described(op: Op) -> str:
    """Its own text, with its named axes and what a step carries."""
    arrays = op.array_names if op.axes else ()
    axes = "; ".join(f"`{name}` ({', '.join(op.axes_of(name))})" for name in arrays)
    states = ", ".join(f"`{state.name}`" for state in op.state)
    notes = [axes and f"Last axes: {axes}.", states and f"One step, with the state {states}:"]
    return "\n\n".join([op.doc, *filter(None, notes)])


def entry(name: str, function: Callable[..., Any], doc: str, formula: Formula) -> str:
    signature = inspect.signature(function)
    shown = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "out"]
    lines = "\n".join(map(str, formula))
    return f"### {name}\n\n`{name}{inspect.Signature(shown)}`\n\n{doc}\n\n```text\n{lines}\n```\n"


def sections() -> list[str]:
    schema = builtin()
    ops = [entry(name, getattr(ok, name), described(op), op.formula) for name, op in schema.ops.items()]
    rules = [entry(name, getattr(ok.optim, name), o.doc, o.update) for name, o in schema.optimizers.items()]
    return [INTRODUCTION, "## Ops\n", *ops, "## Optimisers, in `opkiln.optim`\n", *rules]


def plot(path: Path) -> None:
    from matplotlib.figure import Figure

    names = [
        name
        for name, op in builtin().ops.items()
        if len(op.inputs) == 1
        and {"axis", "seed"}.isdisjoint(inspect.signature(getattr(ok, name)).parameters)
    ]
    figure, x = Figure((11, 1.5 * -(-len(names) // 7)), layout="constrained"), np.linspace(-7, 7, 561)
    for index, name in enumerate(names):
        panel = figure.add_subplot(-(-len(names) // 7), 7, index + 1)
        value = getattr(ok, name)(x)
        panel.plot(x, value, label="value")
        panel.plot(x, getattr(ok, f"{name}_backward")(x, np.ones_like(x)), "--", linewidth=1, label="slope")
        panel.set(title=name, ylim=(-2.5, 7 if value[-1] > 3 else 2.5))
        panel.grid(alpha=0.25)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=80, metadata={"Software": None})


if __name__ == "__main__":
    (DOCS / "ops.md").write_text("\n".join(sections()))
    plot(DOCS / "images" / "ops.png")
