"""Attention whose heads share their keys."""

from __future__ import annotations

from ..shapes import with_rank
from ..symbolic import Int
from .terms import Term


def grouped_heads(x: Term, rank: int, heads: Int, shared: Int, repeats: Int) -> Term:
    """[..., heads, rows, columns] with its heads as [shared, repeats], unless it has only one."""
    *batch, count, rows, columns = with_rank(x.shape, rank)
    if count == 1:
        return x.reshape(*batch, 1, 1, rows, columns)
    return x.expand(*batch, heads, rows, columns).reshape(*batch, shared, repeats, rows, columns)
