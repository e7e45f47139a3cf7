"""Interrupts a function at each point in turn where Python handles signals."""

import _thread
import itertools
import signal
import sys
import warnings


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
    number, chances = _Signal(signal.SIGUSR1), 0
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


def everywhere(start, step=1, action=_raise):
    """Yields what `start` has made, after an interrupt at each `step`-th point of its function.

    `start` returns the function to interrupt, and then anything else.
    """
    for point in itertools.count(0, step):
        function, *made = start()
        if not interrupted(function, point, action):
            assert point > 3 * step
            return
        yield made
