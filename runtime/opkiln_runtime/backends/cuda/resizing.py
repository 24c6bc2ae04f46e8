"""Fits the launches that were planned for `most` rows of contiguous operands to fewer.

The variants, the blocks and the temporaries stay as they are. Only the grids and the sizes change.
"""

from collections.abc import Iterator, Sequence

from ...jobs.job import Loop
from .geometry import Step, ceil_div
from .structs import Plan


def resized(loop: Loop, steps: Sequence[Step], rows: int, most: int) -> Iterator[list[Plan]]:
    """The launches of each step. The first step runs `loop`, and the others fold its sums."""
    first, *folds = steps
    modes = [mode for _, mode in first.variant.operands]
    if loop.shape[0] == 1:  # an elementwise loop, whose rows have merged into one
        launches = [_with_chunks(plan, plan.width * rows // most) for plan in first.launches]
    elif "ADD" in modes:
        launches = [_with_turns(plan, rows, modes, first.interleaves) for plan in first.launches]
    else:
        launches = [_with_tiles(plan, rows, plan.tile_rows) for plan in first.launches]
    yield launches

    summed = ((v, mode) for v, mode in zip(loop.views, modes, strict=True) if v and v.summed)
    for fold, (view, mode) in zip(folds, summed, strict=False):  # a BLOCK_SUM, which is alone, has no fold
        if view.strides[0]:
            yield [_with_tiles(plan, rows, plan.tile_rows) for plan in fold.launches]
            continue
        splits, tiles, *_ = launches[0].axes
        each_row = fold.launches[0].width * rows // most
        width = tiles if mode == "ADD" else splits if loop.shape[0] == 1 else each_row
        yield [plan._replace(width=width) for plan in fold.launches]


def _with_chunks(plan: Plan, width: int) -> Plan:
    splits = ceil_div(width, plan.chunk)
    return plan._replace(width=width, splits=splits, axes=(splits, *plan.axes[1:]))


def _with_tiles(plan: Plan, rows: int, tile_rows: int) -> Plan:
    full, short = divmod(rows, tile_rows)
    axes = (plan.axes[0], full + (short > 0), *plan.axes[2:])
    return plan._replace(rows=rows, tile_rows=tile_rows, full_tiles=full, short_rows=short, axes=axes)


def _with_turns(plan: Plan, rows: int, modes: Sequence[str], interleaves: bool) -> Plan:
    """Blocks that add up rows come in whole waves, so they stay as many, and each takes fewer rows."""
    if interleaves:
        tile_rows = ceil_div(rows, plan.axes[1])
        full = rows - (tile_rows - 1) * plan.axes[1]
        return plan._replace(rows=rows, tile_rows=tile_rows, full_tiles=full, short_rows=tile_rows - 1)
    tile_rows = ceil_div(plan.tile_rows * rows, plan.rows * plan.teams) * plan.teams
    strides = tuple(
        one if mode == "ADD" else one._replace(grid=(one.grid[0], one.down * tile_rows, *one.grid[2:]))
        for one, mode in zip(plan.strides, modes, strict=True)
    )
    return _with_tiles(plan._replace(strides=strides), rows, tile_rows)
