"""A process that lives as a server does. `tests/support/soak.py` does the work and the checks."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import pytest


def soak(seconds):
    command = [sys.executable, "-m", "support.soak", str(seconds)]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1] / "tests")
    found = json.loads(output)
    assert min(sample["address space"] for sample in found["samples"]) > 8 << 30
    assert found["counts"].keys() >= {"compile", "load", "fork", "interrupts that landed"}
    return found


def test_a_short_soak():
    soak(2)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_ten_minutes(gate, benchmark):
    """Growth over ten minutes as a server."""
    found = benchmark.pedantic(soak, (600,))
    print(found)

    def early_and_late(name):
        """Medians of the second and the last quarter. In the first, bounded caches are filling."""
        values = [sample[name] for sample in found["samples"]]
        return statistics.median(values[5:10]), statistics.median(values[15:])

    early, late = early_and_late("private")
    note = f"{late / 2**20:.1f} MiB after {early / 2**20:.1f}"
    limited = {"private memory": (late / early, 1.03)}
    for name, spare in ("mappings", 64), ("files", 0), ("threads", 0):
        early, late = early_and_late(name)
        limited[f"more {name}"] = late - early, spare
    gate.require_all(limited, note)
