"""Calls a routine of LAPACK, which takes every argument by address."""

from __future__ import annotations

from ...compiler.intrinsics import call, words


def call_routine(block: int, begin: int, end: int) -> int:
    """The block is the routine and `MOST_LAPACK_ARGUMENTS` addresses. It ignores the spare ones."""
    x = words(block)
    call(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8], x[9], x[10])
    return 0
