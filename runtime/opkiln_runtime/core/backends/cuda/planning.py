"""Turns a job into kernel launches. Needs no GPU."""

from collections.abc import Container
from functools import partial

from ...jobs.job import Job, Loop
from ...jobs.recurrence import RecurrenceJob
from ...jobs.scans import Scan
from ...spec.description import InputKind
from . import recurrence
from .geometry import Planner
from .runs import RunPlanner
from .steps import Hardware, Step
from .sweeps import SweepPlanner


def steps(job: Job, hardware: Hardware, misaligned: Container[int] = ()) -> list[Step]:
    """The job's kernels in order. `misaligned` has the slots whose address is no multiple of 16."""
    reads = job.space.kernel.reads
    weights = {slot for slot, read in enumerate(reads) if read.kind in (InputKind.WEIGHT, InputKind.CHANNEL)}
    loops = (
        job.schedule(partial(recurrence.slab, hardware=hardware))
        if isinstance(job, RecurrenceJob)
        else job.loops
    )
    # Sums add their second stage to `job.loops` on the way.
    planned = (
        recurrence.step(job, loop)
        if isinstance(loop, Scan)
        else _planner(loop)(job, loop, hardware, misaligned, weights).step()
        for loop in loops
    )
    return [step for step in planned if step]


def _planner(loop: Loop) -> type[Planner]:
    return SweepPlanner if loop.sweeps else RunPlanner if loop.run_axes else Planner
