"""The kernels of higher derivatives. Each is the backward of the one before it.

It reads that one's operands and then a cotangent for each of its results. It writes the gradient of each
float input, of each `grad` and of each earlier cotangent. With no such kernel, the runtime goes op by op.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..schema import limits
from .accesses import TooManyAccessesError
from .analysis import Analysis, Case
from .derive import Flow, gradients
from .nodes import TRUE, Node, leaf, make, remake, rewrite, walk
from .opcodes import Opcode
from .passes import depths
from .programs import OutputSpec, Program, Role, lower_for_kernels, make_program

# By order, the most steps in a graph to differentiate. Its derivative has a few times as many.
_MOST_STEPS = {2: 600, 3: 70}


class Higher(NamedTuple):
    program: Program
    flows: tuple[tuple[int, ...], ...]  # for each write, the indices of the cotangents that reach it


def higher_kernels(analysis: Analysis, case: Case) -> Iterator[Higher]:
    """From the second derivative on."""
    if analysis.linear:
        return
    backward = case.programs[Role.BACKWARD]
    reads, sources = list(backward.reads), [case.forward.inputs[x.name] for x in analysis.float_inputs]
    plain = rewrite(case.gradients, _without_guards)
    results = [plain[gradient] for gradient in case.gradients]
    names = {plain[node]: name for node, name in case.names.items() if node in plain}
    added = list(case.forward.grads)
    # A loss that holds a second derivative needs the third derivative of each activation.
    is_activation = len(reads) == 2 and not analysis.axis
    for order in (2, 3) if is_activation else (2,):
        cotangents = [leaf(Opcode.GRAD, f"c{order}_{x.value}", x.axes) for x in sources]
        reads, sources, added = [*reads, *cotangents], [*sources, *added], cotangents
        if len(walk(results)) > _MOST_STEPS[order] or len(reads) + len(sources) > 2 * limits.INPUTS:
            return
        flows = [Flow(make(Opcode.GIVEN, c) if len(cotangents) > 1 else TRUE, c) for c in cotangents]
        results = gradients(results, flows, [cotangent.length for cotangent in cotangents], sources)
        reaching = tuple(_indices_in(result, cotangents) for result in results)
        if not any(reaching) or max(depths(walk(results)).values()) >= limits.PASSES:
            return
        try:
            _, final = lower_for_kernels(list(dict.fromkeys(results)), analysis.has_parts)
        except TooManyAccessesError:
            return
        writes = [
            OutputSpec(f"d{x.value}", final[g], x.length) for x, g in zip(sources, results, strict=True)
        ]
        hints = {final[node]: name for node, name in names.items() if node in final}
        program = make_program(f"backward{order}{case.suffix}", backward.params, hints, reads, writes, {})
        yield Higher(program, reaching)


def _without_guards(node: Node, args: list[Node]) -> Node:
    """Products are guarded against inf * 0 again after the last derivative."""
    return args[0] if node.op == Opcode.ZERO_WHERE_ZERO else remake(node, args)


def _indices_in(root: Node, leaves: Sequence[Node]) -> tuple[int, ...]:
    reached = set(walk([root]))
    return tuple(index for index, node in enumerate(leaves) if node in reached)
