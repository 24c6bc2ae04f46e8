"""The values that an entry's numeric params are tried with."""

from collections.abc import Collection

import numpy as np

from ..graph.build import allows, scope_of
from ..graph.expressions import Builder
from ..graph.nodes import UNIFORM, const, leaf, walk
from ..graph.opcodes import Opcode
from ..schema.model import Op, Optimizer, Param


def settings_of(
    builder: Builder, entry: Op | Optimizer, sizes: Collection[str] = ()
) -> tuple[dict[str, float], ...]:
    """The defaults, a set of smaller values and a set of larger ones. The params in `sizes` stay whole."""
    options = {p.name: _values(builder, p, p.name in sizes) for p in entry.params if not p.choices}
    found = [{name: values[index % len(values)] for name, values in options.items()} for index in range(3)]
    if isinstance(entry, Optimizer):
        return tuple(found)
    return tuple(each for index, each in enumerate(found) if each not in found[:index])


def _values(builder: Builder, param: Param, is_size: bool) -> list[float]:
    default = [] if param.default is None else [float(param.default)]
    factors, usual = ((0.5, 2.0), (4.0, 2.0, 3.0, 1.0)) if is_size else ((0.75, 3.0), (0.125, 0.7, 2.0, -0.5))
    candidates = [*default, *(number * factor for number in default if number for factor in factors), *usual]
    if param.limit:  # for a narrow range, such as 10 < t < 11
        scope = scope_of(builder, None, {param.name: leaf(Opcode.PARAM, param.name, UNIFORM)})
        bounds = sorted(
            abs(node.value) for node in walk(scope.run((param.limit,))) if node.op == Opcode.CONST
        )
        near = [(bounds[0] + bounds[-1]) / 2, *bounds, bounds[-1] * 2 + 1] if bounds else []
        candidates += [*near, *(-number for number in near)]
    usable = [n for n in dict.fromkeys(candidates) if np.isfinite(n) and (n.is_integer() or not is_size)]
    allowed = [number for number in usable if allows(builder, param, const(number))] or [0.0]
    return [int(number) if is_size else number for number in allowed]
