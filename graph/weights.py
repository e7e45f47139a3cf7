"""Keeps the source copies of weights out of memory.

A later variant may need a weight again, long after its packed form has replaced it. So a large one
lies in a temporary file without a name, and its pages are dropped after each compilation.
"""

from __future__ import annotations

import ctypes
import mmap
import tempfile
import weakref

import numpy as np

_LEAST_BYTES = 128 << 10

# Python's own mmap would hold a file descriptor for each weight.
_libc = ctypes.CDLL(None, use_errno=True)
_address, _size, _int = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_map = ctypes.CFUNCTYPE(ctypes.c_ssize_t, _address, _size, _int, _int, _int, _size)(("mmap", _libc))
_unmap = ctypes.CFUNCTYPE(_int, _address, _size)(("munmap", _libc))
_advise = ctypes.CFUNCTYPE(_int, _address, _size, _int)(("madvise", _libc))


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size
        data = address, True
        self.__array_interface__ = {"data": data, "shape": (size,), "typestr": "|u1", "version": 3}
        weakref.finalize(self, _unmap, address, size).atexit = False


# Those that no kernel reads where they lie.
_idle: weakref.WeakSet[_Mapping] = weakref.WeakSet()


def file_backed(array: np.ndarray) -> np.ndarray:
    """A read-only copy in a file. A small array, or one that the disk has no room for, stays."""
    if array.nbytes < _LEAST_BYTES:
        return array
    try:
        with tempfile.TemporaryFile(prefix="thunkline-") as file:
            file.write(array.reshape(-1).view(np.uint8).data)
            file.flush()
            address = _map(None, array.nbytes, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    except OSError:
        return array
    if address == -1:
        return array
    _idle.add(mapping := _Mapping(address, array.nbytes))
    return np.asarray(mapping).view(array.dtype).reshape(array.shape)


def keep_resident(array: np.ndarray) -> None:
    """For an array, or a view of one, that a kernel reads in each run."""
    owner: object = array
    while owner is not None and not isinstance(owner, _Mapping):
        owner = getattr(owner, "base", None)
    if owner is not None:
        _idle.discard(owner)


def drop_idle_pages() -> None:
    for mapping in list(_idle):
        _advise(mapping.address, mapping.size, mmap.MADV_DONTNEED)
