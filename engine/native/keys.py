"""What the keys of the cache cover, besides an entry's own content."""

from __future__ import annotations

import functools
import os
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import llvmlite
import numpy as np

from ...jit_kernels.layouts.host import host
from .cache import digest

PACKAGE = Path(__file__).parents[2]


def code_key(content: str) -> str:
    """Returns the cache key of machine code, which also covers the toolchain and the CPU."""
    return digest(_toolchain(), content)


def engine_key(content: str) -> str:
    """Returns the cache key of the compiler's output, which also covers the package's source."""
    return digest(_engine(), content)


@functools.cache
def kernel_sources() -> str:
    """Returns a digest of the kernels' source, and of Python's ABI, whose objects some read."""
    shared = ((PACKAGE / "base" / name).read_bytes() for name in ("abi.py", "system.py"))
    return digest(EXTENSION_SUFFIXES[0], *shared, _sources("jit_kernels"))


@functools.cache
def _toolchain() -> str:
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    return repr((kernel_sources(), np.__version__, llvmlite.__version__, host(), settings))


@functools.cache
def _engine() -> str:
    modules = (path.read_bytes() for path in sorted(PACKAGE.glob("*.py")))
    return digest(_toolchain(), *modules, *map(_sources, ("base", "graph", "engine")))


def _sources(top: str) -> str:
    """Returns a digest of a folder's source. `pathlib` would list it several times more slowly."""
    paths: list[str] = []
    for folder, folders, names in os.walk(PACKAGE / top):
        folders[:] = (name for name in folders if name != "__pycache__")
        paths += (f"{folder}/{name}" for name in names if name.endswith(".py"))
    return digest(*map(_contents, sorted(paths)))


def _contents(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()
