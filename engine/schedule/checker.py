"""Proves a bound plan safe by happens-before over byte ranges, independently of the scheduler."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from ...base.abi import Allocation, Stream
from ...base.device_names import CPU
from ...graph.shapes import Evaluator
from ..tasks.buffers import Buffer, BufferSlice
from ..tasks.commands import Launch, RecordEvent, Segment, WaitEvent
from ..tasks.steps import Step, Synchronize

#: The allocation of a buffer under the bind, and its offset there.
Locate = Callable[[Buffer], tuple[int, int]]


@dataclass(frozen=True)
class _Access:
    step: Step
    bit: int
    buffer: Buffer
    low: int
    high: int
    writes: bool


def find_fault(steps: Sequence[Step], evaluate: Evaluator, locate: Locate) -> str | None:
    """Describes the first read before its write, race or early reuse, or returns None."""
    history: defaultdict[int, list[_Access]] = defaultdict(list)
    ordered = list(_happens_before(steps))
    for step, bit, before in ordered:
        if bit == 0:
            return f"{_name(step)} is not ordered within its segment on {step.device}"
        if not evaluate(step.active):
            continue
        accesses = [
            (allocation, _Access(step, bit, slice_.buffer.root, low, high, writes))
            for writes, slices in ((False, step.reads), (True, step.writes))
            for slice_ in slices
            for allocation, low, high in _bytes(slice_, evaluate, locate)
        ]
        for allocation, access in accesses:
            if fault := _conflict(access, before, history[allocation], allocation):
                return fault
        for allocation, access in accesses:
            history[allocation].append(access)
    return None


def _conflict(access: _Access, before: int, earlier: list[_Access], allocation: int) -> str | None:
    name, written = _name(access.step), False
    overlapping = [
        other for other in earlier if other.low < access.high and access.low < other.high
    ]
    for other in overlapping:
        if (other.writes or access.writes) and not before & other.bit:
            if other.buffer is not access.buffer:
                return f"{name} reuses bytes that {_name(other.step)} may still use"
            verb = "races with" if access.writes else "may read before the write of"
            return f"{name} {verb} {_name(other.step)}"
    # Arguments, persistent buffers and summaries come filled.
    if access.writes or not Allocation.ARENA <= allocation < Allocation.ARGUMENTS:
        return None
    for other in overlapping:
        if other.writes and other.buffer is not access.buffer and written:
            return f"{_name(other.step)} reuses bytes that {name} has yet to read"
        written |= other.writes and other.buffer is access.buffer
    return None if written else f"{name} reads bytes that no earlier step writes"


def _bytes(
    slice_: BufferSlice, evaluate: Evaluator, locate: Locate
) -> Iterator[tuple[int, int, int]]:
    buffer = slice_.buffer
    is_in_memory = buffer.data is None and buffer.numbers is None
    if is_in_memory and evaluate(slice_.count) and not evaluate(buffer.is_inlined):
        allocation, start = locate(buffer.outermost)
        low, high = (start + evaluate(buffer.offset + end) for end in slice_.extent)
        yield allocation, low, high


def _happens_before(steps: Sequence[Step]) -> Iterator[tuple[Step, int, int]]:
    """Yields each step with a bit of its own, and the bits of all that happen before it.

    Last come, with no bit, the steps that may run before their segment starts or after it ends.
    """
    done: defaultdict[Hashable, int] = defaultdict(int)
    host, count = (CPU, Stream.COMPUTE), 0
    escaped = []
    for outer in steps:
        main = outer.device, Stream.COMPUTE
        if isinstance(outer, Synchronize):  # One that Bind may drop is a section's last step.
            done[outer.waiter, Stream.COMPUTE] |= done[main]
            continue
        opening, count = 1 << count, count + 1
        done[main] |= done[host] | opening
        members = {}
        for step in outer.commands if isinstance(outer, Segment) else [outer]:
            stream = step.device, step.stream
            if isinstance(step, Launch):
                yield _submission(step), opening, done[host]
            if isinstance(step, RecordEvent):
                done[step] = done[stream]
            elif isinstance(step, WaitEvent):
                done[stream] |= done[step.event]
            else:
                members[step], count = 1 << count, count + 1
                yield step, members[step], done[stream]
                if not done[stream] & opening:
                    escaped.append(step)
                done[stream] |= members[step]
        escaped += [step for step, bit in members.items() if not done[main] & bit]
    yield from ((step, 0, 0) for step in escaped)


def _submission(launch: Launch) -> Step:
    """Returns the host's step of submitting `launch`, which reads scalars and inlined tensors."""
    reads = [slice_ for slice_ in launch.reads if slice_.device == CPU]
    for tensor in (tensor for window in launch.inlined for tensor in window.flow.moving):
        source, target = tensor.upload.source, tensor.upload.target
        reads.append(BufferSlice.of_bytes(source.buffer, target.buffer.is_inlined * target.size))
    return Step(name=launch.name, location=launch.location, reads=reads)


def _name(step: Step) -> str:
    return f"{step.name} [{step.location or step.device}]"
