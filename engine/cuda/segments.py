"""Writes a schedule's GPU steps as tasks of the replay loop, and keeps what those need to last."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import abi
from ...abi import BAD_INDEX, GRAPH_CAPACITY, WORD, Allocation, Command, DriverFunction, Kind
from ...errors import InputError
from ..native import routines
from ..tasks.blocks import Word, record
from ..tasks.buffers import Buffer, BufferSlice, ordinal_of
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
from .arrays import array_at
from .driver import Gpu, driver

# The places of the nodes that can meet a bad index. A kernel reports one's number, from 1.
_locations: dict[str, int] = {}


def gpu_record(device: str, offset: int = 0) -> BufferSlice:
    return BufferSlice.of_bytes(Buffer(0, Allocation.GPUS + ordinal_of(device)), 0, offset)


def record_at(address: int) -> np.ndarray:
    return array_at(address, (abi.GPU.itemsize,), np.uint8).view(abi.GPU)


def fault_words(device: str, location: str) -> tuple[BufferSlice, int]:
    """Where a kernel reports a bad index, and the number by which it names `location`."""
    offset = (abi.GPU.names or ()).index("fault") * WORD
    return gpu_record(device, offset), _locations.setdefault(location, len(_locations) + 1)


def take_fault(state: np.ndarray) -> InputError | None:
    row = state[0]
    if not (number := row["fault"]):
        return None
    row["fault"] = 0
    index, limit = row["fault_index"], row["fault_limit"]
    return InputError(
        f"{list(_locations)[number - 1]}: index {index} is out of range for an axis of size {limit}"
    )


def _failure(location: str, status: int, block: np.ndarray) -> Exception:
    if status == BAD_INDEX and (fault := take_fault(record_at(int(block[0])))):
        return fault
    return driver().error(location, status)


class Submissions:
    """A schedule as tasks, and the layout of the events and graphs that each instance keeps."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.state_words = 0
        self._state = Buffer(0, Allocation.STATE.value)
        self._events: dict[Step, int] = {}
        self._graphs: list[tuple[str, int]] = []
        segments = [step for step in steps if isinstance(step, Segment)]
        self.devices = sorted({segment.device for segment in segments})
        self.tasks = [step if isinstance(step, Task) else self._task(step) for step in steps]

    def new_state(self) -> np.ndarray:
        """An instance's events, and room for its graphs. They go when the array does."""
        memory = np.zeros(self.state_words, np.int64)
        events = {
            word: driver().gpu(step.device).new_event() for step, word in self._events.items()
        }
        for word, event in events.items():
            memory[word] = event.value
        graphs = [(driver().gpu(device), word) for device, word in self._graphs]
        state = memory.view()
        weakref.finalize(state, _release, memory, graphs, events).atexit = False
        return state

    def _reserve(self, words: int) -> int:
        self.state_words += words
        return self.state_words - words

    def _event(self, step: Step) -> BufferSlice:
        if step not in self._events:
            self._events[step] = self._reserve(1)
        return BufferSlice.of_bytes(self._state, 0, self._events[step] * WORD)

    def _task(self, step: Step) -> Task:
        gpu = gpu_record(step.device)
        if isinstance(step, Synchronize):
            waits = step.waiter in self.devices
            waiter, event = (gpu_record(step.waiter), self._event(step)) if waits else (0, 0)
            name, arguments = (
                "synchronize",
                record(abi.SYNCHRONIZE, gpu=gpu, event=event, waiter=waiter),
            )
        else:
            assert isinstance(step, Segment)
            name, arguments = "segment", self._segment(step, gpu)
        routine = routines.built_in("cuda.submission", name)
        location = f"{'waiting for' if name == 'synchronize' else 'submitting to'} {step.device}"
        return Task(
            name=name,
            location=location,
            routine=routine,
            arguments=arguments,
            blocks=1,
            work=0,
            failure=_failure,
            kind=Kind.SEGMENT if isinstance(step, Segment) else Kind.KERNEL,
            origin=step,
        )

    def _segment(self, segment: Segment, gpu: BufferSlice) -> list[Word]:
        words: list[Any] = []
        for command in segment.commands:
            kind, body = self._command(command)
            length = abi.COMMAND.itemsize // WORD + len(body)
            head = {"kind": kind.value, "stream": command.stream.value, "active": command.active}
            words += record(abi.COMMAND, length=length, **head) + body
        fetches = {i: word.source for i, word in enumerate(words) if isinstance(word, ByValue)}
        cache = self._reserve(1 + GRAPH_CAPACITY * (1 + len(words)))
        self._graphs += [
            (segment.device, cache + 1 + i * (1 + len(words))) for i in range(GRAPH_CAPACITY)
        ]
        graphs = BufferSlice.of_bytes(self._state, 0, cache * WORD)
        block = record(abi.SEGMENT, gpu=gpu, cache=graphs, fetches=len(fetches), length=len(words))
        for position, source in fetches.items():
            block += record(abi.FETCH, word=position, source=source, size=source.size)
            words[position] = 0
        return block + words

    def _command(self, step: Step) -> tuple[Command, list[Any]]:
        if isinstance(step, Launch):
            sizes = zip(
                (abi.LAUNCH.names or ())[1:],
                (*step.grid, *step.block, step.shared_bytes),
                strict=True,
            )
            return Command.LAUNCH, [
                *record(abi.LAUNCH, function=step.function, **dict(sizes)),
                *step.arguments,
            ]
        if isinstance(step, Transfer):
            return Command.TRANSFER, record(
                abi.TRANSFER, target=step.target, source=step.source, size=step.target.size
            )
        if isinstance(step, WaitEvent):
            return Command.WAIT, [self._event(step.event)]
        assert isinstance(step, RecordEvent)
        return Command.RECORD, [self._event(step)]


def _release(memory: np.ndarray, graphs: Sequence[tuple[Gpu, int]], events: object) -> None:
    for gpu, word in graphs:
        gpu.release(DriverFunction.cuGraphExecDestroy, int(memory[word]))


class GpuState:
    """A frame's streams on one GPU, and its `abi.GPU` record."""

    def __init__(self, device: str) -> None:
        self.gpu = gpu = driver().gpu(device)
        self._memory = gpu.allocate(abi.GPU.itemsize, pinned=True)
        self.address = self._memory.value
        self.record = record_at(self.address)
        self._streams = {
            name: gpu.new_stream() for name in ("stream", "capture", "upload", "download")
        }
        self.own_stream = self._streams["stream"].value
        self.record.view(np.int64)[:] = 0
        self.record["driver"], self.record["context"] = gpu.driver.table.ctypes.data, gpu.context
        for name, stream in self._streams.items():
            self.record[name] = stream.value

    def drain(self) -> None:
        """Waits for the work of a call that has failed, so that its memory can be used again."""
        self.gpu.release(DriverFunction.cuStreamSynchronize, int(self.record["stream"][0]))
        self.record["fault"] = 0
