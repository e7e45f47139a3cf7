"""The built-in kernels that come with the package, compiled for a few kinds of CPU.

On any other CPU or release of Python, or once a kernel's source has changed, no key matches, and
they are compiled at first use like the rest.
"""

from __future__ import annotations

import functools
import os
from pathlib import Path

from ...jit_kernels.layouts.host import host
from . import cache
from .keys import PACKAGE, kernel_sources

FOLDER = Path("jit_kernels", "prebuilt")

_V3 = {"avx", "avx2", "bmi", "bmi2", "cx16", "f16c", "fma", "lzcnt", "movbe", "popcnt", "xsave"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
#: By architecture and LLVM's name: the features that a CPU must have, and those that it must not.
#: Plans lay out weights for the host's vectors, so a kernel with narrower ones will not do.
LEVELS: dict[str, dict[str, tuple[set[str], set[str]]]] = {
    "x86_64": {"x86-64-v3": (_V3, {"avx512f"}), "x86-64-v4": (_V4, set())},
    "aarch64": {"generic": (set(), set())},
}


def levels() -> dict[str, tuple[set[str], set[str]]]:
    return LEVELS.get(host().architecture, {})


@functools.cache
def host_level() -> str | None:
    """Returns the name in `LEVELS` of the kernels that suit this CPU, or None."""
    if "NUMBA_CPU_NAME" in os.environ or "NUMBA_CPU_FEATURES" in os.environ:
        return host().cpu if host().cpu in levels() and not host().features else None
    items = host().features.split(",")
    features = {item[1:] for item in items if item[:1] == "+" and f"-{item[1:]}" not in items}
    for name, (needed, excluded) in levels().items():
        if needed <= features and not excluded & features:
            return name
    return None


def key_of(content: str) -> str:
    return cache.digest(repr((kernel_sources(), host().triple, host_level(), content)))


def read(content: str) -> bytes | None:
    try:
        return cache.unsealed(key := key_of(content), (PACKAGE / FOLDER / key).read_bytes())
    except OSError:
        return None
