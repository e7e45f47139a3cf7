"""Orders launches over the host and the GPUs' streams, with no wait that another implies.

The host runs what it can, then each GPU takes all the work that is ready as one segment. The host
waits only when nothing else can go on. Each step carries a vector clock of what is known to be
done before it, which gives both the waits and the buffers' lifetimes.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence

from ...base.abi import Stream
from ...base.device_names import CPU
from ...graph import symbolic as sym
from ...graph.symbolic import Int
from ..tasks.buffers import Buffer
from ..tasks.commands import Launch, RecordEvent, Segment, Transfer, WaitEvent
from ..tasks.steps import Step, Synchronize
from .execute_graph import ExecuteGraph
from .nodes import ExecuteNode, FreeMemory, LaunchCopy, LaunchStep
from .uploads import Uploads

StreamId = tuple[str, Stream]
HOST: StreamId = CPU, Stream.COMPUTE
_READERS_AHEAD = 2


def stream_id(step: Step) -> StreamId:
    return step.device, step.stream


class Timeline:
    def __init__(self, graph: ExecuteGraph, running_on: str | None) -> None:
        """Schedules `graph`. The call returns without waiting for the GPU `running_on`."""
        self.steps: list[Step] = []
        self._order: list[Step] = []
        self._positions: dict[Step, int] = {}
        self._clocks: defaultdict[StreamId, dict[StreamId, int]] = defaultdict(dict)
        self._known: dict[Step, dict[StreamId, int]] = {}
        self._made: dict[ExecuteNode, list[Step]] = {}
        self._ends: dict[str, Step] = {}
        #: The transfer that first writes each batch on a GPU, and each room.
        self._arrivals: dict[Buffer, Step] = {}
        self._frees = graph.of_type(FreeMemory)
        self._needs: dict[ExecuteNode, list[ExecuteNode]] = {}

        graph.require_split()
        queues: defaultdict[str, deque[ExecuteNode]] = defaultdict(deque, {CPU: deque()})
        for node in graph.nodes:
            if isinstance(node, LaunchStep | LaunchCopy):
                self._needs[node] = node.launches_before()
                work = node.step if isinstance(node, LaunchStep) else node.flow
                queues[work.device].append(node)
        while any(queues.values()):
            before = len(self._made)
            self._run_on_host(queues[CPU])
            for device in sorted(queues.keys() - {CPU}):
                self._submit(device, queues[device])
            if len(self._made) == before:
                self._synchronize(CPU, self._earlier(queues[CPU][0]))
        self._synchronize(CPU, (end for device, end in self._ends.items() if device != running_on))

    def lifetimes(self) -> dict[Buffer, range]:
        """Returns each buffer's lifetime: from its first use until nothing can race its last.

        The memory of an upload lasts from its transfer through all that its free waits for.
        """
        users = defaultdict(list, {buffer: [step] for buffer, step in self._arrivals.items()})
        writers: defaultdict[str, defaultdict[StreamId, list[Step]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for step in self._order:
            for slice_ in (*step.reads, *step.writes):
                buffer = slice_.buffer.outermost
                if buffer.data is None and buffer not in self._arrivals:
                    users[buffer].append(step)
            for window in step.inlined if isinstance(step, Launch) else ():
                users[window.source.buffer].append(step)
            for slice_ in step.writes:
                writers[slice_.device][stream_id(step)].append(step)
        for free in self._frees:
            last = [step for node in free.launches_before() for step in self._made[node]]
            room = free.buffer.outermost
            assert room.within is not None
            users[room] += last
            users[room.within] += last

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

    def shares_host_memory(self) -> Int:
        """Whether a transfer may still be running when the host has done its last step."""
        running = (s for s in self._order if not self._precedes(s, self._clocks[HOST]))
        return sym.either(*(step.active for step in running if isinstance(step, Transfer)))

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
            assert isinstance(node, LaunchStep)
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
            nodes.append(node := queue.popleft())
            self._made[node] = [node.step] if isinstance(node, LaunchStep) else []
        if not nodes:
            return
        uploads = Uploads(device, [node for node in nodes if isinstance(node, LaunchCopy)])
        self._made.update(uploads.made.items())
        transfers = [uploads.shared, *uploads.alone] if uploads.alone else []
        self._arrivals |= {step.target.buffer: step for step in transfers}
        main = device, Stream.COMPUTE
        self._learn(main, self._clocks[HOST])
        self._synchronize(
            device, (s for node in nodes for s in self._earlier(node) if s.device != device)
        )

        start = Step(device=device)
        self._append(start)
        waits: dict[Step, list[Step]] = {start: []}
        work = {n.step: self._earlier(n) for n in nodes if isinstance(n, LaunchStep)}
        _note_served(work, transfers)
        for step, earlier in _with_uploads(work, transfers):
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
        self.steps.append(
            Segment(name="segment", device=device, commands=commands, batch=uploads.batch)
        )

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


def _note_served(work: Iterable[Step], uploads: Sequence[Transfer]) -> None:
    """Sets `serves`: an upload serves its first reader, a download its source's last writer."""
    readers: dict[Buffer, Step] = {}
    writers: dict[Buffer, Step] = {}
    arriving = list(uploads)
    for step in work:
        if isinstance(step, Transfer) and step.target.device != CPU:
            arriving.append(step)
        elif isinstance(step, Transfer) and (writer := writers.get(step.source.buffer.root)):
            step.serves = [(writer, step.target.size)]
        for slice_ in step.reads:
            readers.setdefault(slice_.buffer.root, step)
        writers |= {slice_.buffer.root: step for slice_ in step.writes}
    for step in arriving:
        step.serves = [(readers[x.buffer], x.size) for x in step.writes if x.buffer in readers]


def _with_uploads(
    work: dict[Step, list[Step]], transfers: Sequence[Step]
) -> Iterator[tuple[Step, list[Step]]]:
    """Yields a segment's steps and uploads, each with those that it must follow.

    The first of `transfers` is the shared one.
    Uploads run beside the kernels, but only a few readers ahead, so that few need memory at a time.
    """
    pending, needs = dict.fromkeys(transfers[1:]), dict[Step, list[Step]]()
    for step, earlier in work.items():
        if first_read := [other for other in earlier if other in pending]:
            needs[step] = list(dict.fromkeys(first_read))
            for other in needs[step]:
                del pending[other]
    groups = list(needs.values())
    following = dict(zip(needs, groups[_READERS_AHEAD:], strict=False))
    for transfer in itertools.chain(transfers[:1], *groups[:_READERS_AHEAD], pending):
        yield transfer, []
    for step, earlier in work.items():
        yield step, earlier
        yield from ((transfer, [step]) for transfer in following.get(step, ()))
