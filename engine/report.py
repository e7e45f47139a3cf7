"""What `explain` returns: the tasks and the arena of one bind."""

from __future__ import annotations

from dataclasses import dataclass

from ..abi import Allocation, Flow
from ..graph import symbolic as sym
from ..graph.ir import CPU
from .frames import Instance
from .scheduler import Schedule
from .streams import Record, Synchronize, Wait
from .tasks import Launch, Slice


@dataclass(frozen=True)
class Operand:
    """A tensor that a task uses. `buffer`, `size` and `offset` are set if it lies in the arena."""

    type: str
    location: str
    buffer: int | None = None
    size: int = 0
    offset: int = 0

    def __str__(self) -> str:
        return f"{self.type} {self.location}"


@dataclass(frozen=True)
class TaskReport:
    """`name` lists the ops of a fusion, joined by " + "."""

    name: str
    place: str
    stream: str
    blocks: int
    reads: tuple[Operand, ...]
    writes: tuple[Operand, ...]


@dataclass(frozen=True)
class CopyReport:
    """For a tensor that a GPU takes, `flow` is "resident", "inlined", "spilled" or "empty"."""

    bytes: int
    reason: str
    place: str
    flow: str = ""


@dataclass(frozen=True, repr=False)
class Explanation:
    name: str
    inputs: dict[str, str]
    outputs: dict[str, str]
    tasks: tuple[TaskReport, ...]
    copies: tuple[CopyReport, ...]
    #: The size of each arena: "cpu", and with GPUs also "pinned" and "cuda:N".
    arenas: dict[str, int]
    _schedule: Schedule

    @property
    def arena_bytes(self) -> int:
        return sum(self.arenas.values())

    def execute_graph(self, *, split: bool = True) -> str:
        """The execute graph after `SplitMixedLaunchMemory`, or before it."""
        return (self._schedule.split if split else self._schedule.mixed).dump()

    def __repr__(self) -> str:
        fusions = sum(" + " in task.name for task in self.tasks)
        lines = [self.name]
        for role, ports in ("input", self.inputs), ("output", self.outputs):
            lines += [f"  {role:<6} {name}: {type_}" for name, type_ in ports.items()]
        lines.append(
            f"tasks: {len(self.tasks)}   fusions: {fusions}   arena: {self.arena_bytes:,} bytes"
        )
        if len(self.arenas) > 1:
            lines[-1] += f" ({', '.join(f'{name} {size:,}' for name, size in self.arenas.items())})"
        for number, task in enumerate(self.tasks):
            lines.append(f"{number:>4}  {task.name}  [{task.place or task.stream}]")
            if task.reads or task.writes:
                lines += [
                    f"      {', '.join(map(str, task.reads)) or 'nothing'}",
                    f"      -> {', '.join(map(str, task.writes)) or 'nothing'}"
                    f"; blocks: {task.blocks}; on {task.stream}",
                ]
        lines += ["copies:"] * bool(self.copies)
        lines += [f"{c.bytes:>14,} bytes  {c.flow:<9}{c.reason}  [{c.place}]" for c in self.copies]
        return "\n".join(lines)


def explain(name: str, instance: Instance) -> Explanation:
    """Describes the bind that `instance` holds."""
    plan, evaluate, locate = instance.plan, instance.evaluate, instance.locator()
    schedule = plan.schedule

    def operand(slice_: Slice) -> Operand:
        buffer, type_ = slice_.buffer.parcel or slice_.buffer, slice_.type.describe(evaluate)
        if buffer.data is not None or buffer.numbers is not None:
            return Operand(type_, "inlined" if buffer.data is None else "constant")
        allocation, offset = locate(buffer)
        if allocation >= Allocation.ARGUMENTS:
            return Operand(type_, plan.parameters[allocation - Allocation.ARGUMENTS].name)
        where = "arena" if allocation == Allocation.ARENA else _arena_name(allocation)
        location = f"{where}+{offset + evaluate(slice_.buffer.offset)}"
        return Operand(type_, location, plan.buffers[buffer], evaluate(buffer.size), offset)

    tasks, copies = [], []
    for step in schedule.flat_steps():
        if not evaluate(step.active) or isinstance(step, Record | Wait):
            continue
        reads, writes = (tuple(map(operand, slices)) for slices in (step.reads, step.writes))
        blocks = evaluate(
            sym.product(step.grid) if isinstance(step, Launch) else getattr(step, "blocks", 1)
        )
        stream = step.device if step.device == CPU else f"{step.device} {step.stream.name.lower()}"
        title = (
            f"{step.waiter} waits for {step.device}" if isinstance(step, Synchronize) else step.name
        )
        tasks.append(TaskReport(title, step.place, stream, blocks, reads, writes))
        if step.reason:
            copies.append(CopyReport(evaluate(step.writes[0].size), step.reason, step.place))
    for segment in schedule.segments:
        for upload in (upload for _, uploads in segment.parcel.flows for upload in uploads):
            flow = Flow(evaluate(upload.flow)).name.partition("_")[0].lower()
            copies.append(
                CopyReport(evaluate(upload.target.size), upload.reason, upload.place, flow)
            )
    inputs, outputs = (
        {parameter.name: parameter.type.describe(evaluate) for parameter in parameters}
        for parameters in (schedule.inputs, schedule.outputs)
    )
    arenas = {_arena_name(allocation): size for allocation, size in instance.arena_sizes.items()}
    return Explanation(name, inputs, outputs, tuple(tasks), tuple(copies), arenas, schedule)


def _arena_name(allocation: int) -> str:
    names: dict[int, str] = {Allocation.ARENA: CPU, Allocation.PINNED: "pinned"}
    return names.get(allocation, f"cuda:{allocation - Allocation.GPU_ARENAS}")
