"""Rows whose runs lie side by side in memory, as the channels of a group do when the channels come last.

A kernel then goes across with a lane for each run, and needs no transposed copies.
"""

from ...jobs.job import Job, Loop, View
from ...spec.hints import Shape

_FEWEST_RUNS = 8  # of all the rows that lie side by side; fewer would leave most lanes idle
_MOST_RUNS = 4096  # of one row; each has its sums in scratch memory
_SHORTEST_RUN, _LONGEST_ROW = 4, 2**24  # the kernel counts positions in floats
_TILE_BYTES = 256  # of each operand at each position


def rows(loop: Loop) -> int:
    """How many rows have their runs side by side. It is 0 if the loop cannot run so."""
    runs, (count, length) = loop.runs, loop.shape[-2:]
    if loop.run_axes != 1 or runs > _MOST_RUNS or length < _SHORTEST_RUN or runs * length > _LONGEST_ROW:
        return 0
    for slot, view in enumerate(loop.views):
        if view and not _suits(view, is_read=slot < loop.source.reads):
            return 0
        if view and not view.per_row and view.strides[-2] != runs * view.strides[0]:
            count = min(count, 1)
    return count if count * runs >= _FEWEST_RUNS else 0


def _suits(view: View, is_read: bool) -> bool:
    (run, *_, down, along), size = view.strides, view.dtype.itemsize
    if view.per_row:
        return down in (0, size) and not view.summed
    return (run == size or (is_read and run == along == 0)) and not view.is_numbering


def tile_rows(loop: Loop, lanes: int) -> int:
    """A per-row value has a lane for each. A power of two is the likeliest to fill whole vectors."""
    row_bytes = loop.runs * min(view.dtype.itemsize for view in loop.views if view and not view.per_row)
    enough = -(-_TILE_BYTES // row_bytes)
    return min(1 << (enough - 1).bit_length(), rows(loop), lanes)


def partial_sums(job: Job, loop: Loop, view: View) -> View:
    """`Job.partial_sums`, with the runs side by side there too. The kernel itself sums along a run."""

    def in_memory_order(values: Shape) -> Shape:
        run, *outer, down, along = values
        return *outer, along, down, run

    turned = loop._replace(shape=in_memory_order(loop.shape), run_axes=0)
    counts = {len(loop.shape) - 3: 1}
    sums = job.partial_sums(turned, view._replace(strides=in_memory_order(view.strides)), counts)
    *outer, along, down, run = sums.strides
    return sums._replace(strides=(run, *outer, down, along))
