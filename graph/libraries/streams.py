"""Where native code finds the state of a program's random generators.

A draw takes the address of a NumPy `Generator` or `RandomState`. For one of the `random` module it
takes that of a twin, which has the state for as long as a call runs.
"""

from __future__ import annotations

import ctypes
import functools
import random
import sys
import weakref
from typing import Any

import numpy as np

from ...base.abi import WORD
from ...errors import UnsupportedError

_BIT_GENERATORS = "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"
_BITGEN_WORDS, _TWISTER_WORDS = 5, 624
_twins: weakref.WeakKeyDictionary[random.Random, Twin] = weakref.WeakKeyDictionary()


def is_generator(item: Any) -> bool:
    """Whether it is one whose whole state is known to lie in its own objects."""
    if type(item) is random.Random:
        return vars(item).keys() == {"gauss_next"}
    numpys: Any = sys.modules.get("numpy.random")
    if not (numpys and type(item) in (numpys.Generator, numpys.RandomState)):
        return False
    return any(type(item._bit_generator) is getattr(numpys, name) for name in _BIT_GENERATORS)


def address_of(generator: Any) -> int:
    return id(twin_of(generator).generator if type(generator) is random.Random else generator)


@functools.cache
def offsets_in(kind: type) -> tuple[int, int]:
    """Of the `bitgen_t` in a generator, and in a `RandomState` of the flag of its spare deviate."""
    is_legacy = kind is not np.random.Generator
    sample: Any = np.random.RandomState(0) if is_legacy else np.random.default_rng(0)
    words = list(memory_of(sample).cast("q"))
    first = words.index(sample._bit_generator.ctypes.state_address)
    if is_legacy and words[first + _BITGEN_WORDS] != id(sample) + first * WORD:
        raise UnsupportedError("this NumPy lays out its random generators in an unknown way")
    return first * WORD, (first + _BITGEN_WORDS + 1) * WORD if is_legacy else 0


def state_of(generator: Any) -> list[tuple[int, int]]:
    """The address and the size of each part of the state of one of NumPy's generators."""
    bits, start = generator._bit_generator, np.random.BitGenerator.__basicsize__
    places = [(id(bits) + start, type(bits).__basicsize__ - start)]
    if spare := offsets_in(generator.__class__)[1]:
        places.append((id(generator) + spare, 2 * WORD))
    return places


def memory_of(item: object, start: int = 0, size: int | None = None) -> memoryview:
    """Some bytes of an object, by default all from `start` on. They do not keep it alive."""
    size = type(item).__basicsize__ - start if size is None else size
    return memoryview((ctypes.c_char * size).from_address(id(item) + start)).cast("B")


class Twin:
    """A `RandomState` for a generator of `random`. Both are the same Mersenne Twister."""

    def __init__(self, original: random.Random) -> None:
        self.generator = np.random.RandomState()
        bits = self.generator._bit_generator
        size = 4 * (_TWISTER_WORDS + 1)
        # Python has the position ahead of the key, and NumPy behind it.
        self._theirs = memory_of(original, object.__basicsize__, size).cast("I")
        self._ours = memory_of(bits, bits.ctypes.state_address - id(bits), size).cast("I")
        self._is_lent = False
        self._between = memoryview(bytearray(size)).cast("I")
        spare = memory_of(self.generator, offsets_in(np.random.RandomState)[1], 2 * WORD)
        self._has_spare, self._spare = spare.cast("i"), spare.cast("d")

    def lend(self, original: random.Random) -> None:
        """Another thread that draws meanwhile gets the twin's stream, and so repeats no number."""
        self._swap(original)

    def give_back(self, original: random.Random) -> None:
        if self._is_lent:
            self._swap(original)

    def _swap(self, original: Any) -> None:
        """It makes no call, so neither a thread nor a signal can come between its steps."""
        self._is_lent = not self._is_lent
        theirs, ours, between, spare = self._theirs, self._ours, self._between, original.gauss_next
        between[:] = theirs
        theirs[1:], theirs[0] = ours[:-1], ours[-1]
        ours[:-1], ours[-1] = between[1:], between[0]
        original.gauss_next = self._spare[1] if self._has_spare[0] else None
        self._has_spare[0], self._spare[1] = spare is not None, 0.0 if spare is None else spare


def twin_of(generator: random.Random) -> Twin:
    return _twins.get(generator) or _twins.setdefault(generator, Twin(generator))
