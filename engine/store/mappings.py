"""Read-only mappings of files, whose bytes stay as they are if the file is overwritten.

Windows refuses a writer. On Linux a mapping holds a read lease: whoever opens the file for writing
waits, and a thread here puts a copy at the mapping's address, which ends the lease. A lease lives
as long as its mapping, so it needs no file descriptor.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from typing import BinaryIO

import numpy as np

from ...base import system
from ..native import forks

_leased: weakref.WeakSet[Mapping] = weakref.WeakSet()
# Keeps the watcher from looking between a new lease and its place in `_leased`.
_lock = forks.new_lock()


class Mapping:
    """A read-only mapping of a whole file. `numpy.asarray` gives its bytes."""

    def __init__(self, file: BinaryIO) -> None:
        with _lock:
            has_writer = is_leased = False
            try:
                is_leased = system.lease(file, _make_way)
            except BlockingIOError:
                has_writer = True
            self._path, self._status = os.path.abspath(file.name), os.fstat(file.fileno())
            self.size = size = self._status.st_size
            self.address, unmap = system.map_file(file, size)
            weakref.finalize(self, unmap).atexit = False
            interface = {"data": (self.address, True), "shape": (size,), "typestr": "|u1"}
            self.__array_interface__ = interface | {"version": 3}
            if is_leased:
                _leased.add(self)
        if has_writer:
            self._leave_file()

    def _lease_again(self, remap: bool) -> None:
        """Takes a new lease on the file.

        Raises `BlockingIOError` if a writer waits, or another `OSError` if the file has gone.
        """
        with open(self._path, "rb", buffering=0) as file:
            if not os.path.samestat(os.fstat(file.fileno()), self._status):
                raise FileNotFoundError(self._path)
            if system.lease(file, _make_way) and remap:
                system.map_at(self.address, file, self.size)

    def _leave_file(self) -> None:
        """Replaces the mapping by an anonymous copy in one step. Kernels may be reading it."""
        rest = np.asarray(self).data
        with system.nameless_file() as copy:
            while rest:  # Past the end of the file this fails, where reading would be SIGBUS.
                rest = rest[copy.write(rest) :]
            system.map_at(self.address, copy, self.size)
        with _lock:
            _leased.discard(self)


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
    """Renews the leases after a fork, since inherited ones signal only the parent."""
    for mapping in list(_leased):
        with contextlib.suppress(OSError):  # Nobody can open a file that has been removed.
            try:
                mapping._lease_again(remap=True)
            except BlockingIOError:
                mapping._leave_file()


system.at_fork(after_in_child=_lease_in_child)
