"""Large arrays, each in a file of the cache that is named by its bytes.

They are mapped, so processes share them, and pages that no kernel reads take no memory. A mapping
outlives its file's name, so removing an entry harms nobody, and `mappings.py` guards it
against a writer.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ...base.system import MAPPED_MODE, drop_pages
from ..native import cache
from ..native.ffi import array_at
from .mappings import Mapping

_LEAST_BYTES = 128 << 10
# Hashing a file keeps only this much of it in memory.
_CHUNK_BYTES = 4 << 20
# Linux holds a file in folios as large as the writes that made it, and a fault maps a whole one.
_TABLE_PIECE_BYTES = 64 << 10


class MappedWeight(Mapping):
    """The mapping of a weight in the cache."""

    key: str
    #: Whether no kernel reads it where it lies.
    is_idle = True


_entries: weakref.WeakValueDictionary[Path, MappedWeight] = weakref.WeakValueDictionary()


def keep(array: np.ndarray, may_be_table: bool = False) -> np.ndarray:
    """Returns a read-only copy of `array` in the cache, or `array` if it is small or that fails.

    With `may_be_table`, reading a few rows maps only the pages around them.
    """
    if array.nbytes < _LEAST_BYTES or entry_of(array):
        return array
    data = array.reshape(-1).view(np.uint8)
    key = digest_of(data)
    if (kept := reopen(key)) is None:
        piece = _TABLE_PIECE_BYTES if may_be_table else len(data)
        cache.write_file(key, data.data, piece, MAPPED_MODE)
        kept = reopen(key)
    return array if kept is None else kept.view(array.dtype).reshape(array.shape)


def reopen(key: str) -> np.ndarray | None:
    """Returns the bytes that `keep` stored under `key`, or None if absent or damaged."""
    path = cache.cache_folder() / key
    with contextlib.suppress(OSError), cache.opened(key) as file:
        if (mapping := _entries.get(path)) is None:
            if digest_of(np.asarray(mapping := MappedWeight(file))) != key:
                return None
            mapping.key, _entries[path] = key, mapping
        return np.asarray(mapping)
    return None


def entry_of(array: np.ndarray) -> MappedWeight | None:
    """Returns the entry of the cache in which an array lies, if it does."""
    owner: object = array
    while owner is not None and not isinstance(owner, MappedWeight):
        owner = getattr(owner, "base", None)
    return owner


def span_of(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the bytes from the lowest to the highest of some views of one block of memory."""
    if not arrays[0].size:
        return np.empty(0, np.uint8)
    lows, highs = zip(*map(byte_bounds, arrays), strict=True)
    low = min(lows) - min(lows) % max(array.dtype.alignment for array in arrays)
    if entry := entry_of(arrays[0]):
        return np.asarray(entry)[low - entry.address : max(highs) - entry.address]
    return array_at(low, (max(highs) - low,), np.uint8, read_only=True, owner=arrays)


def digest_of(data: np.ndarray) -> str:
    return cache.digest_of_chunks(_chunks(data))


def keep_resident(array: np.ndarray) -> None:
    """Exempts an array that a kernel reads in each run from `drop_idle_pages`."""
    if entry := entry_of(array):
        entry.is_idle = False


def drop_idle_pages() -> None:
    """Unmaps the pages of weights that have been packed, which only another variant would read.

    The system then reclaims them before pages in use, and neither its out-of-memory killer nor a
    supervisor that limits resident memory, such as Dask's, counts a model twice.
    """
    for mapping in list(_entries.values()):
        if mapping.is_idle:
            drop_pages(mapping.address, mapping.size)


def _chunks(data: np.ndarray) -> Iterator[memoryview]:
    is_mapped = entry_of(data) is not None
    for start in range(0, len(data), _CHUNK_BYTES):
        yield (chunk := data[start : start + _CHUNK_BYTES]).data
        if is_mapped:
            drop_pages(chunk.ctypes.data, len(chunk))
