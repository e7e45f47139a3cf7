"""How the threads of a GPU share work that is long along one axis, as a reduction's is."""

from __future__ import annotations

from typing import NamedTuple

from ...graph import symbolic as sym
from ...graph.symbolic import Int

# With fewer steps than this, a member would mostly wait for the others.
_LEAST_STEPS = 4
# A part costs another launch.
_LEAST_PART_STEPS = 16
# Of a block's threads, this share makes a warp, which should read neighbouring bytes.
_WARPS = 8


class LaunchGrid(NamedTuple):
    """The launch grid of a built-in GPU kernel."""

    threads: int
    #: Enough blocks to keep the whole GPU busy.
    most_blocks: int

    def blocks_for(self, count: Int) -> Int:
        """Returns the number of blocks to launch for `count` threads' work."""
        return sym.minimum(sym.ceil_divide(count, self.threads), self.most_blocks)


class Teams(NamedTuple):
    """The split of a reduction among GPU threads.

    A *team* of `size` threads shares one of an item's `parts`. A block takes a *group* of items.
    """

    size: Int
    groups: Int
    parts: Int


def teams_for(grid: LaunchGrid, items: Int, steps: Int, along: Int) -> Teams:
    """Plans the teams for `items` reductions of `steps` steps each.

    `along` says that neighbouring steps are neighbours in memory.
    """
    size: Int = 1
    width = grid.threads
    while width := width // 2:
        is_long = sym.less(_LEAST_STEPS * grid.threads // (2 * width), steps)
        is_dense = sym.either(
            along, sym.at_most(sym.minimum(items, max(grid.threads // _WARPS, 2)), width)
        )
        size = sym.select(sym.every(is_long, is_dense), grid.threads // width, size)
    groups = sym.ceil_divide(items * size, grid.threads)
    if sym.bounds(steps)[1] <= _LEAST_PART_STEPS * grid.threads and along == 1:
        return Teams(size, groups, 1)
    wanted, worth = grid.most_blocks // sym.maximum(groups, 1), steps // (size * _LEAST_PART_STEPS)
    return Teams(size, groups, sym.maximum(sym.minimum(wanted, worth), 1))
