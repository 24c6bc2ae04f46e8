"""From an op's graph to the programs of its kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import cached_property

from .accesses import Accesses, is_access
from .infinities import guard_products
from .lower import lower
from .movement import ROW_STEP
from .nodes import (
    FULL,
    PER_ROW,
    UNIFORM,
    WIDTH,
    DType,
    Node,
    intern,
    leaf,
    make,
    position,
    remake,
    rewrite,
    size,
    walk,
)
from .online import merge_online
from .opcodes import Opcode
from .passes import Pass, Schedule, schedule
from .picks import load_picks
from .tables import Table, find_table
from .whole_numbers import exact, is_within


class Role(StrEnum):
    """What one of an op's kernels is for. Its name starts with this."""

    FORWARD = auto()
    BACKWARD = auto()
    BACKWARD_SAVED = auto()  # it reads the statistics that the forward saved
    COUNT = auto()  # of the results that a loss does not ignore


@dataclass(frozen=True)
class OutputSpec:
    name: str
    node: Node
    length: Node | None  # None for one value for each row


@dataclass(frozen=True)
class Program:
    """One kernel. Its operands are numbered through `reads` and on through `writes`."""

    name: str
    reads: tuple[Node, ...]
    params: tuple[Node, ...]
    writes: tuple[OutputSpec, ...]
    checks: Mapping[Node, Node]  # for each index input, the condition under which it is valid
    schedule: Schedule
    table: Table | None
    names: Mapping[Node, str]
    classes: Mapping[int, Node]  # the length of the row in which each index picks, by slot

    @property
    def nodes(self) -> list[Node]:
        return walk([*(write.node for write in self.writes), *self.checks.values()], set(self.reads))

    @property
    def has_parts(self) -> bool:
        return any(pass_.length is not WIDTH for pass_ in self.schedule.passes)

    @property
    def sizes(self) -> list[Node]:
        """The lengths that its arithmetic reads."""
        return [node for node in self.nodes if node.op == Opcode.SIZE]

    @cached_property
    def for_cuda(self) -> "Program":
        """The same kernel with fewer passes. A CPU's caches hold a long row, and a GPU's do not."""
        if self.has_parts or not self.schedule.terms:
            return self
        program = self
        if not any(write.length for write in self.writes):
            new = load_picks([*(write.node for write in self.writes), *self.checks.values()], self.reads)
            names = {new.get(node, node): name for node, name in self.names.items()}
            writes = [replace(write, node=new[write.node]) for write in self.writes]
            checks = {index: new[check] for index, check in self.checks.items()}
            program = make_program(self.name, self.params, names, self.reads, writes, checks, self.classes)
        return replace(program, schedule=merge_online(program.schedule))

    def stored_slots(self, pass_: Pass) -> list[int]:
        slots = [slot for slot, write in enumerate(self.writes, len(self.reads)) if write.length]
        return [slots[index] for index in pass_.stores]

    def roots(self, pass_: Pass) -> list[Node]:
        """What a pass reduces or stores."""
        stored = (self.writes[slot - len(self.reads)].node for slot in self.stored_slots(pass_))
        return [*(node.args[0] for node in pass_.reductions), *stored]

    def accesses(self, pass_: Pass) -> list[Node]:
        per_row = {node for node in self.nodes if not node.length}
        return [node for node in walk(self.roots(pass_), per_row) if is_access(node)]

    @property
    def unread(self) -> tuple[int, ...]:
        """The slots of the operands on which no write and no check depends."""
        reached = set(self.nodes)
        return tuple(slot for slot, node in enumerate(self.reads) if node not in reached)


def make_program(
    name: str,
    params: Sequence[Node],
    names: Mapping[Node, str],
    reads: Sequence[Node],
    writes: Sequence[OutputSpec],
    checks: Mapping[Node, Node],
    classes: Mapping[int, Node] | None = None,
) -> Program:
    full = [(write.node, write.length) for write in writes if write.length]
    per_row = [write.node for write in writes if not write.length]
    plan = schedule(full, [*per_row, *checks.values()], known=set(reads))
    is_one_loop = all(pass_.length is WIDTH and pass_.stores for pass_ in plan.passes)
    table = find_table([node for node, _ in full], reads, params) if is_one_loop else None
    return Program(
        name, tuple(reads), tuple(params), tuple(writes), checks, plan, table, names, classes or {}
    )


def seed_operands(has_parts: bool) -> list[Node]:
    """The seed's two halves, and an operand with no memory that numbers the elements, or else the rows."""
    halves = [leaf(Opcode.SEED, name, UNIFORM, DType.WHOLE) for name in ("seed_low", "seed_high")]
    return [*halves, leaf(Opcode.NUMBERING, "numbering", PER_ROW if has_parts else FULL, DType.WHOLE)]


def _element_index(row: Node, length: Node) -> Node:
    """Each element's index in C order, in an array with rows of that length. `row` numbers the rows."""
    step = size(ROW_STEP)
    return exact(
        row + make(Opcode.FLOOR_DIVIDE, row, step) * step * (size(length) - 1) + position(length) * step
    )


def lower_for_kernels(roots: Sequence[Node], has_parts: bool) -> tuple[dict[Node, Node], dict[Node, Node]]:
    """As `lower_steps`, and then turns movements into loads."""
    guarded, final = lower_steps(roots, has_parts)
    if has_parts:
        accesses = Accesses()
        moved = {root: accesses.push_down(final[root]) for root in roots}
        final = {node: accesses.image(image) for node, image in final.items()} | moved
    return guarded, final


def lower_steps(roots: Sequence[Node], has_parts: bool) -> tuple[dict[Node, Node], dict[Node, Node]]:
    """Two maps of the nodes: to the graph that is guarded against inf * 0, and to the lowered one."""
    guarded = guard_products(roots)
    *seed, numbering = seed_operands(has_parts)

    def in_kernel_terms(node: Node, args: list[Node]) -> Node:
        if node.op == Opcode.RANDOM and node.length:
            at = _element_index(numbering, node.length) if has_parts else make(Opcode.COUNTER, numbering)
            return intern(Opcode.DRAW, (make(Opcode.KEY, *seed), at), node.value, node.axes)
        if node.op == Opcode.IN_ROW and (has_parts or args[0].op != Opcode.INDEX):
            return is_within(args[0], node.value)
        if node.op == Opcode.EXACT:  # its argument may have been a leaf, in an inlined op's written backward
            return exact(args[0])
        return remake(node, args)

    stages = [guarded, rewrite([guarded[root] for root in roots], in_kernel_terms)]
    stages.append(lower([stages[1][guarded[root]] for root in roots]))
    final = {node: node for node in walk(roots)}
    for stage in stages:
        final = {node: stage[image] for node, image in final.items() if image in stage}
    return guarded, final
