"""The one loader of machine code, for every device: from the cache if it is there, or compiled."""

from __future__ import annotations

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ...jit_kernels.layouts.host import ObjectCode
from . import cache
from .forks import COMPILE_LOCK
from .interrupts import uninterrupted

# Of the kernels that no plan uses, this many stay loaded. Each takes about 40 KB.
_MOST_UNUSED = 64


class Loaded(NamedTuple):
    """Machine code in memory. `address` is valid for as long as `owner` lives."""

    address: int
    owner: object = None


class Code(ABC):
    """A function for some device. As a word of an argument block, it is its address there."""

    name: str
    #: Whether `key` describes the code well enough for other processes to use it.
    shareable: bool
    #: Whether it can be pickled, and so be compiled by another process.
    is_portable = False
    #: Whether its address is needed only while this object lives. Other code stays for good.
    can_unload = False

    @property
    @abstractmethod
    def key(self) -> str:
        """The code's name in the cache, from `keys.code_key`."""

    @property
    def identity(self) -> Hashable:
        """A value that is equal for codes that load to the same address."""
        return self.key

    @property
    def source(self) -> str:
        """The loop IR of generated code, and otherwise ""."""
        return ""

    def stored(self) -> bytes | None:
        """Returns the cached result of an earlier `compile`, or None."""
        return cache.read(self.key)

    @abstractmethod
    def compile(self) -> ObjectCode | Loaded:
        """Returns object code that can be stored, or else code that is already loaded."""

    @abstractmethod
    def link(self, entry: ObjectCode) -> Loaded:
        """Loads what `compile` gave, in this process or another."""


# The loaded code by `Code.identity`, the oldest first.
_loaded: dict[Hashable, Loaded] = {}
_unloadable: dict[Hashable, None] = {}
_in_use: weakref.WeakKeyDictionary[Code, Loaded] = weakref.WeakKeyDictionary()


def load(codes: Iterable[Code]) -> None:
    """Gives each code an address, with a progress bar if some must compile."""
    with COMPILE_LOCK:
        codes = list(codes)
        new = {code.identity: code for code in codes if code.identity not in _loaded}
        if new:
            _load_new(list(new.values()))
        for code in codes:
            _in_use[code] = _loaded[code.identity]
        if new and len(_unloadable) > _MOST_UNUSED:
            _unload_unused()


def address_of(code: Code) -> int:
    if code not in _in_use:
        load([code])
    return _in_use[code].address


def _load_new(codes: Sequence[Code]) -> None:
    _unloadable.update((code.identity, None) for code in codes if code.can_unload)
    with uninterrupted():
        missing = [code for code in codes if not _load_without_compiling(code)]
    if not missing:
        return
    from .compile_workers import compiling_in_parallel

    with compiling_in_parallel([code for code in missing if code.is_portable]):
        for code in _with_progress(missing):
            with uninterrupted():
                if not _load_without_compiling(code):  # A worker may have got there first.
                    _loaded[code.identity] = _compile(code)


def _unload_unused() -> None:
    used = {code.identity for code in _in_use}
    if unused := [identity for identity in _unloadable if identity not in used][:-_MOST_UNUSED]:
        with uninterrupted():
            for identity in unused:
                _loaded.pop(identity, None)
                del _unloadable[identity]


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
