"""Interrupts a function at each point in turn where Python handles signals."""

import _thread
import itertools
import linecache
import signal
import sys
import warnings

from thunkline.base.libraries import is_own

#: One that has no other use. Windows has few.
SPARE_SIGNAL = getattr(signal, "SIGUSR1", None) or signal.SIGBREAK


class Interrupt(BaseException):
    pass


class _Signal(int):
    #: Unlike a call, reading an attribute is no point at which the signal would be handled.
    pending = property(_thread.interrupt_main)


def _raise():
    raise Interrupt


def interrupted(function, point, action=_raise):
    """Calls `function`, and a signal handler runs `action` at its `point`-th chance.

    Returns whether there were that many. To count them, the handler makes its signal come again.
    """
    number, chances = _Signal(SPARE_SIGNAL), 0
    is_running = True

    def handler(*unused):
        nonlocal chances
        if is_running and (chances := chances + 1) == point + 1:
            action()
        elif is_running:
            return number.pending
        return None

    before, hook = signal.signal(number, handler), sys.unraisablehook
    sys.unraisablehook = lambda lost: lost.exc_type is Interrupt or hook(lost)  # In a finalizer.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)
        try:
            number.pending  # noqa: B018
            function()
        except Interrupt:
            pass
        finally:
            is_running = False
            signal.signal(number, before)
            sys.unraisablehook = hook
    return chances > point


def interrupted_at_line(function, point, action=_raise):
    """Like `interrupted`, at each line of the engine. Another Python may stop there.

    `with` and `try` lines are left out: there no block guards, and Python handles no signal.
    """
    lines = itertools.count()

    def trace(frame, event, argument):
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        if event == "line" and not text.startswith(("with ", "try:")) and next(lines) == point:
            action()
        return trace if is_own(frame.f_globals.get("__name__")) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except Interrupt:
        pass
    finally:
        sys.settrace(before)
    return next(lines) > point


def everywhere(start, step=1, action=_raise, ways=(interrupted,)):
    """Yields what `start` has made, after an interrupt at each `step`-th point of its function.

    `start` returns the function to interrupt, and then anything else.
    """
    for way in ways:
        for point in itertools.count(0, step):
            function, *made = start()
            if not way(function, point, action):
                assert point > 3 * step
                break
            yield made
