"""Locates the operands of one attention head."""

from __future__ import annotations

from ...compiler.compiling import njit
from ...compiler.intrinsics import row
from ...layouts.arguments import ATTENTION, ATTENTION_AXIS

_AXES = ATTENTION.itemsize


@njit
def matrices_of(block: int, head: int, query: int) -> tuple[int, int, int, int, int]:
    """Returns the addresses of a head's keys and values, and of its rows for `query`.

    Those rows are of the queries, the mask and the result, in this order.
    """
    args = row(ATTENTION, block, 0)
    keys, values, queries = args.keys, args.values, args.queries + query * args.queries_down
    mask, out = args.mask + query * args.mask_down, args.out + query * args.out_down
    for position in range(args.batch_rank - 1, -1, -1):
        axis = row(ATTENTION_AXIS, block + _AXES, position)
        head, at = head // axis.size, head % axis.size
        keys, values = keys + at * axis.keys, values + at * axis.values
        queries, mask, out = queries + at * axis.queries, mask + at * axis.mask, out + at * axis.out
    return keys, values, queries, mask, out


@njit
def sharing_heads(block: int) -> int:
    """Returns how many consecutive heads share their keys and values."""
    return row(ATTENTION_AXIS, block + _AXES, row(ATTENTION, block, 0).batch_rank - 1).size
