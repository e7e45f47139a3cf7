"""A function's source, with each line marked as native or as Python's."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

#: A line is pending if only a call can tell.
NATIVE, PYTHON, PENDING = "native", "Python", "pending"


@dataclass(frozen=True)
class SourceLine:
    """A line of a listing. `place` is "native", "Python", "pending", or "" outside a statement."""

    number: int
    text: str
    place: str
    reason: str


@dataclass(frozen=True, repr=False)
class Listing:
    """The source of one function, with where each line runs and why."""

    function: str
    filename: str
    lines: tuple[SourceLine, ...]

    def __repr__(self) -> str:
        file = os.path.basename(self.filename)
        indent = min(len(line.text) - len(line.text.lstrip()) for line in self.lines[:1])
        rows = [f"{self.function} in {file}"]
        for line in self.lines:
            reason = re.sub(rf"^{re.escape(file)}:{line.number}: ", "", line.reason)
            text = line.text[indent:] if line.text[:indent].isspace() else line.text
            rows.append(
                f"{line.number:>6}  {line.place:<8} {text}" + (reason and f"    <- {reason}")
            )
        return "\n".join(row.rstrip() for row in rows)
