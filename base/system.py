"""All that differs between Linux, macOS and Windows. No other module asks which one it runs on.

Locks, threads and signal handlers are Python's, and folders are platformdirs', so those are the
same everywhere.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import signal
import stat
import struct
import sys
import threading
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_void_p, c_wchar_p
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np


def _function(library: ctypes.CDLL, name: str, result: Any, *parameters: Any) -> Any:
    function = library[name]
    function.restype, function.argtypes = result, parameters
    return function


#: Whether NumPy's compiler makes one instruction of `a + b * c`, where the CPU has one.
C_FUSES = sys.platform == "darwin"

if sys.platform == "win32":
    import msvcrt

    #: The C function that lets another thread have the core.
    YIELD = "SwitchToThread"
    #: The clock of `time.perf_counter`, as `clock_gettime` names it. None for Windows' counter.
    CLOCK: int | None = None
    #: `FE_INVALID` of C's `fenv.h`.
    INVALID_FLAG = 0x10
    #: The mode of a file that is to be mapped. Windows could not remove one that is read-only.
    MAPPED_MODE = 0o600
    CUDA_DRIVER = "nvcuda.dll"
    #: Whether llvmlite has the linker that maps a routine in one piece.
    HAS_JITLINK = False

    _kernel, _security = (ctypes.WinDLL(x, use_last_error=True) for x in ("kernel32", "advapi32"))
    # Named, since other DLLs of the process have a `pow` or a `memcpy` of their own.
    _LIBRARIES = ctypes.pythonapi, ctypes.CDLL("ucrtbase"), _kernel
    _EXPORTED_AS = {"hypotf": "_hypotf"}
    _MATHS = "acos asin atan atan2 cos cosh exp exp2 fma fmod log log2 log10 pow sin sinh tan tanh"
    #: What code may call without declaring it, and the linker must not be left to search for.
    IMPLICIT_CALLS = [name + single for name in _MATHS.split() for single in ("", "f")]
    IMPLICIT_CALLS += "memcpy", "memmove", "memset"
    _create_file = _function(_kernel, "CreateFileW", ctypes.c_ssize_t, c_wchar_p, *[c_size_t] * 6)
    _GENERIC_READ, _SHARE_READ_AND_DELETE, _OPEN_EXISTING = 1 << 31, 0x5, 3
    _FILE_OBJECT, _OWNER_INFORMATION, _LOCAL_SYSTEM, _ADMINISTRATORS = 1, 1, 22, 26
    _ACCESS_DENIED, _SHARING_VIOLATION = 5, 32
    _THIS_PROCESS, _THIS_TOKEN, _TOKEN_USER = c_void_p(-1), c_void_p(-4), 1

    def target_triple(triple: str) -> str:
        """Returns the triple for Windows' calling convention in ELF files, as Numba links them."""
        return f"{triple}-elf"

    def allowed_cores() -> int:
        """Counts the cores in the affinity mask. A process that spans groups of 64 has none."""
        mask, every = c_size_t(), c_size_t()
        _kernel.GetProcessAffinityMask(_THIS_PROCESS, byref(mask), byref(every))
        return (mask.value != every.value and mask.value.bit_count()) or os.cpu_count() or 1

    def open_to_read(path: Path) -> BinaryIO:
        """Opens a file so that others may rename or remove it meanwhile, but not write it."""

        def opener(name: str, flags: int) -> int:
            access = _GENERIC_READ, _SHARE_READ_AND_DELETE, 0, _OPEN_EXISTING, 0, 0
            if (handle := _create_file(name, *access)) == -1:
                raise ctypes.WinError(ctypes.get_last_error())
            return msvcrt.open_osfhandle(handle, flags)

        return open(path, "rb", opener=opener)

    def is_trusted(file: BinaryIO) -> bool:
        """Whether a file belongs to this user, to the administrators or to the system."""
        handle = c_void_p(msvcrt.get_osfhandle(file.fileno()))
        owner, descriptor = c_void_p(), c_void_p()
        wanted = byref(owner), None, None, None, byref(descriptor)
        if _security.GetSecurityInfo(handle, _FILE_OBJECT, _OWNER_INFORMATION, *wanted):
            return False
        try:
            is_root = (_security.IsWellKnownSid(owner, x) for x in (_LOCAL_SYSTEM, _ADMINISTRATORS))
            return bool(owner and (_security.EqualSid(owner, c_void_p(_user()[0])) or any(is_root)))
        finally:
            _kernel.LocalFree(descriptor)

    @functools.cache
    def _user() -> ctypes.Array[c_void_p]:
        """The process's `TOKEN_USER`, whose first word points to an identifier further on in it."""
        user = (c_void_p * 16)()
        room = user, ctypes.sizeof(user), byref(c_int())
        if not _security.GetTokenInformation(_THIS_TOKEN, _TOKEN_USER, *room):
            raise ctypes.WinError(ctypes.get_last_error())
        return user

    def may_be_in_use(error: OSError) -> bool:
        """Whether a file may have failed to go only because a process has it open."""
        return error.winerror in (_ACCESS_DENIED, _SHARING_VIOLATION)

    def map_zeros(size: int, huge_pages: bool = False) -> mmap.mmap:
        """Maps private memory, whose pages are resident only once they are written."""
        return mmap.mmap(-1, size)

    def map_file(file: BinaryIO, size: int) -> tuple[int, Callable[[], object]]:
        """Maps a file read-only. Returns the address, and the function that unmaps it."""
        if not size:
            raise OSError(0, "it cannot be mapped")
        mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
        return np.frombuffer(mapping, np.uint8).ctypes.data, mapping.close

    def drop_pages(address: int, size: int) -> None:
        """Frees the pages of a mapped file. They come back when they are read."""
        _kernel.VirtualUnlock(c_void_p(address), c_size_t(size))

    def return_free_memory() -> None:
        """Does nothing, since Windows' heap returns free memory by itself."""

    def at_fork(**hooks: Callable[[], object]) -> None:
        """Does nothing, since Windows does not fork."""

else:
    import fcntl

    YIELD = "sched_yield"
    CLOCK = getattr(time, "CLOCK_UPTIME_RAW", time.CLOCK_MONOTONIC)  # Only macOS has the first.
    INVALID_FLAG = 0x1
    # Where there is no lease, this stops all writers but root.
    MAPPED_MODE = 0o400
    CUDA_DRIVER = "libcuda.so.1"
    HAS_JITLINK = True

    _libc = ctypes.CDLL(None)
    _LIBRARIES = (_libc,)
    _EXPORTED_AS: dict[str, str] = {}
    IMPLICIT_CALLS: list[str] = []
    # Python's own mmap would hold a file descriptor for each weight.
    _mmap = _function(_libc, "mmap", ctypes.c_ssize_t, c_void_p, c_size_t, *[c_int] * 3, c_size_t)
    _unmap = _function(_libc, "munmap", c_int, c_void_p, c_size_t)
    _MAP_FIXED = 0x10

    def target_triple(triple: str) -> str:
        """Returns the triple without macOS's release, so a wheel's kernels suit every release."""
        return triple.rstrip("0123456789.") if "darwin" in triple else triple

    def allowed_cores() -> int:
        """Counts the cores in the process's affinity mask, or all on macOS, which has none."""
        has_mask = hasattr(os, "sched_getaffinity")
        return len(os.sched_getaffinity(0)) if has_mask else os.cpu_count() or 1

    def open_to_read(path: Path) -> BinaryIO:
        return open(path, "rb")

    def is_trusted(file: BinaryIO) -> bool:
        """Whether only this user, or root, can have written a file."""
        status, shared = os.fstat(file.fileno()), stat.S_IWGRP | stat.S_IWOTH
        return status.st_uid in (os.geteuid(), 0) and not status.st_mode & shared

    def may_be_in_use(error: OSError) -> bool:
        """Returns False, since an open file can be removed like any other."""
        return False

    def map_zeros(size: int, huge_pages: bool = False) -> mmap.mmap:
        """Maps private memory, whose pages are resident only once they are written."""
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if huge_pages:
            with contextlib.suppress(AttributeError, OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
        return mapping

    def map_file(file: BinaryIO, size: int) -> tuple[int, Callable[[], object]]:
        """Maps a file read-only. Returns the address, and the function that unmaps it."""
        return (address := map_at(None, file, size)), functools.partial(_unmap, address, size)

    def drop_pages(address: int, size: int) -> None:
        """Frees the pages of a mapped file. They come back when they are read."""
        before = address % mmap.PAGESIZE
        _libc.madvise(c_void_p(address - before), c_size_t(before + size), mmap.MADV_DONTNEED)

    def return_free_memory() -> None:
        """Returns freed memory, such as the compiler's, to the system. glibc would keep it."""
        if trim := getattr(_libc, "malloc_trim", None):
            trim(0)

    at_fork = os.register_at_fork


def symbol_address(name: str) -> int | None:
    """Returns the address of a function or variable of Python or the C library, or None."""
    for library in _LIBRARIES:
        with contextlib.suppress(AttributeError):
            return ctypes.cast(library[_EXPORTED_AS.get(name, name)], c_void_p).value
    return None


# Leases are Linux's. Only a mapping that has one is ever replaced.

_F_SETOWN_EX, _F_OWNER_TID, _MFD_CLOEXEC = 15, 0, 1


def lease(file: BinaryIO, on_writer: Callable[[], None]) -> bool:
    """Asks that a thread call `on_writer` while whoever opens the file for writing waits.

    Returns whether the system will. Raises `BlockingIOError` if there is a writer already.
    """
    if sys.platform != "linux":
        return False
    try:
        # Only the watcher is sent the signal, and that blocks it. By default it is ignored.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, _watcher(on_writer)))
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        raise
    except OSError:  # Another file system or owner.
        return False
    return True


@functools.cache
def _watcher(on_writer: Callable[[], None]) -> int:
    """Starts the thread that answers writers, and returns the kernel's number for it."""
    started: list[int] = []

    def watch(unused: object) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        started.append(threading.get_native_id())
        while signal.sigwait([signal.SIGURG]):
            on_writer()

    # gevent would make one of Python's threads a coroutine, whose wait would stop the process.
    body = ctypes.CFUNCTYPE(None, c_void_p)(watch)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(body))
    if _libc.pthread_create(byref(c_void_p()), None, body, None):
        raise OSError(0, "no thread can be started")
    while not started:
        time.sleep(1e-5)
    return started[0]


at_fork(after_in_child=_watcher.cache_clear)


def map_at(address: int | None, file: BinaryIO, size: int) -> int:
    """Maps a file read-only, replacing what is at `address` in one step. Returns the address."""
    flags = mmap.MAP_SHARED | (_MAP_FIXED if address else 0)
    if (mapped := _mmap(address, size, mmap.PROT_READ, flags, file.fileno(), 0)) == -1:
        raise OSError(0, "it cannot be mapped")
    return mapped


def nameless_file() -> BinaryIO:
    """Opens an empty file in memory. A Python built for an old glibc lacks `os.memfd_create`."""
    if (descriptor := _libc.memfd_create(b"thunkline", _MFD_CLOEXEC)) == -1:
        raise OSError(0, "there is no room for a copy")
    return open(descriptor, "r+b", buffering=0)
