"""Fits the launches that were planned for `most` rows of contiguous operands to fewer.

The variants, the blocks and the temporaries stay as they are. Only the grids and the sizes change.
"""

from collections.abc import Iterator, Sequence

from ...jobs.job import Loop
from ..modes import Mode
from .steps import Step, ceil_div
from .structs import Launch


def resized(loop: Loop, steps: Sequence[Step], rows: int, most: int) -> Iterator[list[Launch]]:
    """The launches of each step. The first step runs `loop`, and the others fold its sums."""
    first, *folds = steps
    modes = [mode for _, mode in first.variant.operands]
    if loop.shape[0] == 1:  # an elementwise loop, whose rows have merged into one
        launches = [_with_chunks(launch, launch.width * rows // most) for launch in first.launches]
    elif Mode.ADD in modes:
        launches = [_with_turns(launch, rows, modes, first.interleaves) for launch in first.launches]
    else:
        launches = [_with_tiles(launch, rows, launch.tile_rows) for launch in first.launches]
    yield launches

    summed = ((v, mode) for v, mode in zip(loop.views, modes, strict=True) if v and v.summed)
    for fold, (view, mode) in zip(folds, summed, strict=False):  # a BLOCK_SUM, which is alone, has no fold
        if view.strides[0]:
            yield [_with_tiles(launch, rows, launch.tile_rows) for launch in fold.launches]
            continue
        splits, tiles, *_ = launches[0].axes
        each_row = fold.launches[0].width * rows // most
        width = tiles if mode == Mode.ADD else splits if loop.shape[0] == 1 else each_row
        yield [launch._replace(width=width) for launch in fold.launches]


def _with_chunks(launch: Launch, width: int) -> Launch:
    splits = ceil_div(width, launch.chunk)
    return launch._replace(width=width, splits=splits, axes=(splits, *launch.axes[1:]))


def _with_tiles(launch: Launch, rows: int, tile_rows: int) -> Launch:
    full, short = divmod(rows, tile_rows)
    axes = (launch.axes[0], full + (short > 0), *launch.axes[2:])
    return launch._replace(rows=rows, tile_rows=tile_rows, full_tiles=full, short_rows=short, axes=axes)


def _with_turns(launch: Launch, rows: int, modes: Sequence[Mode], interleaves: bool) -> Launch:
    """Blocks that add up rows come in whole waves, so they stay as many, and each takes fewer rows."""
    if interleaves:
        tile_rows = ceil_div(rows, launch.axes[1])
        full = rows - (tile_rows - 1) * launch.axes[1]
        return launch._replace(rows=rows, tile_rows=tile_rows, full_tiles=full, short_rows=tile_rows - 1)
    tile_rows = ceil_div(launch.tile_rows * rows, launch.rows * launch.teams) * launch.teams
    strides = tuple(
        one if mode == Mode.ADD else one._replace(grid=(one.grid[0], one.down * tile_rows, *one.grid[2:]))
        for one, mode in zip(launch.strides, modes, strict=True)
    )
    return _with_tiles(launch._replace(strides=strides), rows, tile_rows)
