"""Orders launches over the host and the GPUs' streams, with no wait that another implies.

The host runs what it can, then each GPU takes all the work that is ready as one segment. The host
waits only when nothing else can go on. Each step carries a vector clock of what is known to be
done before it, which gives both the waits and the buffers' lifetimes.
"""

from __future__ import annotations

import bisect
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from ...abi import Allocation, Flow, Stream
from ...graph import symbolic as sym
from ...graph.ir import CPU
from ...graph.symbolic import Int
from ..tasks.buffers import Buffer, BufferSlice, arena_of
from ..tasks.steps import (
    RecordEvent,
    Segment,
    Step,
    Synchronize,
    Transfer,
    Upload,
    UploadBatch,
    WaitEvent,
)
from .execute_graph import ExecuteGraph, ExecuteNode, Touch

#: The bytes of a launch's uploads that may be inlined.
INLINE_BUDGET = 128

StreamId = tuple[str, Stream]
HOST: StreamId = CPU, Stream.COMPUTE


def stream_id(step: Step) -> StreamId:
    return step.device, step.stream


class Timeline:
    def __init__(self, graph: ExecuteGraph, running_on: str | None) -> None:
        """The call returns without waiting for the GPU `running_on`."""
        self.steps: list[Step] = []
        self._order: list[Step] = []
        self._positions: dict[Step, int] = {}
        self._clocks: defaultdict[StreamId, dict[StreamId, int]] = defaultdict(dict)
        self._known: dict[Step, dict[StreamId, int]] = {}
        self._made: dict[ExecuteNode, list[Step]] = {}
        self._ends: dict[str, Step] = {}
        self._frees = [node for node in graph.nodes if node.kind == "FreeMemory"]
        self._needs = {n: n.launches_before() for n in graph.nodes if n.touch is Touch.LAUNCH}

        queues: defaultdict[str, deque[ExecuteNode]] = defaultdict(deque, {CPU: deque()})
        for node in self._needs:
            queues[(node.step or node.uploads[0]).device].append(node)
        while any(queues.values()):
            before = len(self._made)
            self._run_on_host(queues[CPU])
            for device in sorted(queues.keys() - {CPU}):
                self._submit(device, queues[device])
            if len(self._made) == before:
                self._synchronize(CPU, self._earlier(queues[CPU][0]))
        self._synchronize(CPU, (end for device, end in self._ends.items() if device != running_on))

    def lifetimes(self) -> dict[Buffer, range]:
        """From each buffer's first use until nothing can race with its last."""
        users: defaultdict[Buffer, list[Step]] = defaultdict(list)
        writers: defaultdict[str, defaultdict[StreamId, list[Step]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for step in self._order:
            for slice_ in (*step.reads, *step.writes):
                if slice_.buffer.data is None:
                    users[slice_.buffer.outermost].append(step)
            for slice_ in step.writes:
                writers[slice_.device][stream_id(step)].append(step)
        for free in self._frees:
            for upload in free.inputs[0].uploads:
                if batch := upload.target.buffer.batch:
                    users[batch] += (s for node in free.launches_before() for s in self._made[node])

        def settled(step: Step, device: str) -> int:
            last = self._positions[step]
            for steps in writers[device].values() if step.device != CPU else ():
                unordered = bisect.bisect(
                    steps, False, key=lambda s: self._precedes(step, self._known[s])
                )
                last = max(last, self._positions[steps[unordered - 1]] if unordered else 0)
            return last + 1

        return {
            buffer: range(self._positions[steps[0]], max(settled(s, buffer.device) for s in steps))
            for buffer, steps in users.items()
        }

    def _earlier(self, node: ExecuteNode) -> list[Step]:
        return [step for need in self._needs[node] for step in self._made[need]]

    def _precedes(self, step: Step, clock: dict[StreamId, int]) -> bool:
        return clock.get(stream_id(step), -1) >= self._positions[step]

    def _learn(self, stream: StreamId, known: dict[StreamId, int]) -> None:
        clock = self._clocks[stream]
        clock |= {other: max(position, clock.get(other, -1)) for other, position in known.items()}

    def _append(self, step: Step) -> None:
        self._positions[step] = self._clocks[stream_id(step)][stream_id(step)] = len(self._order)
        self._known[step] = dict(self._clocks[stream_id(step)])
        self._order.append(step)

    def _run_on_host(self, queue: deque[ExecuteNode]) -> None:
        while queue and all(need in self._made for need in self._needs[queue[0]]):
            if not all(self._precedes(s, self._clocks[HOST]) for s in self._earlier(queue[0])):
                return
            node = queue.popleft()
            assert node.step is not None
            self._made[node] = [node.step]
            self._append(node.step)
            self.steps.append(node.step)

    def _synchronize(self, waiter: str, needed: Iterable[Step]) -> None:
        stream = waiter, Stream.COMPUTE
        ends = {self._ends[s.device] for s in needed if not self._precedes(s, self._clocks[stream])}
        for end in sorted(ends, key=self._positions.__getitem__, reverse=True):
            if not self._precedes(end, self._clocks[stream]):
                self._learn(stream, self._known[end])
                self.steps.append(Synchronize(name="wait", device=end.device, waiter=waiter))

    def _submit(self, device: str, queue: deque[ExecuteNode]) -> None:
        nodes = []
        while queue and all(need in self._made for need in self._needs[queue[0]]):
            nodes.append(queue.popleft())
            self._made[nodes[-1]] = [nodes[-1].step] if nodes[-1].step else []
        if not nodes:
            return
        batch, transfers = self._batch_uploads(device, [node for node in nodes if node.uploads])
        main = device, Stream.COMPUTE
        self._learn(main, self._clocks[HOST])
        self._synchronize(
            device, (s for node in nodes for s in self._earlier(node) if s.device != device)
        )

        start = Step(device=device)
        self._append(start)
        waits: dict[Step, list[Step]] = {start: []}
        # Uploads need only the host, so they go first and run beside the kernels.
        work: list[tuple[Step, list[Step]]] = [(step, []) for step in transfers] + [
            (n.step, self._earlier(n)) for n in nodes if n.step
        ]
        for step, earlier in work:
            waits[step] = self._follow(step, [start, *(s for s in earlier if s in waits)])
        end = self._ends[device] = Step(device=device)
        waits[end] = self._follow(end, list(waits))

        events = {
            s: RecordEvent(name="record", device=device, stream=s.stream)
            for w in waits.values()
            for s in w
        }
        commands: list[Step] = []
        for step, awaited in waits.items():
            commands += [
                WaitEvent(name="wait", device=device, stream=step.stream, event=events[s])
                for s in awaited
            ]
            if step not in (start, end):
                commands.append(step)
            if step in events:
                commands.append(events[step])
        self.steps.append(Segment(name="segment", device=device, commands=commands, batch=batch))

    def _follow(self, step: Step, earlier: Sequence[Step]) -> list[Step]:
        """Appends `step`. Returns those of `earlier` that its stream must wait for."""
        awaited = []
        # The latest first, since it may imply the others.
        for other in sorted(earlier, key=self._positions.__getitem__, reverse=True):
            if not self._precedes(other, self._clocks[stream_id(step)]):
                self._learn(stream_id(step), self._known[other])
                awaited.append(other)
        self._append(step)
        return awaited

    def _batch_uploads(
        self, device: str, launches: Sequence[ExecuteNode]
    ) -> tuple[UploadBatch, list[Step]]:
        """One transfer for all that Bind finds small, and one for each that it finds large."""
        batch = UploadBatch()
        pinned = Buffer(batch.total_bytes, Allocation.PINNED.value)
        arrived = Buffer(batch.total_bytes, arena_of(device), device)

        def transfer(size: Int, offset: Int, name: str) -> Transfer:
            source, target = (
                BufferSlice.of_bytes(buffer, size, offset) for buffer in (pinned, arrived)
            )
            return Transfer(
                name=name, device=device, stream=Stream.UPLOAD, source=source, target=target
            )

        def carry(step: Transfer, upload: Upload, size: Int) -> None:
            step.reads = [*step.reads, BufferSlice.of_bytes(upload.source.buffer, size)]
            step.writes = [*step.writes, BufferSlice.of_bytes(upload.target.buffer, size)]

        transfers = [shared := transfer(batch.shared_bytes, 0, "upload (shared)")]
        for node in launches:
            budget = INLINE_BUDGET if node.kind == "LaunchCopyFlowH2D" else 0
            batch.flows.append((budget, node.uploads))
            for upload in (upload for upload in node.uploads if not upload.resident):
                for end, whole in (upload.source, pinned), (upload.target, arrived):
                    end.buffer.batch, end.buffer.offset = whole, upload.offset
                alone = sym.equal(upload.flow, Flow.SPILLED_ALONE.value) * upload.target.size
                transfers.append(transfer(alone, upload.offset, "upload"))
                transfers[-1].location = upload.location
                carry(transfers[-1], upload, alone)
                carry(shared, upload, upload.target.size - alone)
                self._made[node] += [shared, transfers[-1]]
        return batch, [*transfers] if shared.writes else []
