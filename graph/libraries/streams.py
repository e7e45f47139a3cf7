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
    """Whether an object is a random generator of a known type, whose state kernels can reach."""
    if type(item) is random.Random:
        return vars(item).keys() == {"gauss_next"}
    numpys: Any = sys.modules.get("numpy.random")
    if not (numpys and type(item) in (numpys.Generator, numpys.RandomState)):
        return False
    return any(type(item._bit_generator) is getattr(numpys, name) for name in _BIT_GENERATORS)


def address_of(generator: object) -> int:
    """Returns the address that a draw takes for a generator: its own, or that of its twin."""
    return id(twin_of(generator).generator if type(generator) is random.Random else generator)


@functools.cache
def offsets_in(kind: type) -> tuple[int, int]:
    """Returns the byte offsets of a generator's `bitgen_t` and of the flag of its spare deviate.

    Only a `RandomState` has such a flag; for a `Generator` the second offset is 0.
    """
    is_legacy = kind is not np.random.Generator
    sample: Any = np.random.RandomState(0) if is_legacy else np.random.default_rng(0)
    words = list(memory_of(sample).cast("q"))
    first = words.index(sample._bit_generator.ctypes.state_address)
    if is_legacy and words[first + _BITGEN_WORDS] != id(sample) + first * WORD:
        raise UnsupportedError("this NumPy lays out its random generators in an unknown way")
    return first * WORD, (first + _BITGEN_WORDS + 1) * WORD if is_legacy else 0


def state_of(generator: Any) -> list[tuple[int, int]]:
    """Returns the address and the size of each part of the state of one of NumPy's generators."""
    bits, start = generator._bit_generator, np.random.BitGenerator.__basicsize__
    places = [(id(bits) + start, type(bits).__basicsize__ - start)]
    if spare := offsets_in(generator.__class__)[1]:
        places.append((id(generator) + spare, 2 * WORD))
    return places


def memory_of(item: object, start: int = 0, size: int | None = None) -> memoryview:
    """Returns a view of an object's bytes, by default all from `start`.

    It does not keep it alive.
    """
    size = type(item).__basicsize__ - start if size is None else size
    return memoryview((ctypes.c_char * size).from_address(id(item) + start)).cast("B")


class Twin:
    """A `RandomState` that borrows the state of a `random.Random`. Both are Mersenne Twisters."""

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
        """Moves the state of `original` into the twin, until `give_back`.

        Another thread that draws meanwhile gets the twin's own stream, and so repeats no number.
        """
        self._swap(original)

    def give_back(self, original: random.Random) -> None:
        if self._is_lent:
            self._swap(original)

    def _swap(self, original: Any) -> None:
        """Exchanges the two states.

        It makes no call, so no thread or signal can come in between.
        """
        self._is_lent = not self._is_lent
        theirs, ours, between, spare = self._theirs, self._ours, self._between, original.gauss_next
        between[:] = theirs
        theirs[1:], theirs[0] = ours[:-1], ours[-1]
        ours[:-1], ours[-1] = between[1:], between[0]
        original.gauss_next = self._spare[1] if self._has_spare[0] else None
        self._has_spare[0], self._spare[1] = spare is not None, 0.0 if spare is None else spare


def twin_of(generator: random.Random) -> Twin:
    return _twins.get(generator) or _twins.setdefault(generator, Twin(generator))
