"""The rows of an explanation: tasks, their operands, and copies."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Operand:
    """A tensor that a task uses. The last four fields are set if it lies in an arena."""

    type: str
    location: str
    buffer: int | None = None
    size: int = 0
    offset: int = 0
    arena: str = ""

    def __str__(self) -> str:
        return f"{self.type} {self.location}"


@dataclass(frozen=True)
class TaskReport:
    """One task of an `Explanation`.

    `name` lists the ops of a fusion, joined by " + ", and `place` is the source line or the model's
    node. A number that only a run can tell prints as "?".
    """

    name: str
    place: str
    stream: str
    blocks: int
    reads: tuple[Operand, ...]
    writes: tuple[Operand, ...]
    number: int
    section: int


@dataclass(frozen=True)
class CopyReport:
    """One copy of an `Explanation`, with its reason.

    For a tensor that a GPU takes, `flow` is "resident", "inlined", "spilled" or "empty".
    """

    bytes: int
    reason: str
    place: str
    flow: str = ""
