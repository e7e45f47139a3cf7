"""Writes a GPU's segments and waits as tasks of the replay loop."""

from __future__ import annotations

import functools
import weakref

import numpy as np

from ... import abi
from ...abi import BAD_INDEX, GRAPH_CAPACITY, WORD, Command, DriverFunction, Kind
from ...graph.ir import CPU
from ..native.ffi import native
from ..native.routines import built_in
from ..tasks.blocks import Word, record
from ..tasks.buffers import BufferSlice
from ..tasks.state import StateLayout
from ..tasks.steps import (
    ByValue,
    Launch,
    RecordEvent,
    Segment,
    Step,
    Synchronize,
    Task,
    Transfer,
    WaitEvent,
)
from .driver import Gpu, Handle, driver, retried
from .state import record_at, take_fault

_SEGMENT = built_in("cuda.submission", "segment")
_SYNCHRONIZE = built_in("cuda.submission", "synchronize")


class Encoder:
    """For one step. Its events and CUDA graphs go in the section's state."""

    def __init__(self, gpu: Gpu, state: StateLayout) -> None:
        self._gpu, self._state = gpu, state
        self._record = BufferSlice.of_device_state(gpu.name)
        self._events: dict[Step, BufferSlice] = {}

    def synchronize(self, step: Synchronize) -> Task:
        waiter: Word = 0
        event: Word = 0
        if step.waiter != CPU:
            waiter, event = BufferSlice.of_device_state(step.waiter), self._event(step)
        return Task(
            name="synchronize",
            location=f"waiting for {step.device}",
            routine=_SYNCHRONIZE,
            arguments=record(abi.SYNCHRONIZE, gpu=self._record, event=event, waiter=waiter),
            blocks=1,
            work=0,
            failure=_failure,
            origin=step,
        )

    def segment(self, step: Segment) -> Task:
        return Task(
            name="segment",
            location=f"submitting to {step.device}",
            kind=Kind.SEGMENT,
            routine=_SEGMENT,
            arguments=self._block(step),
            blocks=1,
            work=0,
            retry=_submit_again,
            failure=_failure,
            origin=step,
        )

    def _block(self, segment: Segment) -> list[Word]:
        words: list[Word | ByValue] = []
        for command in segment.commands:
            kind, body = self._command(command)
            length = abi.COMMAND.itemsize // WORD + len(body)
            head = {"kind": kind.value, "stream": command.stream.value, "active": command.active}
            words += [*record(abi.COMMAND, length=length, **head), *body]
        fetches = {i: word.source for i, word in enumerate(words) if isinstance(word, ByValue)}
        entry = 1 + len(words)
        cache = self._state.reserve(
            1 + GRAPH_CAPACITY * entry, functools.partial(_GraphCache, self._gpu, entry)
        )
        block = record(
            abi.SEGMENT, gpu=self._record, cache=cache, fetches=len(fetches), length=len(words)
        )
        for position, source in fetches.items():
            block += record(abi.FETCH, word=position, source=source, size=source.size)
        return block + [0 if isinstance(word, ByValue) else word for word in words]

    def _command(self, step: Step) -> tuple[Command, list[Word | ByValue]]:
        if isinstance(step, Launch):
            sizes = *step.grid, *step.block, step.shared_bytes
            named = dict(zip((abi.LAUNCH.names or ())[1:], sizes, strict=True))
            head = record(abi.LAUNCH, function=step.function, **named)
            return Command.LAUNCH, [*head, *step.arguments]
        if isinstance(step, Transfer):
            ends = {"target": step.target, "source": step.source}
            return Command.TRANSFER, [*record(abi.TRANSFER, size=step.target.size, **ends)]
        if isinstance(step, WaitEvent):
            return Command.WAIT, [self._event(step.event)]
        assert isinstance(step, RecordEvent)
        return Command.RECORD, [self._event(step)]

    def _event(self, step: Step) -> BufferSlice:
        if step not in self._events:
            self._events[step] = self._state.reserve(1, functools.partial(_new_event, self._gpu))
        return self._events[step]


def _new_event(gpu: Gpu, words: np.ndarray) -> Handle:
    event = gpu.new_event()
    words[0] = event.value
    return event


class _GraphCache:
    """Owns the CUDA graphs that compiled code instantiates, one at the start of each entry."""

    def __init__(self, gpu: Gpu, entry_words: int, words: np.ndarray) -> None:
        weakref.finalize(self, _destroy_graphs, gpu, words[1::entry_words]).atexit = False


def _destroy_graphs(gpu: Gpu, graphs: np.ndarray) -> None:
    for graph in graphs.tolist():
        gpu.release(DriverFunction.cuGraphExecDestroy, graph)


def _submit_again(status: int, block: np.ndarray) -> int:
    """A segment that fails has started nothing."""
    return retried(status, functools.partial(native(_SEGMENT), block.ctypes.data, 0, 1))


def _failure(location: str, status: int, block: np.ndarray) -> Exception:
    if status == BAD_INDEX and (fault := take_fault(record_at(int(block[0])))):
        return fault
    return driver().error(location, status)
