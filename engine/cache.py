"""Object code on disk, by the hash of all that it was made from. Losing it costs only time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import tempfile
import warnings
from pathlib import Path

from ..jit_kernels.host import ObjectCode

_DIGEST_BYTES = hashlib.sha256().digest_size
_ENTRY = re.compile("[0-9a-f]{64}")

#: Past this many bytes, a process that adds to the cache removes the entries read least lately.
MOST_BYTES = 512 << 20


def cache_folder() -> Path:
    if chosen := os.environ.get("THUNKLINE_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("thunkline") / "kernels"


def read(key: str) -> ObjectCode | None:
    """The entry for `key`, unless it is absent or damaged."""
    try:
        entry = (cache_folder() / key).read_bytes()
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
        descriptor, draft = tempfile.mkstemp(dir=folder, suffix=".draft")
        with open(descriptor, "wb") as file:
            file.write(_digest(key, body) + body)
        os.replace(draft, folder / key)
        _prune(folder)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        problem = f"cannot write the kernel cache in {folder}: {error.strerror}"
        warnings.warn(f"{problem}; each start will compile again", RuntimeWarning, stacklevel=1)


@functools.cache
def _prune(folder: Path) -> None:
    """Only files that are named as entries are removed, whatever else the folder holds."""
    with contextlib.suppress(OSError):  # Another process may be pruning too.
        entries = [(path.stat(), path) for path in folder.iterdir() if _ENTRY.fullmatch(path.name)]
        total = 0
        for stat, path in sorted(entries, key=lambda e: -max(e[0].st_atime, e[0].st_mtime)):
            total += stat.st_size
            if total > MOST_BYTES:
                path.unlink()


def _digest(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()
