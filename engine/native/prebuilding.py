"""Compiles the kernels of `prebuilt.py`. `setup.py` runs this module when the package is built."""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...jit_kernels.layouts.arguments import MOST_FILTER_VECTORS, PANEL_VECTORS
from ...jit_kernels.layouts.host import ObjectCode
from ...jit_kernels.layouts.quantized import most_vectors
from . import cache, prebuilt
from .cores import available_cores
from .routines import Routine, built_in

_FUNCTIONS = {
    "runtime.entry": ["enter"],
    "runtime.binding": ["bind"],
    "runtime.replay": ["replay"],
    "runtime.control": ["clean", "collect", "control", "fail_unless"],
    "runtime.heaps": ["close_heap", "load", "open_heap", "release", "store"],
    "runtime.shape_program": ["evaluate"],
    "runtime.sweeps": ["sweep"],
    "runtime.thread_pool": ["stop", "work"],
    "runtime.trips": ["poll", "share"],
    "runtime.unboxing": ["unbox"],
    "cpu.memcpy": ["copy"],
    "cpu.selection": ["nonzero"],
    "cpu.ufuncs": ["run_loop"],
    "cpu.padding": ["pad"],
    "cpu.product": ["multiply"],
    "cpu.quantized.product": ["round_blocks"],
    "cpu.winograd": ["transform_in", "transform_out"],
}
_MOST_PROCESSES = 4


def common_routines() -> Iterator[Routine]:
    """Yields the routines that come compiled: the runtime, matmuls and common layers."""
    for module, names in _FUNCTIONS.items():
        yield from (built_in(module, name) for name in names)
    for width in "48":
        yield built_in("cpu.memcpy", "transpose", f"f{width}")
        yield from (built_in("cpu.memcpy", name, width) for name in ("gather", "scatter"))
    for dtype in "float32", "float64":
        yield built_in("cpu.matmul", "pack", dtype)
        yield from (built_in("cpu.fourier", name, dtype) for name in ("tables", "transform"))
        for shape in "any", "vector":
            yield built_in("cpu.matmul", "matmul", dtype, shape)
    for queries in "many", "few":
        yield built_in(f"cpu.attention.{queries}_queries", "attention", "float32", "float32")
    yield built_in("cpu.panel_sums", "panel_sums", "float64", PANEL_VECTORS)
    for vectors in range(1, MOST_FILTER_VECTORS + 1):
        yield built_in("cpu.panel_sums", "panel_sums", "float32", vectors)
    # Narrow weights are packed as words. Products of bytes are left out: they use instructions
    # that no level promises.
    yield built_in("cpu.matmul", "pack", "int32")
    for halves in "float16", "bfloat16":
        kernel = halves, 16, 0, False, "float32", most_vectors()
        yield built_in("cpu.quantized.product", "panel_sums", *kernel)
    for pool in "add", "maximum":
        yield built_in("cpu.sliding", "slide", "float32", pool, 1)
    for window, step in (3, 1), (3, 2), (5, 1), (5, 2), (7, 1):
        yield built_in("cpu.sliding", "slide", "float32", "multiply_add", 1, window, step, 1)
    for group, step in itertools.product((4, 8), (1, 2)):
        yield built_in("cpu.sliding", "slide", "float32", "multiply_add", group, 3, step, 1)


def build(package: Path, only_host: bool) -> None:
    """Compiles the common routines into `package`, for each kind of CPU or only for the host's.

    Numba chooses its CPU when it is imported, so each kind needs a process.
    """
    (folder := package / prebuilt.FOLDER).mkdir(parents=True, exist_ok=True)
    for stale in folder.iterdir():
        stale.unlink()
    levels = [name for name in prebuilt.levels() if not only_host or name == prebuilt.host_level()]
    processes = min(available_cores(), _MOST_PROCESSES)
    shares = max(processes // max(len(levels), 1), 1)
    plain = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}

    def run(job: tuple[str, int]) -> None:
        level, share = job
        script = (
            f"import {__name__} as module; module.build_share({str(folder)!r}, {share}, {shares})"
        )
        settings = {"NUMBA_CPU_NAME": level, "NUMBA_CPU_FEATURES": ""}
        subprocess.run([sys.executable, "-P", "-c", script], env=plain | settings, check=True)

    with ThreadPoolExecutor(processes) as pool:
        list(pool.map(run, [(level, share) for level in levels for share in range(shares)]))


def build_share(folder: str, share: int, shares: int) -> None:
    """Compiles one process's share of the routines, through the cache for quick rebuilds."""
    for routine in list(common_routines())[share::shares]:
        if (entry := cache.read(routine.key)) is None:
            code = routine.compile()
            assert isinstance(code, ObjectCode)
            cache.write(routine.key, entry := code.to_bytes())
        key = prebuilt.key_of(routine.content)
        Path(folder, key).write_bytes(cache.sealed(key, entry))
