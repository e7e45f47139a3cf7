"""What `explain` returns: the tasks and the arenas of one call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...base.abi import Allocation, Flow
from ...base.device_names import CPU, arena_name
from ...base.messages import UnknownNumber
from ...errors import InputError
from ...graph import symbolic as sym
from ...graph.passes.log import PassReport
from ...graph.shapes import Evaluator
from ..assembly.blueprint import Blueprint
from ..native.loader import Code
from ..runtime.footprint import Footprint
from ..runtime.instances import PlanInstance
from ..schedule.scheduler import Schedule
from ..tasks.buffers import BufferSlice
from ..tasks.commands import Launch, RecordEvent, Transfer, WaitEvent
from ..tasks.steps import Step, Synchronize
from .listing import Listing
from .page import as_frame, as_page
from .rows import CopyReport, Operand, TaskReport


@dataclass(frozen=True, repr=False)
class Explanation:
    """What a call would do, as `Executable.explain` reports it. Print it, or show it in a notebook.

    Attributes
    ----------
    name : str
        The name of the function or the model.
    inputs, outputs : dict
        The dtype and shape of each as text, by name.
    tasks : tuple of TaskReport
        The tasks in order, each with its `name`, source `place`, `blocks`, `reads` and `writes`.
    copies : tuple of CopyReport
        The copies, each with its `bytes`, `reason` and source `place`.
    arenas : dict
        The bytes of working memory on "cpu", and with GPUs on "pinned" and "cuda:N". They leave out
        sizes that only a run can tell.
    guards : tuple of str
        Why other sizes or numbers may compile again, each with the line that makes it so.
    python : str or None
        Why a function is not one native call, or None if it is.
    listings : tuple of Listing
        A function's source, with each line marked as native or as Python's.

    Examples
    --------
    >>> report = tl.jit(lambda x: np.tanh(x + 1)).explain(np.zeros(8))
    >>> report.inputs, report.python
    ({'x': 'float64[8]'}, None)
    """

    name: str
    inputs: dict[str, str]
    outputs: dict[str, str]
    tasks: tuple[TaskReport, ...]
    copies: tuple[CopyReport, ...]
    arenas: dict[str, int]
    guards: tuple[str, ...]
    _schedule: Schedule | None
    python: str | None = None
    listings: tuple[Listing, ...] = ()

    @property
    def arena_bytes(self) -> int:
        """The bytes of working memory on all devices together."""
        return sum(self.arenas.values())

    @property
    def passes(self) -> tuple[PassReport, ...]:
        """The compiler passes that ran, each with its time and how often it changed the graph."""
        return tuple(self._schedule.passes.values()) if self._schedule else ()

    def kernel(self, number: int) -> str:
        """Returns the loop IR of the generated kernels that a task runs.

        Parameters
        ----------
        number : int
            The task's `number`, as the report prints it.

        Returns
        -------
        str
            It is empty if the task runs no generated kernel.

        Raises
        ------
        InputError
            If no task has that number.
        """
        steps = list(self._schedule.listed_steps()) if self._schedule else []
        if not 0 <= number < len(steps):
            raise InputError(f"expected the number of one of {len(steps)} tasks, got {number}")
        step = steps[number]
        words = getattr(step, "routine", None), getattr(step, "function", None)
        codes = (x for x in (*words, *getattr(step, "arguments", ())) if isinstance(x, Code))
        return "\n\n".join(dict.fromkeys(filter(None, (code.source for code in codes))))

    def execute_graph(self, *, split: bool = True) -> str:
        """Returns the execute graph as text: the launches, copies and waits of each section.

        Parameters
        ----------
        split : bool, default True
            Whether to show it after the pass `SplitMixedLaunchMemory`, or before.
        """
        orders = self._schedule.orders if self._schedule else ()
        return "\n\n".join((order.split if split else order.mixed).dump() for order in orders)

    def html(self) -> str:
        """Returns a self-contained web page of the memory over time, streams, tasks and copies."""
        ports = {"inputs": self.inputs, "outputs": self.outputs}
        return as_page(self.name, ports, self.listings, self.tasks, self.copies, self.passes)

    def _repr_html_(self) -> str:
        return as_frame(self.html())

    def __repr__(self) -> str:
        lines = (
            []
            if self.python is None
            else [f"{self.name} needs Python for some lines, first at {self.python}"]
        )
        lines += map(repr, self.listings)
        return "\n".join([*lines, *(self._lines(self._schedule) if self._schedule else ())])

    def _lines(self, schedule: Schedule) -> list[str]:
        fusions = sum(" + " in task.name for task in self.tasks)
        lines = [self.name]
        for role, ports in ("input", self.inputs), ("output", self.outputs):
            lines += [f"  {role:<6} {name}: {type_}" for name, type_ in ports.items()]
        lines.append(
            f"tasks: {len(self.tasks)}   fusions: {fusions}   arena: {self.arena_bytes:,} bytes"
        )
        if len(self.arenas) > 1:
            lines[-1] += f" ({', '.join(f'{name} {size:,}' for name, size in self.arenas.items())})"
        lines += [f"guard: {reason}" for reason in self.guards]
        section = 0
        for task in self.tasks:
            if task.section != section:
                section = task.section
                lines.append(f"section {section}: {schedule.orders[section].section.title}")
            lines.append(f"{task.number:>4}  {task.name}  [{task.place or task.stream}]")
            if task.reads or task.writes:
                lines += [
                    f"      {', '.join(map(str, task.reads)) or 'nothing'}",
                    f"      -> {', '.join(map(str, task.writes)) or 'nothing'}"
                    f"; blocks: {task.blocks}; on {task.stream}",
                ]
        if self.copies:
            lines.append("copies:")
        lines += [f"{c.bytes:>14,} bytes  {c.flow:<9}{c.reason}  [{c.place}]" for c in self.copies]
        return lines


def explain(name: str, instance: PlanInstance, bound: Sequence[bool]) -> Explanation:
    """Returns the explanation of a bound call. `bound` says which of its sections have sizes."""
    blueprint: Blueprint = instance.loaded.blueprint
    schedule, tasks, copies = blueprint.schedule, [], []
    numbers = {step: number for number, step in enumerate(schedule.listed_steps())}
    blueprint.assume_small_sizes(instance)
    assumed = blueprint.evaluator(instance)
    for number, (order, is_bound) in enumerate(zip(schedule.orders, bound, strict=True)):
        view = _SectionView(blueprint, instance, number, is_bound)
        for step in order.flat_steps():
            is_active = (assumed if step.reason else view.evaluate)(step.active)
            if is_active and not isinstance(step, RecordEvent | WaitEvent):
                tasks.append(view.task(step, numbers[step], number))
                if step.reason:
                    size = view.evaluate(step.writes[0].size)
                    copies.append(CopyReport(size, step.reason, step.location))
        copies += view.uploads()
    evaluate = blueprint.evaluator(instance, data_dependent=False)
    inputs, outputs = (
        {parameter.name: parameter.type.describe(evaluate) for parameter in parameters}
        for parameters in (schedule.inputs, schedule.outputs)
    )
    arenas = dict(Footprint(instance, bound))
    guards = blueprint.guards
    return Explanation(name, inputs, outputs, tuple(tasks), tuple(copies), arenas, guards, schedule)


class _SectionView:
    def __init__(
        self, blueprint: Blueprint, instance: PlanInstance, number: int, is_bound: bool
    ) -> None:
        self._parameters, self._section = instance.plan.parameters, blueprint.sections[number]
        section = number if is_bound else None
        self.evaluate = blueprint.evaluator(instance, section, data_dependent=False)
        self._locate = blueprint.locator(instance, number, self.evaluate) if is_bound else None

    def task(self, step: Step, number: int, section: int) -> TaskReport:
        reads, writes = (tuple(map(self._operand, xs)) for xs in (step.reads, step.writes))
        where = step.location, stream_of(step), blocks_of(step, self.evaluate)
        return TaskReport(step.title(self.evaluate), *where, reads, writes, number, section)

    def uploads(self) -> Iterator[CopyReport]:
        for segment in self._section.order.segments:
            for tensor in (tensor for flow in segment.batch.flows for tensor in flow.tensors):
                upload, flow = tensor.upload, self.evaluate(tensor.kind)
                word = "?" if isinstance(flow, UnknownNumber) else Flow(flow).name.partition("_")[0]
                size = self.evaluate(upload.target.size)
                yield CopyReport(size, upload.reason, upload.location, word.lower())

    def _operand(self, slice_: BufferSlice) -> Operand:
        evaluate, parameters = self.evaluate, self._parameters
        buffer, type_ = slice_.buffer.outermost, slice_.type.describe(evaluate)
        if buffer.data is not None or buffer.numbers is not None:
            return Operand(type_, "inlined" if buffer.data is None else "constant")
        if self._locate and evaluate(slice_.buffer.is_inlined):
            return Operand(type_, "inlined")
        allocation = evaluate(buffer.allocation)
        if (index := allocation - Allocation.ARGUMENTS) >= 0:
            kept = index - len(parameters)
            return Operand(type_, f"persistent {kept}" if kept >= 0 else parameters[index].name)
        if allocation == Allocation.SUMMARIES:
            return Operand(type_, "summary")
        where = "arena" if allocation == Allocation.ARENA else arena_name(allocation)
        if self._locate is None:
            return Operand(type_, where)
        _, offset = self._locate(buffer)
        location = f"{where}+{offset + evaluate(slice_.buffer.offset)}"
        number = self._section.buffers[buffer]
        return Operand(
            type_, location, number, evaluate(buffer.size), offset, arena_name(allocation)
        )


def kind_of(step: Step) -> str:
    if isinstance(step, RecordEvent | WaitEvent | Synchronize):
        return "event"
    return step.category or ("copy" if step.reason or isinstance(step, Transfer) else "kernel")


def stream_of(step: Step) -> str:
    return CPU if step.device == CPU else f"{step.device} {step.stream.name.lower()}"


def blocks_of(step: Step, evaluate: Evaluator) -> int:
    count = sym.product(step.grid) if isinstance(step, Launch) else getattr(step, "blocks", 1)
    return evaluate(count)
