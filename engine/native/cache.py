"""Object code on disk, by the hash of all that it was made from. Losing it costs only time."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import re
import stat
import tempfile
import time
import warnings
from pathlib import Path

from ...jit_kernels.layouts.host import ObjectCode

#: Past this many bytes, the entries that were read least lately go.
MOST_BYTES = 512 << 20

_DIGEST_BYTES = hashlib.sha256().digest_size
# Only files of these names are ever removed, whatever else the folder holds.
_ENTRY, _DRAFT = re.compile("[0-9a-f]{64}"), re.compile(r"[0-9a-f]{64}\w+\.draft")
# A draft this old is that of a process that was killed.
_DRAFT_SECONDS = 600
_WRITES_PER_PRUNING = 256
_writes = itertools.count()


def cache_folder() -> Path:
    if chosen := os.environ.get("THUNKLINE_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("thunkline") / "kernels"


def read(key: str) -> ObjectCode | None:
    """The entry for `key`, unless it is absent, damaged, or another user's to change."""
    try:
        with open(cache_folder() / key, "rb") as file:
            entry = file.read() if _is_trusted(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    digest, body = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if digest != _digest(key, body):
        return None
    symbols, _, code = body.partition(b"\n")
    return ObjectCode(code, *json.loads(symbols))


def write(key: str, entry: ObjectCode) -> None:
    """Stores an entry whole or not at all."""
    folder, draft = cache_folder(), ""
    body = json.dumps([entry.externals, entry.environments]).encode() + b"\n" + entry.code
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=folder, prefix=key, suffix=".draft")
        with open(descriptor, "wb") as file:
            file.write(_digest(key, body) + body)
        os.replace(draft, folder / key)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        problem = f"cannot write the kernel cache in {folder}: {error.strerror}"
        warnings.warn(f"{problem}; each start will compile again", RuntimeWarning, stacklevel=1)
        return
    if next(_writes) % _WRITES_PER_PRUNING == 0:
        with contextlib.suppress(OSError):
            prune(MOST_BYTES)


def entries() -> dict[Path, os.stat_result]:
    return _files(_ENTRY)


def prune(most_bytes: int) -> None:
    for path, status in _files(_DRAFT).items():
        if status.st_mtime < time.time() - _DRAFT_SECONDS:
            path.unlink(missing_ok=True)
    total = 0
    for path, status in sorted(entries().items(), key=lambda e: -max(e[1].st_atime, e[1].st_mtime)):
        total += max(status.st_size, 1)
        if total > most_bytes:
            path.unlink(missing_ok=True)


def _files(names: re.Pattern[str]) -> dict[Path, os.stat_result]:
    found = {}
    for path in cache_folder().glob("*"):
        with contextlib.suppress(FileNotFoundError):  # Another process is pruning too.
            if names.fullmatch(path.name):
                found[path] = path.stat()
    return found


def _is_trusted(status: os.stat_result) -> bool:
    """An entry is code that will run. Root's will do, as in an image that was built as root."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _digest(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()
