"""How many cores the process may use."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

from ...abi import MOST_THREADS


def available_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores in the affinity mask, or fewer if the cgroup's CPU quota pays for fewer."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    own = Path()
    with contextlib.suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip().lstrip("/"))
    limits = [[cgroups / group / "cpu.max"] for group in (own, *own.parents)]
    for files in [*limits, [cgroups / f"cpu/cpu.cfs_{name}_us" for name in ("quota", "period")]]:
        # A file is absent, or says "max" or -1, where there is no quota.
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return min(cores, MOST_THREADS)
