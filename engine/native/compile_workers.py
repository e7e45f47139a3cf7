"""Other processes that help to fill a cold kernel cache, since Numba compiles on one thread.

Nothing waits for them. They work from the back of a list and the caller from the front, and the
caller looks in the cache before it compiles each routine.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from .cores import available_cores

# Starting a process takes as long as compiling this many routines.
_LEAST_SHARE = 4
_MOST_WORKERS = 3
_SCRIPT = f"import {__package__}.routines as routines; routines.run_compile_worker()"


@contextlib.contextmanager
def compiling_in_parallel(codes: Sequence[object]) -> Iterator[None]:
    """Has other processes compile `codes` into the cache, for as long as the block runs."""
    count = min(available_cores() - 1, len(codes) // _LEAST_SHARE - 1, _MOST_WORKERS)
    # A program that embeds Python may name itself as the executable.
    is_python = Path(sys.executable or "").name.startswith("python")
    with contextlib.ExitStack() as workers:
        for number in range(count if is_python else 0):
            with contextlib.suppress(OSError):
                workers.enter_context(_worker(codes[::-1][number::count]))
        yield


@contextlib.contextmanager
def _worker(codes: Sequence[object]) -> Iterator[None]:
    with tempfile.TemporaryFile() as work:
        pickle.dump(codes, work)
        work.seek(0)
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _SCRIPT],
            stdin=work,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
    try:
        yield
    finally:
        process.kill()
        process.wait()
