"""A recurrence as an `Op`: a forward step that can save checkpoints, and a backward that replays them."""

from collections.abc import Sequence

from ..jobs.axes import RecurrenceSpace
from ..jobs.recurrence import RecurrenceJob
from ..spec.description import InputKind, InputSpec, OutputKind, OutputSpec
from ..spec.kernel import Recurrence
from ..spec.recurrence import RecurrenceSpec, Stages
from .op import Op


def in_stages(op: RecurrenceSpec, stages: Stages) -> Op:
    def step(reads: Sequence[InputSpec], writes: Sequence[OutputSpec]) -> Recurrence:
        found = Recurrence(op, stages, [*op.inputs, *op.seed, *reads], writes)
        found.space_type, found.job_type = RecurrenceSpace, RecurrenceJob
        return found

    lasts = range(len(op.outputs), len(op.results))
    checkpoints = [OutputSpec(OutputKind.STATISTIC, last) for last in lasts]
    saved = [InputSpec("checkpoints", InputKind.STATISTIC, result=last) for last in lasts]
    forward, backward = step([], op.results), step([*op.grads, *saved], op.gradients)
    if not op.states:
        return Op(forward, backward=Op(backward))
    saving = Op(step([], [*op.results, *checkpoints]), backward=Op(backward))
    return Op(forward, backward=Op(step([], checkpoints), backward), saving=saving)
