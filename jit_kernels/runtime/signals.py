"""Lets Ctrl-C end a loop that is one kernel, and so cannot return to Python and go on later."""

from __future__ import annotations

from ...abi import POLL_NANOSECONDS, WORD
from ..compiler.clock import nanoseconds
from ..compiler.intrinsics import row
from ..layouts.sequential import WHOLE_LOOP
from . import cpython

_KIND = WHOLE_LOOP.itemsize - 3 * WORD


def poll(block: int, begin: int, end: int) -> int:
    """Runs the handlers of any signals, if it is time. Returns whether one has raised."""
    head, now = row(WHOLE_LOOP, block, 0), nanoseconds()
    head.polled = head.polled or now
    if now - head.polled < POLL_NANOSECONDS:
        return 0
    state = cpython.take_gil()
    has_raised = cpython.check_signals() != 0
    if has_raised:
        cpython.fetch_error(block + _KIND, block + _KIND + WORD, block + _KIND + 2 * WORD)
    cpython.return_gil(state)
    head.polled = nanoseconds()
    return int(has_raised)
