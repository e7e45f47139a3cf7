"""Calls a routine of LAPACK, which takes every argument by address."""

from __future__ import annotations

from ...compiler.intrinsics import call, words


def call_routine(block: int, begin: int, end: int) -> int:
    """Calls a LAPACK routine. The block is its address and `MOST_LAPACK_ARGUMENTS` pointers.

    The routine ignores the pointers that it has no parameters for.
    """
    x = words(block)
    call(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8], x[9], x[10])
    return 0
