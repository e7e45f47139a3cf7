"""Records how long each pass takes, and whether it changes anything."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class PassReport:
    """The totals of one pass, over all rounds and all bodies of branches and loops."""

    name: str
    runs: int = 0
    #: The runs that have changed the graph.
    changes: int = 0
    seconds: float = 0.0


class PassLog(dict[str, PassReport]):
    """The report of each pass by name, in the order of first runs."""

    def run(self, name: str, rewrite: Callable[[], bool]) -> bool:
        report, start = self.setdefault(name, PassReport(name)), time.perf_counter()
        has_changed = bool(rewrite())
        report.seconds += time.perf_counter() - start
        report.runs += 1
        report.changes += has_changed
        return has_changed
