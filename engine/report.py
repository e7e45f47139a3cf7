"""What `explain` returns: the tasks and the arena of one bind."""

from __future__ import annotations

from dataclasses import dataclass

from ..abi import Allocation
from .frames import Instance
from .tasks import Slice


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
    blocks: int
    reads: tuple[Operand, ...]
    writes: tuple[Operand, ...]


@dataclass(frozen=True, repr=False)
class Explanation:
    name: str
    inputs: dict[str, str]
    outputs: dict[str, str]
    tasks: tuple[TaskReport, ...]
    arena_bytes: int

    def __repr__(self) -> str:
        fusions = sum(" + " in task.name for task in self.tasks)
        lines = [self.name]
        for role, ports in ("input", self.inputs), ("output", self.outputs):
            lines += [f"  {role:<6} {name}: {type_}" for name, type_ in ports.items()]
        lines.append(
            f"tasks: {len(self.tasks)}   fusions: {fusions}   arena: {self.arena_bytes:,} bytes"
        )
        for number, task in enumerate(self.tasks):
            lines += [
                f"{number:>4}  {task.name}  [{task.place}]",
                f"      {', '.join(map(str, task.reads)) or 'nothing'}",
                f"      -> {', '.join(map(str, task.writes)) or 'nothing'}; blocks: {task.blocks}",
            ]
        return "\n".join(lines)


def explain(name: str, instance: Instance) -> Explanation:
    """Describes the bind that `instance` holds."""
    schedule, evaluate, offsets = instance.plan.schedule, instance.evaluate, instance.offsets

    def operand(slice_: Slice) -> Operand:
        buffer, type_ = slice_.buffer, slice_.type.describe(evaluate)
        if buffer.data is not None:
            return Operand(type_, "constant")
        allocation = evaluate(buffer.allocation)
        if allocation == Allocation.TABLE:
            return Operand(type_, "inlined")
        if allocation != Allocation.ARENA:
            return Operand(type_, instance.plan.parameters[allocation - Allocation.ARGUMENTS].name)
        index = instance.plan.buffers[buffer]
        return Operand(
            type_, f"arena+{offsets[index]}", index, evaluate(buffer.size), offsets[index]
        )

    tasks = []
    for row in instance.tasks:
        task = schedule.tasks[row["number"]]
        reads, writes = (tuple(map(operand, slices)) for slices in (task.reads, task.writes))
        tasks.append(TaskReport(task.name, task.place, int(row["blocks"]), reads, writes))
    inputs, outputs = (
        {parameter.name: parameter.type.describe(evaluate) for parameter in parameters}
        for parameters in (schedule.inputs, schedule.outputs)
    )
    return Explanation(name, inputs, outputs, tuple(tasks), instance.arena_size)
