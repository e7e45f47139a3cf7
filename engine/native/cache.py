"""The disk cache: files named by the hash of what they were made from. Losing one costs time."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from ...base import system
from ...errors import InputError

#: Past either bound, the entries that were read least lately go.
DEFAULT_BYTES, MOST_ENTRIES = 8 << 30, 50_000

_CHECKSUM_BYTES = 64
# Only files of these names are ever removed, whatever else the folder holds.
_ENTRY, _DRAFT = re.compile("[0-9a-f]{64}"), re.compile(r"[0-9a-f]{64}\w+\.draft")
# A draft this old is that of a process that was killed.
_DRAFT_SECONDS = 600
# A process prunes after its first write, and then after this share of a bound.
_PRUNING_SHARE = 1 / 32
_written_share = _PRUNING_SHARE


def digest(*parts: str | bytes) -> str:
    """Returns the hexadecimal hash of texts and bytes, taken one after the other."""
    return digest_of_chunks(
        part.encode(errors="surrogatepass") if isinstance(part, str) else part for part in parts
    )


def digest_of_chunks(chunks: Iterable[bytes | memoryview]) -> str:
    hasher = blake3()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest()


def cache_folder() -> Path:
    if chosen := os.environ.get("THUNKLINE_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("thunkline") / "kernels"


def most_bytes() -> int:
    chosen = os.environ.get("THUNKLINE_CACHE_BYTES") or str(DEFAULT_BYTES)
    if not chosen.isdecimal():
        raise InputError(f"THUNKLINE_CACHE_BYTES: expected a number of bytes, got {chosen!r}")
    return int(chosen)


def read(key: str) -> bytes | None:
    """Returns what `write` has stored, or None if it is absent, damaged or not to be trusted."""
    try:
        with opened(key) as file:
            return unsealed(key, file.read())
    except OSError:
        return None


def write(key: str, body: bytes) -> None:
    write_file(key, sealed(key, body))


def sealed(key: str, body: bytes) -> bytes:
    """Returns `body` with a checksum in front."""
    return digest(key, body).encode() + body


def unsealed(key: str, entry: bytes) -> bytes | None:
    """Returns the body of a `sealed` entry, or None if its checksum is wrong."""
    checksum, body = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return body if checksum == digest(key, body).encode() else None


@contextlib.contextmanager
def opened(key: str) -> Iterator[BinaryIO]:
    """Opens an entry, unless another user may have written it: it may be code that will run.

    Root's entries are trusted, as in an image that was built as root.
    """
    with system.open_to_read(cache_folder() / key) as file:
        if not system.is_trusted(file):
            raise PermissionError(f"another user may have written {file.name}")
        yield file


def write_file(
    key: str, contents: bytes | memoryview, piece: int = 1 << 30, mode: int = 0o600
) -> None:
    """Stores an entry whole or not at all. The first writer wins, so all map one file."""
    global _written_share
    path, bound = cache_folder() / key, most_bytes()
    draft = path.with_name(f"{key}{os.urandom(8).hex()}.draft")
    if len(contents) > bound:
        return
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        replaces = path.exists()
        with open(draft, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            file.writelines(contents[at : at + piece] for at in range(0, len(contents), piece))
        if replaces or not path.exists():
            with _unless_in_use(path):
                os.replace(draft, path)
    except OSError as error:
        problem = f"cannot write the kernel cache in {path.parent}: {error.strerror}"
        warnings.warn(f"{problem}; each start will compile again", RuntimeWarning, stacklevel=1)
        return
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
    _written_share += max(len(contents) / bound, 1 / MOST_ENTRIES)
    if _written_share >= _PRUNING_SHARE:
        _written_share = 0
        with contextlib.suppress(OSError):
            prune(bound)


def entries() -> dict[Path, os.stat_result]:
    return _files(_ENTRY)


def prune(bound: int) -> None:
    """Removes abandoned drafts, and the least recently used entries beyond `bound` bytes."""
    for path, status in _files(_DRAFT).items():
        if status.st_mtime < time.time() - _DRAFT_SECONDS:
            with _unless_in_use(path):
                path.unlink(missing_ok=True)
    total = 0
    by_age = sorted(entries().items(), key=lambda e: -max(e[1].st_atime, e[1].st_mtime))
    for position, (path, status) in enumerate(by_age):
        total += max(status.st_size, 1)
        if total > bound or position >= MOST_ENTRIES:
            with _unless_in_use(path):
                path.unlink(missing_ok=True)


@contextlib.contextmanager
def _unless_in_use(path: Path) -> Iterator[None]:
    """Ignores Windows' refusal to remove or replace a file that a process has open."""
    try:
        yield
    except PermissionError as error:
        if not (system.may_be_in_use(error) and path.exists()):
            raise


def _files(names: re.Pattern[str]) -> dict[Path, os.stat_result]:
    found = {}
    for path in cache_folder().glob("*"):
        with contextlib.suppress(FileNotFoundError):  # Another process is pruning too.
            if names.fullmatch(path.name):
                found[path] = path.stat()
    return found
