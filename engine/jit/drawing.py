"""Lends a program's random generators to a native call."""

from __future__ import annotations

import ctypes
import random
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ...graph.libraries.streams import Twin, state_of, twin_of
from ..native.forks import BORROWED_LOCKS


def drawing(
    generators: Sequence[Any], run: Callable[[], Any], is_undone: Callable[[Any], bool]
) -> Any:
    """Returns `run()`, called under the generators' locks.

    If `is_undone(result)` is true, the generators get their states back.
    """
    distinct = {id(generator): generator for generator in generators}.values()
    parts = [(x, twin_of(x) if type(x) is random.Random else None) for x in distinct]
    # Every call takes the locks in the same order.
    parts.sort(key=lambda part: id(_numpys(*part)._bit_generator))
    return _locked(parts, run, is_undone)


def _numpys(generator: object, twin: Twin | None) -> Any:
    return twin.generator if twin else generator


def _locked(
    parts: list[tuple[Any, Twin | None]], run: Callable[[], Any], is_undone: Callable[[Any], bool]
) -> Any:
    if not parts:
        return run()
    (generator, twin), *rest = parts
    own = _numpys(generator, twin)
    lock, thread = own._bit_generator.lock, threading.get_ident()
    if BORROWED_LOCKS.get(lock) == thread:  # Two generators share a bit generator.
        return _saved(own, lambda: _locked(rest, run, is_undone), is_undone)
    with lock:
        try:
            BORROWED_LOCKS[lock] = thread
            if twin:
                twin.lend(generator)
            return _saved(own, lambda: _locked(rest, run, is_undone), is_undone)
        finally:
            if twin:
                twin.give_back(generator)
            BORROWED_LOCKS.pop(lock, None)


def _saved(generator: object, run: Callable[[], Any], is_undone: Callable[[Any], bool]) -> Any:
    """Returns `run()`, and restores a generator's state if the result `is_undone`.

    It copies the bytes, since the `state` properties take longer than a short call.
    """
    places = state_of(generator)
    before = [ctypes.string_at(*place) for place in places]
    if is_undone(result := run()):
        for (address, size), state in zip(places, before, strict=True):
            ctypes.memmove(address, state, size)
    return result
