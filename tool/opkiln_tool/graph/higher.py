"""Derivatives past the first. Each is the backward of the one before it, and is made when a call needs it.

It reads that one's operands and then a cotangent for each of its results, and writes the gradients that were
asked for and are not 0. A graph that is too large for one kernel is cut into several.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from .accesses import Accesses, TooManyAccessesError
from .analysis import Analysis, Case
from .derive import Flow, gradients
from .nodes import MOVEMENTS, REDUCTIONS, TRUE, Axes, DType, Node, leaf, remake, rewrite, substitute, walk
from .opcodes import Opcode
from .passes import depths
from .programs import OutputSpec, Program, Role, lower_steps, make_program

# For each order, the results that have a cotangent and the slots of the operands whose gradients are needed.
Path = Sequence[tuple[Sequence[int], Sequence[int]]]

# A kernel within these compiles in seconds. Each of its passes computes again what it needs.
_MOST_DEPTH, _MOST_ACCESSES, _MOST_COST = 24, 200, 20_000
_DIFFERENTIABLE = (Opcode.INPUT, Opcode.CHANNEL, Opcode.GRAD)


class Derivative(NamedTuple):
    owners: Mapping[Node, Node]  # for each cotangent, the input or the `grad` that has its shape
    slots: Sequence[int]  # the operands whose gradients the last program writes
    programs: Sequence[Program]  # each reads the operands, and what those before it wrote


def derivative(analysis: Analysis, case: Case, path: Path) -> Derivative:
    backward = case.programs[Role.BACKWARD]
    counts = [*backward.reads[-1:]] if analysis.counts else []  # an earlier step writes it
    reads = [node for node in backward.reads if node not in counts]
    sources = [case.forward.inputs[item.name] for item in analysis.float_inputs]
    plain = rewrite(case.gradients, _without_guards)
    results, owners = [plain[gradient] for gradient in case.gradients], dict[Node, Node]()
    for order, (given, needed) in enumerate(path, 2):
        cotangents = [leaf(Opcode.GRAD, f"c{order}_{x.value}", x.axes) for x in sources]
        owners |= {c: owners.get(x, x) for c, x in zip(cotangents, sources, strict=True)}
        flows = [Flow(TRUE, cotangents[index]) for index in given]
        sources = [reads[slot] for slot in needed if reads[slot].op in _DIFFERENTIABLE]
        found = gradients([results[i] for i in given], flows, [f.value.length for f in flows], sources)
        reached = {x: g for x, g in zip(sources, found, strict=True) if {*cotangents} & {*walk([g])}}
        reads, sources, results = [*reads, *cotangents], [*reached], [*reached.values()]
    if not results:
        return Derivative(owners, (), ())

    _, final = lower_steps(list(dict.fromkeys(results)), analysis.has_parts)
    names = {final[plain[node]]: name for node, name in case.names.items() if plain.get(node) in final}
    name = f"backward{len(path) + 1}{case.suffix}"
    cutter = _Cutter(name, backward.params, names, [*reads, *counts], analysis.has_parts)
    cutter.finish(
        [OutputSpec(f"d{x.value}", final[g], x.length) for x, g in zip(sources, results, strict=True)]
    )
    return Derivative(owners, [*map(reads.index, sources)], cutter.programs)


def _without_guards(node: Node, args: list[Node]) -> Node:
    """Products are guarded against inf * 0 again after the last derivative."""
    return args[0] if node.op == Opcode.ZERO_WHERE_ZERO else remake(node, args)


class _Cutter:
    """Cuts a lowered graph at reductions and movements. Their values pass from kernel to kernel in memory."""

    def __init__(
        self, name: str, params: Sequence[Node], names: Mapping[Node, str], reads: list[Node], has_parts: bool
    ) -> None:
        self._name, self._params, self._names, self._reads, self._has_parts = (
            name,
            params,
            names,
            reads,
            has_parts,
        )
        self.programs: list[Program] = []

    def finish(self, writes: list[OutputSpec]) -> None:
        while not self._fits(writes) and (cuts := _middle(writes)):
            writes = self._cut(writes, cuts)
        self.programs.append(self._program(self._name, writes))

    def _cut(self, writes: Sequence[OutputSpec], cuts: Sequence[Node]) -> list[OutputSpec]:
        """The same writes, from the values of `cuts` that new kernels store."""
        stored = self._store([OutputSpec("temporary", node, node.length) for node in cuts])
        new = substitute([write.node for write in writes], dict(zip(cuts, stored, strict=True)))
        return [replace(write, node=new[write.node]) for write in writes]

    def _store(self, writes: list[OutputSpec]) -> list[Node]:
        """Adds kernels that store these values, and gives the leaves that read them."""
        while not (fits := self._fits(writes)):
            cuts = _middle(writes)
            if {write.node for write in writes}.issuperset(cuts):
                break
            writes = self._cut(writes, cuts)
        if not fits and (half := len(writes) // 2):
            return self._store(writes[:half]) + self._store(writes[half:])
        self.programs.append(self._program(f"{self._name}_{len(self.programs) + 1}", writes))
        numbered = enumerate(writes, len(self._reads))
        leaves = [leaf(Opcode.ARGUMENT, f"temporary{slot}", Axes(True, w.length)) for slot, w in numbered]
        self._reads += leaves
        return leaves

    def _fits(self, writes: Sequence[OutputSpec]) -> bool:
        if max(depths(walk(write.node for write in writes)).values()) > _MOST_DEPTH:
            return False
        try:
            program = self._program(self._name, writes)
        except TooManyAccessesError:
            return False
        accesses = sum(len(program.accesses(pass_)) for pass_ in program.schedule.passes)
        return accesses <= _MOST_ACCESSES and program.schedule.cost <= _MOST_COST

    def _program(self, name: str, writes: Sequence[OutputSpec]) -> Program:
        names, accesses = self._names, Accesses()
        if self._has_parts:
            writes = [replace(write, node=accesses.push_down(write.node)) for write in writes]
            names = {accesses.image(node): text for node, text in names.items()}
        return make_program(name, self._params, names, self._reads, writes, {})


def _middle(writes: Sequence[OutputSpec]) -> list[Node]:
    """The reductions and movements that lie halfway between the leaves and the writes."""
    roots, levels, candidates = [write.node for write in writes], dict[Node, int](), set[Node]()
    for node in walk(roots):
        if node.op in (*REDUCTIONS, *MOVEMENTS) and node.axes.rows and node.dtype is DType.REAL:
            candidates.add(node)
        levels[node] = max((levels[arg] for arg in node.args), default=0) + (node in candidates)
    half = max(max(levels.values()) // 2, 1)
    early = {node for node in candidates if levels[node] <= half}
    return [node for node in walk(roots, early) if node in early]
