"""What `profile` returns: a record of each task that ran, a table by op, and a trace."""

from __future__ import annotations

import functools
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...base.abi import KEYED, OPENED
from ...errors import InputError
from ...graph.shapes import Evaluator
from ..assembly.blueprint import Blueprint, evaluator
from ..tasks.steps import Step
from .event_log import EventLog, Span
from .explanation import blocks_of, kind_of, stream_of


class Share(NamedTuple):
    """What one thread or stream did of a task. Times are in seconds since the first task began."""

    lane: str
    blocks: int
    start: float
    end: float


class Served(NamedTuple):
    """A task that a transfer serves: its number, its op and its source location."""

    task: int
    op: str
    name: str


@dataclass(frozen=True)
class TaskRecord:
    """One run of a task. `name` is its source location, and `task` its number in `explain`."""

    model: str
    name: str
    op: str
    kind: str
    task: int
    stream: str
    blocks: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: For a transfer: the tasks that it serves, which read what it uploads or write its download.
    serves: tuple[Served, ...]
    shares: list[Share]

    @property
    def start(self) -> float:
        return min(share.start for share in self.shares)

    @property
    def end(self) -> float:
        return max(share.end for share in self.shares)

    @property
    def seconds(self) -> float:
        return self.end - self.start


class OpTotal(NamedTuple):
    """How often the tasks of one op ran, and for how long in all."""

    op: str
    runs: int
    seconds: float


class Profile:
    """The times of one call's tasks, as `Executable.profile` reports them. Print it for a table.

    Attributes
    ----------
    name : str
        The name of the function or the model.
    result : object
        What the call returned.

    Examples
    --------
    >>> profile = tl.jit(lambda x: np.tanh(x + 1)).profile(np.zeros(8))
    >>> [total.op for total in profile.by_op()]
    ['add + tanh']
    """

    def __init__(
        self, name: str, result: Any, blueprint: Blueprint, variables: np.ndarray, log: EventLog
    ) -> None:
        self.name, self.result = name, result
        self._blueprint, self._variables, self._log = blueprint, variables, log

    @functools.cached_property
    def records(self) -> tuple[TaskRecord, ...]:
        """A record of each task that ran, in order, with its `op`, `start`, `end` and `seconds`."""
        numbers = {step: n for n, step in enumerate(self._blueprint.schedule.listed_steps())}

        @functools.cache
        def facts(step: Step, evaluate: Evaluator) -> tuple[Any, ...]:
            types = (
                tuple(x.type.describe(evaluate) for x in xs) for xs in (step.reads, step.writes)
            )
            where = numbers.get(step, -1), stream_of(step), blocks_of(step, evaluate)
            served = {x: None for x, size in getattr(step, "serves", ()) if evaluate(size)}
            serves = tuple(Served(numbers[x], x.title(evaluate), x.location) for x in served)
            title = step.title(evaluate)
            return self.name, step.location, title, kind_of(step), *where, *types, serves

        records: list[TaskRecord] = []
        origin = previous = None
        for run, step, evaluate, lane, blocks, start, end in self._shares():
            origin = start if origin is None else origin
            if run != previous:
                records.append(TaskRecord(*facts(step, evaluate), []))  # type: ignore[call-arg]
            share = Share(lane, blocks, (start - origin) / 1e9, (end - origin) / 1e9)
            records[-1].shares.append(share)
            previous = run
        return tuple(records)

    def by_op(self) -> list[OpTotal]:
        """Returns the `op`, `runs` and total `seconds` of each op, the longest first."""
        groups: defaultdict[str, list[float]] = defaultdict(list)
        for record in self.records:
            groups[record.op].append(record.seconds)
        totals = (OpTotal(op, len(times), sum(times)) for op, times in groups.items())
        return sorted(totals, key=lambda total: -total.seconds)

    def trace(self) -> dict[str, Any]:
        """Returns the profile in the Trace Event format, with a lane for each thread and stream."""
        names = sorted({share.lane for record in self.records for share in record.shares})
        lanes = {name: number for number, name in enumerate(names, 1)}
        events: list[dict[str, Any]] = [
            {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": self.name}},
            *(
                {"ph": "M", "pid": 1, "tid": lane, "name": "thread_name", "args": {"name": name}}
                for name, lane in lanes.items()
            ),
        ]
        for record in self.records:
            details = {key: getattr(record, key) for key in ("name", "task", "inputs", "outputs")}
            if record.serves:
                details["serves"] = [f"{x.task}: {x.op} [{x.name}]" for x in record.serves]
            events += (
                {
                    "ph": "X",
                    "pid": 1,
                    "tid": lanes[share.lane],
                    "name": record.op,
                    "cat": record.kind,
                    "ts": round(share.start * 1e6, 3),
                    "dur": round((share.end - share.start) * 1e6, 3),
                    "args": details | {"blocks": share.blocks},
                }
                for share in record.shares
            )
        return {"traceEvents": events, "displayTimeUnit": "ns"}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the trace as JSON, which Perfetto opens.

        Parameters
        ----------
        path : str or path

        Raises
        ------
        InputError
            If the file cannot be written.
        """
        try:
            Path(path).write_text(json.dumps(self.trace()), encoding="utf-8")
        except OSError as error:
            raise InputError(f"{path}: cannot be written: {error.strerror}") from error

    def __repr__(self) -> str:
        totals = self.by_op()
        whole = sum(total.seconds for total in totals)
        lines = [
            f"{self.name}: {len(self.records):,} tasks in {whole * 1e6:,.1f} us",
            f"{'share':>7}{'total us':>14}{'runs':>10}{'mean us':>12}  op",
        ]
        lines += (
            f"{seconds / (whole or 1):>7.1%}{seconds * 1e6:>14,.1f}{runs:>10,}"
            f"{seconds * 1e6 / runs:>12,.2f}  {op}"
            for op, runs, seconds in totals
        )
        return "\n".join(lines)

    def _shares(self) -> Iterator[tuple[object, Step, Evaluator, str, int, int, int]]:
        """Yields each thread's share of each task, led by a key for that run of the task."""
        symbols, values = list(self._blueprint.schedule.program.variables), self._variables.tolist()
        evaluator_of = functools.cache(
            lambda words: evaluator(dict(zip(symbols, words, strict=True)))
        )
        section, opened, evaluate = self._blueprint.sections[0], 0, None
        for position, entry in enumerate(self._log.entries):
            if isinstance(entry, Span):
                step, known, start, end = entry
                yield position, step, known, stream_of(step), blocks_of(step, known), start, end
                continue
            for thread, number, blocks, start, end in entry.tolist():
                if thread == OPENED:
                    section, opened, evaluate = self._blueprint.sections[number], opened + 1, None
                elif thread == KEYED:
                    values[number] = start
                else:
                    task, evaluate = section.tasks[number], evaluate or evaluator_of(tuple(values))
                    name = f"cpu worker {thread}" if thread else "cpu"
                    yield (opened, number), task.origin or task, evaluate, name, blocks, start, end
