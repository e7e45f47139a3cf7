"""How many cores the process may use."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

from ...base import system
from ...base.abi import MOST_THREADS


def available_cores(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """Returns the cores in the affinity mask, or fewer if the cgroup's CPU quota is lower."""
    cores = system.allowed_cores()
    for files in _quota_files(cgroups, membership):
        # A file is absent, or says "max" or -1, where there is no quota.
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return min(cores, MOST_THREADS)


def _quota_files(cgroups: Path, membership: Path) -> Iterator[list[Path]]:
    """Yields the files with a CPU quota and period, for the process's cgroups and those above."""
    lines = ["0::/", "1:cpu:/"]
    with contextlib.suppress(OSError):
        lines += membership.read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        own = Path(path.lstrip("/"))
        for group in own, *own.parents:
            if not controllers:
                yield [cgroups / group / "cpu.max"]
            elif "cpu" in controllers.split(","):  # Version 1 has a tree for each controller.
                for tree in {"cpu", controllers}:
                    yield [cgroups / tree / group / f"cpu.cfs_{n}_us" for n in ("quota", "period")]
