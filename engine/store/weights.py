"""Large arrays, each in a file of the cache that is named by its bytes.

They are mapped, so processes share them, and pages that no kernel reads take no memory. A mapping
outlives its file's name, so removing an entry harms nobody.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ..native import cache
from ..native.allocation import drop_pages
from ..native.ffi import array_at

_LEAST_BYTES = 128 << 10
# Hashing a file keeps only this much of it in memory.
_CHUNK_BYTES = 4 << 20
# Linux holds a file in folios as large as the writes that made it, and a fault maps a whole one.
_TABLE_PIECE_BYTES = 64 << 10

# Python's own mmap would hold a file descriptor for each weight.
_libc = ctypes.CDLL(None, use_errno=True)
_address, _size, _int = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_map = ctypes.CFUNCTYPE(ctypes.c_ssize_t, _address, _size, _int, _int, _int, _size)(("mmap", _libc))
_unmap = ctypes.CFUNCTYPE(_int, _address, _size)(("munmap", _libc))


class Mapping:
    """All of a file, read-only. `numpy.asarray` gives its bytes."""

    def __init__(self, file: BinaryIO) -> None:
        self.size = size = os.fstat(file.fileno()).st_size
        self.address = _map(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if self.address == -1:
            raise OSError(0, "it cannot be mapped")
        weakref.finalize(self, _unmap, self.address, size).atexit = False
        data = self.address, True
        self.__array_interface__ = {"data": data, "shape": (size,), "typestr": "|u1", "version": 3}
        #: Set if it is an entry of the cache.
        self.key: str | None = None
        #: Whether no kernel reads it where it lies.
        self.is_idle = True


_entries: weakref.WeakValueDictionary[Path, Mapping] = weakref.WeakValueDictionary()


def keep(array: np.ndarray, may_be_table: bool = False) -> np.ndarray:
    """A read-only copy in the cache. A small array, or one that the cache cannot take, stays.

    Of a table, only the surroundings of the rows that are looked up should become resident.
    """
    if array.nbytes < _LEAST_BYTES or entry_of(array):
        return array
    data = array.reshape(-1).view(np.uint8)
    key = digest_of(data)
    if (kept := reopen(key)) is None:
        cache.write_file(key, data.data, _TABLE_PIECE_BYTES if may_be_table else len(data))
        kept = reopen(key)
    return array if kept is None else kept.view(array.dtype).reshape(array.shape)


def reopen(key: str) -> np.ndarray | None:
    """The bytes that `keep` has stored, unless they are absent or damaged."""
    path = cache.cache_folder() / key
    with contextlib.suppress(OSError), cache.opened(key) as file:
        if (mapping := _entries.get(path)) is None:
            if digest_of(np.asarray(mapping := Mapping(file))) != key:
                return None
            mapping.key, _entries[path] = key, mapping
        return np.asarray(mapping)
    return None


def entry_of(array: np.ndarray) -> Mapping | None:
    """That of the cache in which an array lies, if it does."""
    mapping = _mapping_of(array)
    return mapping if mapping and mapping.key else None


def span_of(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The bytes from the lowest to the highest of some views of one block of memory."""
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
    """For an array that a kernel reads in each run."""
    if entry := entry_of(array):
        entry.is_idle = False


def drop_idle_pages() -> None:
    """Those of the sources of packed weights, which only another variant would need."""
    for mapping in list(_entries.values()):
        if mapping.is_idle:
            drop_pages(mapping.address, mapping.size)


def _chunks(data: np.ndarray) -> Iterator[memoryview]:
    is_mapped = _mapping_of(data) is not None
    for start in range(0, len(data), _CHUNK_BYTES):
        yield (chunk := data[start : start + _CHUNK_BYTES]).data
        if is_mapped:
            drop_pages(chunk.ctypes.data, len(chunk))


def _mapping_of(array: np.ndarray) -> Mapping | None:
    owner: object = array
    while owner is not None and not isinstance(owner, Mapping):
        owner = getattr(owner, "base", None)
    return owner
