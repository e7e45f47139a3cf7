"""Writes a GPU's segments and waits as tasks of the replay loop."""

from __future__ import annotations

import functools
import weakref

import numpy as np

from ...base.abi import WORD, Allocation, Kind, record
from ...base.device_names import CPU
from ...errors import UnsupportedError
from ...graph import symbolic as sym
from ...jit_kernels.layouts import submission as rows
from ...jit_kernels.layouts.nvidia import MOST_PARAMETER_BYTES, DriverFunction
from ...jit_kernels.layouts.submission import BAD_INDEX, GRAPH_CAPACITY, Command
from ..native.ffi import array_at, native
from ..native.routines import built_in
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.commands import ByValue, Launch, RecordEvent, Segment, Transfer, WaitEvent
from ..tasks.state import StateLayout
from ..tasks.steps import Step, Synchronize, Task
from .blas import LibraryProduct
from .driver import Gpu, Handle, driver, retried
from .images import arguments_of
from .state import record_at, take_fault

_SEGMENT = built_in("cuda.submission", "segment")
_SYNCHRONIZE = built_in("cuda.submission", "synchronize")
_CACHE_WORDS, _GRAPH_WORDS = rows.GRAPH_CACHE.itemsize // WORD, rows.GRAPH.itemsize // WORD


class Encoder:
    """Encodes one step as a task. Its events and CUDA graphs go in the section's state."""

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
            arguments=record(rows.SYNCHRONIZE, gpu=self._record, event=event, waiter=waiter),
            blocks=step.active,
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
            length = rows.COMMAND.itemsize // WORD + len(body)
            head = {"kind": kind.value, "stream": command.stream.value, "active": command.active}
            words += [*record(rows.COMMAND, length=length, node=0, **head), *body]
        fetches = {i: word.source for i, word in enumerate(words) if isinstance(word, ByValue)}
        entry = _GRAPH_WORDS + len(words)
        cache = self._state.reserve(
            _CACHE_WORDS + GRAPH_CAPACITY * entry, functools.partial(_GraphCache, self._gpu, entry)
        )
        block = record(
            rows.SEGMENT, gpu=self._record, cache=cache, fetches=len(fetches), length=len(words)
        )
        for position, source in fetches.items():
            block += record(rows.FETCH, word=position, source=source, size=source.size)
        return block + [0 if isinstance(word, ByValue) else word for word in words]

    def _command(self, step: Step) -> tuple[Command, list[Word | ByValue]]:
        if isinstance(step, Launch):
            sizes = *step.grid, *step.block, step.shared_bytes
            named = dict(zip((rows.LAUNCH.names or ())[1:], sizes, strict=True))
            function, arguments = arguments_of(step)
            if len(arguments) > (most := MOST_PARAMETER_BYTES // WORD):
                problem = (
                    f"{step.name} needs {len(arguments) * WORD:,} bytes of kernel parameters, "
                    f"and CUDA allows {most * WORD:,}"
                )
                raise UnsupportedError(
                    f"{step.location}: on a GPU, {problem}; reshape its arrays to fewer axes"
                )
            launch = [*record(rows.LAUNCH, function=function, **named), *arguments]
            if not isinstance(step, LibraryProduct):
                return Command.LAUNCH, launch
            size = GRAPH_CAPACITY * rows.CHOICE.itemsize // WORD
            choices = self._state.reserve(size, lambda words: None)
            return Command.PRODUCT, [*step.record(choices), *launch]
        if isinstance(step, Transfer):
            buffers = (end.buffer.outermost for end in (step.target, step.source))
            is_foreign = sym.either(
                *(sym.at_most(Allocation.ARGUMENTS.value, b.allocation) for b in buffers)
            )
            ends = {"target": step.target, "source": step.source, "is_foreign": is_foreign}
            return Command.TRANSFER, [*record(rows.TRANSFER, size=step.target.size, **ends)]
        if isinstance(step, WaitEvent):
            return Command.WAIT, [self._event(step.event)]
        assert isinstance(step, RecordEvent)
        return Command.RECORD, [self._event(step)]

    def _event(self, step: Step) -> BufferSlice:
        if step not in self._events:
            self._events[step] = self._state.reserve(
                rows.MARK.itemsize // WORD, functools.partial(_new_event, self._gpu)
            )
        return self._events[step]


def _new_event(gpu: Gpu, words: np.ndarray) -> Handle:
    event = gpu.new_event()
    words[0] = event.value
    return event


class _GraphCache:
    """Owns the CUDA graphs that compiled code builds. Each entry starts with a graph's handles."""

    def __init__(self, gpu: Gpu, entry_words: int, words: np.ndarray) -> None:
        entries = words[_CACHE_WORDS:].reshape(GRAPH_CAPACITY, entry_words)
        weakref.finalize(self, _destroy_graphs, gpu, entries).atexit = False


def _destroy_graphs(gpu: Gpu, entries: np.ndarray) -> None:
    for graph in entries[:, :_GRAPH_WORDS].copy().view(rows.GRAPH).ravel():
        gpu.release(DriverFunction.cuGraphExecDestroy, int(graph["executable"]))
        gpu.release(DriverFunction.cuGraphDestroy, int(graph["source"]))


def _submit_again(status: int, block: np.ndarray) -> int:
    """Retries a segment from the command that failed to start, and returns the last status."""
    [head] = block[: rows.SEGMENT.itemsize // WORD].view(rows.SEGMENT)
    [cache] = array_at(int(head["cache"]), (_CACHE_WORDS,), np.int64).view(rows.GRAPH_CACHE)
    return retried(status, lambda: native(_SEGMENT)(block.ctypes.data, int(cache["stopped"]), 1))


def _failure(location: str, status: int, block: np.ndarray) -> Exception:
    if status == BAD_INDEX and (fault := take_fault(record_at(int(block[0])))):
        return fault
    return driver().error(location, status)
