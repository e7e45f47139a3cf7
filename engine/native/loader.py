"""The one loader of machine code, for every device: from the cache if it is there, or compiled."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...jit_kernels.layouts.host import ObjectCode
from . import cache

#: Held while a variant is built, and across a fork.
COMPILE_LOCK = threading.RLock()


class Loaded(NamedTuple):
    """`address` is valid for as long as `owner` lives."""

    address: int
    owner: object = None


class Code(ABC):
    """A function for some device. As a word of an argument block, it is its address there."""

    name: str
    #: Whether `key` describes the code well enough for other processes to use it.
    shareable: bool
    #: Whether it can be pickled, and so be compiled by another process.
    is_portable = False

    @property
    @abstractmethod
    def key(self) -> str:
        """Its name in the cache, from `keys.code_key`."""

    @property
    def identity(self) -> Hashable:
        """Equal for two that load to the same address."""
        return self.key

    def stored(self) -> bytes | None:
        """What an earlier `compile` gave."""
        return cache.read(self.key)

    @abstractmethod
    def compile(self) -> ObjectCode | Loaded:
        """Code that could be stored, or else code that is already loaded."""

    @abstractmethod
    def link(self, entry: ObjectCode) -> Loaded:
        """Loads what `compile` gave, in this process or another."""


# Code is never unloaded.
_loaded: dict[Hashable, Loaded] = {}


def load(codes: Iterable[Code]) -> None:
    """Makes sure that each has an address, with a progress bar if some must compile."""
    with COMPILE_LOCK:
        distinct = {code.identity: code for code in codes}.values()
        missing = [code for code in distinct if not _load_without_compiling(code)]
        if not missing:
            return
        from .compile_workers import compiling_in_parallel

        with compiling_in_parallel([code for code in missing if code.is_portable]):
            for code in _with_progress(missing):
                if not _load_without_compiling(code):  # A worker may have got there first.
                    with uninterrupted():
                        _loaded[code.identity] = _compile(code)


def address_of(code: Code) -> int:
    if code.identity not in _loaded:
        load([code])
    return _loaded[code.identity].address


def _load_without_compiling(code: Code) -> bool:
    if code.identity not in _loaded and (entry := code.stored()):
        _loaded[code.identity] = code.link(ObjectCode.from_bytes(entry))
    return code.identity in _loaded


def _compile(code: Code) -> Loaded:
    made = code.compile()
    if isinstance(made, Loaded):
        return made
    loaded = code.link(made)
    if code.shareable:
        cache.write(code.key, made.to_bytes())
    return loaded


def _with_progress(codes: Sequence[Code]) -> Iterator[Code]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield from codes
        return
    from tqdm import tqdm

    with tqdm(codes, "Compiling", unit="kernel", leave=False) as progress:
        for code in progress:
            progress.set_postfix_str(code.name[:40])
            yield code


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """For a use of Numba, which an interrupt could leave half-imported or half-way.

    A first Ctrl-C takes effect afterwards, and a second at once. Garbage waits too: Numba makes so
    many objects that collecting them as it goes costs a tenth of its time.
    """
    pending: list[Any] = []
    handler, collects = signal.getsignal(signal.SIGINT), gc.isenabled()
    defers = callable(handler) and threading.current_thread() is threading.main_thread()

    def defer(*arguments: Any) -> None:
        pending.append(arguments)
        signal.signal(signal.SIGINT, handler)

    try:
        if defers:
            signal.signal(signal.SIGINT, defer)
        gc.disable()
        yield
    finally:
        if collects:
            gc.enable()
        if defers:
            signal.signal(signal.SIGINT, handler)
        if pending and callable(handler):
            handler(*pending[0])


# Without these a child could inherit a compiler that another thread has left half-way.
_held_over_fork: list[Any] = []


def _lock_compilers() -> None:
    COMPILE_LOCK.acquire()
    _held_over_fork.append(COMPILE_LOCK)
    if lock := getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None):
        lock.acquire()
        _held_over_fork.append(lock)


def _unlock_compilers() -> None:
    while _held_over_fork[-1] is not COMPILE_LOCK:
        _held_over_fork.pop().release()
    _held_over_fork.pop().release()


os.register_at_fork(
    before=_lock_compilers, after_in_parent=_unlock_compilers, after_in_child=_unlock_compilers
)
