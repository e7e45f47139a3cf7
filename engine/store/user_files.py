"""Reads files that another process may rewrite at any time, as a deployment does.

They are never mapped, since reading a mapping past the end of its file kills the process.
"""

from __future__ import annotations

import contextlib
import io
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...errors import ModelError
from ..native.cache import digest_of_chunks

# A chunk stays in the second-level cache between being read and being hashed.
_CHUNK_BYTES = 256 << 10


class UserFile:
    """One version of a user's file, whose later changes are detected. Errors call it `name`."""

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        with self._reading():
            status = path.stat()
        self._version, self.size = _version(status), status.st_size
        #: False for a pipe, which can be read only once.
        self.is_regular = stat.S_ISREG(status.st_mode) and self.size > 0
        self._whole: str | None = None

    def read_all(self) -> tuple[bytes, str]:
        """Returns the bytes of the version that is there now, and their digest."""
        with self._reading(), open(self._path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            self._version, self.size = _version(status), status.st_size
            self._whole = digest_of_chunks([contents := file.readall()])
            self._require_same(file)
        return contents, self._whole

    def read(self, offset: int, size: int) -> np.ndarray:
        rest = (data := np.empty(size, np.uint8)).data
        with self._reading(), open(self._path, "rb", buffering=0) as file:
            file.seek(offset)
            while rest and (count := file.readinto(rest)):
                rest = rest[count:]
        if rest:
            raise self.changed()
        return data

    def digest(self, offset: int, size: int) -> str:
        """Hashes a range as it is now, in little memory."""
        with self._reading(), open(self._path, "rb", buffering=0) as file:
            return _digest(file, offset, size)

    def require_unchanged(self) -> None:
        if self.is_regular:
            with self._reading(), open(self._path, "rb", buffering=0) as file:
                self._require_same(file)

    def changed(self) -> ModelError:
        return ModelError(f"{self._name}: it changed while it was being read; load it again")

    def _require_same(self, file: io.FileIO) -> None:
        """Raises if the file has changed.

        A file's time is coarse, and is set when a write begins. So its bytes are read again.
        """
        if self.is_regular and (
            (self._whole and _digest(file, 0, self.size) != self._whole)
            or _version(os.fstat(file.fileno())) != self._version
        ):
            raise self.changed()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno is None:  # A signal handler's timeout.
                raise
            reason = getattr(error, "strerror", error)
            raise ModelError(f"{self._name}: cannot be read: {reason}") from error


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _digest(file: io.FileIO, offset: int, size: int) -> str:
    def chunks(left: int) -> Iterator[memoryview]:
        buffer = np.empty(min(left, _CHUNK_BYTES), np.uint8).data
        while left and (count := file.readinto(buffer[:left])):
            yield buffer[:count]
            left -= count

    file.seek(offset)
    return digest_of_chunks(chunks(size))
