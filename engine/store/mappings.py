"""Read-only mappings of files, whose bytes stay as they are if the file is overwritten.

A mapping holds one of Linux's read leases. Whoever opens the file for writing then waits, and a
signal wakes a thread here. That thread puts a copy at the mapping's address, which ends the lease.
A lease lives as long as its mapping, so it needs no file descriptor.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import signal
import struct
import threading
import time
import weakref
from typing import BinaryIO

import numpy as np

from ..native import forks
from ..native.ffi import immortal

# Only the watcher is sent it, and that blocks it. By default it is ignored.
_SIGNAL = signal.SIGURG
_F_SETOWN_EX, _F_OWNER_TID, _MAP_FIXED = 15, 0, 0x10

# Python's own mmap would hold a file descriptor for each weight.
_libc = ctypes.CDLL(None)
_address, _size, _int = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_mmap = ctypes.CFUNCTYPE(ctypes.c_ssize_t, _address, _size, _int, _int, _int, _size)(
    ("mmap", _libc)
)
_unmap = ctypes.CFUNCTYPE(_int, _address, _size)(("munmap", _libc))

_leased: weakref.WeakSet[Mapping] = weakref.WeakSet()
# Keeps the watcher from looking between a new lease and its place in `_leased`.
_lock = forks.new_lock()


class Mapping:
    """All of a file, read-only. `numpy.asarray` gives its bytes."""

    def __init__(self, file: BinaryIO) -> None:
        with _lock:
            has_writer = is_leased = False
            try:
                is_leased = _lease(file)
            except BlockingIOError:
                has_writer = True
            self._path, self._status = os.path.abspath(file.name), os.fstat(file.fileno())
            self.size = size = self._status.st_size
            self.address = _map(file.fileno(), size)
            weakref.finalize(self, _unmap, self.address, size).atexit = False
            interface = {"data": (self.address, True), "shape": (size,), "typestr": "|u1"}
            self.__array_interface__ = interface | {"version": 3}
            if is_leased:
                _leased.add(self)
        if has_writer:
            self._leave_file()

    def _lease_again(self, remap: bool) -> None:
        """Raises `BlockingIOError` if a writer waits, or another `OSError` if the file has gone."""
        with open(self._path, "rb", buffering=0) as file:
            if not os.path.samestat(os.fstat(file.fileno()), self._status):
                raise FileNotFoundError(self._path)
            if _lease(file) and remap:
                _map(file.fileno(), self.size, self.address)

    def _leave_file(self) -> None:
        """Maps a copy that has no name in the file's place, in one step. Kernels may be reading."""
        rest, copy = np.asarray(self).data, os.memfd_create("thunkline")
        try:
            while rest:  # Past the end of the file this fails, where reading would be SIGBUS.
                rest = rest[os.write(copy, rest) :]
            _map(copy, self.size, self.address)
        finally:
            os.close(copy)
        with _lock:
            _leased.discard(self)


def _map(descriptor: int, size: int, address: int | None = None) -> int:
    flags = mmap.MAP_SHARED | (_MAP_FIXED if address else 0)
    if (mapped := _mmap(address, size, mmap.PROT_READ, flags, descriptor, 0)) == -1:
        raise OSError(0, "it cannot be mapped")
    return mapped


def _lease(file: BinaryIO) -> bool:
    """Returns whether the system gives a lease. Raises `BlockingIOError` if there is a writer."""
    try:
        fcntl.fcntl(file, fcntl.F_SETSIG, _SIGNAL)
        fcntl.fcntl(file, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, _watcher()))
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        raise
    except (AttributeError, OSError):  # Another system, file system or owner.
        return False
    return True


@functools.cache
def _watcher() -> int:
    """Starts the thread that answers writers, and returns the kernel's number for it."""
    started: list[int] = []

    def watch(unused: object) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        started.append(threading.get_native_id())
        while signal.sigwait([_SIGNAL]):
            _make_way()

    # gevent would make one of Python's threads a coroutine, whose wait would stop the process.
    body = immortal(ctypes.CFUNCTYPE(None, _address)(watch))
    if _libc.pthread_create(ctypes.byref(_address()), None, body, None):
        raise OSError(0, "no thread can be started")
    while not started:
        time.sleep(1e-5)
    return started[0]


def _make_way() -> None:
    """Moves each mapping that a writer may be waiting for. The signal does not say which."""
    with _lock:
        mappings = list(_leased)
    for mapping in mappings:
        try:
            mapping._lease_again(remap=False)
        except OSError:
            with contextlib.suppress(OSError):
                mapping._leave_file()


def _lease_in_child() -> None:
    """The leases that a child inherits signal only its parent."""
    _watcher.cache_clear()
    for mapping in list(_leased):
        with contextlib.suppress(OSError):  # Nobody can open a file that has been removed.
            try:
                mapping._lease_again(remap=True)
            except BlockingIOError:
                mapping._leave_file()


os.register_at_fork(after_in_child=_lease_in_child)
